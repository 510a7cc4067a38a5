"""Runs an `autograd.Function` on placeholders: its forward at once, and its backward when a backward reaches it."""

import collections
import gc
import inspect
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.utils.hooks import RemovableHandle

from fxplace.capture.calls.forms import Mark
from fxplace.capture.calls.outcomes import Result
from fxplace.capture.recording.placeholders import Placeholder
from fxplace.capture.recording.tape import Attachment
from fxplace.core.wrappers import parts_of

if TYPE_CHECKING:
    from fxplace.capture.recording.recorder import Recorder


class Node:
    """The `grad_fn` of an ordinary op. It exists only once the tape is traced."""

    def __init__(self, op: str, refuse: Callable[[str, str], NoReturn]) -> None:
        self._op, self._refuse = op, refuse

    def name(self) -> str:
        return f"{self._op.strip('_').capitalize()}Backward"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse(
            f"the step uses `grad_fn.{name}`", "Put a hook on the tensor, or a full backward hook on the module."
        )


class RecordedCtx(FunctionCtx):
    """The `ctx` of a custom function, and the `grad_fn` of its results."""

    to_save: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    materialize_grads = True

    def __init__(self, function: Any, needs_input_grad: tuple[bool, ...]) -> None:
        self._forward_cls, self.needs_input_grad = function, needs_input_grad
        self._is_tensor: list[bool] = []
        self._before: dict[int, Any] = collections.OrderedDict()
        self._after: dict[int, Any] = collections.OrderedDict()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        if self.to_save is None:
            raise RuntimeError("Trying to backward through the graph a second time. Pass `retain_graph=True` first.")
        return tuple(self.to_save)

    def release(self) -> None:
        self.to_save = None if self.to_save else ()

    def name(self) -> str:
        return f"{self._forward_cls.__name__}Backward"

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return _added(self._after, hook)

    def register_prehook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return _added(self._before, hook)

    def run(self, is_given: Sequence[bool], *given: Tensor) -> list[Tensor | None]:
        """Returns a gradient for each input that needs one."""
        remaining = iter(given)
        of_tensors = iter([next(remaining) if each else None for each in is_given])
        grads = tuple(next(of_tensors) if each else None for each in self._is_tensor)
        for hook in self._before.values():
            grads = hook(grads) or grads
        function = self._forward_cls
        found = (function.vjp if function.vjp is not torch.autograd.Function.vjp else function.backward)(self, *grads)
        found, count = found if isinstance(found, tuple) else (found,), len(self.needs_input_grad)
        if len(found) < count or any(each is not None for each in found[count:]):
            raise RuntimeError(
                f"function {self.name()} returned an incorrect number of gradients (expected {count}, got {len(found)})"
            )
        for hook in self._after.values():
            found = hook(found, grads) or found
        return [grad for grad, is_needed in zip(found, self.needs_input_grad, strict=False) if is_needed]


def _added(table: dict[int, Any], hook: Callable[..., Any]) -> RemovableHandle:
    handle = RemovableHandle(table)
    table[handle.id] = hook
    return handle


def rebind_aliases() -> None:
    """A name such as `swish = Swish.apply` holds torch's native method, which no wrapper can get into."""

    def is_alias(value: Any) -> bool:
        is_native = type(value) is types.BuiltinMethodType and value.__name__ == "apply"
        return is_native and isinstance(value.__self__, type) and issubclass(value.__self__, torch.autograd.Function)

    objects = gc.get_objects()
    classes = [each for each in objects if issubclass(type(each), type)]
    aliases = [each for each in objects if type(each) is types.BuiltinMethodType and is_alias(each)]
    for kind in classes:
        for name, alias in [pair for pair in type.__getattribute__(kind, "__dict__").items() if is_alias(pair[1])]:
            setattr(kind, name, alias.__self__.apply)
    for holder in gc.get_referrers(*aliases) if aliases else ():
        if type(holder) is types.CellType:
            holder.cell_contents = holder.cell_contents.__self__.apply
        elif type(table := getattr(holder, "__dict__", holder)) is dict:
            table.update({name: each.__self__.apply for name, each in table.items() if is_alias(each)})


def apply(recorder: "Recorder", function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call with the recorder's mode on."""
    if function.setup_context is not torch.autograd.Function.setup_context:
        (bound := inspect.signature(function.forward).bind(*args, **kwargs)).apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    needs = tuple(isinstance(each, Tensor) and each.requires_grad and torch.is_grad_enabled() for each in args)
    context, tape, start = RecordedCtx(function, needs), recorder.tape, len(recorder.tape.layouts)
    with torch.no_grad():
        if function.setup_context is torch.autograd.Function.setup_context:
            returned = function.forward(context, *args, **kwargs)
        else:
            function.setup_context(context, args, returned := function.forward(*args, **kwargs))
    if not any(needs):
        return returned
    parts = list(returned) if isinstance(returned, tuple) else [returned]
    context._is_tensor = [isinstance(each, Tensor) for each in parts]
    inputs = [each for each, is_needed in zip(args, needs, strict=True) if is_needed]
    with recorder.mode_off():
        outputs = [each for each in parts if isinstance(each, Tensor)]
        attached = iter(_attach(recorder, context, inputs, outputs, start if recorder.tape is tape else 0))
    parts = [next(attached) if isinstance(each, Tensor) else each for each in parts]
    return tuple(parts) if isinstance(returned, tuple) else parts[0]


def _attach(
    recorder: "Recorder", context: RecordedCtx, inputs: list[Tensor], outputs: list[Any], start: int
) -> list[Tensor]:
    """The tensors from `start` on were made by the forward."""
    saved = [part for each in context.to_save if isinstance(each, Tensor) for part in parts_of(each).values()]
    tape, refs = recorder.tape, [recorder.ref_of(each) for each in (*inputs, *outputs, *saved)]
    is_dirty = tuple(any(each is other for other in context.dirty_tensors) for each in outputs)
    is_constant = tuple(any(each is other for other in context.non_differentiable) for each in outputs)
    results = []
    for index, constant in enumerate(is_constant, len(inputs)):
        layout = tape.layouts[refs[index]]
        is_differentiable = not constant and (layout.dtype.is_floating_point or layout.dtype.is_complex)
        results.append(
            Result(
                layout.with_history() if is_differentiable else layout._replace(requires_grad=False, is_leaf=True),
                index,
            )
        )
    recorder.gradients.functions[len(tape.ops)] = context
    attached: list[Any] = recorder.mark(
        Mark.ATTACH, Attachment(len(inputs), is_dirty, is_constant), refs, results, range(len(inputs))
    )
    for index, (output, dirty) in enumerate(zip(outputs, is_dirty, strict=True)):
        # As in eager, the very object gets the history, so that a saved result has it too.
        if type(output) is Placeholder and (dirty or start <= output._ref < tape.ops[-1].first):
            output._ref, attached[index] = attached[index]._ref, output
    context.dirty_tensors = context.non_differentiable = ()
    return attached
