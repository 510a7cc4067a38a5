"""All that a trace is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fxplace.capture.graph.naming import Names
from fxplace.capture.recording.tape import Question, Ref, Tape
from fxplace.capture.tracing.guards import Given
from fxplace.capture.tracing.recordings import Recording
from fxplace.capture.tracing.varying_sizes import ShapeHistory
from fxplace.core.machine.trace_target import TraceTarget


@dataclass(frozen=True)
class Request:
    """A field that is added here must go into `fingerprint` too."""

    tape: Tape
    refs: Sequence[Ref]
    """The tape's inputs, in the order of the slots."""
    given: Given
    outputs: Mapping[Ref, Ref | None]
    """For a new buffer, the input whose place it has taken."""
    questions: Sequence[Question]
    recordings: Sequence[Recording]
    """The last is this one's, or another rank's."""
    target: TraceTarget
    names: Names
    definition: str
    shapes: ShapeHistory | None
    """Decides which sizes are symbols. None fixes them all."""
    takes_ints_as_sizes: bool = True
