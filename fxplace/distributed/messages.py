"""Sends, receives and sums tensors between processes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxplace.config.devices import device_of
from fxplace.distributed.buckets import Bucket
from fxplace.distributed.peers import Peers
from fxplace.runtime.copies import Bundles


@dataclass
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

    def send(self, bucket: Bucket, bundles: Bundles, source: str, target: str) -> Pending:
        peer, wire = device_of(target).rank or 0, self._peers.wire([source, target])
        buffers = bucket.pack(bundles, wire.device)
        with self._peers.talking_to(peer), wire.calling:
            works = [wire.group.send([_as_bytes(buffer)], wire.ranks.index(peer), 0) for buffer in buffers]
        return Pending(peer, works, buffers)

    def receive(self, bucket: Bucket, source: str, target: str) -> Pending:
        peer, wire = device_of(source).rank or 0, self._peers.wire([source, target])
        buffers = bucket.blank(wire.device)
        with self._peers.talking_to(peer), wire.calling:
            works = [wire.group.recv([_as_bytes(buffer)], wire.ranks.index(peer), 0) for buffer in buffers]
        return Pending(peer, works, buffers, functools.partial(bucket.unpack, device=device_of(target).torch))

    def reduce(self, bucket: Bucket, bundles: Bundles, own: str, members: Sequence[str]) -> Pending:
        """Sum the bundles of `members` onto the first of them."""
        wire = self._peers.wire(members)
        buffers = bucket.pack(bundles, wire.device)
        root = wire.ranks.index(device_of(members[0]).rank or 0)
        with self._peers.talking_to(None), wire.calling:
            works = [
                wire.group.reduce(torch.view_as_real(each) if each.is_complex() else each, root) for each in buffers
            ]
        unpack = functools.partial(bucket.unpack, device=device_of(own).torch)
        return Pending(None, works, buffers, unpack if own == members[0] else None)

    def broadcast(self, bucket: Bucket, bundles: Bundles, own: str, members: Sequence[str]) -> Pending:
        """Give the bundles of the first of `members` to the others."""
        wire, is_root = self._peers.wire(members), own == members[0]
        buffers = bucket.pack(bundles, wire.device) if is_root else bucket.blank(wire.device)
        root = wire.ranks.index(device_of(members[0]).rank or 0)
        with self._peers.talking_to(None), wire.calling:
            works = [wire.group.broadcast(_as_bytes(buffer), root) for buffer in buffers]
        unpack = functools.partial(bucket.unpack, device=device_of(own).torch)
        return Pending(None, works, buffers, None if is_root else unpack)

    def finish(self, pending: Pending) -> Bundles:
        self._peers.wait_for(pending.works, pending.peer)
        if pending.unpack is None:
            return []
        for buffer in pending.buffers[:1]:
            self._peers.note_arrival(buffer.device)
        return pending.unpack(pending.buffers)


def _as_bytes(buffer: Tensor) -> Tensor:
    """NCCL lacks some dtypes, such as int16 and the complex ones."""
    return buffer.view(torch.uint8)
