"""Guesses what a call will give a plan, before its Python has got that far. The guess is checked when it has."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence

from torch import Tensor

from fxplace.capture.calls.forms import Number
from fxplace.capture.calls.outcomes import TensorMeta
from fxplace.capture.recording.tape import Ref, Tape
from fxplace.capture.tracing.guards import Given
from fxplace.core.homes import home_of


class Forecast:
    """It takes each argument from the new call, and all else to be as in the last."""

    def __init__(self) -> None:
        self._sources: list[str | Callable[[], Tensor | None]] = []
        self._dropped: list[int] = []
        self._numbers: Sequence[Number] = ()
        self._steady_from = 0
        """The position after the last op whose operands differed between the last two calls."""

    def note(self, tape: Tape, refs: Sequence[Ref], free: Collection[int]) -> None:
        """`free` has the indices of the numbers that the plan takes as they come."""
        inputs = [tape.inputs[ref] for ref in refs]
        pairs = zip(inputs, self._sources, strict=False)
        positions = [each.position for each, source in pairs if callable(source) and source() is not each.tensor]
        last = max(
            (index for index in free if self._numbers and self._numbers[index] != tape.numbers[index]), default=-1
        )
        positions += [at for at, op in enumerate(tape.ops) if op.numbers_end > last][:1] if last >= 0 else []
        self._steady_from = max(positions, default=-1) + 1
        self._sources = [each.argument[1] if each.argument else _reference(each.tensor) for each in inputs]
        self._dropped = [slot for slot, each in enumerate(inputs) if id(each.tensor) in tape.dropped]
        self._numbers = tape.numbers

    def given(
        self, tape: Tape, refs: Sequence[Ref], arguments: Mapping[str, Tensor], layouts: Sequence[TensorMeta]
    ) -> Given | None:
        """`tape` has the start of the call. `layouts` are those that the plan was traced with."""
        if len(tape.ops) < self._steady_from or len(refs) != len(self._sources):
            return None
        tensors, found = [], []
        for ref, source, traced in zip(refs, self._sources, layouts, strict=True):
            known = tape.inputs.get(ref)
            tensor = known.tensor if known else source() if callable(source) else arguments.get(source)
            if (
                tensor is None
                or (layout := known.layout if known else TensorMeta.of(tensor))[2:] != traced[2:]
                or len(layout.shape) != len(traced.shape)
            ):
                return None
            tensors.append(tensor)
            found.append(layout)
        if len(set(map(id, tensors))) < len(tensors):
            return None
        numbers = [*tape.numbers, *self._numbers[len(tape.numbers) :]]
        return Given(tensors, found, numbers, {id(tensors[slot]) for slot in self._dropped})


def _reference(tensor: Tensor) -> Callable[[], Tensor | None]:
    """A weak reference would stop `Module.to` from swapping a weight, and the step keeps those alive anyway."""
    return (lambda: tensor) if home_of(tensor) else weakref.ref(tensor)
