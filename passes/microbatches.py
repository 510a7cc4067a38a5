"""Splits the batch."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from fxplace.core import ir
from fxplace.core.ir import PARTIAL, Layout, Split
from fxplace.core.sizes import memory_order, shape_of, strides_of
from fxplace.passes.costing import tensor_bytes
from fxplace.passes.heads import MASKS
from fxplace.passes.support import split_rules
from fxplace.passes.support.batch_layout import BatchLayout, batch_layout
from fxplace.passes.support.context import Context
from fxplace.passes.support.rerouting import repeat_for_each_microbatch, share_draws
from fxplace.passes.support.split_blocks import POSITIONS
from fxplace.passes.support.split_labels import Labels

aten = torch.ops.aten
_QUICKER_THAN_A_MESSAGE = 2**20
"""Bytes of work."""


def split_batch(graph: fx.Graph, context: Context) -> None:
    """Give a `layout` to every node that can run a micro-batch at a time.

    Afterwards only `cut`, `join` and `total` cross between such nodes and whole ones. The graph serves any count.
    """
    while True:
        heavy = ir.depending_on_weights(graph, context.script.slots)
        labels = _label(graph, heavy, batch := batch_layout(graph, context), context)
        if not share_draws(graph, labels.layouts.get):
            break
    batch.require_known_rows(labels.layouts)
    if context.options.is_distributed and not batch.inputs:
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


def _label(graph: fx.Graph, heavy: set[fx.Node], batch: BatchLayout, context: Context) -> Labels:
    seeds, blocks = dict(batch.whole), batch.blocks
    for node in ir.values(graph):  # Noise with a row for each sample is as good as an input.
        is_noise = ir.is_random(node) and not node.all_input_nodes
        if is_noise and shape_of(node.meta["val"])[:1] == (blocks * context.batch_size,):
            seeds[node] = Split(0, blocks)
    kept_whole = set(ir.values(graph)) if ir.reads_storage(graph) else set()
    for node in (node for node in ir.values(graph) if "part" in node.meta):
        picks = (user for user in node.users if getattr(user.meta["val"], "ndim", 0) == 4)
        seeds |= {pick: Split(2) for pick in picks if shape_of(pick.meta["val"])[2] == context.batch_size}
        # Each group needs all of a mask, which is quicker to make whole than to join.
        masks = [ir.arguments(node).get(name) for name in MASKS]
        kept_whole |= {node, *_light_ancestors([each for each in masks if each], heavy, kept_whole)}
    return Labels(graph, seeds, context.batch_size, heavy, batch, kept_whole)


def _light_ancestors(nodes: list[fx.Node], heavy: set[fx.Node], known: set[fx.Node]) -> set[fx.Node]:
    found: set[fx.Node] = set()
    while nodes:
        if (node := nodes.pop()) not in found and node not in heavy and node not in known:
            found.add(node)
            nodes += node.all_input_nodes
    return found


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
