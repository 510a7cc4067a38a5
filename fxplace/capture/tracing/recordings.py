"""What the numbers and sizes of a step have been at each capture."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fxplace.capture.calls.forms import Mark
from fxplace.capture.recording.tape import Ref, Tape

_MOST_KEPT = 16


class Recording(NamedTuple):
    """In the terms of one tape."""

    numbers: Sequence[Any]
    """None for one that the recorded call did not have."""
    shapes: Mapping[Ref, tuple[int, ...]]
    """Of the tensors whose sizes Python may have read."""
    has_same_path: bool = True

    @classmethod
    def of(cls, tape: Tape) -> "Recording":
        refs = (*tape.measured, *(ref for ref in tape.inputs if not tape.is_weight(ref) or tape.inputs[ref].argument))
        return cls(list(tape.numbers), {ref: tuple(tape.layouts[ref].shape) for ref in refs})


class _Kept(NamedTuple):
    digest: int
    numbers: dict[object, Any]
    shapes: dict[object, tuple[int, ...]]


class Recordings:
    """They are kept by line and module, so a new path has the formulas of the lines that it shares with others."""

    def __init__(self, kept: Sequence[_Kept] = ()) -> None:
        self._kept = list(kept)

    def copy(self) -> "Recordings":
        return Recordings(self._kept)

    def add(self, tape: Tape, new: Sequence[Recording]) -> list[Recording]:
        """Returns all, in the terms of `tape`."""
        number_keys, ref_keys, counts = list[object](), dict[Ref, object](), Counter[object]()
        for position, op in enumerate(tape.ops):
            form, (modules, source, _), variable = op.outcome.form, op.path.site, op.path.variable
            place = variable.name if variable else (source, id(modules[0]) if modules else 0, form.name, form.keywords)
            counts[place] += 1
            shown = None if isinstance(form.function, Mark) else form.arguments
            number_keys += [(place, counts[place], shown, at) for at, _ in enumerate(tape.numbers_of(position))]
            ref_keys.update((ref, (place, counts[place], at)) for at, ref in enumerate(op.results))
        del self._kept[:-_MOST_KEPT]
        for numbers, shapes, _ in new:
            by_key = {ref_keys[ref]: shape for ref, shape in shapes.items()}
            self._kept.append(_Kept(tape.path.digest, dict(zip(number_keys, numbers, strict=True)), by_key))
        return [
            Recording(
                list(map(numbers.get, number_keys)),
                {ref: shapes[key] for ref, key in ref_keys.items() if key in shapes},
                digest == tape.path.digest and all(map(numbers.__contains__, number_keys)),
            )
            for digest, numbers, shapes in self._kept
        ]
