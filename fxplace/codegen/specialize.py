"""Writes a task out as a plain graph for one device and one size of micro-batch."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, fx

from fxplace.codegen import kernel_inputs
from fxplace.codegen.host import buffers as buffers
from fxplace.codegen.rng import RandomOp
from fxplace.core import ir
from fxplace.core.sizes import (
    START,
    SYMBOLIC,
    Dim,
    Extent,
    Values,
    evaluator,
    expression,
    memory_order,
    shape_of,
    share_of,
    value_of,
)
from fxplace.planning.schedule.tasks import Bundle, Task

aten = torch.ops.aten


@dataclass(frozen=True)
class Variant:
    device: torch.device
    rows: Dim
    """`ROWS`, if the batch size varies."""
    batch: Dim
    is_first: bool
    """Whether it starts the running sums."""
    is_seeded: bool
    repeated_draws: frozenset[int]
    threads: int
    is_budgeted: bool


def local_shape(node: fx.Node, rows: Dim, batch: Dim) -> list[Dim]:
    shape = list(shape_of(ir.tensors_of(node)[0]))
    layout = node.meta.get("layout")
    layout = layout[0] if type(layout) is tuple else layout
    if isinstance(layout, ir.Split):
        shape[layout.dim] = share_of(shape[layout.dim], rows, batch)
    return shape


class Specialization:
    """The graph takes the input bundles' values, the running sums, an `Extent` and its `Draws`.

    It returns the output bundles' values, then the stored ones.
    """

    def __init__(
        self, task: Task, bundles: Sequence[Bundle], constants: Mapping[str, Any], variant: Variant, sizes: Values
    ) -> None:
        """`sizes` has typical values for `START`, `ROWS` and the plan's symbols, by which kernels are chosen."""
        self.sizes = sizes
        self._share = value_of(variant.rows, sizes) / value_of(variant.batch, sizes)
        self._formulas: dict[Dim, fx.Node] = {}
        self.graph = ir.Graph()
        self.variant = variant
        self._constants = constants
        self._made: dict[fx.Node, fx.Node] = {}
        self.inputs = [[self._input(value) for value in bundles[bundle].values] for bundle in task.inputs]
        running = [bundles[bundle].values for bundle in task.outputs if bundles[bundle].kind == "running"]
        self.sums = [] if variant.is_first else [[self._input(value) for value in values] for values in running]
        self.extent, self.draws = self.graph.placeholder("extent"), self.graph.placeholder("draws")
        self.extent.meta["bytes"] = self.draws.meta["bytes"] = 0
        self._own = set(task.nodes)
        for node in task.nodes:
            if node not in self._made or node.target is ir.accumulate:
                self._add(node)
        self._bundle_sizes = [len(bundles[bundle].values) for bundle in task.outputs]
        stores = [node for node in task.nodes if node.target is ir.store]
        self._keys = [node.args[1] for node in stores]
        results = [value for bundle in task.outputs for value in bundles[bundle].values]
        self.graph.output([self._made[value] for value in (*results, *stores)])

    def results(self) -> tuple[list[list[fx.Node]], dict[Any, fx.Node]]:
        """The output bundles, and the stored values by key."""
        returned: Any = iter(self.graph.output_node().args[0])  # type: ignore[arg-type]
        bundles = [list(itertools.islice(returned, count)) for count in self._bundle_sizes]
        return bundles, dict(zip(self._keys, returned, strict=True))

    def call(self, like: fx.Node, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> fx.Node:
        """Insert a call whose result has the form of `like`, which is a node of the plan or of this graph."""
        args, kwargs = fx.node.map_aggregate((args, kwargs), self._with_size_worked_out)
        node = self.graph.create_node("call_function", op, args, kwargs, name="value")
        node.meta = self._described(like)
        return node

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        old.replace_all_uses_with(new)
        self.graph.erase_node(old)

    def typical_shape(self, node: fx.Node) -> list[int]:
        return [value_of(size, self.sizes) for size in local_shape(node, self.variant.rows, self.variant.batch)]

    def _with_size_worked_out(self, argument: Any) -> Any:
        if not isinstance(argument, (*SYMBOLIC, sympy.Basic)):
            return argument
        formula = expression(argument)
        if type(formula) is int:
            return formula
        if formula not in self._formulas:
            with self.graph.inserting_after(self.draws):
                node = self.graph.call_function(_Formula(formula, tuple(self.sizes)), (self.extent,))
            node.meta = {
                "formula": formula,
                "val": value_of(formula, self.sizes),
                "bytes": 0,
                "is_data_dependent": False,
            }
            self._formulas[formula] = node
        return self._formulas[formula]

    def _described(self, like: fx.Node) -> dict[str, Any]:
        if like.graph is self.graph:
            return dict(like.meta)
        return {
            "val": like.meta["val"],
            "layout": like.meta.get("layout"),
            "phase": like.meta["phase"],
            "bytes": ir.local_bytes(like, self._share),
            "is_data_dependent": any(map(ir.is_data_dependent, (like, *like.all_input_nodes))),
        }

    def _input(self, value: fx.Node) -> fx.Node:
        self._made[value] = node = self.graph.placeholder(f"input_{len(self._made)}")
        node.meta = self._described(value)
        return node

    def _add(self, node: fx.Node) -> None:
        if self._is_summed_in_place(node):
            return
        self._made[node] = self._translate(node)
        for user in node.users:  # A tuple is taken apart at once, so that only tensors live on.
            if user.target is operator.getitem and user in self._own:
                self._made[user] = self.call(user, operator.getitem, self._made[node], user.args[1])

    def _translate(self, node: fx.Node) -> fx.Node:
        variant, op = self.variant, node.target
        if node.op == "get_attr":
            return self.call(node, _DeviceConstant(self._constants[str(op)], variant.device))
        if op is ir.accumulate:
            return self._accumulate(node)
        args: Any
        kwargs: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._made.__getitem__)
        if op in (ir.transfer, ir.offload, ir.refetch, ir.store):
            return args[0]  # type: ignore[no-any-return]
        if op is ir.total:
            dtype = node.meta["val"].dtype
            return (
                args[0]
                if args[0].meta["val"].dtype == dtype
                else self.call(node, aten._to_copy.default, args[0], dtype=dtype)
            )
        if op is ir.cut:
            order = None if node.meta["is_view"] else memory_order(node.meta["val"])
            return self.call(node, _cut, args[0], START, variant.rows, variant.batch, *node.meta["layout"], order)
        if op is ir.join:
            return self.call(node, join_rows, args[0], *ir.operand(node).meta["layout"], memory_order(node.meta["val"]))
        if (position := node.meta.get("size_argument")) is not None:
            shape = local_shape(node, variant.rows, variant.batch)
            args = (
                *args[:position],
                shape if isinstance(args[position], list | tuple) else shape[0],
                *args[position + 1 :],
            )
        if positions := node.meta.get("row_arguments"):
            args = [self._in_own_rows(each) if at in positions else each for at, each in enumerate(args)]
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": variant.device}
        if adapters := kernel_inputs.adapters(node, variant.device):
            args = [
                self.call(value, adapters[name], value) if name in adapters and value is not None else value
                for name, value in zip(ir.arguments(node), args, strict=False)
            ]
        if kernel_inputs.needs_single_precision(node, variant.device):
            dtypes = [getattr(each, "dtype", None) for each in node.meta["val"]]
            return self.call(node, kernel_inputs.InSinglePrecision(op, dtypes), *args, **kwargs)
        # If one is wrapped, all are: a wrapped op may run ahead of a fused run, which would change the order of draws.
        if ir.is_random(node) and (variant.is_seeded or variant.repeated_draws):
            wrapped = RandomOp(op, node.meta["draw"], variant.device, node.meta["draw"] in variant.repeated_draws)
            return self.call(node, wrapped, self.draws, *args, **kwargs)
        if ir.keeps_unreduced(node):
            return self.call(node, aten.clone.default, self.call(node, op, *args, **kwargs))  # type: ignore[arg-type]
        # A cut, a copy or a compiler may have changed the strides on which the traced view relied.
        return self.call(node, aten.reshape.default if op is aten.view.default else op, *args, **kwargs)  # type: ignore[arg-type]

    def _in_own_rows(self, count: Any) -> Any:
        if isinstance(count, list | tuple):
            return list(map(self._in_own_rows, count))
        return None if count is None else share_of(expression(count), self.variant.rows, self.variant.batch)

    def _is_summed_in_place(self, node: fx.Node) -> bool:
        """Whether this matmul goes straight into its running sum, which saves a pass over both."""
        if node.target is not aten.mm.default or self.variant.device.type not in ("cpu", "cuda"):
            return False
        if self.variant.is_first or len(node.users) != 1:
            return False
        (user,) = node.users
        return user.target is ir.accumulate and user.meta["val"].dtype == node.meta["val"].dtype

    def _accumulate(self, node: fx.Node) -> fx.Node:
        term, dtype = ir.operand(node), node.meta["val"].dtype
        if self._is_summed_in_place(term):
            left, right = (self._made[value] for value in term.args)  # type: ignore[index]
            return self.call(node, aten.addmm_.default, self._made[node], left, right)
        if not self.variant.is_first:
            return self.call(node, aten.add_.Tensor, self._made[node], self._made[term])
        if ir.adopts_first_term(node, self._own):
            return self._made[term]
        return self.call(node, aten._to_copy.default, self._made[term], dtype=dtype)


