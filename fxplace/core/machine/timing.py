"""Timing a piece of work on a device."""

import contextlib
import time
from collections.abc import Callable, Iterator

import torch

from fxplace.core.machine.streams import synchronize


def seconds_for(work: Callable[[], object], *devices: torch.device, repeats: int = 5) -> float:
    """The median of a few runs, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        for device in devices:
            synchronize(device)
        times.append(time.perf_counter() - start)
    return sorted(times[1:])[(repeats - 1) // 2]


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
