"""Splits the batch."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from fxplace.core import ir
from fxplace.core.ir import PARTIAL, Layout, Split
from fxplace.core.sizes import Dim, exact_quotient, memory_order, shape_of, strides_of
from fxplace.errors import PlacementError
from fxplace.passes.costing import tensor_bytes
from fxplace.passes.heads import MASKS
from fxplace.passes.support import split_rules
from fxplace.passes.support.context import Context
from fxplace.passes.support.rerouting import repeat_for_each_microbatch, share_draws
from fxplace.passes.support.split_blocks import POSITIONS
from fxplace.passes.support.split_labels import Ends, Labels

aten = torch.ops.aten
_QUICKER_THAN_A_MESSAGE = 2**20
"""Bytes of work."""


def split_batch(graph: fx.Graph, context: Context) -> None:
    """Give a `layout` to every node that can run a micro-batch at a time.

    Afterwards only `cut`, `join` and `total` cross between such nodes and whole ones. The graph serves any count.
    """
    dealt = context.options.shards > 1
    while True:
        heavy = ir.depending_on_weights(graph, context.script.slots)
        labels, ends = _label(graph, heavy, context)
        if not share_draws(graph, labels.layouts.get):
            break
    _require_known_rows(labels, ends, context)
    if context.options.is_distributed and not dealt:
        for node in [node for node, layout in labels.layouts.items() if layout is PARTIAL and node not in heavy]:
            _sum_in_one_go(node, labels, context)
    rewriter = _Rewriter(labels.layouts, context)
    for node in list(ir.values(graph)):
        node.meta["layout"] = labels.layouts.get(node)
        if node.target is operator.getitem and node in labels.layouts:
            continue
        with graph.inserting_before(node):
            wanted = labels.wanted(node)
            is_renumbered = node in labels.choices and labels.choices[node].renumbers_rows
            arguments = [
                rewriter.local_rows(value, layout)
                if is_renumbered and position == 1
                else rewriter.as_layout(value, layout, node)
                for position, (value, layout) in enumerate(wanted)
            ]
        replace_arguments(node, arguments)
        if node in labels.choices and node.target is not ir.store:
            note_size_argument(node, is_cut=node.meta["layout"] is not PARTIAL)
            if labels.choices[node].moves_blocks:
                node.meta["row_arguments"] = [at for at, name in enumerate(ir.arguments(node)) if name in POSITIONS]
    ir.remove_unused(graph)
    repeat_for_each_microbatch(graph, _unpacked_weights(graph, context))


def _unpacked_weights(graph: fx.Graph, context: Context) -> set[fx.Node]:
    """What follows from quantized weights alone. Made once for the step, it would undo what they save."""

    def is_packed(node: fx.Node) -> bool:
        slot = context.slot_of(node) if node.op == "placeholder" else None
        return (
            slot is not None
            and slot.kind == "parameter"
            and (slot.itemsize == 1 or not node.meta["val"].is_floating_point())
        )

    packed = ir.descendants(graph, is_packed)
    return packed and packed - ir.descendants(graph, lambda node: ir.runs_per_microbatch(node) or ir.is_random(node))


def _label(graph: fx.Graph, heavy: set[fx.Node], context: Context) -> tuple[Labels, Ends]:
    inputs, dealt = batch_inputs(graph, context), context.options.shards > 1
    seeds = {} if dealt else inputs
    blocks = next((split.outer for split in inputs.values()), 1)
    for node in ir.values(graph):  # Noise with a row for each sample is as good as an input.
        is_noise = ir.is_random(node) and not node.all_input_nodes
        if is_noise and shape_of(node.meta["val"])[:1] == (blocks * context.batch_size,):
            seeds[node] = Split(0, blocks)
    ends = Ends(inputs, _own_rows(graph, context), context.script.ragged) if dealt else Ends({}, {}, frozenset())
    kept_whole = set(ir.values(graph)) if ir.reads_storage(graph) else set()
    for node in (node for node in ir.values(graph) if "part" in node.meta):
        picks = (user for user in node.users if getattr(user.meta["val"], "ndim", 0) == 4)
        seeds |= {pick: Split(2) for pick in picks if shape_of(pick.meta["val"])[2] == context.batch_size}
        # Each group needs all of a mask, which is quicker to make whole than to join.
        masks = [ir.arguments(node).get(name) for name in MASKS]
        kept_whole |= {node, *_light_ancestors([each for each in masks if each], heavy, kept_whole)}
    return Labels(graph, seeds, context.batch_size, heavy, ends, kept_whole), ends


def _light_ancestors(nodes: list[fx.Node], heavy: set[fx.Node], known: set[fx.Node]) -> set[fx.Node]:
    found: set[fx.Node] = set()
    while nodes:
        if (node := nodes.pop()) not in found and node not in heavy and node not in known:
            found.add(node)
            nodes += node.all_input_nodes
    return found


def batch_inputs(graph: fx.Graph, context: Context) -> dict[fx.Node, Split]:
    """The tensor arguments that have the batch, which is as long as the first of them says."""
    placeholders = graph.find_nodes(op="placeholder")
    if context.options.shards > 1:
        slots = {node: context.slot_of(node) for node in placeholders}
        return {node: Split(slot.batch_dim) for node, slot in slots.items() if slot and slot.batch_dim is not None}
    found = []
    for node in placeholders:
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


def batch_size(graph: fx.Graph, context: Context) -> Dim:
    """The rows to deal out; 1 if the step cannot be split."""
    if context.options.shards > 1:
        return next(slot.shape[slot.batch_dim] for slot in context.script.slots if slot.batch_dim is not None)
    if ir.reads_storage(graph):
        return 1
    inputs = batch_inputs(graph, context).items()
    return next((exact_quotient(shape_of(node.meta["val"])[split.dim], split.outer) for node, split in inputs), 1)


def _own_rows(graph: fx.Graph, context: Context) -> dict[fx.Node, Split | None]:
    """The stores that may give each rank its own rows: the results, and writes to the batch."""
    script, batch = context.script, context.batch_size
    results = script.results.union(each.key for each in script.answers)
    stores: dict[fx.Node, Split | None] = {}
    for node in graph.find_nodes(op="call_function", target=ir.store):
        slot, shape = context.slot_of(node), shape_of(node.meta["val"])
        if node.args[1] in results:
            stores[node] = Split(shape.index(batch)) if type(batch) is not int and batch in shape else None
        elif slot and slot.batch_dim is not None:
            stores[node] = Split(slot.batch_dim)
    return stores


def _require_known_rows(labels: Labels, ends: Ends, context: Context) -> None:
    batch = context.batch_size
    for node in (node for node in ends.stores if node not in labels.layouts):
        value = ir.operand(node)
        if any(size == batch or (type(size) is not int and size.has(batch)) for size in shape_of(value.meta["val"])):
            raise PlacementError(
                f"{value.meta['source']}: this result grows with the batch, but which part of it is each rank's cannot "
                'be told. Return it with the batch as a dimension of its own, reduce it, or use batch="whole".'
            )


def _sum_in_one_go(term: fx.Node, labels: Labels, context: Context) -> None:
    """Every process has the whole batch, so a small sum over it, such as a count of labels, needs no exchange."""
    if any((term, PARTIAL) in labels.wanted(user) for user in term.users):
        return
    split: set[fx.Node] = set()
    pending, nbytes = [term], 0
    while pending:
        split.add(node := pending.pop())
        nbytes += sum(
            tensor_bytes(each, context.sizes) for value in node.all_input_nodes for each in ir.tensors_of(value)
        )
        if nbytes > _QUICKER_THAN_A_MESSAGE or ir.is_random(node):
            return
        pending += [value for value in node.all_input_nodes if value in labels.layouts and value not in split]
    whole: dict[fx.Node, fx.Node] = {}
    with term.graph.inserting_before(term):
        for node in sorted(split):
            whole[node] = ir.clone_node(node, lambda value: whole.get(value, value))
    term.replace_all_uses_with(whole[term])


class _Rewriter:
    def __init__(self, layouts: Mapping[fx.Node, Any], context: Context) -> None:
        self._layouts = layouts
        self._context = context
        self._made: dict[tuple[fx.Node, Layout], fx.Node] = {}

    def as_layout(self, value: fx.Node, wanted: Layout, reader: fx.Node) -> fx.Node:
        if self._layouts.get(value) == wanted:
            return value
        if (value, wanted) not in self._made:
            is_cut = isinstance(wanted, Split)
            made = (
                self._cut(self.as_layout(value, None, reader), wanted, reader) if is_cut else self._whole(value, reader)
            )
            self._made[value, wanted] = made
        return self._made[value, wanted]

    def _cut(self, whole: fx.Node, split: Any, reader: fx.Node) -> fx.Node:
        value = whole.meta["val"]
        outside = memory_order(value)[: memory_order(value).index(split.dim)]
        shape, strides = shape_of(value), strides_of(value)
        is_view = split.outer == 1 and (
            strides[split.dim] == 0 or all(shape[dim] == 1 or strides[dim] == 0 for dim in outside)
        )
        return ir.add_node(whole.graph, ir.cut, (whole,), reader, val=value, layout=split, is_view=is_view)

    def _whole(self, value: fx.Node, reader: fx.Node) -> fx.Node:
        graph, example = value.graph, value.meta["val"]
        if self._layouts[value] is not PARTIAL:
            if ir.is_inlined(value):  # The join's task runs once, so it cannot remake a view for each micro-batch.
                layout = self._layouts[value]
                value = ir.add_node(
                    graph, aten.alias.default, (value,), value, val=example, layout=layout, stays_in_task=True
                )
            return ir.add_node(graph, ir.join, (value,), reader, val=example, needed_by=ir.op_name(reader))
        wide = self._context.for_summing(example)
        with graph.inserting_after(value):
            running = ir.add_node(graph, ir.accumulate, (value,), value, val=wide, layout=PARTIAL)
        with graph.inserting_after(running):
            return ir.add_node(graph, ir.total, (running,), value, val=example)

    def local_rows(self, numbering: fx.Node, split: Any) -> fx.Node:
        example = numbering.meta["val"]
        rows = self._context.call(
            numbering, aten.arange.default, example.numel(), dtype=example.dtype, device=example.device
        )
        rows.meta.update(layout=Split(0, split.outer), size_argument=0)
        shaped = self._context.call(numbering, aten.view.default, rows, list(example.shape))
        shaped.meta.update(layout=split, size_argument=1)
        return shaped


def replace_arguments(node: fx.Node, arguments: list[fx.Node]) -> None:
    if arguments != split_rules.tensor_arguments(node):
        remaining = iter(arguments)
        node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), lambda _: next(remaining))


def note_size_argument(node: fx.Node, is_cut: bool) -> None:
    if split_rules.RULES.get(ir.op_name(node)) is split_rules.reshape:
        # `squeeze` would eat a micro-batch of one row.
        node.target, node.args = aten.view.default, (node.args[0], list(node.meta["val"].shape))
    if is_cut:
        node.meta["size_argument"] = next(map(list(ir.arguments(node)).index, split_rules.size_arguments(node)), None)
