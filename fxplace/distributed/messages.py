"""Sends, receives and sums tensors between processes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxplace.config.devices import device_of
from fxplace.core import torch_compat
from fxplace.distributed.buckets import Bucket
from fxplace.distributed.peers import Peers, Wire
from fxplace.runtime.copies import Bundles


@dataclass(eq=False)
class Pending:
    """An exchange under way. It keeps its buffers alive."""

    peer: int | None
    works: list[Any]
    buffers: list[Tensor]
    unpack: Callable[[Sequence[Tensor]], Bundles] | None = None
    """None on a rank that gets nothing."""


class Messenger:
    """Every message has tag 0: NCCL ignores tags, so nothing may rely on them."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._unfinished: set[Pending] = set()
        """After a failure these keep their buffers until NCCL has been aborted."""

    def close(self) -> None:
        """Call once nothing is under way, or the connections have been severed."""
        self._unfinished.clear()

    def send(self, wire: Wire, bucket: Bucket, bundles: Bundles, target: str) -> Pending:
        pending = Pending(peer := device_of(target).rank or 0, [], bucket.pack(bundles, wire.device))
        return self._start(pending, wire, lambda buffer: wire.group.send([_lent(buffer)], wire.ranks.index(peer), 0))

    def receive(self, wire: Wire, bucket: Bucket, source: str, target: str) -> Pending:
        unpack = functools.partial(bucket.unpack, device=device_of(target).torch)
        pending = Pending(peer := device_of(source).rank or 0, [], bucket.blank(wire.device), unpack)
        return self._start(pending, wire, lambda buffer: wire.group.recv([_lent(buffer)], wire.ranks.index(peer), 0))

    def reduce(self, wire: Wire, bucket: Bucket, bundles: Bundles, own: str, root: str) -> Pending:
        """Sum the bundles of the wire's devices onto `root`."""
        unpack = functools.partial(bucket.unpack, device=device_of(own).torch) if own == root else None
        pending, position = Pending(None, [], bucket.pack(bundles, wire.device), unpack), _position_of(root, wire)
        return self._start(pending, wire, lambda buffer: wire.group.reduce(_as_real(buffer), position))

    def broadcast(self, wire: Wire, bucket: Bucket, bundles: Bundles, own: str, root: str) -> Pending:
        """Give the bundles of `root` to the wire's other devices."""
        unpack = None if own == root else functools.partial(bucket.unpack, device=device_of(own).torch)
        buffers = bucket.pack(bundles, wire.device) if own == root else bucket.blank(wire.device)
        pending, position = Pending(None, [], buffers, unpack), _position_of(root, wire)
        return self._start(pending, wire, lambda buffer: wire.group.broadcast(_as_bytes(buffer), position))

    def _start(self, pending: Pending, wire: Wire, call: Callable[[Tensor], Any]) -> Pending:
        self._unfinished.add(pending)
        with self._peers.talking_to(pending.peer), wire.calling:
            pending.works.extend(map(call, pending.buffers))
        return pending

    def finish(self, pending: Pending) -> Bundles:
        self._peers.wait_for(pending.works, pending.peer)
        self._unfinished.discard(pending)
        if pending.unpack is None:
            return []
        for buffer in pending.buffers[:1]:
            self._peers.note_arrival(buffer.device)
        return pending.unpack(pending.buffers)


def _as_bytes(buffer: Tensor) -> Tensor:
    """NCCL lacks some dtypes, such as int16 and the complex ones."""
    return buffer.view(torch.uint8)


def _as_real(buffer: Tensor) -> Tensor:
    return torch.view_as_real(buffer) if buffer.is_complex() else buffer


def _position_of(device: str, wire: Wire) -> int:
    return wire.ranks.index(device_of(device).rank or 0)


def _lent(buffer: Tensor) -> Tensor:
    """NCCL marks a sent or received block with `record_stream`, which keeps it unusable while the host runs ahead.

    There is no need: the buffer is kept until the compute stream has waited for the exchange.
    """
    return torch_compat.unknown_to_the_allocator(_as_bytes(buffer)) if buffer.is_cuda else _as_bytes(buffer)
