"""Ends a tape: has it run, and turns the placeholders that Python still holds into real tensors."""

import gc
from collections import Counter
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fxplace.capture.calls.forms import Mark
from fxplace.capture.calls.outcomes import tensors_in_result
from fxplace.capture.questions.evaluator import Evaluator
from fxplace.capture.recording.placeholders import become, running
from fxplace.capture.recording.tape import Ref, Tape
from fxplace.core import torch_compat
from fxplace.core.machine import signals
from fxplace.errors import CaptureError, MemoryBudgetError

if TYPE_CHECKING:
    from fxplace.capture.recording.recorder import Recorder

_SMALL = 2**16
"""Elements."""


def flush(recorder: "Recorder", is_last: bool = False) -> None:
    """Before the return, it is for what needs the state as the tape leaves it."""
    if recorder.gradients.is_in_backward:
        recorder.refuse(
            "code in backward needs a tensor's memory, or state that an optimizer has yet to change",
            "Do that after `backward()`, or register the kernel with `torch.library`.",
        )
    tape = recorder.tape
    tape.flushed_at, tape.is_whole_call = "" if is_last else recorder.line(), is_last and not recorder.has_flushed
    if not is_last:
        drop_garbage(recorder)
    grads, sources = recorder.gradients.of_survivors(), recorder.gradients.sources()
    with recorder.paused():
        try:
            recorder.arrays.settle()
            recorder.arrays.require_loans_unwritten()
            recorder.values.close()
            recorder.start_tape()  # The old one's helpers hold placeholders.
            _run(recorder, tape, {} if is_last else sources, is_last)
            recorder.cuts.note_versions()
            recorder.streams.repeat()
            for tensor, grad in grads:
                tensor.grad = grad
            while tape.sparse_terms:
                tape.sparse_terms.pop(0).accumulate()
        except BaseException:
            _leave_unfinished(recorder, tape)
            raise
        finally:
            recorder.updates.release()


def drop_garbage(recorder: "Recorder") -> None:
    """What only a cycle holds is no result. Call while the collector is still paused, so that all of that is young."""
    recorder.gradients.forget_callbacks()
    tape = recorder.tape
    if [each._ref for each in tape.alive()] != tape.path.results:
        gc.collect(0)
        tape.path.results = [each._ref for each in tape.alive()]


def _run(recorder: "Recorder", tape: Tape, grads: dict[Ref, Tensor], is_last: bool) -> None:
    """`grads` has, for each storage that is a gradient, the tensor that has it."""
    alive, runner = tape.alive(), recorder.runner
    historic = [] if is_last else recorder.cuts.prepare(tape, alive)
    sharers, held = Counter(tape.storages[each._ref] for each in alive), {each._ref for each in alive}

    def is_rebuilt(ref: Ref) -> bool:
        """Memory that tensors share before the flush must be shared after it, or a later write would be lost."""
        root = tape.storages[ref]
        is_shared = root in tape.inputs or root in grads or (sharers[root] > 1 and (root in held or not is_last))
        has_plain_views = all(tape.ops[each].mark is None for each in tape.views_to(ref))
        return runner.is_alone and is_shared and has_plain_views and (ref != root or root in grads) and ref != tape.loss

    views = {ref for ref in held if is_rebuilt(ref)}
    roots = {tape.storages[ref] for ref in views}
    outputs = dict.fromkeys([*roots - tape.inputs.keys() - grads.keys(), *historic])
    outputs |= {each._ref: each for each in alive if each._ref not in views}
    if outputs or _changes_state(tape) or tape.is_whole_call:
        with recorder.streams.joined(), running(tape):
            values = _commit(recorder, tape, outputs, is_last)
    else:
        values = {}
        for tensor in tape.dropped.values():
            tensor.grad = None
    recorder.has_flushed = True
    with signals.held():
        values |= {root: tape.inputs[root].tensor for root in roots & tape.inputs.keys()}
        values |= {root: grads[root].grad for root in roots & grads.keys()}
        values |= {ref: view_of(values[tape.storages[ref]], tape, ref) for ref in views if tape.storages[ref] in values}
        tape.delivered = {ref: values[ref] for ref in historic if ref in values}
        for each in alive:
            if each._ref in values and each._ref not in tape.delivered:
                _become(each, values[each._ref])
        tape.resolve = _resolve_late  # Last, since a thread that waits for a value would call it.
    with signals.released():
        runner.delivered()


def _commit(recorder: "Recorder", tape: Tape, outputs: dict[Ref, Any], is_last: bool) -> dict[Ref, Tensor]:
    try:
        return recorder.runner.commit(tape, outputs, is_last)
    except MemoryBudgetError:
        small = {ref: each for ref, each in outputs.items() if tape.layouts[ref].shape.numel() <= _SMALL}
        if is_last or len(small) == len(outputs):
            raise
    return recorder.runner.commit(tape, small, is_last)


