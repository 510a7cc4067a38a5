"""Holds CUDA's caching allocator to the user's budget while a plan's tasks run."""

import contextlib
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping

import torch

from fxplace.config.devices import device_of
from fxplace.core.machine.allocator import reserving_at_most


class AllocatorCap:
    def __init__(self, budgets: Mapping[str, int]) -> None:
        self._budgets = {name: nbytes for name, nbytes in budgets.items() if device_of(name).type == "cuda"}

    @contextlib.contextmanager
    def applied(self, resident: Mapping[str, float]) -> Iterator[None]:
        """`resident` is what the plan counts on each of this process's devices. Other tensors come on top."""
        with contextlib.ExitStack() as stack:
            for name in self._budgets.keys() & resident.keys():
                device = device_of(name).torch
                others = max(0.0, torch.cuda.memory_allocated(device) - resident[name])
                stack.enter_context(reserving_at_most(device, self._budgets[name] + others))
            yield

    def lift(self) -> bool:
        """After running out of memory: whether there was a cap, without which another try may succeed."""
        if not self._budgets:
            return False
        warnings.warn(
            "fxplace: the plan's tensors fit `memory`, but with the kernels' workspaces and the allocator's "
            f"fragmentation they do not, so the step will reserve more on {', '.join(self._budgets)}. To bound that, "
            "give a smaller budget, or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
            stacklevel=2,
        )
        self._budgets = {}
        return True


class CapLifted(Exception):
    """The call ran out of memory under the cap, before any commit. It should start again."""


def restarting_without_cap(start: Callable[[], Generator[bool, None, None]]) -> Generator[bool, None, None]:
    """`start` begins a plan, as `Executable.run` does. A step's cap is lifted once, so one more try is enough."""

    def segments(first: Generator[bool, None, None]) -> Generator[bool, None, None]:
        with contextlib.suppress(CapLifted):
            return (yield from first)
        yield from start()

    return segments(start())
