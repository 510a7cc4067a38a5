"""Python numbers whose value changes from call to call, such as `loss.item()` or a warm-up weight.

While the step is traced, a `SymbolicScalar` stands in for such a number and records the arithmetic done on it. Where
Python or an op needs the number itself, the recorder turns its present value into a condition of the plan.
"""

import math
import operator
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fxplace.capture.python.authorship import Author, author_of_frame, step_frames
from fxplace.capture.python.bytecode import goes_straight_to_output, percent_format
from fxplace.capture.stand_ins.texts import Texts
from fxplace.core.ops import python_ops
from fxplace.core.script import Apply, Constant, Expression, Stored
from fxplace.core.sizes import varies
from fxplace.core.torch_compat import tree_leaves, tree_map


class NumberRecorder(Protocol):
    texts: Texts
    thread: int

    def decide(self, number: "SymbolicScalar") -> Any: ...
    def present_value(self, expression: Expression) -> Any: ...
    def number_input(self, expression: Expression, dtype: torch.dtype) -> Tensor: ...
    def size(self, size: Any) -> "SymbolicScalar": ...


class SymbolicScalar:
    __slots__ = ("expression", "from_tensors", "kind", "recorder")

    def __init__(
        self,
        recorder: NumberRecorder,
        expression: Expression,
        kind: type,
        from_tensors: Callable[[], Tensor] | None = None,
    ) -> None:
        self.recorder = recorder
        self.expression = expression
        self.kind = kind
        self.from_tensors = from_tensors
        """For a number that came out of a tensor: computes it again within the graph."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind  # So that the user's `isinstance(number, float)` holds.

    def as_tensor(self, dtype: torch.dtype) -> Tensor:
        if self.from_tensors is None:
            return self.recorder.number_input(self.expression, dtype)
        return self.from_tensors().to(dtype)

    def settle(self) -> Any:
        is_bystander = threading.get_ident() != self.recorder.thread
        return self.recorder.present_value(self.expression) if is_bystander else self.recorder.decide(self)

    def _may_become_text(self, frame: FrameType | None) -> bool:
        """Text made from a counter may serve as a key, which a mark could not."""
        if threading.get_ident() != self.recorder.thread:
            return False
        return self.from_tensors is not None or (frame is not None and goes_straight_to_output(frame))

    def _for_percent(self, kind: type) -> Any:
        frame = next((each for each in step_frames() if author_of_frame(each) is not Author.TORCH), None)
        template = frame and percent_format(frame)
        is_deferred = template and self._may_become_text(frame)
        return self.recorder.texts.defer_percent(template, self.expression, kind) if template and is_deferred else None

    def __bool__(self) -> bool:
        return bool(apply(bool, self).settle())

    def __int__(self) -> int:
        return self._for_percent(int) or int(apply(int, self).settle())

    def __index__(self) -> int:
        return operator.index(self.settle())

    def __float__(self) -> float:
        return self._for_percent(float) or float(self.settle())

    def __hash__(self) -> int:
        return hash(self.settle())

    def __format__(self, spec: str) -> str:
        if not self._may_become_text(next(each for each in step_frames() if each.f_globals is not globals())):
            return format(self.settle(), spec)
        return self.recorder.texts.defer(Apply(format, (self.expression, Constant(spec))))

    def __repr__(self) -> str:
        return format(self, "")

    def __round__(self, digits: int | None = None) -> Any:
        return apply(round, self) if digits is None else apply(round, self, digits)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and not options and all(isinstance(each, int | float) for each in operands):
            return apply(ufunc, *operands)
        return getattr(ufunc, method)(*map(settled, operands), **options)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.array(self.settle(), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.kind, name):
            raise AttributeError(name)
        return getattr(self.settle(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_with_numbers(function, args, kwargs or {})


def is_symbolic(value: object) -> bool:
    return type(value) is SymbolicScalar


def from_tensor(recorder: NumberRecorder, key: int, scalar: Tensor) -> SymbolicScalar:
    """The result of `scalar.item()`, where the graph stores `scalar` under `key`."""
    kind = float if scalar.is_floating_point() else bool if scalar.dtype is torch.bool else int
    return SymbolicScalar(
        recorder, Apply(Tensor.item, (Stored(key),)), kind, lambda: scalar.reshape(()).to(_WIDEST[kind])
    )


def of_text(recorder: NumberRecorder, function: Callable[[str], int], marked: str) -> SymbolicScalar:
    """A number that follows from deferred text. The graph cannot work it out, so it can be used only as it is."""
    expression = Apply(function, (recorder.texts.resolve(marked),))

    def as_constant() -> Tensor:
        return torch.full((), number.settle())

    number = SymbolicScalar(recorder, expression, int, as_constant)
    return number


_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64}
_CONVERSIONS: dict[Any, Callable[..., Tensor]] = {float: Tensor.double, int: Tensor.long, bool: Tensor.bool}
_AS_IN_PYTHON = {getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg", "abs", *_COMPARISONS)}
"""On 64 bits, torch's result for these is Python's."""


def apply(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, put off until the call if any operand is symbolic."""
    symbolic = [operand for operand in operands if is_symbolic(operand)]
    if not symbolic or threading.get_ident() != symbolic[0].recorder.thread:
        return function(*map(settled, operands))
    kind = _kind_of(function, operands)
    expression = Apply(function, tuple(each.expression if is_symbolic(each) else Constant(each) for each in operands))

    def from_tensors() -> Tensor:
        tensors = list(map(_as_tensor, operands))
        if function in _CONVERSIONS:
            return _CONVERSIONS[function](*tensors)
        if function not in _AS_IN_PYTHON:
            return python_ops.call(function, tensors, _WIDEST[kind])
        is_real = function is operator.truediv or any(map(Tensor.is_floating_point, tensors))
        return function(*(each.double() if is_real else each.long() for each in tensors))  # type: ignore[no-any-return]

    is_in_graph = any(each.from_tensors for each in symbolic)
    return SymbolicScalar(symbolic[0].recorder, expression, kind, from_tensors if is_in_graph else None)


