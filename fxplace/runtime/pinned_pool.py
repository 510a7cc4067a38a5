"""Pinned host memory of nearly its tensor's size.

torch's own pinned allocator rounds each block up to a power of two, and reuses it only once the device has caught up
with the host. Here a block's next writer waits, on the device, for the copies that still use it.
"""

import bisect
import collections
import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fxplace.core import torch_compat

_SIZES_AN_OCTAVE = 8
_SMALLEST = 2**16
"""Bytes. Smaller tensors are left to torch: pinning a block is slow, and their waste is little."""
_parents_mappings: list[mmap.mmap] = []
"""A fork never unmaps these. It lacks some, and may have mapped something else at their addresses."""


class _Block:
    """Pages of its own, since CUDA refuses to pin one twice. They are unpinned once no tensor uses them.

    A fork would copy private pinned pages at once, into every worker of a `DataLoader`. So those that the user can
    reach are shared with it, as torch's are, and the others are left out of it.
    """

    def __init__(self, nbytes: int, is_visible: bool) -> None:
        mapping = mmap.mmap(-1, nbytes, access=mmap.ACCESS_WRITE if is_visible else mmap.ACCESS_COPY)
        if not is_visible and hasattr(mmap, "MADV_DONTFORK"):
            mapping.madvise(mmap.MADV_DONTFORK)
        self.data = np.frombuffer(mapping, np.uint8)
        self.address: int = self.data.ctypes.data
        self.copies: list[Any] = []
        """The events that end the copies to and from it."""
        torch_compat.pin(self.address, nbytes)
        weakref.finalize(self.data, _unpin, mapping, self.address, self.copies, os.getpid()).atexit = False

    def __len__(self) -> int:
        return len(self.data)


def _unpin(mapping: mmap.mmap, address: int, copies: list[Any], process: int) -> None:
    if process != os.getpid():
        _parents_mappings.append(mapping)
        return
    for event in copies:
        event.synchronize()
    torch_compat.unpin(address)


def _laid_out_like(value: Tensor, data: NDArray[np.uint8]) -> Tensor:
    layout = torch.empty_like(value, device="meta")
    return torch.from_numpy(data).view(value.dtype).as_strided(layout.shape, layout.stride())


def pinned_like(value: Tensor) -> Tensor:
    """For a tensor that stays, such as a weight."""
    if value.nbytes < _SMALLEST:
        return torch.empty_like(value, device="cpu", pin_memory=True)
    return _laid_out_like(value, _Block(value.nbytes, is_visible=True).data)


class PinnedPool:
    def __init__(self, holds_state: bool) -> None:
        """Gradients and copies of weights have the same sizes on every call, and the user can reach them.

        Activations are the plan's own, and their sizes may vary, so any block that is large enough will do.
        """
        self.holds_state = holds_state
        self._blocks: dict[int, _Block] = {}
        """By address."""
        self._free: list[_Block] = []
        """The smallest first."""
        self._returned: collections.deque[int] = collections.deque()
        """The addresses of blocks that have just become free. Any thread may add one at any time."""
        self._lock = threading.Lock()

    def empty_like(self, value: Tensor, writer: Any = None) -> Tensor:
        """A tensor that the stream `writer`, or else the host, may fill. Its block is free again once it is gone."""
        if value.nbytes < _SMALLEST:
            return pinned_like(value)
        with self._lock:
            block = self._block_for(value.nbytes)
        while block.copies:
            block.copies.pop().synchronize() if writer is None else writer.wait_event(block.copies.pop())
        lease = block.data[: value.nbytes]
        weakref.finalize(lease, self._returned.append, block.address).atexit = False
        return _laid_out_like(value, lease)

    def note_copy(self, value: Tensor, done: Any) -> bool:
        """Returns whether the pool owns `value`, which a copy uses until the event `done`."""
        block = self._blocks.get(value.untyped_storage().data_ptr())
        if block is not None:
            # The host has waited for the earlier copies of a gradient, which it may keep for many calls.
            block.copies[:] = [*(each for each in block.copies if not (self.holds_state and each.query())), done]
        return block is not None

    def _block_for(self, nbytes: int) -> _Block:
        while self._returned:
            bisect.insort(self._free, self._blocks[self._returned.pop()], key=len)
        place = bisect.bisect_left(self._free, nbytes, key=len)
        if place < len(self._free) and (len(self._free[place]) == nbytes or not self.holds_state):
            return self._free.pop(place)
        if not self.holds_state:
            if self._free:  # Or growing shapes would leave ever more blocks behind.
                del self._blocks[self._free.pop().address]
            nbytes += -nbytes % (2 ** nbytes.bit_length() // (2 * _SIZES_AN_OCTAVE))
        block = _Block(nbytes, is_visible=self.holds_state)
        self._blocks[block.address] = block
        return block


class PinnedPools:
    def __init__(self) -> None:
        self.state, self.activations = PinnedPool(holds_state=True), PinnedPool(holds_state=False)
