"""Lets a backward pass through a flush. The ops behind it go on the tape again, for the gradient's sake alone."""

import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from fxplace.capture.calls.forms import Mark
from fxplace.capture.calls.outcomes import tensors_in_result
from fxplace.capture.recording.placeholders import Placeholder
from fxplace.capture.recording.tape import Ref, Tape
from fxplace.core import torch_compat

if TYPE_CHECKING:
    from fxplace.capture.recording.recorder import Recorder


@dataclass
class _Earlier:
    number: int
    before: dict[Ref, Tensor]
    """The inputs that it has written to, as they were."""
    versions: dict[Ref, int] = field(default_factory=dict)


class Cuts:
    """A tensor whose history is not yet spent stays a placeholder, with its value beside it."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self._earlier: dict[Tape, _Earlier] = {}
        self._leaves: dict[tuple[Tape, Ref], tuple[Tape, Ref]] = {}
        """Each stands for a tensor of an earlier tape."""
        self._updated: dict[int, tuple[int, int]] = {}
        """By a parameter's `id`: the number of the tape, and the position, of its last update."""

    def prepare(self, tape: Tape, alive: list[Any]) -> list[Ref]:
        """Call before a flush. Returns the tensors whose values must be kept."""
        self._note_updates(tape)
        refs = [each._ref for each in alive if not tape.layouts[each._ref].is_leaf and each._ref not in tape.spent]
        cone = [tape.ops[position] for position in tape.cone(refs)]
        written = (op.first for op in cone if op.mark is Mark.INPUT and op.first in tape.writes)
        tensors = {ref: tape.inputs[ref].tensor for ref in written}
        before = {ref: each.clone() for ref, each in tensors.items() if not isinstance(each, nn.Parameter)}
        self._earlier[tape] = _Earlier(len(self._earlier), before)
        return refs + [ref for op in cone if op.draw is not None and not op.outcome.edges for ref in op.results]

    def _note_updates(self, tape: Tape) -> None:
        for position, op in enumerate(tape.ops):
            for ref in op.operands if op.mark is Mark.UPDATE else op.written:
                if (found := tape.input_behind(ref)) is not None:
                    self._updated[id(found.tensor)] = len(self._earlier), position

    @property
    def tapes(self) -> list[Tape]:
        """Those that have been flushed."""
        return list(self._earlier)

    def note_versions(self) -> None:
        for tape, earlier in self._earlier.items():
            if not earlier.versions:
                earlier.versions = {ref: torch_compat.version_of(each.tensor) for ref, each in tape.inputs.items()}

    def carry_over(self, placeholder: Any) -> bool:
        old, ref, recorder = placeholder._tape, placeholder._ref, self._recorder
        if old not in self._earlier or ref not in old.delivered:
            return False
        with torch.enable_grad():
            leaf = recorder.record(Tensor.detach, (recorder.own(old.delivered[ref]),))
            recorder.record(Tensor.requires_grad_, (leaf,))
            fresh = recorder.record(Tensor.clone, (leaf,))
        self._leaves[recorder.tape, leaf._ref] = old, ref
        placeholder._tape, placeholder._ref = recorder.tape, fresh._ref
        recorder.tape.placeholders.append(weakref.ref(placeholder))
        return True

    def value_of(self, tensor: Any) -> Tensor:
        """For an address or a value, which needs no history."""
        is_cut = type(tensor) is Placeholder and tensor._tape in self._earlier and tensor._ref in tensor._tape.delivered
        return tensor._tape.delivered[tensor._ref] if is_cut else tensor  # type: ignore[no-any-return]

    def finish(self) -> None:
        for tape in self._earlier:
            for each in tape.alive():
                if each._ref in tape.delivered and tape.resolve:
                    tape.resolve(each)

    def reached(self, leaves: list[Ref]) -> list[Ref]:
        return [ref for ref in leaves if (self._recorder.tape, ref) in self._leaves] if self._leaves else []

    def revive(self, leaves: list[Ref]) -> list[Tensor]:
        """For each, a placeholder with its whole history."""
        origins = [self._leaves[self._recorder.tape, ref] for ref in leaves]
        self._note_updates(self._recorder.tape)
        values = {
            old: self._record_again(old, [ref for tape, ref in origins if tape is old])
            for old in dict.fromkeys(tape for tape, _ in origins)
        }
        return [values[old][ref] for old, ref in origins]

    def _record_again(self, old: Tape, refs: list[Ref]) -> dict[Ref, Any]:
        recorder, earlier, values = self._recorder, self._earlier[old], dict[Ref, Any]()
        hooked = {op.operands[0] for op in old.ops if op.mark is Mark.HOOK}
        for position in old.cone(refs):
            op = old.ops[position]
            if op.mark is Mark.INPUT:
                values[op.first] = earlier.before.get(op.first, old.inputs[op.first].tensor)
            elif op.draw is not None and op.first in old.delivered and not op.outcome.edges and not op.written:
                values.update((ref, old.delivered[ref]) for ref in op.results)
            elif op.mark or op.draw is not None or not hooked.isdisjoint(op.results):
                self._refuse(old, position, "a random op, a hook or a custom function")
            else:
                self._require_unchanged(old, position)
                numbers = [old.numbers[index] for index in old.numbers_of(position)]
                args, kwargs = op.outcome.form.filled([values[ref] for ref in op.operands], numbers)
                with recorder, op.outcome.form.ambient.applied(recorder.device):
                    values.update(
                        zip(op.results, tensors_in_result(op.outcome.form.function(*args, **kwargs)), strict=False)
                    )
            for ref in (each for each in op.results if (old, each) in self._leaves):
                recorder.record(Tensor.requires_grad_, (values[ref],))
                self._leaves[recorder.tape, values[ref]._ref] = self._leaves[old, ref]
        return values

    def _require_unchanged(self, old: Tape, position: int) -> None:
        earlier = self._earlier[old]
        for ref in {
            old.storages[each] for each in old.ops[position].operands
        } & old.inputs.keys() - earlier.before.keys():
            tensor = old.inputs[ref].tensor
            is_updated = self._updated.get(id(tensor), (-1, 0)) >= (earlier.number, position)
            if is_updated or torch_compat.version_of(tensor) != earlier.versions[ref]:
                self._refuse(old, position, "an op whose input has since been changed")

    def _refuse(self, old: Tape, position: int, what: str) -> NoReturn:
        self._recorder.refuse(
            f"this backward passes through {what}, at {old.ops[position].path.site.line}, and the step had to commit "
            f"in between, at {old.flushed_at}",
            "Move that line after the backward.",
        )
        raise AssertionError
