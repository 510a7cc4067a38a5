"""A digest of all that a trace depends on, which is the same in every process."""

import hashlib
import json
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxplace.capture.calls import portable
from fxplace.capture.calls.forms import Constant, Form, Hole, Mark, Nested, Number, map_arguments
from fxplace.capture.calls.outcomes import TensorMeta, operands_like, run_op, tensors_in_result
from fxplace.capture.recording.tape import Attachment, Backward, Callback, Op, Question, Tape, Update
from fxplace.capture.tracing.guards import grad_facts, old_grad
from fxplace.capture.tracing.recordings import Recording
from fxplace.capture.tracing.request import Request
from fxplace.core import kernel_flags, plain_data, torch_compat
from fxplace.core.machine.trace_target import kind_of
from fxplace.core.plain_data import NotPlain
from fxplace.core.wrappers import is_wrapper

_RECORDS = (Mark, Hole, TensorMeta, Backward, Callback, Attachment, Update, Question, Recording)
_BUILT_IN = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MethodWrapperType,
)


def updaters(tape: Tape) -> list[object]:
    """Its optimizers and scalers, in order. A plan on disk knows them by that."""
    return [each for op in tape.ops if op.mark is Mark.UPDATE for each in op.outcome.form.arguments[1:] if each]


def fingerprint(request: Request) -> str:
    """Raises `NotPlain` if the trace would run code whose behaviour cannot be told beforehand."""
    tape, target = request.tape, request.target
    if any(tape.policies.values()):
        raise NotPlain("a selective checkpoint")
    calls, numbers = _Calls(tape, target.device), {module: at for at, module in enumerate(request.names.modules)}
    ops = [
        (
            calls.described(position, op),
            tuple(op.operands),
            op.draw,
            *map(numbers.get, op.path.site.modules),
            *op.path.site[1:],
        )
        for position, op in enumerate(tape.ops)
    ]
    facts = (
        (ops, tape.numbers, tape.layouts, tape.measured, tape.counts, tape.loss, tape.accumulated, tape.spent),
        [_input(request, slot) for slot in range(len(request.refs))],
        (request.refs, dict(request.outputs), request.questions, request.recordings, request.definition),
        [(names, module in request.names.helpers) for module, names in request.names.modules.items()],
        (*request.names[2:], request.shapes and request.shapes.facts(request.given.tensors)),
        (
            target.device,
            str(target.attention),
            kind_of(target.device),
            kernel_flags.present(),
            torch.get_default_dtype(),
        ),
    )
    table = plain_data.write(facts, plain_data.Vocabulary(_RECORDS, updaters(tape)))
    return hashlib.sha256(json.dumps(table).encode()).hexdigest()


def _input(request: Request, slot: int) -> tuple[Any, ...]:
    tensor, found = request.given.tensors[slot], request.tape.inputs[request.refs[slot]]
    name, is_trained = request.tape.variable_of(request.refs[slot]).name, tensor.requires_grad and tensor.is_leaf
    return (
        *(TensorMeta.of(tensor), *found[1:], name, tensor.device, isinstance(tensor, torch.nn.Parameter)),
        grad_facts(old_grad(tensor, request.given.dropped), is_varying=False),
        is_trained and (getattr(tensor, "grad_dtype", None), torch_compat.has_accumulator_hooks(tensor)),
    )


class _Calls:
    def __init__(self, tape: Tape, device: torch.device) -> None:
        self._tape, self._device = tape, device
        self._known: dict[object, tuple[Any, ...]] = {}
        self._has_second_derivative = any(
            Backward(*op.outcome.form.arguments).creates for op in tape.ops if op.mark is Mark.BACKWARD
        )

    def described(self, position: int, op: Op) -> tuple[Any, ...]:
        form, layouts = op.outcome.form, [self._tape.layouts[ref] for ref in op.operands]
        is_opaque = not (op.mark or isinstance(form.function, _BUILT_IN)) or op.outcome.reads_flags or form.has_wrappers
        numbers = [self._tape.numbers[index] for index in self._tape.numbers_of(position)] if is_opaque else []
        if (key := (form, *numbers, *layouts * is_opaque)) not in self._known:
            if form.ambient.hooks:
                raise NotPlain("saved-tensor hooks")
            arguments = form.arguments if op.mark else _template((form.arguments, form.keywords))
            behaviour = self._behaviour(form, layouts, numbers) if is_opaque else None
            self._known[key] = op.mark or _name(form.function), arguments, tuple(form.ambient), behaviour
        return self._known[key]

    def _behaviour(self, form: Form, layouts: Sequence[TensorMeta], numbers: Sequence[Number]) -> str:
        """The ops of its forward and backward. Python may have changed them by a patch, a helper or a global."""
        try:
            with torch_compat.quiet_fake_kernels(), torch_compat.FakeTensorMode():
                operands, _ = operands_like(layouts, self._device)
                with _Listing() as listing, torch.autograd.set_multithreading_enabled(False):
                    with form.ambient.applied(self._device):
                        returned = portable.call(form.function, *form.filled(operands, numbers), self._device)
                    if roots := [each for each in tensors_in_result(returned) if each.grad_fn]:
                        torch.autograd.backward(roots, list(map(torch.empty_like, roots)))
        except Exception as error:
            raise NotPlain(form.name) from error
        if listing.has_custom_op and self._has_second_derivative:
            raise NotPlain(form.name)
        return repr(listing.lines)


def _name(function: Any) -> str:
    if isinstance(function, torch_compat.OPS):
        return str(function)
    owner = getattr(getattr(function, "__self__", None), "__name__", "")
    return f"{getattr(function, '__module__', '')} {owner} {getattr(function, '__qualname__', '')} {_code_of(function)}"


def _code_of(function: Any) -> object:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, [each for each in code.co_consts if isinstance(each, Number | str)])


def _template(part: Any) -> Any:
    if type(part) is Constant:
        return "constant", part.value.__name__ if part.value in (int, float, bool) else part.value
    if type(part) is Nested:
        return part.kind.__name__, *map(_template, part.parts)
    return tuple(map(_template, part)) if type(part) is tuple else part


class _Listing(torch_compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lines: list[object] = []
        self.has_custom_op = False
        self._numbers: dict[Tensor, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper, types)):
            return NotImplemented
        result = run_op(op, args, kwargs or {})
        if op.namespace != "prim":
            self.has_custom_op |= op.namespace not in ("aten", "fxplace")
            code = _code_of(torch_compat.python_kernel_of(op))
            self.lines.append((str(op), code, map_arguments(self._described, (args, kwargs, result))))
        return result

    def _described(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        with torch_compat.outside_trace():
            data = None if isinstance(value, torch_compat.FakeTensor) else value.tolist()
        return self._numbers.setdefault(value, len(self._numbers)), TensorMeta.of(value)[:3], data
