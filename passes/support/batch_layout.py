"""Where the batch enters a graph and leaves it: whole, or as each rank's own rows."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import fx

from fxplace.core import ir
from fxplace.core.ir import Split
from fxplace.core.sizes import Dim, exact_quotient, shape_of
from fxplace.errors import PlacementError
from fxplace.passes.support.context import Context


class BatchLayout(NamedTuple):
    size: Dim
    """The rows to deal out; 1 if the step cannot be split."""
    whole: Mapping[fx.Node, Split]
    """The inputs that every process has in full, and cuts."""
    inputs: Mapping[fx.Node, Split] = {}
    """Those that arrive in shards."""
    stores: Mapping[fx.Node, Split | None] = {}
    """Those that may leave in shards. None takes its value's own split, if that has one."""
    ragged: frozenset[Any] = frozenset()
    """The sizes that differ between the shards."""

    @property
    def blocks(self) -> Dim:
        """How many times over a whole input has the batch, as one of chosen and rejected answers has it twice."""
        return next((split.outer for split in self.whole.values()), 1)

    def require_known_rows(self, labelled: Collection[fx.Node]) -> None:
        for node in (node for node in self.stores if node not in labelled):
            value, batch = ir.operand(node), self.size
            if any(
                size == batch or (type(size) is not int and size.has(batch)) for size in shape_of(value.meta["val"])
            ):
                raise PlacementError(
                    f"{value.meta['source']}: this result grows with the batch, but which part of it is each rank's "
                    "cannot be told. Return it with the batch as a dimension of its own, reduce it, or use "
                    'batch="whole".'
                )


def batch_layout(graph: fx.Graph, context: Context) -> BatchLayout:
    shapes = (slot.shape[slot.batch_dim] for slot in context.script.slots if slot.batch_dim is not None)
    if (size := next(shapes, None)) is not None:
        slots = {node: context.slot_of(node) for node in graph.find_nodes(op="placeholder")}
        inputs = {node: Split(slot.batch_dim) for node, slot in slots.items() if slot and slot.batch_dim is not None}
        return BatchLayout(size, {}, inputs, _own_rows(graph, context, size), context.script.ragged)
    whole = _whole_inputs(graph, context)
    sizes = (exact_quotient(shape_of(node.meta["val"])[split.dim], split.outer) for node, split in whole.items())
    return BatchLayout(1 if ir.reads_storage(graph) else next(sizes, 1), whole)


def _whole_inputs(graph: fx.Graph, context: Context) -> dict[fx.Node, Split]:
    """The tensor arguments that have the batch, which is as long as the first of them says."""
    found = []
    for node in graph.find_nodes(op="placeholder"):
        slot, shape = context.slot_of(node), shape_of(node.meta["val"])
        if slot and slot.kind == "argument" and node.meta["read"].kind == "tensor":
            dim = 1 if context.strategy.head_groups else context.options.batch_dim_of(slot.argument or "")
            if dim is not None and -len(shape) <= dim < len(shape) and shape[dim] not in (0, 1):
                found.append((node.meta["read"].index, node, dim % len(shape)))
    found.sort(key=lambda entry: entry[0])
    sizes = [shape_of(node.meta["val"])[dim] for _, node, dim in found]
    blocks = 2 if found and not context.strategy.head_groups and _is_parted_in_halves(graph, sizes[0]) else 1
    return {node: Split(dim, blocks) for (_, node, dim), size in zip(found, sizes, strict=True) if size == sizes[0]}


def _is_parted_in_halves(graph: fx.Graph, rows: Dim) -> bool:
    """As a batch of chosen and then rejected answers is. A micro-batch then takes the same rows of each half."""
    return (
        type(rows) is int
        and rows > 2
        and any(
            ir.is_aten(node)
            and ir.op_name(node) in ("split", "split_with_sizes", "slice")
            and ir.arguments(node)["dim"] == 0
            and ir.operand(node).op != "placeholder"
            and shape_of(ir.operand(node).meta["val"])[0] == rows
            and {2 * shape_of(each)[0] for each in ir.tensors_of(node)} == {rows}
            for node in graph.nodes
        )
    )


def _own_rows(graph: fx.Graph, context: Context, batch: Dim) -> dict[fx.Node, Split | None]:
    """The stores that may give each rank its own rows: the results, and writes to the batch."""
    script = context.script
    results = script.results.union(each.key for each in script.answers)
    stores: dict[fx.Node, Split | None] = {}
    for node in graph.find_nodes(op="call_function", target=ir.store):
        slot, shape = context.slot_of(node), shape_of(node.meta["val"])
        if node.args[1] in results:
            stores[node] = Split(shape.index(batch)) if type(batch) is not int and batch in shape else None
        elif slot and slot.batch_dim is not None:
            stores[node] = Split(slot.batch_dim)
    return stores
