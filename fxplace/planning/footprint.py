"""What a parameter costs its home, beyond the graph: its gradient, its optimizer state, and the update itself."""

from dataclasses import dataclass

from fxplace.planning.costs import KINDS, Work, no_work
from fxplace.planning.workload import Part, Weight


@dataclass(frozen=True)
class Footprint:
    nbytes: int
    grad: int = 0
    """The gradient that is still there when the next call starts."""
    state: int = 0
    """Optimizer state, whether or not it exists yet."""
    is_trained: bool = False
    is_updated_alone: bool = False
    update_passes: float = 0.0
    """How often the update reads or writes that many bytes."""
    update_calls: float = 0.0
    scratch_alone: int = 0
    """The optimizer's temporaries, if it takes one parameter at a time."""
    scratch_together: int = 0
    """The same, if it takes all at once."""

    @property
    def resident(self) -> int:
        return self.nbytes + self.grad + self.state

    @property
    def update(self) -> Work:
        work = no_work()
        work[0, KINDS.index("calls")] = self.update_calls
        work[0, KINDS.index("bytes")] = self.update_passes * self.nbytes
        return work

    def as_weight(self, first_use: Part, home: str | None) -> Weight:
        new_grad = self.nbytes if self.is_trained else 0
        resident = self.resident + new_grad
        return Weight(self.nbytes, resident, first_use, home, self.is_trained, self.update, self.is_updated_alone)
