"""Runs the stretches around wide activations a tile of tokens at a time, so that those never exist whole."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fxplace.config.rules import BACKWARD
from fxplace.core import ir
from fxplace.core.ir import PARTIAL, Tile
from fxplace.passes.costing import cost_some
from fxplace.passes.microbatches import note_size_argument, replace_arguments
from fxplace.passes.support.context import Context
from fxplace.passes.support.rerouting import is_backward, recompute
from fxplace.passes.support.split_rules import tensor_arguments
from fxplace.passes.support.tile_labels import Stretch, find_stretches


def prepare_tiles(graph: fx.Graph, context: Context) -> None:
    """Make sure that no wide activation has to wait for backward.

    Where backward needs nothing from beyond the stretch, as under most losses, both will run in one loop, and the
    forward gets `is_fused`. Any other stretch's backward makes the wide activations again.
    """
    recomputed: set[fx.Node] = set()
    late: set[fx.Node] = set()
    for stretch in find_stretches(graph, context):
        kernels = {node for node in stretch.ways if not ir.is_inlined(node)}
        wide = {node for node in kernels & stretch.wide if kernels.issuperset(ir.readers_of(node))}
        if not _loops_that_save(wide, _loops(stretch, may_fuse=True)):
            forward = {node for node in kernels if node.meta["phase"] == "forward"}
            is_saving = any(is_backward(reader) for node in wide & forward for reader in ir.readers_of(node))
            for node in forward if is_saving else ():
                node.meta["is_fused"] = True
        elif context.options.recompute is not False:
            early = set[fx.Node]().union(*_loops_that_save(wide, _loops(stretch, may_fuse=False)))
            recomputed |= wide & early | {ir.operand(node) for node in wide & early if node.target is operator.getitem}
            late.update(filter(is_backward, kernels - early))
    if recomputed:
        recompute(graph, recomputed, late.__contains__)
        ir.remove_unused(graph)


def _loops_that_save(wide: set[fx.Node], loops: list[list[fx.Node]]) -> list[set[fx.Node]]:
    """Those with a wide value that a later loop's backward reads. A gradient that changes devices is sent instead."""

    def waits(node: fx.Node, reader: fx.Node) -> bool:
        return is_backward(reader) and (not is_backward(node) or node.meta["device"] == reader.meta["device"])

    return [
        loop
        for loop in map(set, loops)
        if any(reader not in loop and waits(node, reader) for node in loop & wide for reader in ir.readers_of(node))
    ]


def tile_stretches(graph: fx.Graph, context: Context) -> None:
    """Give a `loop` to the nodes that run once for each tile.

    Afterwards a loop's nodes lie together, and only `cut_tile`, `join_tiles` and `sum_tiles` cross its edge.
    """
    numbers = itertools.count()
    successors: dict[fx.Node, list[fx.Node]] = {}
    for stretch in find_stretches(graph, context):
        for nodes in _loops(stretch, may_fuse=any("is_fused" in node.meta for node in stretch.ways)):
            successors |= _LoopBuilder(nodes, stretch, context).build(next(numbers))
    if not successors:
        return
    for node in ir.values(graph):
        if "after" in node.meta:
            node.meta["after"] = [new for old in node.meta["after"] for new in successors.get(old, [old])]
    ir.remove_unused(graph)
    cost_some([node for node in ir.values(graph) if "loop" in node.meta or "work" not in node.meta], context)


def _from_to(first: fx.Node, last: fx.Node) -> Iterator[tuple[list[fx.Node], list[fx.Node]]]:
    """Each node, or each loop that is built already, with what it reads."""
    span = [first]
    while span[-1] is not last:
        span.append(span[-1].next)
    for nodes in (list(each) for _, each in itertools.groupby(span, ir.loop_or_self)):
        yield nodes, [value for node in nodes for value in node.all_input_nodes]


def _loops(stretch: Stretch, may_fuse: bool) -> list[list[fx.Node]]:
    """The stretch's kernels, in as few loops as can be. One that needs the whole of another's result comes later."""
    ways = stretch.ways
    loop_of: dict[fx.Node, tuple[int, object]] = {}
    whole_from: dict[fx.Node, int] = defaultdict(int)
    loops: dict[tuple[int, object], list[fx.Node]] = defaultdict(list)
    kernels = [node for node in ways if not ir.is_inlined(node)]
    for nodes, values in _from_to(min(kernels), max(kernels)):
        whole_from |= dict.fromkeys(nodes, max(map(whole_from.__getitem__, values), default=0))
        if (node := nodes[0]) not in ways:
            continue
        reads = list(zip(tensor_arguments(node), ways[node].inputs, strict=True))
        tiled = {value for value, label in reads if value in loop_of}
        tiled -= {value for value, label in reads if value in tiled and ways[value].output != label}
        if ir.is_inlined(node) or node.target is operator.getitem:
            if tiled:
                loop_of[node] = loop_of[tiled.pop()]
        else:
            place = node.meta["device"], node.meta["segment"], may_fuse or node.meta["phase"] in BACKWARD
            shared = {value for value in tiled if loop_of[value][1] == place}
            level = max((loop_of[each][0] if each in shared else whole_from[each] for each, _ in reads), default=0)
            loop_of[node], whole_from[node] = (level, place), level + 1
        if node in loop_of and not ir.is_inlined(node):
            loops[loop_of[node]].append(node)
    return [loops[key] for key in sorted(loops, key=lambda key: key[0])]


