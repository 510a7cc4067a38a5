"""Sizes that vary between calls.

Such a size is a symbol of the plan. Passes compare sizes as expressions, so that no decision rests on two sizes that
happen to be equal, and price them at one set of values. A size that depends on the data is another matter: it is known
only once an op has run.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor

from fxplace.core import torch_compat

Dim = Any
"""An int, or a sympy expression of the plan's symbols."""
Values = Mapping[Any, int]
"""A value for each symbol, in the plan's order."""
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
START, ROWS = sympy.Symbol("start", integer=True, nonnegative=True), sympy.Symbol("rows", integer=True, positive=True)
"""The first row of the running micro-batch, and its count of rows."""
Extent = tuple[int, ...]
"""What a task knows of its call: the values of `START`, `ROWS` and the plan's symbols."""


def expression(size: Any) -> Dim:
    found = size.node.expr if isinstance(size, SYMBOLIC) else size
    return int(found) if isinstance(found, sympy.Integer) else found


def shape_of(tensor: Tensor) -> tuple[Dim, ...]:
    return tuple(size if type(size) is int else expression(size) for size in tensor.shape)


def strides_of(tensor: Tensor) -> tuple[Dim, ...]:
    return tuple(stride if type(stride) is int else expression(stride) for stride in tensor.stride())


def varies(size: object) -> bool:
    """Whether it follows from the sizes of the call's tensors, and is no plain number."""
    return isinstance(size, SYMBOLIC) and not depends_on_data(size)


def depends_on_data(size: object) -> bool:
    return isinstance(size, SYMBOLIC) and torch_compat.has_unbacked_symbols(size.node.expr)


def value_of(size: Any, values: Values) -> Any:
    """A size that depends on the data counts as its upper bound, if it has one."""
    if type(size) is int:
        return size
    if depends_on_data(size):
        return torch_compat.upper_bound(size) or 1
    return evaluator((expression(size),), tuple(values))(*values.values())[0]


@functools.lru_cache(maxsize=4096)
def evaluator(expressions: tuple[Dim, ...], symbols: tuple[Any, ...]) -> Callable[..., tuple[Any, ...]]:
    """A function from the values of `symbols` to those of `expressions`, which is far quicker than sympy."""
    results = "".join(f"{torch_compat.as_python(sympy.sympify(each, strict=True))}, " for each in expressions)
    names = ", ".join(each.name for each in symbols)
    scope = {
        "__name__": "sizes",
        "math": math,
        "torch": torch,
        "min": _variadic(torch.sym_min),
        "max": _variadic(torch.sym_max),
    }
    exec(f"def sizes({names}): return ({results})", scope)
    return scope["sizes"]  # type: ignore[return-value]


def _variadic(choose: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *sizes: functools.reduce(choose, sizes)


@functools.lru_cache(maxsize=4096)
def share_of(size: Dim, rows: Dim, batch: Dim) -> Dim:
    """What is left of a dimension that holds the whole batch, in a micro-batch of `rows`."""
    rest = exact_quotient(size, batch)
    return expression(torch_compat.FloorDiv(size, batch) * rows if rest is None else rest * rows)


@functools.lru_cache(maxsize=4096)
def exact_quotient(total: Dim, part: Dim) -> Dim | None:
    """None unless `part` divides `total` whatever the symbols' values."""
    if type(total) is int and type(part) is int:
        return total // part if part and total % part == 0 else None
    quotient = sympy.factor(total) / sympy.factor(part)
    return expression(quotient) if quotient.is_integer else None


def memory_order(tensor: Tensor) -> list[int]:
    """Its dimensions from the outermost in memory to the innermost. Expanded ones come first."""

    def length(stride: Any) -> tuple[float, int]:
        if type(stride) is int:
            return stride or math.inf, 0
        # A factor that is 1 in the traced call need not be so in others.
        return torch_compat.traced_value(stride), len(stride.node.expr.free_symbols)

    lengths = list(map(length, tensor.stride()))
    return sorted(range(tensor.dim()), key=lengths.__getitem__, reverse=True)


def dense_strides(shape: Sequence[Any], like: Tensor) -> list[Any]:
    """The strides with which `shape` lies as `like` does: in its memory order, with no gaps, and as expanded."""
    strides: list[Any] = [0] * len(shape)
    step, traced = 1, strides_of(like)
    for dim in reversed(memory_order(like)):
        if traced[dim] != 0:
            strides[dim], step = step, step * (max(shape[dim], 1) if type(shape[dim]) is int else shape[dim])
    return strides


def is_contiguous(tensor: Tensor) -> bool:
    """Unlike the tensor's own method, it does not ask what values the symbols have."""
    return _has_no_gaps(tensor, range(tensor.dim()))


def is_dense(tensor: Tensor) -> bool:
    """Whether some order of its dimensions is contiguous."""
    return _has_no_gaps(tensor, memory_order(tensor))


def _has_no_gaps(tensor: Tensor, order: Sequence[int]) -> bool:
    shape, strides, step = shape_of(tensor), strides_of(tensor), 1
    for dim in reversed(order):
        if shape[dim] != 1 and strides[dim] != step and _without_clamps(strides[dim]) != _without_clamps(step):
            return 0 in shape
        step = step * shape[dim]
    return True


@functools.lru_cache(maxsize=4096)
def _without_clamps(stride: Dim) -> Dim:
    """torch writes `Max(1, size)` into strides, for the sake of empty tensors."""
    if type(stride) is int:
        return stride
    is_clamp = lambda part: type(part).__name__ == "Max" and len(part.args) == 2 and part.args[0] == 1  # noqa: E731
    return expression(sympy.expand(stride.replace(is_clamp, lambda part: part.args[1])))


def strided_copy(tensor: Tensor, pin_memory: bool = False) -> Tensor:
    """Unlike `clone`, it keeps any strides."""
    strides = tensor.stride()
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device, pin_memory=pin_memory)
    if 0 in strides:
        without_repeats(copy, strides).copy_(without_repeats(tensor, strides))
        return copy
    return copy.copy_(tensor)


def without_repeats(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Narrow each expanded dimension to one element."""
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)]
