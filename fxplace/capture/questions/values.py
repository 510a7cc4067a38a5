"""Chooses the cheapest true answer to a question about a tensor's value.

One about the batch is worked out op by op. One that depends on weights goes to a plan, which does not commit. One that
depends on an update flushes the tape.
"""

import enum
import math
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fxplace.capture.calls.forms import Mark
from fxplace.capture.questions.evaluator import Evaluator
from fxplace.capture.recording.placeholders import Placeholder
from fxplace.capture.recording.tape import Op, Question, Ref
from fxplace.core import containers
from fxplace.core.homes import home_of

if TYPE_CHECKING:
    from fxplace.capture.recording.recorder import Recorder

_MOST_BYTES_ON_THE_HOST = 2**30
"""Beyond this, weights that have yet to move to their GPUs are sooner compiled for than computed with."""


class Needs(enum.IntFlag):
    WEIGHTS = enum.auto()
    RAGGED_ROWS = enum.auto()
    COMMIT = enum.auto()


class Answers:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder, self._runner, self._tape = recorder, recorder.runner, recorder.tape
        self._evaluator = Evaluator(self._tape, self._whole)
        self._evaluator.agree = lambda drawn: drawn if self._runner.is_alone else self._runner.all_gather(drawn)[0]
        self._evaluator.last_write = self._last_write
        self._needs: dict[Ref, int] = defaultdict(int)
        """By storage."""
        self._grads: set[Ref] = set()
        """The storages that are some tensor's gradient, and that a backward may add to."""
        self._grads_changed = -1
        self._scanned = self._fixed = 0
        self._has_updated = False

    def close(self) -> None:
        """The evaluator refers to this object, and its values should not wait for the cycle collector."""
        del self._evaluator

    def of(self, tensor: Any) -> Tensor:
        """The caller must not write to it."""
        recorder, tape = self._recorder, self._tape
        tensor, tape.has_asked = recorder.cuts.value_of(tensor), True
        is_state_elsewhere = not self._runner.is_alone and self._may_be_elsewhere(tensor)
        if not (type(tensor) is Placeholder or tensor.is_meta or is_state_elsewhere or recorder.is_pending(tensor)):
            with recorder.paused():
                return tensor.detach()  # type: ignore[no-any-return]
        ref = recorder.ref_of(tensor)
        if recorder.tape is not tape:
            return recorder.values.of(tensor)
        with recorder.paused():
            value = self._answer(ref)
        if value is None:
            recorder.flush()
            return recorder.values.of(tensor)
        if not self._runner.is_planning:
            for position, drawn in list(self._evaluator.drawn.items())[self._fixed :]:
                recorder.mark(Mark.FIX_DRAW, position, [recorder.ref_of(recorder.own(each)) for each in drawn])
            self._fixed = len(self._evaluator.drawn)
        return value

    def _may_be_elsewhere(self, tensor: Tensor) -> bool:
        is_state = isinstance(tensor, torch.nn.Parameter) or home_of(tensor) is not None
        return is_state or self._recorder.gradients.is_old_grad(tensor)

    def copies_in(self, value: Any) -> Any:
        """With a real copy in place of each placeholder."""

        def copy(tensor: Tensor) -> Tensor:
            if type(tensor) is not Placeholder:
                return tensor
            with self._recorder.mode_off():
                found = self._recorder.values.of(tensor)
            with self._recorder.paused():
                return self._recorder.own(found.clone())

        return containers.map_tensors(copy, value)

    def may_change(self, tensor: Tensor) -> bool:
        """Whether the tape may write to a real tensor that it does not name."""
        tape = self._tape
        written = [tape.inputs[ref].tensor for ref in tape.writes.keys() & tape.inputs.keys()]
        others = [each for each in written if each is not tensor] + self._recorder.gradients.changing()
        if tensor.layout is not torch.strided or not (others or tape.updates):
            return False
        storage = tensor.untyped_storage()
        return self._recorder.updates.may_change(storage) or any(each.untyped_storage() is storage for each in others)

    def _whole(self, tensor: Tensor) -> Tensor:
        value = self._runner.rows(tensor, is_local=False)
        return (
            torch.ones((), dtype=value.dtype).expand(value.shape)
            if value.is_meta and self._runner.is_planning
            else value
        )

    def _answer(self, ref: Ref) -> Tensor | None:
        """None if the tape must be flushed first."""
        self._scan()
        tape, needs = self._tape, self._needs_of(ref)
        if needs & Needs.COMMIT and not self._runner.is_planning:
            return None
        if needs == Needs.RAGGED_ROWS and (verdict := self._verdict_of_all_ranks(ref)) is not None:
            return verdict
        if needs and self._recorder.gradients.is_holding:
            self._recorder.refuse(
                "the backward of the returned loss keeps or shows a gradient, whose scale is not yet known",
                "Call `backward()` inside the step.",
            )
        question = Question(len(tape.ops), ref)
        is_input = ref in tape.inputs and ref not in tape.writes and self._runner.is_alone
        if needs and not is_input:
            tape.questions.append(question)
            self._consult_plans(question)
        cone = [tape.ops[position] for position in self._evaluator.cone(ref)]
        inputs = [tape.inputs[op.first].tensor for op in cone if op.mark is Mark.INPUT and not tape.is_weight(op.first)]
        if not self._runner.is_planning and any(map(self.may_change, inputs)):
            return None
        if needs and not is_input and not self._can_evaluate(cone) and not self._ask_for_plan(question):
            return None
        return self._evaluator.value(ref, {*(each._ref for each in tape.alive()), *tape.inputs})

    def _consult_plans(self, question: Question) -> None:
        """Takes what plans that have run already, or would have to anyway, can tell."""
        tape, known, runner = self._tape, self._evaluator.known, self._runner
        if runner.is_planning:
            return
        if (value := runner.predicted(tape, question)) is not None:
            known[question.ref] = value, question.position
            return
        for op in map(tape.ops.__getitem__, self._evaluator.cone(question.ref)):
            if op.mark is Mark.GET_GRAD and (found := runner.gradient(tape, op.operands[0], self._grads_changed)):
                known[op.first] = found

    def _can_evaluate(self, cone: list[Op]) -> bool:
        tape, runner = self._tape, self._runner
        if not all(self._evaluator.can_run(op) and not self._is_like_dropout(op) for op in cone):
            return False
        inputs = [op.first for op in cone if op.mark is Mark.INPUT]
        if any(
            self._needs[ref] & Needs.RAGGED_ROWS or ref in self._grads
            for op in cone
            for ref in op.results
            if op.mark or ref in self._grads
        ):
            return False
        weights = [tape.inputs[ref].tensor for ref in inputs if self._needs[ref]]
        is_waiting = tape.device.type != "cpu" or runner.is_planning
        on_host = sum(each.nbytes for each in weights if each.is_cpu) * is_waiting
        is_free = runner.is_alone and (runner.is_planning or not runner.has_budget)
        return not weights or (
            is_free and on_host < _MOST_BYTES_ON_THE_HOST and not any(each.is_meta for each in weights)
        )

    def _is_like_dropout(self, op: Op) -> bool:
        """Its result is too large to become an input of the plan, or has a history."""
        results = op.outcome.results if op.draw is not None and not self._runner.is_planning else ()
        return any(each.layout.dtype.is_floating_point for each in results) and any(map(self._needs_of, op.operands))

    def _ask_for_plan(self, question: Question) -> bool:
        tape, known = self._tape, self._evaluator.known
        if self._runner.is_planning:  # It only has to choose a path, so ones stand in for what the weights would give.
            for position in tape.cone([question.ref]):
                for ref in tape.ops[position].results:
                    layout = tape.layouts[ref]
                    if self._needs_of(ref) and (layout.dtype.is_floating_point or ref in tape.inputs):
                        known[ref] = torch.ones((), dtype=layout.dtype).expand(layout.shape), math.inf  # type: ignore[assignment]
            return True
        known.clear()
        values = self._runner.answered(tape, question)
        known.update((ref, (value, question.position)) for ref, value in (values or {}).items())
        return values is not None

    def _verdict_of_all_ranks(self, ref: Ref) -> Tensor | None:
        """Rows of different lengths cannot be joined, but `all` and `any` can be asked of each rank's."""
        tape, runner, op = self._tape, self._runner, self._tape.ops[self._tape.producers[ref]]
        combine = {"all": all, "any": any}.get(op.outcome.form.name)
        if op.outcome.form.name in ("eq", "__eq__") and len(op.operands) == 1:  # transformers' way to write `all`.
            total = tape.ops[tape.producers[op.operands[0]]]
            counted = tape.layouts[total.operands[0]] if total.outcome.form.name == "sum" else None
            if counted and counted.dtype is torch.bool and tape.numbers[op.numbers_end - 1] == counted.shape.numel():
                combine = all
        if combine is None or tape.layouts[ref].shape:
            return None
        own = Evaluator(tape, lambda tensor: runner.rows(tensor, is_local=True))
        verdicts = runner.all_gather(bool(own.value(ref)) if runner.has_rows else None)
        return torch.tensor(combine(each for each in verdicts if each is not None))

    def _last_write(self, storage: Ref) -> int:
        return self._grads_changed if storage in self._grads else self._tape.writes.get(storage, (-1,))[-1]

    def _needs_of(self, ref: Ref) -> int:
        tape = self._tape
        storage, found = tape.storages[ref], tape.input_behind(ref)
        is_updated = self._has_updated and (
            storage in self._grads
            or (found is not None and self._recorder.updates.may_change(found.tensor.untyped_storage()))
        )
        return self._needs[storage] | Needs.COMMIT * is_updated

    def _scan(self) -> None:
        """Passes on what each new op needs to the memory that it makes or writes."""
        tape = self._tape
        for position, op in enumerate(tape.ops[self._scanned :], self._scanned):
            mark, needs = op.mark, 0
            for ref in op.operands:
                needs |= self._needs_of(ref)
            if mark is Mark.INPUT:
                tensor = tape.inputs[op.first].tensor
                is_weight = tape.is_weight(op.first) or (
                    not self._runner.is_alone and bool(op.path.variable and op.path.variable.owner)
                )
                needs = Needs.WEIGHTS * is_weight | Needs.RAGGED_ROWS * self._runner.is_ragged(tensor)
            elif mark in (Mark.GET_GRAD, Mark.CALLBACK, Mark.END):
                needs |= Needs.WEIGHTS | Needs.COMMIT * self._has_updated
            self._has_updated |= mark is Mark.UPDATE
            gradient = op.results if mark is Mark.GET_GRAD else op.operands[1:] if mark is Mark.SET_GRAD else ()
            self._grads.update(tape.storages[ref] for ref in gradient)
            written = [tape.storages[ref] for ref in op.written]
            if mark in (Mark.END, Mark.SET_GRAD, Mark.CALLBACK) or not self._grads.isdisjoint(written):
                self._grads_changed = position
            for storage in (*written, *(tape.storages[ref] for ref in (*op.results, *gradient))):
                self._needs[storage] |= (needs | Needs.WEIGHTS * (storage in self._grads)) & ~(
                    Needs.COMMIT * (storage in tape.inputs)
                )
        self._scanned = len(tape.ops)
