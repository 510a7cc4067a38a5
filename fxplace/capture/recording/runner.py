"""What the recorder needs of the driver."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from fxplace.capture.recording.tape import Question, Ref, Tape


class Runner(Protocol):
    """What compiles and runs the tapes of one call."""

    arguments: dict[int, tuple[str, str]]
    """By a tensor's `id`, the argument that holds it and the way there."""
    is_planning: bool
    is_alone: bool
    """Whether this process holds all of the state, and runs plain calls."""
    is_on_ranks: bool
    may_flush: bool
    has_budget: bool
    has_rows: bool
    batch: Tensor | None
    """With `batch="per_rank"`, a tensor that has the rows. Every plan needs one, even if it reads none."""

    def predicted(self, tape: Tape, question: Question) -> Tensor | None:
        """The value, from a plan that is known to begin as the tape does. Nothing is committed."""

    def answered(self, tape: Tape, question: Question) -> dict[Ref, Tensor] | None:
        """The value and some others, from a plan for the tape as it stands. None if that needs a commit."""

    def gradient(self, tape: Tape, leaf: Ref, changed: int) -> tuple[Tensor, int] | None:
        """As a plan that reached beyond position `changed` has left it, with that plan's count of ops."""

    def commit(self, tape: Tape, outputs: Mapping[Ref, Tensor], is_last: bool) -> dict[Ref, Tensor]:
        """Runs the tape. `outputs` has the placeholders whose values are wanted."""

    def delivered(self) -> None:
        """The placeholders of the last commit have become real."""

    def holds_loss(self, tape: Tape) -> bool:
        """Whether a loss that the step returns is for its caller to differentiate."""

    def rows(self, tensor: Tensor, is_local: bool) -> Tensor:
        """The value of an input, with every rank's rows. With `is_local`, this rank's are repeated to that size."""

    def is_ragged(self, tensor: Tensor) -> bool:
        """Whether its sizes differ between the ranks."""

    def all_gather(self, value: Any) -> list[Any]: ...
