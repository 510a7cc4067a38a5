"""Works out one tensor of a tape op by op, without grad, and leaves the user's tensors as they are."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from fxplace.capture.calls import portable
from fxplace.capture.calls.forms import Mark
from fxplace.capture.calls.outcomes import TensorMeta, tensors_in_result
from fxplace.capture.recording.tape import Op, Ref, Tape

_HOST = torch.device("cpu")


class Evaluator:
    """Each op runs where its weight is, so a question about a batch on the host never waits for a GPU."""

    def __init__(self, tape: Tape, read: Callable[[Tensor], Tensor]) -> None:
        """`read` gives the value of an input."""
        self._tape, self._read = tape, read
        self.known: dict[Ref, tuple[Tensor, int]] = {}
        """Each value, with the count of ops at which it was had."""
        self.drawn: dict[int, list[Tensor]] = {}
        """By position, what the random ops have given."""
        self.agree: Callable[[list[Tensor]], list[Tensor]] = lambda drawn: drawn
        self.last_write: Callable[[Ref], int] = lambda storage: tape.writes.get(storage, (-1,))[-1]

    def is_known(self, ref: Ref, reader: int) -> bool:
        return ref in self.known and self.last_write(self._tape.storages[ref]) < min(self.known[ref][1], reader)

    def can_run(self, op: Op) -> bool:
        return op.mark in (None, Mark.INPUT, Mark.ALIAS, Mark.ATTACH)

    def cone(self, ref: Ref) -> list[int]:
        return self._tape.cone([ref], self.is_known)

    def value(self, ref: Ref, wanted: Collection[Ref] = ()) -> Tensor:
        """Those of `wanted` that it meets on the way are kept for later questions."""
        tape, values, positions = self._tape, dict[Ref, Tensor](), self.cone(ref)
        last_use = {each: position for position in positions for each in tape.ops[position].operands}
        for position in positions:
            op = tape.ops[position]
            operands = [self.known[each][0] if self.is_known(each, position) else values[each] for each in op.operands]
            values.update(zip(op.results, self._run(position, operands), strict=True))
            for each in (*op.operands, *op.results):
                if last_use.get(each, position) == position and each != ref and each not in wanted:
                    values.pop(each, None)
        done = set(positions)
        self.known = {each: value for each, value in self.known.items() if each in wanted or each == ref}
        for each, value in values.items():
            if done.issuperset(tape.writes.get(tape.storages[each], ())):
                self.known[each] = value, len(tape.ops)
        return self.known[ref][0]

    def _run(self, position: int, operands: list[Tensor]) -> list[Tensor]:
        tape, op = self._tape, self._tape.ops[position]
        if op.mark is Mark.INPUT:
            value = self._read(tape.inputs[op.first].tensor).detach()
            return [value.clone() if op.first in tape.writes else _laid_out(value, tape.inputs[op.first].layout)]
        if op.mark:
            return [operands[result.shares or 0] for result in op.outcome.results]
        if op.draw is None:
            return self._call(position, operands)
        if position not in self.drawn:
            self.drawn[position] = self.agree([each.clone() for each in self._call(position, operands)])
        pairs = zip(op.outcome.results, self.drawn[position], strict=True)
        return [
            each.clone() if result.shares is None else operands[result.shares].copy_(each) for result, each in pairs
        ]

    def _call(self, position: int, operands: list[Tensor]) -> list[Tensor]:
        tape, op = self._tape, self._tape.ops[position]
        outcome, form = op.outcome, op.outcome.form
        shared = [*outcome.writes, *(each.shares for each in outcome.results if each.shares is not None)]
        weights = [each for each, ref in zip(operands, op.operands, strict=True) if tape.is_weight(ref)]
        leading = [operands[index] for index in shared] or weights or [each for each in operands if not each.is_cpu]
        device = max(leading, key=Tensor.numel).device if leading else _HOST
        # A new alias, since the op may change a shape or a flag in place.
        moved = [each.detach().to(device) for each in operands]
        args, kwargs = form.filled(moved, [tape.numbers[index] for index in tape.numbers_of(position)])
        with form.ambient._replace(has_grad=False).applied(device):
            results = tensors_in_result(portable.call(form.function, args, kwargs, device))
        pairs = zip(results, outcome.results, strict=True)
        return [_laid_out(each, result.layout) if result.shares is None else each for each, result in pairs]


def _laid_out(value: Tensor, layout: TensorMeta) -> Tensor:
    """Another device's kernel may choose other strides, or under autocast another dtype, than later ops rely on."""
    if value.shape != layout.shape or 0 in layout.strides or (value.stride(), value.dtype) == layout[1:3]:
        return value
    return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=value.device).copy_(value)
