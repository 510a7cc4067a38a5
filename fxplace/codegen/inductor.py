"""Compiles runs of ATen ops with Inductor."""

import contextlib
import functools
import statistics
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxplace.core import torch_compat
from fxplace.errors import FxplaceError

DEVICE_TYPES = ("cpu", "cuda", "xpu", "mps")
_MANY_OPS, _SMALL_BYTES = 64, 2**18
_compiling = threading.Lock()


class InductorFuser:
    longest_run = sys.maxsize
    quick_bytes = 0

    def __init__(self, threads: int) -> None:
        self._settings = {
            "cpp.threads": threads,
            "fallback_random": True,
            "size_asserts": False,
            "layout_optimization": False,  # It suits a forward alone. Backward would convert every image back.
        }
        self._kernels: dict[object, Callable[..., Sequence[Any]]] = {}
        """By code and input layout, so that identical layers share one."""

    def accepts(self, node: fx.Node) -> bool:
        return isinstance(node.target, torch_compat.OpOverload) and not node.meta["is_dynamic"] and bool(node.users)

    def fuse(self, nodes: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]) -> Callable[..., Sequence[Any]]:
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"input_{position}") for position, node in enumerate(inputs)}
        for node in nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.call_function(_opaque_ops().get(node.target, node.target), args, kwargs)
        graph.output(tuple(copies[node] for node in outputs))
        module = fx.GraphModule({}, graph)
        is_bound_by_python = _is_bound_by_python(nodes)
        by_strides: dict[object, Callable[..., Sequence[Any]]] = {}

        # Compiled on first use: only then are the strides certain, and a kernel is right for one layout alone.
        def run(*values: Tensor) -> Sequence[Any]:
            strides = tuple(map(Tensor.stride, values))
            if strides not in by_strides:
                by_strides[strides] = self._kernel(module, values, is_bound_by_python)
            return by_strides[strides](*values)

        return run

    def _kernel(self, module: fx.GraphModule, values: Sequence[Tensor], in_cpp: bool) -> Callable[..., Sequence[Any]]:
        key = (module.code, *((value.shape, value.stride(), value.dtype, value.device) for value in values))
        with _compiling:
            if key not in self._kernels and in_cpp and all(value.is_cpu for value in values):
                with contextlib.suppress(Exception):  # The C++ wrapper lacks some ops that the Python one has.
                    settings = self._settings | {"cpp_wrapper": True}
                    self._kernels[key] = torch_compat.inductor_compile(module, values, settings)
            if key not in self._kernels:
                try:
                    self._kernels[key] = torch_compat.inductor_compile(module, values, self._settings)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:
                    reason = str(error).strip().partition("\n")[0]
                    raise FxplaceError(f'Inductor cannot compile this step ({reason}). Use backend="aten".') from error
        return self._kernels[key]


@functools.cache
def _opaque_ops() -> dict[Any, Any]:
    """Inductor takes the weight of oneDNN's matmul for a constant. Under another name, it just calls the op."""
    linear = torch_compat.onednn_linear()
    opaque = {}
    for op, weight in () if linear is None else ((linear.default, 1), (linear.binary, 2)):
        schema = torch_compat.schema_of(op)
        name = f"onednn_linear_{schema.overload_name}"
        torch.library.define(f"fxplace::{name}", str(schema)[str(schema).index("(") :])
        torch.library.impl(f"fxplace::{name}", "cpu", op.__call__)
        torch.library.register_fake(f"fxplace::{name}", functools.partial(_blank_matmul, weight))
        opaque[op] = getattr(torch.ops.fxplace, name).default
    return opaque


def _blank_matmul(weight: int, *args: Any) -> Any:
    return args[0].new_empty(len(args[0]), len(args[weight]))


def _is_bound_by_python(nodes: Sequence[fx.Node]) -> bool:
    """Whether to call the kernels from C++, which holds no GIL and takes twice as long to compile."""
    return len(nodes) >= _MANY_OPS and statistics.mean(node.meta["bytes"] for node in nodes) <= _SMALL_BYTES
