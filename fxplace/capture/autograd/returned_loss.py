"""Records the backward of a loss that the step returns, which its caller is yet to ask for."""

from typing import TYPE_CHECKING, Any

from fxplace.capture.calls.forms import Mark
from fxplace.capture.recording.placeholders import Placeholder
from fxplace.core import containers
from fxplace.core.loss import loss_in

if TYPE_CHECKING:
    from fxplace.capture.recording.recorder import Recorder


def hold_loss(recorder: "Recorder", result: object) -> None:
    """Call with the recorder's mode on. What a backward inside the step has passed through is returned detached."""
    tape, runner = recorder.tape, recorder.runner
    members: list[Any] = [each for _, each in containers.tensors_in(result, "") if type(each) is Placeholder]
    if not members:
        return
    tapes = [tape, *recorder.cuts.tapes]
    has_trained = any(op.mark in (Mark.BACKWARD, Mark.UPDATE) for each in tapes for op in reversed(each.ops))
    if not has_trained:
        with recorder.mode_off():
            for each in (each for each in members if each._tape is not tape):
                recorder.cuts.carry_over(each)
    returned = [each for each in members if each._tape is tape and not tape.layouts[each._ref].is_leaf]
    if not (returned := [each for each in returned if each._ref not in tape.spent]):
        return
    loss: Any = loss_in(result, returned)
    if not any(loss is each for each in returned):
        if not has_trained:
            recorder.refuse(
                "the step returns a tensor that requires grad, but never calls backward, and only a scalar loss can "
                "be differentiated outside it",
                "Return the loss, call `backward()` inside the step, or evaluate under `torch.no_grad()`.",
            )
        return
    if has_trained and not (runner.is_alone and _is_fresh(recorder, loss._ref)):
        return
    if not runner.holds_loss(tape):
        return
    with recorder.mode_off():
        recorder.gradients.backward([loss], [None], is_held=True)
    tape.loss = loss._ref


def _is_fresh(recorder: "Recorder", ref: int) -> bool:
    """Whether eager's backward from it could run: no part of its history is spent, and no weight of it is updated."""
    tape, pending, seen = recorder.tape, [ref], {ref}
    updated = {each: position for position, op in enumerate(tape.ops) if op.mark is Mark.UPDATE for each in op.operands}
    retained = {
        each
        for op in tape.ops
        if op.mark is Mark.BACKWARD and not op.outcome.form.arguments.creates
        for each in op.operands
    }
    for each in pending:
        op = tape.ops[position := tape.producers[each]]
        sources = {op.operands[edge] for edge in op.outcome.edges}
        is_spent = (each in tape.spent or each in retained) and not tape.layouts[each].is_leaf
        if is_spent or any(updated.get(tape.storages[source], -1) > position for source in sources):
            return False
        writes = [at for at in tape.writes.get(tape.storages[each], ()) if tape.layouts[each].is_leaf]
        if writes or recorder.cuts.reached([each]):
            return False
        pending += sources - seen
        seen |= sources
    return True