class _Formula:
    def __init__(self, formula: Dim, symbols: tuple[Any, ...]) -> None:
        self.__name__ = "size"
        self._evaluate = evaluator((formula,), symbols)

    def __call__(self, extent: Extent) -> Any:
        return self._evaluate(*extent)[0]


class _DeviceConstant:
    def __init__(self, value: Any, device: torch.device) -> None:
        self.__name__ = "constant"
        self._value = value
        self._device = device

    def __call__(self) -> Any:
        return self._value.to(self._device) if isinstance(self._value, Tensor) else self._value


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    """Some kernels silently rely on the memory order that was traced."""
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def _cut(whole: Tensor, start: int, rows: int, batch: int, dim: int, outer: int, order: list[int] | None) -> Tensor:
    inner = whole.shape[dim] // (batch * outer)
    if order is None:
        return whole.narrow(dim, start * inner, rows * inner)
    part = whole.unflatten(dim, (outer, batch * inner)).narrow(dim + 1, start * inner, rows * inner)
    return _in_order(part.flatten(dim, dim + 1), order)


def join_rows(parts: Sequence[Tensor], dim: int, outer: int, order: list[int]) -> Tensor:
    joined = torch.cat([part.unflatten(dim, (outer, part.shape[dim] // outer)) for part in parts], dim + 1)
    return _in_order(joined.flatten(dim, dim + 1), order)