def _as_tensor(number: Any) -> Tensor:
    dtype = _WIDEST[plain_kind(number.__class__)]
    return number.as_tensor(dtype) if is_symbolic(number) else torch.full((), number, dtype=dtype)


def plain_kind(kind: type) -> type:
    return bool if issubclass(kind, bool | np.bool_) else int if issubclass(kind, int | np.integer) else float


def _kind_of(function: Callable[..., Any], operands: tuple[Any, ...]) -> type:
    """Only a power's type depends on a value, which then becomes a condition."""
    if function is operator.pow and all(isinstance(each, int) for each in operands):
        return float if operands[1] < 0 else int
    try:
        with np.errstate(all="ignore"):
            return plain_kind(type(function(*[each.kind(1) if is_symbolic(each) else each for each in operands])))
    except (ArithmeticError, ValueError):
        return float


def _add_operators() -> None:
    def binary(function: Callable[[Any, Any], Any], reflected: bool) -> Callable[[SymbolicScalar, Any], Any]:
        def method(self: SymbolicScalar, other: Any) -> Any:
            other = self.recorder.size(other) if varies(other) else other
            if not isinstance(other, int | float):
                return NotImplemented if isinstance(other, Tensor) else _settled(function, self, other, reflected)
            return apply(function, other, self) if reflected else apply(function, self, other)

        return method

    def unary(function: Callable[[Any], Any]) -> Callable[[SymbolicScalar], Any]:
        return lambda self: apply(function, self)

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
        setattr(SymbolicScalar, f"__{name}__", binary(getattr(operator, f"__{name}__"), reflected=False))
        setattr(SymbolicScalar, f"__r{name}__", binary(getattr(operator, f"__{name}__"), reflected=True))
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        setattr(SymbolicScalar, f"__{name}__", binary(getattr(operator, name), reflected=False))
    for name in ("neg", "pos", "abs"):
        setattr(SymbolicScalar, f"__{name}__", unary(getattr(operator, name)))
    for name in ("floor", "ceil", "trunc"):
        setattr(SymbolicScalar, f"__{name}__", unary(getattr(math, name)))


def _settled(function: Callable[[Any, Any], Any], number: SymbolicScalar, other: Any, reflected: bool) -> Any:
    if other is None or isinstance(other, str):
        return NotImplemented if function in (operator.eq, operator.ne) else function(number.settle(), other)
    return function(other, number.settle()) if reflected else function(number.settle(), other)


_add_operators()


_OF_SIZES: dict[Any, Callable[[Any], Any]] = {int: torch.sym_int, float: torch.sym_float, math.sqrt: torch.sym_sqrt}


def deferred(function: Callable[..., Any], /, *operands: Any, **keywords: Any) -> Any:
    """Calls `float`, `int` or a `math` function so that a symbolic number, or a tensor's value, stays symbolic."""
    if keywords:
        return function(*operands, **keywords)
    if len(operands) == 1 and varies(operands[0]) and function in _OF_SIZES:
        return _OF_SIZES[function](operands[0])
    return apply(function, *[each.item() if isinstance(each, Tensor) else each for each in operands])


# Ops that give the same result for a number as for a tensor that holds it.
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "true_divide", "pow"}
_TAKES_TENSORS = {prefix + name for name in _ARITHMETIC for prefix in ("", "r", "i")} | _COMPARISONS | {"lerp"}


def call_with_numbers(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a torch function that was given symbolic numbers: as tensors where the op allows, else as constants."""
    full_name = getattr(function, "__name__", "")
    name = full_name.strip("_")
    if name in ("tensor", "as_tensor") and args and is_symbolic(args[0]):
        dtype = kwargs.get("dtype") or torch.result_type(args[0].kind(1), args[0].kind(1))
        return args[0].as_tensor(dtype).clone().requires_grad_(kwargs.get("requires_grad", False))
    if name in ("add", "sub", "iadd", "isub") and is_symbolic(kwargs.get("alpha")) and len(args) == 2:
        rest = {key: value for key, value in kwargs.items() if key != "alpha"}
        return function(args[0], args[1] * kwargs["alpha"], **rest)
    if name == "setitem" and is_symbolic(args[2]) and not has_symbolic(args[:2], {}):
        return function(*args[:2], args[2].as_tensor(args[0].dtype))
    tensors = [each for each in args if isinstance(each, Tensor)]
    if (
        name in _TAKES_TENSORS
        and tensors
        and is_symbolic(args[-1])
        and not any(map(is_symbolic, (*args[:-1], *kwargs.values())))
    ):
        dtype = torch.result_type(tensors[0], args[-1].kind(1))
        if dtype not in (torch.float16, torch.bfloat16):
            return function(*args[:-1], args[-1].as_tensor(dtype), **kwargs)
        # Kernels keep a number in single precision, which a half-precision tensor would round.
        widened = [each.to(torch.float32, copy=True) for each in args[:-1]]
        result = function(*widened, args[-1].as_tensor(torch.float32), **kwargs)
        if result is widened[0]:
            return args[0].copy_(result)
        return result if name in _COMPARISONS else result.to(dtype)
    args, kwargs = tree_map(settled, (args, kwargs))
    return function(*args, **kwargs)


def settled(value: Any) -> Any:
    return value.settle() if is_symbolic(value) else value


def has_symbolic(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(is_symbolic, tree_leaves((args, kwargs))))
