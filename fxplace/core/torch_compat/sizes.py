"""Symbolic sizes."""

import contextlib
import functools
import importlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    free_unbacked_symbols,
)
from torch.utils._sympy.printers import PythonPrinter


@contextlib.contextmanager
def tracing_symbolic_sizes() -> Iterator[None]:
    """Without the Python dispatcher, some ops fix their sizes without a word."""
    with contextlib.ExitStack() as stack:
        for op, kernels in _kernels_as_for_fixed_sizes():
            stack.enter_context(mock.patch.dict(op.py_kernels, kernels, clear=True))
            stack.enter_context(mock.patch.dict(op._dispatch_cache, clear=True))
        with enable_python_dispatcher(), treating_one_as_any_size():
            yield


def _kernels_as_for_fixed_sizes() -> Iterator[tuple[Any, dict[Any, Any]]]:
    """The Python dispatcher's own give dropout other masks on the host, and take upsampling apart into slow gathers."""
    aten, keys, decompositions = (
        torch.ops.aten,
        torch.DispatchKey,
        importlib.import_module("torch._decomp.decompositions"),
    )

    def by_size(op: Any, input: Tensor, size: Any, *rest: Any) -> Any:
        size = decompositions.upsample_compute_output_size(input.size(), size, rest[-1])
        return op(input, size, *rest[:-1], *(rest[-1] or [None] * len(size)))

    yield aten.dropout.default, {}
    for name in ["linear1d", "bilinear2d", "bicubic2d", "trilinear3d", "nearest1d", "nearest2d", "nearest3d"]:
        packet, backward = getattr(aten, f"upsample_{name}"), getattr(aten, f"upsample_{name}_backward").default
        yield packet.default, {keys.Meta: lambda input, size, *_: _like(input, (*input.shape[:2], *size))}
        yield packet.vec, {keys.CompositeImplicitAutograd: functools.partial(by_size, packet.default)}
        yield backward, {keys.Meta: lambda grad, _, size, *__: _like(grad, size)}


def _like(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    memory_format = torch._prims_common.suggest_memory_format(tensor)
    return torch.empty(shape, dtype=tensor.dtype, device=tensor.device, memory_format=memory_format)


def treating_one_as_any_size() -> contextlib.AbstractContextManager[Any]:
    return symbolic_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined, no-any-return]


def new_size(shape_env: Any, name: str, value: int) -> torch.SymInt:
    """A symbol that is traced with `value`, and may be anything from 1 up."""
    source = importlib.import_module("torch._dynamo.source").ConstantSource(name)
    symbol = shape_env.create_symbol(value, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
    size: torch.SymInt = shape_env.create_symintnode(symbol, hint=value, source=source)
    return size


def new_large_size(shape_env: Any, name: str, value: int) -> torch.SymInt:
    """The same, from 2 up."""
    source = importlib.import_module("torch._dynamo.source").ConstantSource(name)
    size: torch.SymInt = shape_env.create_symintnode(
        shape_env.create_symbol(value, source, DimDynamic.DYNAMIC), hint=value
    )
    return size


def symbolic_value(shape_env: Any, kind: str, expression: Any) -> Any:
    """A `SymInt`, `SymFloat` or `SymBool`, with the value that its symbols had in the trace."""
    wrapper: Any
    wrapper, plain = {
        "SymInt": (torch.SymInt, int),
        "SymFloat": (torch.SymFloat, float),
        "SymBool": (torch.SymBool, bool),
    }[kind]
    values = shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
    return wrapper(SymNode(expression, shape_env, plain, plain(expression.xreplace(values))))


@functools.cache
def size_functions() -> dict[str, Any]:
    """By name, the kinds of sympy expression that a size or an assumption may have."""
    own = importlib.import_module("torch.utils._sympy.functions")
    basic = (sympy.Add, sympy.Mul, sympy.Pow, sympy.And, sympy.Or, sympy.Not, type(sympy.true), type(sympy.false))
    relations = (sympy.Eq, sympy.Ne, sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge)
    found = [each for each in vars(own).values() if isinstance(each, type) and each.__module__ == own.__name__]
    return {each.__name__: each for each in (*basic, *relations, *found) if issubclass(each, sympy.Basic)}


def deferred_assertions(shape_env: Any) -> list[Any]:
    return [each.expr for group in shape_env.deferred_runtime_asserts.values() for each in group]


def size_assumptions(shape_env: Any) -> list[tuple[Any, int | None]]:
    """What a trace took its symbols to satisfy, each with the number of the guard that it comes from, if any."""
    found: list[tuple[Any, int | None]] = [(guard.expr, number) for number, guard in enumerate(shape_env.guards)]
    found += [(sympy.Eq(symbol, value, evaluate=False), None) for symbol, value in shape_env.replacements.items()]
    return [each for each in found if not has_unbacked_symbols(each[0])]


@functools.lru_cache(maxsize=4096)
def has_unbacked_symbols(expression: Any) -> bool:
    return bool(free_unbacked_symbols(expression))


def upper_bound(size: Any) -> int | None:
    bound = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(bound) if bound < 2**40 else None


def traced_value(size: Any) -> float:
    """Its value in the traced call. One that depends on the data counts as large."""
    return float(2**31 if size.node.hint is None else size.node.hint)


def as_python(expression: Any) -> str:
    return str(PythonPrinter().doprint(expression))
