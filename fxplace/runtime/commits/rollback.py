"""What one call remembers while it looks for the plan that follows its path."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

import torch

from fxplace.codegen.rng import new_seed

Swap = Callable[[], None]
"""Exchanges some state with its other version. Calling it again exchanges them back."""


class Miss:
    """The outcome of a run that met a branch going another way."""


class Rollback:
    """A miss drops the work since the last commit.

    The other path may need values from before that commit which this plan did not keep. So the commits made so far
    are taken back, and the other plan computes those values again. On reaching each of those commits it puts the
    recorded state back in place, and no optimizer runs twice.
    """

    def __init__(self) -> None:
        self.known: list[Any] = []
        """The outcomes of the conditions met so far."""
        self.missed_branch: str | None = None
        self.microbatches: int | None = None
        """The count that the other path must share, for its random draws to be the same."""
        self.sampled: dict[Any, Any] = {}
        self.on_failure: list[Callable[[], None]] = []
        self._journal: list[list[Swap]] = []
        self._applied = 0
        self._seed: int | None = None
        self._generator_states: list[tuple[Callable[[Any], None], Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if kind is not None:
            while self.redo():
                pass
            for mend in self.on_failure:
                mend()

    def seed(self, drawn_ahead: int = 0) -> int:
        self._seed = self._seed or drawn_ahead or new_seed() + 1
        return self._seed

    def keep_generators(self, device: torch.device) -> None:
        """For plans that draw from torch's own generator: the other path starts from the same state."""
        self.rewind_generators()
        self._generator_states = [(torch.set_rng_state, torch.get_rng_state())]
        if device.type != "cpu":
            module = torch.get_device_module(device)
            self._generator_states.append(
                (lambda state: module.set_rng_state(state, device), module.get_rng_state(device))
            )

    def rewind_generators(self) -> None:
        for put, state in self._generator_states:
            put(state)

    def record(self, swaps: list[Swap]) -> None:
        self._journal.append(swaps)
        self._applied += 1

    def redo(self) -> bool:
        """Put back the next commit that was taken back, if there is one."""
        if self._applied == len(self._journal):
            return False
        with torch.no_grad():
            for swap in self._journal[self._applied]:
                swap()
        self._applied += 1
        return True

    def miss(self, known: list[Any], branch: str) -> Miss:
        self.known, self.missed_branch = known, branch
        with torch.no_grad():
            while self._applied:
                self._applied -= 1
                for swap in reversed(self._journal[self._applied]):
                    swap()
        return Miss()