class _LoopBuilder:
    """Copies the nodes into a loop, whose results take their place."""

    def __init__(self, nodes: list[fx.Node], stretch: Stretch, context: Context) -> None:
        self._nodes = sorted(nodes)
        self._members = set(nodes)
        self._stretch = stretch
        self._context = context
        self._made: dict[tuple[fx.Node, Any], fx.Node] = {}
        labels = [
            label
            for way in stretch.ways.values()
            for label in (*way.inputs, *(way.output if type(way.output) is tuple else [way.output]))
            if isinstance(label, Tile)
        ]
        # The tiles divide the tokens that every value has.
        self._before, self._after = min(each.before for each in labels), min(each.after for each in labels)

    def build(self, number: int) -> dict[fx.Node, list[fx.Node]]:
        """Returns, for each node that it replaces, what to wait for in its stead."""
        nodes, stretch, graph = self._nodes, self._stretch, self._nodes[0].graph
        leaving = {node for node in nodes if not self._members.issuperset(ir.readers_of(node))}
        dependent = dict.fromkeys(nodes[:1])
        for unit, values in _from_to(nodes[0], nodes[-1]):
            if unit[0] in self._members or any(each in dependent for each in values):
                dependent |= dict.fromkeys(unit)
        # They will follow the loop, and to move a random op would change the order of the draws.
        if stretch.wide.isdisjoint(self._members - leaving) or any(map(ir.is_random, dependent)):
            return {}
        self._loop = ir.Loop(number, stretch.tiles, stretch.tokens + self._before + self._after)
        following, results = nodes[-1].next, dict[fx.Node, fx.Node]()
        with graph.inserting_before(following):
            for node in nodes:
                copy = self._copy(node)
                results |= {node: self._gathered(copy)} if node in leaving else {}
            results = {node: self._as_traced(node, result) for node, result in results.items()}
        sources = dict.fromkeys(ir.base_of(value) for node in nodes for value in node.all_input_nodes)
        grads = [each for each in sources if is_backward(each) and "device" in each.meta and each not in self._members]
        for node, result in results.items():
            node.replace_all_uses_with(result)
        for node in dependent:
            following.prepend(node)
        for node in reversed(dependent):
            if not node.users and (node in self._members or ir.is_inlined(node)):
                graph.erase_node(node)
        return {node: [*grads, results.get(node, node)] for node in nodes}

    def _label(self, label: Any) -> Any:
        if isinstance(label, Tile):
            return label._replace(before=label.before - self._before, after=label.after - self._after)
        return tuple(map(self._label, label)) if type(label) is tuple else label

    def _is_inside(self, value: fx.Node, label: Any) -> bool:
        way = self._stretch.ways.get(value)
        if way is None or way.output != label:
            return False
        if ir.is_inlined(value):
            return not way.inputs or self._is_inside(ir.operand(value), way.inputs[0])
        return value in self._members

    def _read(self, value: fx.Node, label: Any, reader: fx.Node) -> fx.Node:
        if label is None or (value, label) in self._made:
            return self._made.get((value, label), value)
        if self._is_inside(value, label):
            return self._copy(value)
        facts = {"val": value.meta["val"], "layout": value.meta.get("layout"), "tile": self._label(label)}
        if facts["layout"] is None and ir.runs_per_microbatch(reader):
            facts["layout"] = ir.OPAQUE
        self._made[value, label] = self._add(ir.cut_tile, value, reader, **facts)
        return self._made[value, label]

    def _copy(self, node: fx.Node) -> fx.Node:
        way = self._stretch.ways[node]
        arguments = [self._read(*each, node) for each in zip(tensor_arguments(node), way.inputs, strict=True)]
        copy = self._made[node, way.output] = ir.clone_node(node, loop=self._loop, tile=self._label(way.output))
        replace_arguments(copy, arguments)
        if node.target is not operator.getitem:
            note_size_argument(copy, is_cut=way.output is not PARTIAL)
        return copy

    def _gathered(self, part: fx.Node) -> fx.Node:
        is_term = part.meta["tile"] is PARTIAL
        value = self._context.for_summing(part.meta["val"]) if is_term else part.meta["val"]
        return self._add(
            ir.sum_tiles if is_term else ir.join_tiles, part, part, val=value, layout=part.meta.get("layout")
        )

    def _as_traced(self, node: fx.Node, result: fx.Node) -> fx.Node:
        dtype = node.meta["val"].dtype
        if result.meta["val"].dtype == dtype or all(user.target is ir.accumulate for user in node.users):
            return result
        cast = self._context.call(result, torch.ops.aten._to_copy.default, result, dtype=dtype)
        cast.meta.update(layout=result.meta["layout"], device=result.meta["device"])
        return cast

    def _add(self, op: Any, value: fx.Node, like: fx.Node, **facts: Any) -> fx.Node:
        device = self._nodes[0].meta["device"]
        return ir.add_node(value.graph, op, (value,), like, loop=self._loop, device=device, **facts)