def make_blank_real(recorder: "Recorder", tensor: Any) -> None:
    """A tensor that a factory has made, and no op has used, needs no flush."""
    tape = recorder.tape
    if getattr(tensor, "_tape", None) is tape and not tape.layouts[tensor._ref].requires_grad:
        op = tape.ops[position := tape.producers[tensor._ref]]
        is_used = any(tensor._ref in each.operands for each in tape.ops[position:])
        if not (op.operands or op.mark or is_used) and op.draw is None:
            args, kwargs = op.outcome.form.filled((), [tape.numbers[index] for index in tape.numbers_of(position)])
            with recorder.paused():
                become(tensor, op.outcome.form.function(*args, **kwargs).to(tape.layouts[tensor._ref].dtype))


def _changes_state(tape: Tape) -> bool:
    has_marks = any(op.mark in (Mark.BACKWARD, Mark.UPDATE, Mark.SET_GRAD) for op in reversed(tape.ops))
    return has_marks or not tape.writes.keys().isdisjoint(tape.inputs)


def _become(placeholder: Any, value: Tensor) -> None:
    layout = placeholder._tape.layouts[placeholder._ref]
    if value.grad_fn is None:
        value = value.detach().requires_grad_(layout.requires_grad and layout.is_leaf and not _is_view(placeholder))
    become(placeholder, value)


def _is_view(placeholder: Any) -> bool:
    return bool(placeholder._tape.bases[placeholder._ref] != placeholder._ref)


def _resolve_late(placeholder: Any) -> None:
    tape = placeholder._tape
    if placeholder._ref not in tape.delivered:
        raise CaptureError(
            f"{tape.line_of(placeholder._ref)}: the tensor that is made here was still held when the step had to "
            "commit, and there was no room to keep it. Reduce it, or use it, before `optimizer.step()`."
        )
    become(placeholder, tape.delivered[placeholder._ref].detach())


def view_of(root: Tensor, tape: Tape, ref: Ref) -> Tensor:
    """`root` is the first tensor of its storage."""
    value = root.detach()
    for position in tape.views_to(ref):
        op = tape.ops[position]
        if op.mark is None and not op.outcome.writes:
            numbers = [tape.numbers[index] for index in tape.numbers_of(position)]
            others = (tape.layouts[each] for each in op.operands[1:])  # As in `view_as`.
            operands = [value, *(value.new_empty((), dtype=each.dtype).expand(each.shape) for each in others)]
            args, kwargs = op.outcome.form.filled(operands, numbers)
            made = tensors_in_result(op.outcome.form.function(*args, **kwargs))
            value = made[next(index for index, each in enumerate(op.results) if each in _lineage(tape, ref))]
    return value


def _lineage(tape: Tape, ref: Ref) -> set[Ref]:
    return {ref, *(operand for position in tape.views_to(ref) for operand in tape.ops[position].operands)}


def abandon(recorder: "Recorder") -> None:
    """After an error. Each `optimizer.step()` that Python has passed is a commit, and is made now."""
    tape = recorder.tape
    with recorder.paused():
        try:
            if tape.updates and recorder.runner.is_alone and not recorder.runner.is_planning:
                recorder.arrays.settle()
                end = max(position for position, op in enumerate(tape.ops) if op.mark is Mark.UPDATE) + 1
                outputs = {each._ref: each for each in tape.alive() if tape.producers[each._ref] < end}
                small = {ref: each for ref, each in outputs.items() if tape.layouts[ref].shape.numel() <= _SMALL}
                for ref, value in recorder.runner.commit(tape.until(end), small, is_last=False).items():
                    _become(small[ref], value)
                recorder.runner.delivered()
        finally:
            for scaler in recorder.updates.scalers:  # Or it would refuse to unscale in the next call.
                torch_compat.scaler_records(scaler).clear()
            recorder.updates.release()
            _leave_unfinished(recorder, tape)


def _leave_unfinished(recorder: "Recorder", tape: Tape) -> None:
    """Python's effects stand, so the user's objects may hold placeholders. Each is worked out if it is ever used."""
    has_committed = any(each.has_run for each in tape.updates)
    versions = {ref: torch_compat.version_of(each.tensor) for ref, each in tape.inputs.items()}
    evaluator, is_alone = Evaluator(tape, lambda tensor: tensor), recorder.runner.is_alone

    def resolve(placeholder: Any) -> None:
        cone = [tape.ops[position] for position in tape.cone([placeholder._ref])]
        inputs = {op.first: tape.inputs[op.first].tensor for op in cone if op.mark is Mark.INPUT}
        is_stale = any(each.is_meta or torch_compat.version_of(each) != versions[ref] for ref, each in inputs.items())
        needs_weights = any(each.requires_grad for each in inputs.values()) and (has_committed or not is_alone)
        if is_stale or needs_weights or not all(map(evaluator.can_run, cone)):
            raise CaptureError(
                f"{tape.line_of(placeholder._ref)}: the tensor that is made here belongs to a call that failed or was "
                "only planned, and can no longer be computed. Set what holds it anew."
            )
        with torch_compat.plain_autograd():
            become(placeholder, evaluator.value(placeholder._ref).detach())

    tape.resolve = tape.resolve or resolve
