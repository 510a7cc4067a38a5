"""Compiles runs of ATen ops with Inductor."""

import contextlib
import statistics
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxplace import internals, ir
from fxplace.errors import FxplaceError

DEVICE_TYPES = ("cpu", "cuda", "xpu", "mps")
_MANY_OPS, _SMALL_BYTES = 64, 2**18
_compiling = threading.Lock()


class InductorBackend:
    longest_run = sys.maxsize

    def __init__(self, threads: int) -> None:
        self._settings = {"cpp.threads": threads, "fallback_random": True, "size_asserts": False}
        self._kernels: dict[object, Callable[..., Sequence[Any]]] = {}
        """By code and input layout, so that identical layers share one."""

    def accepts(self, node: fx.Node) -> bool:
        return isinstance(node.target, internals.OpOverload) and not node.meta["is_dynamic"] and bool(node.users)

    def fuse(self, nodes: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]) -> Callable[..., Sequence[Any]]:
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"input_{position}") for position, node in enumerate(inputs)}
        for node in nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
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
                    self._kernels[key] = internals.inductor_compile(module, values, settings)
            if key not in self._kernels:
                try:
                    self._kernels[key] = internals.inductor_compile(module, values, self._settings)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:
                    reason = str(error).strip().partition("\n")[0]
                    raise FxplaceError(f'Inductor cannot compile this step ({reason}). Use backend="aten".') from error
        return self._kernels[key]


def _is_bound_by_python(nodes: Sequence[fx.Node]) -> bool:
    """Whether to call the kernels from C++, which holds no GIL and takes twice as long to compile."""
    return len(nodes) >= _MANY_OPS and statistics.mean(map(ir.nbytes, nodes)) <= _SMALL_BYTES
