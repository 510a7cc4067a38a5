"""A cap on what CUDA's caching allocator reserves.

Left alone, it reserves a new block whenever no cached one fits. Under a cap, it first gives its idle blocks back.
"""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def reserving_at_most(device: torch.device, nbytes: float) -> Iterator[None]:
    """A lower cap of the user's own stands."""
    share = nbytes / torch.cuda.get_device_properties(device).total_memory
    with contextlib.ExitStack() as stack:
        if share < (before := torch.cuda.get_per_process_memory_fraction(device)):
            stack.callback(torch.cuda.set_per_process_memory_fraction, before, device)
            torch.cuda.set_per_process_memory_fraction(share, device)
        yield
