"""Compiles runs of ATen ops with Inductor."""

import contextlib
import functools
import itertools
import logging
import operator
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxplace.codegen.specialize import Specialization
from fxplace.core import ir, torch_compat
from fxplace.core.machine import gc_pause
from fxplace.core.ops import traits
from fxplace.core.ops.traits import Trait
from fxplace.core.sizes import Dim, Values, dense_strides, evaluator, expression, shape_of, strides_of, without_repeats
from fxplace.errors import FxplaceError

DEVICE_TYPES = ("cpu", "cuda", "xpu", "mps")
_MANY_OPS, _SMALL_BYTES = 64, 2**18
log = logging.getLogger("fxplace")


class InductorFuser:
    """Compiles when a plan is loaded, so that no rank compiles while another waits for its message."""

    longest_run = sys.maxsize
    quick_bytes = 0

    def __init__(self, threads: int) -> None:
        self._settings = {
            "cpp.threads": threads,
            "fallback_random": True,
            "layout_optimization": False,  # It suits a forward alone. Backward would convert every image back.
        }
        self._kernels: dict[object, _Kernel] = {}
        """By code and input layout, so that identical layers, and plans for other sizes, share one."""

    def accepts(self, node: fx.Node) -> bool:
        if not isinstance(node.target, torch_compat.OpOverload) or node.meta["is_data_dependent"] or not node.users:
            return False
        is_opaque = node.target.namespace == "fxplace" or traits.has(node.target, Trait.KEEPS_SEED)
        return not is_opaque and all(
            "formula" in each.meta or (isinstance(each.meta["val"], Tensor) and each.meta["layout"] is not ir.OPAQUE)
            for each in node.all_input_nodes
        )

    def fuse(
        self, task: Specialization, nodes: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]
    ) -> Callable[..., Sequence[Any]]:
        is_tensor = ["formula" not in each.meta for each in inputs]
        layouts = tuple(_layout(each, task) for each in itertools.compress(inputs, is_tensor))
        formulas = [each.meta["formula"] for each in inputs if "formula" in each.meta]
        used = [*formulas, *(size for layout in layouts for size in layout.shape)]
        free = {symbol for size in used for symbol in getattr(size, "free_symbols", ())}
        is_used = [symbol in free for symbol in task.sizes]
        sizes = dict(itertools.compress(task.sizes.items(), is_used))
        module = _as_module(nodes, inputs, outputs, tuple(sizes))
        key = (module.code, layouts, tuple(formulas), tuple(sizes), task.variant.device)
        if key not in self._kernels:
            in_cpp = task.variant.device.type == "cpu" and _is_bound_by_python(nodes)
            self._kernels[key] = _Kernel(module, layouts, sizes, task.variant.device, self._settings, in_cpp)
        kernel = self._kernels[key]
        return lambda extent, *values: kernel(
            tuple(itertools.compress(extent, is_used)), itertools.compress(values, is_tensor)
        )


class _Layout(NamedTuple):
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    dtype: torch.dtype


def _layout(node: fx.Node, task: Specialization) -> _Layout:
    value, shape = node.meta["val"], tuple(task.local_shape(node))
    is_as_traced = shape == shape_of(value) and all(type(size) is int for size in (*shape, *strides_of(value)))
    return _Layout(shape, strides_of(value) if is_as_traced else tuple(dense_strides(shape, value)), value.dtype)


def _as_module(
    nodes: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node], symbols: tuple[Any, ...]
) -> fx.GraphModule:
    """It takes the symbols' values and the tensors, and works out its other sizes itself."""
    graph = ir.Graph()
    values = tuple(graph.placeholder(f"size_{position}") for position in range(len(symbols)))
    tensors = (each for each in inputs if "formula" not in each.meta)
    copies = {node: graph.placeholder(f"input_{position}") for position, node in enumerate(tensors)}
    for node in inputs:
        if "formula" in node.meta:
            worked_out = graph.call_function(evaluator((node.meta["formula"],), symbols), values)
            copies[node] = graph.call_function(operator.getitem, (worked_out, 0))
    for node in nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.call_function(_opaque_ops().get(node.target, node.target), args, kwargs)
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule({}, graph)


