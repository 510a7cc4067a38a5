"""Compares a compiled step with its eager self."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from fxplace.compare.side_by_side import SideBySide
from fxplace.config.devices import DeviceLike
from fxplace.core import containers, ir, torch_compat
from fxplace.core.script import Bindings
from fxplace.errors import FxplaceError, MismatchError
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.step import Step

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""Relative. By default the absolute tolerance is this much of the largest value that is compared alongside."""


def check(
    step: Step[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    device: DeviceLike | None = None,
) -> None:
    """Run `step` compiled and eager from one state, with dropout off, and restore the state.

    Compares results, gradients and buffers, then the update from identical gradients. Eager runs on `device`, by
    default the step's first. Raises `MismatchError` naming the first difference.
    """
    Check(SideBySide(step, args, kwargs, device), rtol, atol).run()


class Check:
    def __init__(self, sides: SideBySide, rtol: float | None, atol: float | None) -> None:
        self._sides = sides
        self._rtol = rtol
        self._atol = atol
        self._grads: list[dict[Tensor, Tensor | None]] = []
        """The compiled step's gradients, at each optimizer step."""
        self._precision = 0.0
        self._first_grad_fault: MismatchError | None = None

    def run(self) -> None:
        sides = self._sides
        with sides.restoring(), contextlib.ExitStack() as stack:
            if _draws(sides.plan()):
                stack.enter_context(_without_dropout())
                sides.forget_plans()
            stack.enter_context(_without_tf32())
            compiled = self._run_compiled()
            sides.snapshot.restore()
            sides.snapshot.move_to(sides.device)
            eager = self._run_eager()
        self._compare("the result", compiled.pop("the result"), eager["the result"])
        if self._first_grad_fault:
            raise self._first_grad_fault
        scale = _largest([value for name, value in eager.items() if name.endswith(".grad")])
        for name, value in compiled.items():
            self._compare(name, value, eager.get(name), scale if name.endswith(".grad") else None)

    def _run_compiled(self) -> dict[str, Any]:
        sides = self._sides
        args, kwargs = sides.arguments()
        with contextlib.ExitStack() as stack:
            patched: set[Optimizer] = set()

            def watch(compiled_plan: CompiledPlan, bindings: Bindings) -> None:
                if draws := _draws(compiled_plan):
                    raise FxplaceError(
                        f"{draws[0]}: the step draws random numbers that are not dropout, so no two runs agree. "
                        "For the check, pass them in as an argument."
                    )
                sides.watch(compiled_plan, bindings)
                bindings.before_update = self._record_grads
                dtypes = {
                    tensor.dtype
                    for node in ir.values(compiled_plan.graph)
                    for tensor in ir.tensors_of(node)
                    if tensor.dim()
                }
                self._precision = max([self._precision, *(_TOLERANCES.get(dtype, 0.0) for dtype in dtypes)])
                for optimizer in sides.snapshot.optimizers.keys() - patched:
                    stack.enter_context(_before_each_step(optimizer, self._record_grads))
                    patched.add(optimizer)

            result = sides.compiled(args, kwargs, watch)
        sides.make_whole()
        return self._outcome(result, (args, kwargs))

    def _run_eager(self) -> dict[str, Any]:
        args, kwargs = self._sides.arguments(self._sides.device)
        with contextlib.ExitStack() as stack:
            for optimizer in self._sides.snapshot.optimizers:
                stack.enter_context(_before_each_step(optimizer, self._adopt_grads))
            return self._outcome(self._sides.eager(args, kwargs), (args, kwargs))

    def _outcome(self, result: Any, arguments: Any) -> dict[str, Any]:
        state = dict(self._sides.snapshot.present_values())
        own = (
            {slot.name for slot in self._sides.compiled_plan.script.slots if slot.kind == "argument"}
            if self._sides.compiled_plan
            else set()
        )
        state = {name: value for name, value in state.items() if name.removesuffix(".grad") not in own}
        return {
            name: _frozen(value)
            for name, value in {"the result": result, "the arguments": _with_grads(arguments), **state}.items()
        }

    def _record_grads(self, optimizer: Optimizer) -> None:
        local = (each for group in optimizer.param_groups for each in group["params"] if not each.is_meta)
        self._grads.append({each: _frozen(each.grad) for each in local})

    def _adopt_grads(self, optimizer: Optimizer) -> None:
        """Compare the gradients, then update from the compiled step's: Adam would magnify their rounding."""
        grads = self._grads.pop(0) if self._grads else {}
        scale = _largest([each.grad for each in grads])
        for parameter, grad in grads.items():
            try:
                self._compare(f"{self._sides.snapshot.name_of(parameter)}.grad", grad, _frozen(parameter.grad), scale)
            except MismatchError as error:
                self._first_grad_fault = self._first_grad_fault or error
                return
            if grad is not None and parameter.grad is not None:
                parameter.grad.detach().copy_(grad)

    def _compare(self, name: str, compiled: Any, eager: Any, scale: float | None = None) -> None:
        if isinstance(compiled, dict) and isinstance(eager, dict) and compiled.keys() == eager.keys():
            for key in eager:
                self._compare(containers.child_path(name, key), compiled[key], eager[key], scale)
            return
        if isinstance(compiled, float) and isinstance(eager, float):
            compiled, eager = (torch.tensor(each, dtype=torch.float64) for each in (compiled, eager))
        if not (isinstance(compiled, Tensor) and isinstance(eager, Tensor)):
            if type(compiled) is not type(eager) or (isinstance(eager, int | str | dict) and compiled != eager):
                raise MismatchError(f"{name} differs: compiled gives {compiled!r}, and eager gives {eager!r}.")
            return
        eager = self._sides.own_rows(eager, compiled)
        default = (
            max(self._precision, _TOLERANCES.get(eager.dtype, 0.0))
            if eager.is_floating_point() or eager.is_complex()
            else 0.0
        )
        rtol = default if self._rtol is None else self._rtol
        # A gradient that should be zero is all rounding, which only its neighbours' size can excuse.
        atol = default * max(_largest([eager]), (scale or 0.0) / 100) if self._atol is None else self._atol
        try:
            torch.testing.assert_close(compiled, eager, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            raise MismatchError(
                f"{name} differs between the compiled step and eager. {' '.join(str(error).split())}"
            ) from None


def _draws(compiled_plan: CompiledPlan) -> list[str]:
    return [node.meta["source"] for node in ir.values(compiled_plan.graph) if ir.is_random(node)]


def _largest(tensors: list[Any]) -> float:
    sizes = [
        each.detach().cpu().double().abs().nan_to_num(0, 0, 0).max()  # MPS has no float64.
        for each in tensors
        if isinstance(each, Tensor) and each.is_floating_point() and each.numel()
    ]
    return max(map(float, sizes), default=0.0)


def _frozen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    return (
        {key: _frozen(child) for key, child in containers.children(value)} if containers.is_container(value) else value
    )


def _with_grads(value: Any) -> Any:
    if isinstance(value, Tensor):
        return {containers.Attribute("data"): value, containers.Attribute("grad"): value.grad}
    return (
        {key: _with_grads(child) for key, child in containers.children(value)}
        if containers.is_container(value)
        else None
    )


def _before_each_step(
    optimizer: Optimizer, look: Callable[[Optimizer], None]
) -> contextlib.AbstractContextManager[Any]:
    """Not a step hook: an optimizer with hooks is run differently."""
    step = optimizer.step

    @functools.wraps(step)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if not torch_compat.is_tracing():
            look(optimizer)
        return step(*args, **kwargs)

    return mock.patch.object(optimizer, "step", watched)


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """It keeps 10 bits of an fp32 input, and cuDNN uses it by default. The two sides would round differently."""
    backends: Any = torch.backends
    with contextlib.ExitStack() as stack:
        for kernels in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            stack.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
            kernels.fp32_precision = "ieee"
        yield


@contextlib.contextmanager
def _without_dropout() -> Iterator[None]:
    attend: Callable[..., Tensor] = F.scaled_dot_product_attention

    def attention(*args: Any, **kwargs: Any) -> Tensor:
        return (
            attend(*args[:4], 0.0, *args[5:], **kwargs)
            if len(args) > 4
            else attend(*args, **kwargs | {"dropout_p": 0.0})
        )

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(F, "scaled_dot_product_attention", attention))
        for owner, name in (*((F, name) for name in _DROPOUTS), (torch, "dropout")):
            stack.enter_context(mock.patch.object(owner, name, lambda input, *_, **__: input))
        # A recurrent layer drops out inside its fused op, and only in training.
        for kind in (torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU):
            stack.enter_context(mock.patch.object(kind, "dropout", property(lambda _: 0.0), create=True))
        yield
