"""Writes a task out as a plain graph for one device and one size of micro-batch."""

import itertools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, fx

from fxplace.codegen import kernel_inputs, tile_loop
from fxplace.codegen.checked_op import CheckedOp
from fxplace.codegen.host import buffers as buffers
from fxplace.codegen.rng import RandomOp
from fxplace.codegen.tile_loop import Ends, TileLoop, in_order
from fxplace.core import ir
from fxplace.core.kernel_flags import UnderFlags
from fxplace.core.ops.declared_rules import rules_of
from fxplace.core.sizes import (
    ROWS,
    START,
    SYMBOLIC,
    Dim,
    Extent,
    Values,
    evaluator,
    exact_quotient,
    expression,
    memory_order,
    share_of,
    value_of,
)
from fxplace.planning.schedule.tasks import Bundle, Size, Task

aten = torch.ops.aten
_TILE_START = sympy.Symbol("tile_start", integer=True, nonnegative=True)
_TILE = sympy.Symbol("tile", integer=True, positive=True)
"""Without margins. The body of a loop has these two at the end of its extent."""
_RUNNING = (ir.accumulate, ir.sum_tiles, ir.join_tiles)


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
    ends: Ends | None = None
    """For the body of a loop over tiles."""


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
        self.loops: list[tuple[TileLoop, dict[Ends, Specialization]]] = []
        for key, nodes in itertools.groupby(task.nodes, ir.loop_or_self):
            if isinstance(key, ir.Loop) and variant.ends is None:
                self._add_loop(key, replace(task, nodes=list(nodes), inputs=[0], outputs=[1]))
                continue
            for node in nodes:
                if node not in self._made or node.target in _RUNNING:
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
        op = UnderFlags(op, like.meta["flags"]) if "flags" in like.meta else op
        node = self.graph.create_node("call_function", op, args, kwargs, name="value")
        node.meta = self._described(like)
        return node

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        old.replace_all_uses_with(new)
        self.graph.erase_node(old)

    def typical_shape(self, node: fx.Node) -> list[int]:
        return [value_of(size, self.sizes) for size in self.local_shape(node)]

    def local_shape(self, node: fx.Node) -> list[Dim]:
        shape, tile = ir.local_shape(node, self.variant.rows, self.variant.batch), node.meta.get("tile")
        if isinstance(tile := tile[0] if type(tile) is tuple else tile, ir.Tile):
            _, outer, _, size = self._window(node, tile)
            shape[tile.dim] = outer * size
        return shape

    def _window(self, node: fx.Node, tile: ir.Tile) -> tuple[int, Dim, Dim, Dim]:
        """The dimension that a tile is cut from, its count of blocks, and the tile's start and size in each block."""
        assert self.variant.ends is not None
        is_first, is_last = self.variant.ends
        whole = ir.local_shape(node, ROWS, self.variant.batch)[tile.dim]
        inner = self._with_rows(
            exact_quotient(whole, tile.outer * (node.meta["loop"].tokens + tile.before + tile.after))
        )
        start, size = (
            0 if is_first else _TILE_START + tile.before,
            _TILE + is_first * tile.before + is_last * tile.after,
        )
        return tile.dim, self._with_rows(tile.outer), start * inner, size * inner

    def _with_rows(self, size: Dim) -> Dim:
        return size if type(size) is int else expression(size.xreplace({ROWS: sympy.sympify(self.variant.rows)}))

    def _add_loop(self, loop: ir.Loop, body: Task) -> None:
        members = set(body.nodes)
        reads = list({value: None for node in body.nodes for value in node.all_input_nodes if value not in members})
        results = [node for node in body.nodes if node.target in _RUNNING]
        bundles = [Bundle(0, reads, Size(), "each"), Bundle(0, results, Size(), "running")]
        tokens = self._with_rows(loop.tokens)
        sizes = {**self.sizes, _TILE_START: 0, _TILE: max(1, value_of(tokens, self.sizes) // loop.tiles)}
        runner = TileLoop(loop.tiles, any(getattr(node.meta.get("tile"), "after", 0) for node in body.nodes))
        variants = {ends: replace(self.variant, is_first=ends.is_first, ends=ends) for ends in runner.forms()}
        forms = {ends: Specialization(body, bundles, self._constants, each, sizes) for ends, each in variants.items()}
        self.loops.append((runner, forms))
        made = self.call(results[0], runner, self.extent, tokens, *map(self._made.__getitem__, reads))
        self._made |= {node: self.call(node, operator.getitem, made, at) for at, node in enumerate(results)}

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
            "tile": like.meta.get("tile"),
            "loop": like.meta.get("loop"),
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
        if op in (ir.accumulate, ir.sum_tiles):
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
            return self.call(node, _cut, args[0], START, variant.rows, variant.batch, *node.meta["layout"][:2], order)
        if op is ir.join:
            return self.call(
                node, join_rows, args[0], *ir.operand(node).meta["layout"][:2], memory_order(node.meta["val"])
            )
        if op is ir.cut_tile:
            window = self._window(node, node.meta["tile"])
            return self.call(node, tile_loop.tile_of, args[0], *window, memory_order(node.meta["val"]))
        if op is ir.join_tiles:
            return self._join_tiles(node, args[0])
        if isinstance(tile := node.meta.get("tile"), ir.Tile) and ir.slices_along(node, tile.dim):
            args = (*args[: 1 if op is aten.slice.Tensor else 2], tile.dim, *self._without_margins(node), 1)
        if (position := node.meta.get("size_argument")) is not None:
            shape = self.local_shape(node)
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
        if op is aten.native_batch_norm_backward.default and type(variant.rows) is not int:
            op = kernel_inputs.batch_norm_backward
        if kernel_inputs.needs_single_precision(node, variant.device):
            dtypes = [getattr(each, "dtype", None) for each in node.meta["val"]]
            return self.call(node, kernel_inputs.InSinglePrecision(op, dtypes), *args, **kwargs)
        # If one is wrapped, all are: a wrapped op may run ahead of a fused run, which would change the order of draws.
        if ir.is_random(node) and (variant.is_seeded or variant.repeated_draws):
            wrapped = RandomOp(op, node.meta["draw"], variant.device, node.meta["draw"] in variant.repeated_draws)
            return self.call(node, wrapped, self.draws, *args, **kwargs)
        if rules_of(op):
            return self.call(node, CheckedOp(op), *args, **kwargs)
        if ir.keeps_unreduced(node):
            return self.call(node, aten.clone.default, self.call(node, op, *args, **kwargs))  # type: ignore[arg-type]
        # A cut, a copy or a compiler may have changed the strides on which the traced view relied.
        return self.call(node, aten.reshape.default if op is aten.view.default else op, *args, **kwargs)  # type: ignore[arg-type]

    def _join_tiles(self, node: fx.Node, part: fx.Node) -> fx.Node:
        if self.variant.is_first:
            order = memory_order(node.meta["val"])
            self._made[node] = self.call(node, tile_loop.new_whole, part, self.local_shape(node), order)
        return self.call(node, tile_loop.paste_tile, self._made[node], part, *self._window(part, part.meta["tile"]))

    def _without_margins(self, node: fx.Node) -> tuple[int, int]:
        """The start and end, within this tile, of a slice along the tokens."""
        assert self.variant.ends is not None
        (is_first, is_last), own, other = self.variant.ends, node.meta["tile"], ir.operand(node).meta["tile"]
        return is_first * abs(own.before - other.before), -is_last * abs(own.after - other.after) or sys.maxsize

    def _in_own_rows(self, count: Any) -> Any:
        if isinstance(count, list | tuple):
            return list(map(self._in_own_rows, count))
        return None if count is None else share_of(expression(count), self.variant.rows, self.variant.batch)

    def _is_summed_in_place(self, node: fx.Node) -> bool:
        """Whether this matmul goes straight into its running sum, which saves a pass over both."""
        if node.target is not aten.mm.default or len(node.users) != 1 or "flags" in node.meta:
            return False
        (user,) = node.users
        if ir.is_added_to_its_sum(node):  # A first tile in the sum's own precision becomes the sum.
            return not self.variant.is_first or user.meta["val"].dtype != node.meta["val"].dtype
        is_later_term = user.target is ir.accumulate and not self.variant.is_first
        is_served = self.variant.device.type in ("cpu", "cuda")
        return is_later_term and is_served and user.meta["val"].dtype == node.meta["val"].dtype

    def _accumulate(self, node: fx.Node) -> fx.Node:
        term, dtype = ir.operand(node), node.meta["val"].dtype
        if self._is_summed_in_place(term):
            is_alike = dtype == term.meta["val"].dtype
            add = aten.addmm_.default if is_alike else tile_loop.half_matmul_adder(self.variant.device)
            factors = (self._made[value] for value in term.args)  # type: ignore[index]
            return self.call(node, add, None if self.variant.is_first else self._made[node], *factors)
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
        if isinstance(self._value, Tensor):  # Once, since a copy from the host blocks, and cannot be captured.
            self._value = self._value.to(self._device)
        return self._value


def _cut(whole: Tensor, start: int, rows: int, batch: int, dim: int, outer: int, order: list[int] | None) -> Tensor:
    inner = whole.shape[dim] // (batch * outer)
    if order is None:
        return whole.narrow(dim, start * inner, rows * inner)
    part = whole.unflatten(dim, (outer, batch * inner)).narrow(dim + 1, start * inner, rows * inner)
    return in_order(part.flatten(dim, dim + 1), order)


def join_rows(parts: Sequence[Tensor], dim: int, outer: int, order: list[int]) -> Tensor:
    joined = torch.cat([part.unflatten(dim, (outer, part.shape[dim] // outer)) for part in parts], dim + 1)
    return in_order(joined.flatten(dim, dim + 1), order)
