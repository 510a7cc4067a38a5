"""What a delayed update carries from one turn to the next."""

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from fxplace.core.script import Bindings
from fxplace.runtime.delayed.versions import Copies
from fxplace.runtime.executor import Executor

_MISSES_IN_A_ROW = 2
"""After this many, batches stop running ahead until one could have."""


@dataclass
class Flight:
    """A batch on its way."""

    executable: object
    bindings: Bindings
    seed: int
    batch: Copies
    """Of its arguments, since the iterator may refill their tensors for the next batch."""
    executor: Executor | None = None
    """None until it has entered."""
    inputs: dict[str, str] = field(default_factory=dict)
    """For one that is ahead of its turn: what it has read, or would have."""


@dataclass
class Carry:
    before_commit: Callable[[], None]
    delayed: Copies = field(default_factory=dict)
    """The weights from before the last update."""
    current: Flight | None = None
    ahead: Flight | None = None
    is_last: bool = False
    has_committed: bool = False
    until_turn_ends: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    _misses: int = 0
    _has_warned: bool = False

    @property
    def runs_ahead(self) -> bool:
        return self._misses < _MISSES_IN_A_ROW

    def note(self, obstacle: str | None) -> None:
        """`obstacle` is what has kept a batch from running ahead, or has wasted its work."""
        self._misses = self._misses + 1 if obstacle else 0
        if self._misses > _MISSES_IN_A_ROW and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"fxplace: the stream drains after each batch, because {obstacle}. The update is still delayed, for "
                "no gain. Use `staleness=0`, or pass what changes with each batch.",
                stacklevel=2,
            )

    def delayed_on(self, weights: list[Tensor]) -> Copies:
        """`gather` may have moved the weights since."""
        return {each: self.delayed[each].to(each.device) for each in weights if each in self.delayed}