class _Kernel:
    """Compiled code is right for one layout of its inputs, and for the sizes that its guards allow."""

    def __init__(
        self,
        module: fx.GraphModule,
        layouts: Sequence[_Layout],
        sizes: Values,
        device: torch.device,
        settings: dict[str, Any],
        in_cpp: bool,
    ) -> None:
        self._module = module
        self._strides = [evaluator(layout.strides, tuple(sizes)) for layout in layouts]
        self._expected = functools.lru_cache(maxsize=64)(self._work_out)
        environment = torch_compat.ShapeEnv()
        with (
            torch_compat.ONE_TRACE_AT_A_TIME,
            torch_compat.treating_one_as_any_size() if sizes else contextlib.nullcontext(),
        ):
            own = [torch_compat.new_size(environment, str(symbol), max(value, 2)) for symbol, value in sizes.items()]
            with torch_compat.FakeTensorMode(shape_env=environment, static_shapes=True):
                fakes = [
                    torch.empty_strided(
                        evaluator(layout.shape, tuple(sizes))(*own), strides(*own), dtype=layout.dtype, device=device
                    )
                    for layout, strides in zip(layouts, self._strides, strict=True)
                ]
            symbols = tuple(map(expression, own))
            self._compiled = _compile(module, [*own, *fakes], settings, in_cpp)
        self._guards = evaluator(tuple(each for each, _ in torch_compat.size_assumptions(environment)), symbols)

    def __call__(self, sizes: tuple[int, ...], tensors: Iterable[Tensor]) -> Sequence[Any]:
        is_allowed, expected = self._expected(sizes)
        if not is_allowed:  # Rare, and so not worth a compile.
            return self._module(*sizes, *tensors)  # type: ignore[no-any-return]
        pairs = zip(tensors, expected, strict=True)
        laid_out = [each if each.stride() == strides else _restrided(each, strides) for each, strides in pairs]
        return self._compiled(*sizes, *laid_out)  # type: ignore[no-any-return]

    def _work_out(self, sizes: tuple[int, ...]) -> tuple[bool, list[tuple[int, ...]]]:
        return 0 not in sizes and all(self._guards(*sizes)), [strides(*sizes) for strides in self._strides]


def _restrided(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if all(
        size <= 1 or own == wanted for size, own, wanted in zip(tensor.shape, tensor.stride(), strides, strict=True)
    ):
        return tensor.as_strided(tensor.shape, strides)
    distinct = without_repeats(tensor, strides)
    return tensor.new_empty_strided(distinct.shape, strides).copy_(distinct).as_strided(tensor.shape, strides)


@gc_pause.resumed()
def _compile(module: fx.GraphModule, inputs: list[Any], settings: dict[str, Any], in_cpp: bool) -> Callable[..., Any]:
    if in_cpp:
        try:
            return torch_compat.inductor_compile(module, inputs, settings | {"cpp_wrapper": True})
        except Exception as error:
            log.debug("Inductor's C++ wrapper cannot take this run, so it gets the Python one: %s", error)
    try:
        return torch_compat.inductor_compile(module, inputs, settings)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise FxplaceError(f'Inductor cannot compile this step ({reason}). Use backend="aten".') from error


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
    return args[0].new_empty(args[0].shape[0], args[weight].shape[0])


def _is_bound_by_python(nodes: Sequence[fx.Node]) -> bool:
    """Whether to call the kernels from C++, which holds no GIL and takes twice as long to compile."""
    return len(nodes) >= _MANY_OPS and statistics.mean(node.meta["bytes"] for node in nodes) <= _SMALL_BYTES
