"""Tensors on the wire between processes. Both ends know every shape from the plan, so only data is sent."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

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
    """A tensor as it travels: in its traced memory order, with no gaps, and each expanded dimension once."""

    shape: list[int]
    strides: list[int]
    span: int
    dtype: torch.dtype

    @classmethod
    def of(cls, node: fx.Node, rows: int, batch: int) -> Self:
        value, shape = node.meta["val"], local_shape(node, rows, batch)
        strides, span = [0] * len(shape), 1
        for dim in reversed(ir.memory_order(value)):
            if value.stride(dim):
                strides[dim] = span
                span *= max(shape[dim], 1)
        return cls(shape, strides, span, value.dtype)


class Parcel:
    """How some bundles are laid out as flat buffers."""

    def __init__(self, bundles: Sequence[Sequence[fx.Node]], rows: int, batch: int) -> None:
        self._ends = list(itertools.accumulate(map(len, bundles), initial=0))
        self._items = [_Item.of(node, rows, batch) for values in bundles for node in values]
        self._places: list[tuple[int, int]] = []
        """For each item, its buffer and its offset there."""
        self._buffers: list[tuple[int, torch.dtype]] = []
        self._alone: list[int] = []
        numbers: dict[object, int] = {}
        for position, item in enumerate(self._items):
            is_alone = item.span * item.dtype.itemsize >= _SENT_ALONE or len(self._items) == 1
            number = numbers.setdefault(position if is_alone else item.dtype, len(numbers))
            if number == len(self._buffers):
                self._buffers.append((0, item.dtype))
            offset = -(-self._buffers[number][0] // _ALIGNMENT) * _ALIGNMENT
            self._buffers[number] = (offset + item.span, item.dtype)
            self._places.append((number, offset))
            self._alone += [position] if is_alone else []

    def blank(self, device: torch.device) -> list[Tensor]:
        return [torch.empty(size, dtype=dtype, device=device) for size, dtype in self._buffers]

    def pack(self, bundles: Bundles, device: torch.device) -> list[Tensor]:
        tensors = dict(enumerate(itertools.chain.from_iterable(bundles)))
        ready: dict[int, Tensor] = {}
        for position in self._alone:
            tensor, item = tensors[position], self._items[position]
            is_as_sent = list(tensor.stride()) == item.strides and not (tensor.is_conj() or tensor.is_neg())
            if is_as_sent and tensor.numel():
                ready[self._places[position][0]] = tensors.pop(position).as_strided([item.span], [1]).to(device)
        buffers = [
            ready[number] if number in ready else torch.zeros(size, dtype=dtype, device=device)
            for number, (size, dtype) in enumerate(self._buffers)
        ]
        for position, tensor in tensors.items():
            window = self._window(buffers, position)
            if 0 in (strides := window.stride()):
                window, tensor = without_repeats(window, strides), without_repeats(tensor, strides)
            window.copy_(tensor)
        return buffers

    def unpack(self, buffers: Sequence[Tensor]) -> Bundles:
        tensors = [self._window(buffers, position) for position in range(len(self._items))]
        return [tuple(tensors[start:end]) for start, end in itertools.pairwise(self._ends)]

    def _window(self, buffers: Sequence[Tensor], position: int) -> Tensor:
        item, (number, offset) = self._items[position], self._places[position]
        return buffers[number].as_strided(item.shape, item.strides, buffers[number].storage_offset() + offset)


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
