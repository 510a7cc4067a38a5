"""Makes the calls of a tape again, on fake tensors and with real autograd."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, noop_context_fn

from fxplace.capture.calls import portable
from fxplace.capture.calls.forms import OPENING, Mark
from fxplace.capture.calls.outcomes import tensors_in_result
from fxplace.capture.recording.tape import Attachment, Backward, Callback, Op, Question, Ref, Tape, Update
from fxplace.capture.tracing.dispatch_mode import DispatchMode, Place
from fxplace.capture.tracing.numbers import Numbers
from fxplace.capture.tracing.trace_log import TraceLog
from fxplace.core import torch_compat
from fxplace.core.kernel_flags import Flags
from fxplace.core.machine import signals
from fxplace.core.script import HeldCall

_CHOOSE_A_LAYOUT = {
    *("linear", "matmul", "__matmul__", "einsum", "scaled_dot_product_attention", "multi_head_attention_forward"),
    *("embedding", "layer_norm", "group_norm", "cross_entropy", "contiguous", "reshape", "flatten"),
}
FlagScope = Callable[[Flags | None], contextlib.AbstractContextManager[Any]]


class TapeReplay:
    def __init__(
        self, tape: Tape, log: TraceLog, ops: DispatchMode, slots: Mapping[Ref, int], under_flags: FlagScope
    ) -> None:
        self._tape, self._log, self._ops, self._slots, self._under_flags = tape, log, ops, slots, under_flags
        self.values: MutableMapping[Ref, Any] = {ref: log.fakes.all[slot].fake for ref, slot in slots.items()}
        self.shapes = {ref: each.shape for ref, each in self.values.items()}
        self.numbers: Numbers
        self.answers: dict[Question, int] = {}
        self.hold: Callable[[Tensor, Callable[[Tensor], None]], None]
        """Is given a returned loss, and what runs its backward from a gradient."""
        self._questions: dict[int, list[Question]] = collections.defaultdict(list)
        self._fixed = {op.outcome.form.arguments: op.operands for op in tape.ops if op.mark is Mark.FIX_DRAW}
        self._ends, self._callbacks = _regions(tape.ops)
        self._had_grad = True
        self._backwards: list[int] = []
        self._handles: list[Any] = []
        self._marks: dict[Mark | None, Callable[[int, Op, list[Any]], Sequence[Any] | None]] = {
            None: self._call,
            Mark.ALIAS: lambda _, __, operands: operands[1:],
            Mark.GET_GRAD: self._get_grad,
            Mark.SET_GRAD: lambda _, __, operands: setattr(operands[0], "grad", operands[1] if operands[1:] else None),
            Mark.HOOK: lambda position, op, operands: self._hook(
                Callback(position, op.outcome.form.arguments), operands[0]
            ),
            Mark.ATTACH: self._attach,
            Mark.UPDATE: self._update,
            Mark.CHECKPOINT: self._checkpoint,
            Mark.BACKWARD: self._backward,
        }

    def run(self, questions: Sequence[Question]) -> None:
        for question in questions:
            self._questions[question.position].append(question)
        try:
            self._run(0, len(self._tape.ops))
        finally:
            for handle in self._handles:  # The cycle collector cannot see through a tensor's hooks.
                handle.remove()

    def value(self, ref: Ref) -> Any:
        if ref not in self.values:
            self._log.refuse(
                f"the step uses a tensor from a hook or a custom backward, at {self._tape.line_of(ref)}, that autograd "
                "runs later or never",
                "Let each use only its own gradients and saved tensors.",
            )
        return self.values[ref]

    def _run(self, position: int, end: int) -> None:
        while position < end:
            self._answer(position)
            op = self._tape.ops[position]
            if not self._backwards and not isinstance(self.values, collections.ChainMap):
                signals.deliver()
            if op.mark is not Mark.INPUT:
                self._mind_cached_casts(op)
            if op.mark in self._marks:
                form, site = op.outcome.form, op.path.site
                self._ops.enter(Place(site, form.ambient.pin, form.ambient.flags, op.draw))
                self._set(op.results, self._marks[op.mark](position, op, list(map(self.value, op.operands))) or ())
            position = self._ends.get(position, position) + 1
        self._answer(end)

    def _mind_cached_casts(self, op: Op) -> None:
        """Autocast keeps the cast of a weight until its context ends, which the tape does not show."""
        has_grad = op.outcome.form.ambient.has_grad
        if op.mark or has_grad != self._had_grad or any(map(self._tape.is_weight, op.written)):
            torch.clear_autocast_cache()
        self._had_grad = has_grad

    def _set(self, refs: Sequence[Ref], values: Sequence[Any]) -> None:
        for ref, value in zip(refs, values, strict=True):
            self.values[ref] = value
            self.shapes.setdefault(ref, value.shape)

    def _answer(self, position: int) -> None:
        for question in self._questions.pop(position, ()):
            self.answers[question] = self._log.answer(self.value(question.ref))

    def _call(self, position: int, op: Op, operands: list[Any]) -> Sequence[Any]:
        form, device = op.outcome.form, self._log.fakes.device
        with contextlib.ExitStack() as stack:
            stack.enter_context(form.ambient.applied(device))
            if position in self._fixed:
                pairs = zip(op.outcome.results, map(self.value, self._fixed[position]), strict=True)
                return [
                    drawn.clone() if each.shares is None else operands[each.shares].copy_(drawn)
                    for each, drawn in pairs
                ]
            stack.enter_context(self._under_flags(form.ambient.flags))
            if form.ambient.hooks:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*form.ambient.hooks.pair))
            if form.name in _CHOOSE_A_LAYOUT:
                stack.enter_context(self._log.fakes.sizes.environment.choosing_layout())
            args, kwargs = form.filled(operands, self.numbers.of_op(position, form.name, operands))
            self._ops.is_meant_for_host = device.type != "cpu" and portable.makes_host_tensor(form.function, kwargs)
            returned = self.numbers.call(functools.partial(portable.call, device=device), form.function, args, kwargs)
        if form.function == portable.SET_DATA:
            self._log.data_assignments.append((next(iter(reversed(self._log.tracer.graph.nodes))), self._log.line))
        return tensors_in_result(returned)[: len(op.results)]

    def _get_grad(self, _: int, op: Op, operands: list[Any]) -> Sequence[Any]:
        """The recording may expect a gradient where a second derivative gives none."""
        grad = operands[0].grad
        return [torch.zeros_like(operands[0], dtype=op.outcome.results[0].layout.dtype) if grad is None else grad]

    def _update(self, _: int, op: Op, __: list[Any]) -> None:
        update: Update = op.outcome.form.arguments
        slots = tuple(self._slots[ref] for ref in op.operands)
        self._log.commit(HeldCall(self._log.commit_count, update.method, update.optimizer, update.scaler, slots))

    def _checkpoint(self, position: int, _: Op, __: list[Any]) -> None:
        values, is_first = self.values, True

        def run() -> None:
            nonlocal is_first
            with self._scope(values if is_first else collections.ChainMap({}, values)):
                is_first = False
                self._run(position + 1, self._ends[position])

        with torch.enable_grad():
            policy = self._tape.policies.get(position) or noop_context_fn
            checkpoint(run, use_reentrant=False, preserve_rng_state=False, context_fn=policy)

    @contextlib.contextmanager
    def _scope(self, values: MutableMapping[Ref, Any]) -> Iterator[None]:
        """For ops that autograd has called for, which goes on with its own afterwards."""
        outer, place, self.values = self.values, self._ops.place, values
        try:
            yield
        except BaseException as error:
            if torch_compat.stops_recomputation(error):
                self._ops.enter(place)
            raise
        else:
            self._ops.enter(place)
        finally:
            self.values = outer

    def _backward(self, position: int, op: Op, operands: list[Any]) -> None:
        ambient, settings = op.outcome.form.ambient, Backward(*op.outcome.form.arguments)
        count, inputs = len(settings.has_grads), operands[len(operands) - settings.inputs :]
        given = iter(operands[count:])
        grads = [next(given) if has_grad else None for has_grad in settings.has_grads]
        # The recording takes every gradient with `create_graph` to have a history, and some are constants.
        has_history = [each.requires_grad or not self._tape.creates_graph for each in operands[:count]]
        roots, grads = list(itertools.compress(operands, has_history)), list(itertools.compress(grads, has_history))
        self._ops.enter(self._ops.place._replace(is_engine=True))
        options: dict[str, Any] = {"retain_graph": settings.retains, "create_graph": settings.creates}
        with contextlib.ExitStack() as stack:
            stack.enter_context(ambient.applied(self._log.fakes.device))
            stack.enter_context(self._under_flags(ambient.flags))
            stack.callback(self._backwards.pop)
            self._backwards.append(position)
            for callback in self._callbacks[position]:
                if (owner := self._tape.ops[callback.position]).mark is Mark.INPUT:
                    self._hook(callback, self.values[owner.first])
                    stack.callback(self._handles[-1].remove)
            if settings.is_held:
                self.hold(operands[0], operands[0].backward)
            elif not settings.is_functional:
                torch.autograd.backward(roots, grads, inputs=inputs or None, **options)
            else:
                found = torch.autograd.grad(roots, inputs, grads, allow_unused=True, **options)
                for end in self._tape.ops[self._ends[position] : self._ends[position] + 1]:
                    triples = zip(found, inputs, end.outcome.form.arguments, strict=True)
                    self._set(end.results, [_dense(grad, like) for grad, like, is_expected in triples if is_expected])

    def _hook(self, callback: Callback, tensor: Tensor) -> None:
        def hook(grad: Tensor | None) -> Tensor | None:
            start = self._callbacks[self._backwards[-1]].get(callback)
            if start is None or grad is None:
                return None
            returned = self._run_callback(start, [] if callback.is_after else [grad])
            return returned[0] if returned and not callback.is_after else None

        if tensor.requires_grad:
            register: Any = tensor.register_post_accumulate_grad_hook if callback.is_after else tensor.register_hook
            self._handles.append(register(hook))

    def _run_callback(self, start: int, grads: Sequence[Tensor], saved: Mapping[Ref, Tensor] = {}) -> list[Any]:
        """Returns nothing if the tape ends before the callback does."""
        end, values, before = self._ends[start], self.values, {ref: self.values[ref] for ref in saved}
        self._ops.has_python_in_backward = True
        self._set(self._tape.ops[start].results, [each.contiguous() for each in grads])
        values.update(saved)
        with self._scope(values):
            self._run(start + 1, end)
        closing = self._tape.ops[end : end + 1]
        given = (self.value(ref) for op in closing for ref in op.operands)
        returned = [next(given) if is_given else None for op in closing for is_given in op.outcome.form.arguments]
        values.update(before)
        return returned

    def _attach(self, position: int, op: Op, operands: list[Any]) -> Sequence[Any]:
        attachment: Attachment = op.outcome.form.arguments
        end = attachment.inputs + len(op.results)
        outputs, saved = op.operands[attachment.inputs : end], op.operands[end:]
        pairs = zip(operands[attachment.inputs : end], attachment.is_dirty, strict=True)
        results = [each if is_dirty else each.detach() for each, is_dirty in pairs]
        own = {ref: at for at, ref in enumerate(outputs) if ref not in op.operands[: attachment.inputs]}
        to_save = [results[own[ref]] if ref in own else each for ref, each in zip(saved, operands[end:], strict=True)]

        def backward(tensors: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Any]:
            callbacks = self._callbacks[self._backwards[-1]]
            callback = next((each for each in callbacks if each.position == position), None)
            unpacked = dict(zip(saved, tensors, strict=True))
            unpacked |= {op.results[own[ref]]: each for ref, each in unpacked.items() if ref in own}
            given = (
                [grad for grad, is_given in zip(grads, callback.is_given, strict=True) if is_given] if callback else []
            )
            returned = self._run_callback(callbacks[callback], given, unpacked) if callback else []
            return returned or [None] * attachment.inputs

        with torch.enable_grad():
            return _Attached.apply([attachment, results, to_save], backward, *operands[: attachment.inputs])  # type: ignore[no-untyped-call, no-any-return]


class _Attached(torch.autograd.Function):
    """A custom function whose forward has run already."""

    @staticmethod
    def forward(context: Any, parts: list[Any], backward: Callable[..., list[Any]], *_: Tensor) -> tuple[Tensor, ...]:
        attachment, results, saved = parts
        context.run = backward
        context.save_for_backward(*saved)
        context.mark_dirty(*(each for each, is_dirty in zip(results, attachment.is_dirty, strict=True) if is_dirty))
        constants = (each for each, is_constant in zip(results, attachment.is_constant, strict=True) if is_constant)
        context.mark_non_differentiable(*constants)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Any, ...]:
        return None, None, *context.run(context.saved_tensors, grads)


def _dense(grad: Tensor | None, like: Tensor) -> Tensor:
    return like.new_zeros(like.shape) if grad is None else grad.contiguous()


def _regions(ops: Sequence[Op]) -> tuple[dict[int, int], dict[int, dict[Callback, int]]]:
    """Where each region ends, and for each backward where its callbacks start. The tape may end inside some."""
    ends, callbacks, opened = dict[int, int](), dict[int, dict[Callback, int]](), list[int]()
    for position, op in enumerate(ops):
        if op.mark is Mark.END:
            ends[opened.pop()] = position
        elif op.mark in OPENING:
            if op.mark is Mark.CALLBACK:
                callbacks[opened[-1]][op.outcome.form.arguments] = position
            opened.append(position)
            ends[position], callbacks[position] = len(ops), {}
    return ends, callbacks
