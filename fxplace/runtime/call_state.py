"""What the instructions of one call share."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxplace.codegen.rng import FirstDraws
from fxplace.core.sizes import Extent


@dataclass
class CallState:
    extents: Mapping[int | None, Extent]
    """For each micro-batch, and under None for the whole batch."""
    seed: int
    stored: dict[int, Any]
    stored_rows: dict[int, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    """By key and micro-batch, the values of which this rank gets its own rows."""
    first_draws: dict[int | None, FirstDraws] = field(default_factory=lambda: defaultdict(dict))
    graphs: Any = None
    """The `GraphSet` that it captures or replays."""
    generator_for: Callable[[int | None, int], torch.Generator] | None = None
    """During a capture: for a micro-batch and a random op, a generator that each replay will seed."""

    def forked(self) -> "CallState":
        """One for trying an instruction out. `adopt` takes over what that has added."""
        fork = CallState(self.extents, self.seed, {})
        fork.first_draws.update({microbatch: dict(firsts) for microbatch, firsts in self.first_draws.items()})
        return fork

    def adopt(self, fork: "CallState") -> None:
        self.stored.update(fork.stored)
        for key, parts in fork.stored_rows.items():
            self.stored_rows[key].update(parts)
        for microbatch, firsts in fork.first_draws.items():
            self.first_draws[microbatch].update(firsts)

    def results(self) -> list[Any]:
        return [*self.stored.values(), *(each for parts in self.stored_rows.values() for each in parts.values())]

    def mapped(self, function: Callable[[Any], Any]) -> "CallState":
        rows = {key: {at: function(each) for at, each in parts.items()} for key, parts in self.stored_rows.items()}
        stored = {key: function(each) for key, each in self.stored.items()}
        return CallState(self.extents, self.seed, stored, rows, self.first_draws)


Operation = Callable[[list[Any], CallState], Sequence[Any]]
