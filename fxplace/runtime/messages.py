"""Tensors on the wire between processes. Both ends know every shape from the plan, so only data is sent."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxplace import ir
from fxplace.devices import device_of
from fxplace.runtime.copies import Bundles, without_repeats
from fxplace.runtime.peers import Peers
from fxplace.runtime.specialization import local_shape

_SENT_ALONE = 2**18
"""Bytes. Smaller tensors share a message, which costs a copy and saves a round of latency."""
_ALIGNMENT = 16
"""Elements. Some kernels need their inputs aligned."""


class _Item(NamedTuple):
    shape: list[int]
    strides: tuple[int, ...]
    order: list[int]
    dtype: torch.dtype

    @property
    def sent_shape(self) -> list[int]:
        return [min(self.shape[dim], 1) if self.strides[dim] == 0 else self.shape[dim] for dim in self.order]

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.sent_shape)


class Parcel:
    """How some bundles are laid out as flat buffers."""

    def __init__(self, bundles: Sequence[Sequence[fx.Node]], rows: int, batch: int) -> None:
        self._lengths = [len(values) for values in bundles]
        self._items = [
            _Item(local_shape(node, rows, batch), value.stride(), ir.memory_order(value), value.dtype)
            for values in bundles
            for node, value in ((node, node.meta["val"]) for node in values)
        ]
        groups: dict[object, list[int]] = defaultdict(list)
        for position, item in enumerate(self._items):
            groups[position if item.count * item.dtype.itemsize >= _SENT_ALONE else item.dtype].append(position)
        self._layouts = []
        for positions in groups.values():
            offsets, end = [], 0
            for position in positions:
                offsets.append(-(-end // _ALIGNMENT) * _ALIGNMENT)
                end = offsets[-1] + self._items[position].count
            self._layouts.append((list(zip(positions, offsets, strict=True)), max(end, 1)))

    def blank(self, device: torch.device) -> list[Tensor]:
        return [
            torch.empty(size, dtype=self._items[places[0][0]].dtype, device=device) for places, size in self._layouts
        ]

    def pack(self, bundles: Bundles, device: torch.device) -> list[Tensor]:
        tensors = [tensor for bundle in bundles for tensor in bundle]
        dense = [
            (without_repeats(tensor, item.strides) if 0 in item.strides else tensor).permute(item.order)
            for tensor, item in zip(tensors, self._items, strict=True)
        ]
        buffers = []
        for places, size in self._layouts:
            first = dense[places[0][0]]
            if len(places) == 1 and first.numel():
                buffers.append(first.resolve_conj().resolve_neg().contiguous().view(-1).to(device))
                continue
            buffers.append(torch.zeros(size, dtype=first.dtype, device=device))
            for position, offset in places:
                self._window(buffers[-1], position, offset).copy_(dense[position])
        return buffers

    def unpack(self, buffers: Sequence[Tensor]) -> Bundles:
        tensors: dict[int, Tensor] = {}
        for buffer, (places, _) in zip(buffers, self._layouts, strict=True):
            for position, offset in places:
                item = self._items[position]
                back = [item.order.index(dim) for dim in range(len(item.order))]
                tensors[position] = self._window(buffer, position, offset).permute(back).expand(item.shape)
        remaining = (tensors[position] for position in range(len(self._items)))
        return [tuple(next(remaining) for _ in range(length)) for length in self._lengths]

    def _window(self, buffer: Tensor, position: int, offset: int) -> Tensor:
        item = self._items[position]
        return buffer[offset : offset + item.count].view(item.sent_shape)


@dataclass
class Pending:
    """An exchange under way. It keeps its buffers alive."""

    peer: int | None
    works: list[Any]
    buffers: list[Tensor]
    parcel: Parcel | None = None
    device: torch.device | None = None
    addends: Sequence[Tensor] = ()
    """This rank's own part of a sum, to add to what arrives."""


class Messenger:
    """Every message has tag 0: NCCL ignores tags, so nothing may rely on them."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers

    def send(self, parcel: Parcel, bundles: Bundles, source: str, target: str) -> Pending:
        peer = device_of(target).rank
        backend, wire = self._peers.wire([source, target])
        buffers = parcel.pack(bundles, wire)
        with self._peers.talking_to(peer):
            return Pending(peer, [backend.send([_as_bytes(buffer)], peer, 0) for buffer in buffers], buffers)

    def receive(self, parcel: Parcel, source: str, target: str) -> Pending:
        peer = device_of(source).rank
        backend, wire = self._peers.wire([source, target])
        buffers = parcel.blank(wire)
        with self._peers.talking_to(peer):
            works = [backend.recv([_as_bytes(buffer)], peer, 0) for buffer in buffers]
        return Pending(peer, works, buffers, parcel, device_of(target).torch)

    def reduce(self, parcel: Parcel, bundles: Bundles, own: str, members: Sequence[str]) -> Pending:
        """Sum the bundles of `members` onto the first of them."""
        if len(members) == 2:  # One message does it, with half the traffic of an all-reduce.
            if own != members[0]:
                return self.send(parcel, bundles, own, members[0])
            pending = self.receive(parcel, members[1], own)
            pending.addends = parcel.pack(bundles, device_of(own).torch)
            return pending
        backend, wire = self._peers.wire(members, among=[device_of(name).rank or 0 for name in members])
        buffers = parcel.pack(bundles, wire)
        with self._peers.talking_to(None):
            works = [backend.allreduce([torch.view_as_real(each) if each.is_complex() else each]) for each in buffers]
        return Pending(None, works, buffers, parcel if own == members[0] else None, device_of(own).torch)

    def finish(self, pending: Pending) -> Bundles:
        with self._peers.talking_to(pending.peer):
            for work in pending.works:
                work.wait()
        if pending.parcel is None:
            return []
        arrived = [buffer.to(pending.device) for buffer in pending.buffers]
        for total, addend in zip(arrived, pending.addends, strict=False):
            total.add_(addend)
        return pending.parcel.unpack(arrived)


def _as_bytes(buffer: Tensor) -> Tensor:
    """NCCL lacks some dtypes, such as int16 and the complex ones."""
    return buffer.view(torch.uint8)
