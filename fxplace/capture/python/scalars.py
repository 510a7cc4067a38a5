"""Python numbers whose value changes from call to call, such as `loss.item()` or a warm-up weight.

While the step is traced, a `SymbolicScalar` stands in for such a number and records the arithmetic done on it. Where
Python or an op needs the number itself, the recorder turns its present value into a condition of the plan.
"""

import math
import operator
import types
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from fxplace.capture.python.authorship import step_frames
from fxplace.capture.python.bytecode import goes_straight_to_print
from fxplace.core import torch_compat
from fxplace.core.script import Apply, Constant, Expression, Stored
from fxplace.core.sizes import varies
from fxplace.core.torch_compat import tree_leaves, tree_map


class NumberRecorder(Protocol):
    def decide(self, number: "SymbolicScalar") -> Any: ...
    def number_input(self, expression: Expression, dtype: torch.dtype) -> Tensor: ...
    def deferred_text(self, expression: Expression) -> str: ...
    def size(self, size: Any) -> "SymbolicScalar": ...


class SymbolicScalar:
    __slots__ = ("expression", "from_tensors", "kind", "recorder")
    __array_ufunc__ = None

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
        return self.recorder.decide(self)

    def __bool__(self) -> bool:
        return bool(apply(bool, self).settle())

    def __int__(self) -> int:
        return int(apply(int, self).settle())

    def __index__(self) -> int:
        return operator.index(self.settle())

    def __float__(self) -> float:
        return float(self.settle())

    def __hash__(self) -> int:
        return hash(self.settle())

    def __format__(self, spec: str) -> str:
        # Text made from a counter may serve as a key, which a mark could not.
        frame = next(each for each in step_frames() if each.f_globals.get("__name__") != __name__)
        if self.from_tensors is None and not goes_straight_to_print(frame):
            return format(self.settle(), spec)
        return self.recorder.deferred_text(Apply(format, (self.expression, Constant(spec))))

    def __repr__(self) -> str:
        return format(self, "")

    def __round__(self, digits: int | None = None) -> Any:
        return apply(round, self, digits)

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


_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64}
_AS_TENSOR_OP: dict[Any, Callable[..., Tensor]] = {float: Tensor.double, int: Tensor.long, bool: Tensor.bool}


def apply(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, put off until the call if any operand is symbolic."""
    symbolic = [operand for operand in operands if is_symbolic(operand)]
    if not symbolic:
        return function(*operands)
    try:
        kind = type(function(*[operand.kind(1) if is_symbolic(operand) else operand for operand in operands]))
    except (ArithmeticError, ValueError):
        kind = float
    expression = Apply(function, tuple(each.expression if is_symbolic(each) else Constant(each) for each in operands))

    def from_tensors() -> Tensor:
        tensors = [
            each.as_tensor(_WIDEST.get(each.kind, torch.float64)) if is_symbolic(each) else each for each in operands
        ]
        if function is operator.truediv:
            tensors = [each.double() if isinstance(each, Tensor) else each for each in tensors]
        tensor_op: Any = _AS_TENSOR_OP.get(function, function)
        if function.__module__ == "math":
            tensor_op = getattr(torch, function.__name__)
        result: Tensor = tensor_op(*tensors)
        return result

    return SymbolicScalar(
        symbolic[0].recorder, expression, kind, from_tensors if any(each.from_tensors for each in symbolic) else None
    )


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


def _settled(function: Callable[[Any, Any], Any], number: SymbolicScalar, other: Any, reflected: bool) -> Any:
    if other is None or isinstance(other, str):
        return NotImplemented if function in (operator.eq, operator.ne) else function(number.settle(), other)
    return function(other, number.settle()) if reflected else function(number.settle(), other)


_add_operators()


_OF_SIZES: dict[Any, Callable[[Any], Any]] = {int: torch.sym_int, float: torch.sym_float, math.sqrt: torch.sym_sqrt}


def length(value: Any) -> Any:
    """A version of `len` that keeps a varying size symbolic. The builtin would fix its value."""
    return value.shape[0] if isinstance(value, torch_compat.FakeTensor) and value.dim() else len(value)


def deferring(function: Callable[..., Any]) -> Callable[..., Any]:
    """A version of `float`, `int` or a `math` function that keeps a symbolic number, or a tensor's value, symbolic."""

    def deferred(*operands: Any, **keywords: Any) -> Any:
        if keywords:
            return function(*operands, **keywords)
        if len(operands) == 1 and varies(operands[0]) and function in _OF_SIZES:
            return _OF_SIZES[function](operands[0])
        return apply(function, *[each.item() if isinstance(each, Tensor) else each for each in operands])

    return deferred


_DEFERRED_MATH = ("exp", "log", "log2", "log10", "sqrt", "cos", "sin", "tanh", "pow", "isfinite", "isnan", "isinf")
PROXIES: dict[int, Any] = {id(getattr(math, name)): deferring(getattr(math, name)) for name in _DEFERRED_MATH}
"""By `id`: what the user's code sees in place of `math` and its functions."""
PROXIES[id(math)] = types.SimpleNamespace(
    **{name: PROXIES.get(id(member), member) for name, member in vars(math).items()}
)

# Ops that give the same result for a number as for a tensor that holds it.
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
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
    args, kwargs = tree_map(_constant, (args, kwargs))
    return function(*args, **kwargs)


def _constant(value: Any) -> Any:
    return value.settle() if is_symbolic(value) else value


def has_symbolic(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(is_symbolic, tree_leaves((args, kwargs))))
