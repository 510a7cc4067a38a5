"""Pinned host memory for offloaded activations.

torch's own pinned allocator rounds each block up to a power of two, and reuses it only once the device has caught up
with the host. Here a block has nearly its tensor's size, and its next writer waits on the device for its last readers.
"""

import mmap
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fxplace.core import torch_compat

_SIZES_AN_OCTAVE = 8
_SMALLEST = 2**16
"""Bytes. Smaller tensors are left to torch: pinning a block is slow, and their waste is little."""


@dataclass(eq=False)
class _Block:
    data: Tensor
    idle_references: int
    readers: list[Any] = field(default_factory=list)
    """The events that end the uploads from it."""

    @property
    def is_free(self) -> bool:
        return torch_compat.storage_references(self.data) == self.idle_references


class PinnedPool:
    def __init__(self) -> None:
        self._blocks: dict[int, _Block] = {}
        """By address."""
        self._lock = threading.Lock()
        weakref.finalize(self, _unpin_all, self._blocks).atexit = False

    def empty_like(self, value: Tensor, writer: Any) -> Tensor:
        """A pinned tensor that the stream `writer` may fill. Its block is free again once nothing refers to it."""
        if value.nbytes < _SMALLEST:
            return torch.empty_like(value, device="cpu", pin_memory=True)
        layout = torch.empty_like(value, device="meta")
        with self._lock:
            block = self._block_for(value.nbytes)
            while block.readers:
                writer.wait_event(block.readers.pop())
            return block.data.view(value.dtype).as_strided(layout.shape, layout.stride())

    def note_reader(self, value: Tensor, done: Any) -> bool:
        """Returns whether the pool owns `value`, which an upload reads until the event `done`."""
        block = self._blocks.get(value.untyped_storage().data_ptr())
        if block is not None:
            block.readers.append(done)
        return block is not None

    def _block_for(self, nbytes: int) -> _Block:
        free = sorted((block for block in self._blocks.values() if block.is_free), key=lambda block: len(block.data))
        if fitting := next((block for block in free if len(block.data) >= nbytes), None):
            return fitting
        if free:  # Or growing shapes would leave ever more blocks behind.
            _unpin(self._blocks.pop(free[-1].data.data_ptr()))
        step = 2 ** nbytes.bit_length() // (2 * _SIZES_AN_OCTAVE)
        size = -(-nbytes // step) * step
        # Pages of its own, since CUDA refuses to pin one page twice.
        data = torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=torch.uint8)
        torch_compat.pin_in_place(data)
        block = self._blocks[data.data_ptr()] = _Block(data, torch_compat.storage_references(data))
        return block


def _unpin(block: _Block) -> None:
    for event in block.readers:
        event.synchronize()
    torch_compat.unpin(block.data)


def _unpin_all(blocks: dict[int, _Block]) -> None:
    while blocks:
        _unpin(blocks.popitem()[1])
