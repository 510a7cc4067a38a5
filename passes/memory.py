"""Fits memory: recomputes saved activations, or offloads them to the host."""

import bisect
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable

from torch import fx

from fxplace.config.devices import Devices, device_of
from fxplace.config.rules import BACKWARD
from fxplace.core import ir
from fxplace.passes.support.context import Context
from fxplace.planning.costs import no_work

_NEVER_RECOMPUTED = (ir.cut, ir.join, ir.total, ir.accumulate, ir.store)


def fit_memory(graph: fx.Graph, context: Context) -> None:
    """Take the strategy's share of each device's saved activations off it between forward and backward.

    The earliest go first, since they would be held the longest. Each stretch of the forward is recomputed or
    offloaded, whichever is allowed and cheaper. Weights are never copied, and no activation more than once.
    """
    options = context.options
    if not context.strategy.evicted and True not in (options.offload, options.recompute):
        return
    heavy = ir.depending_on_weights(graph, context.script.slots)
    on_data = ir.depending_on_data(graph, context.script.slots)
    forward: dict[Devices, list[fx.Node]] = defaultdict(list)
    for node in ir.values(graph):
        if node.op == "call_function" and node.meta["phase"] == "forward" and not ir.is_inlined(node):
            forward[ir.devices_of(node)].append(node)
    joins = {node for node in heavy if node.target in (ir.join, ir.total)}
    stages = sum(any(map(ir.runs_per_microbatch, nodes)) for nodes in forward.values())
    in_flight = _in_flight(graph, joins, max(stages, 1), context)
    recomputed: set[fx.Node] = set()
    evicting: dict[Devices, float] = {}
    for devices, nodes in forward.items():
        share = max(context.strategy.evicted.get(device, 0.0) for device in devices)
        may_offload = options.offload is not False and not device_of(devices[0]).is_host
        if in_flight == 1:  # Backward starts with the last stretch, so there is no gain in making that again.
            stretches = _stretches(nodes, in_flight)[:-1]
        else:
            stretches = [stretch for run in _between(joins, nodes) for stretch in _stretches(run, in_flight)]
        for stretch in _earliest(stretches, 1.0 if options.recompute is True else share):
            is_cheaper = not may_offload or share > 1 or _recomputing_is_cheaper(stretch, devices[0], context)
            if options.recompute is True or (
                options.recompute == "auto" and options.offload is not True and is_cheaper
            ):
                recomputed |= _interior(stretch)
        if may_offload:
            evicting[devices] = (
                1.0 if options.offload is True else share - 1 if recomputed.intersection(nodes) else share
            )
    _recompute(graph, recomputed)
    offloaded: set[fx.Node] = set()
    for devices, share in evicting.items():
        saved = [[node] for node in forward[devices] if node in on_data and _is_saved(node)]
        offloaded.update(node for (node,) in _earliest(saved, share))
        if share > 0:  # An input that lies on the host is fetched again instead of being held.
            inputs = {ir.base_of(source) for node in forward[devices] for source in node.all_input_nodes}
            offloaded.update(node for node in inputs - heavy if node.op == "placeholder" and _is_on_host(node))
    _offload(graph, offloaded)
    ir.remove_unused(graph)


def _is_on_host(node: fx.Node) -> bool:
    return device_of(ir.devices_of(node)[0]).is_host


def _is_backward(node: fx.Node) -> bool:
    return node.meta.get("phase") in BACKWARD and node.target is not operator.getitem


def _is_saved(node: fx.Node) -> bool:
    return (
        node.meta.get("layout") is not ir.OPAQUE
        and not ir.is_data_dependent(node)
        and any(map(_is_backward, ir.readers_of(node)))
    )


def _saved_bytes(nodes: list[fx.Node]) -> int:
    return sum(ir.nbytes(node) for node in nodes if _is_saved(node))


def _earliest(stretches: list[list[fx.Node]], share: float) -> list[list[fx.Node]]:
    sizes = list(map(_saved_bytes, stretches))
    before = itertools.accumulate(sizes, initial=0)
    return [stretch for stretch, done in zip(stretches, before, strict=False) if done < share * sum(sizes)]


def _between(joins: set[fx.Node], nodes: list[fx.Node]) -> list[list[fx.Node]]:
    """What was made again on one side of a join would be held, for every micro-batch, until the other."""
    cuts = [index for index, node in enumerate(nodes) if index and node in joins]
    return [nodes[start:end] for start, end in itertools.pairwise([0, *cuts, len(nodes)])]


def _in_flight(graph: fx.Graph, joins: set[fx.Node], stages: int, context: Context) -> int:
    """How many micro-batches a device holds between their forward and their backward."""
    strategy = context.strategy
    after_join = ir.descendants(graph, joins.__contains__)
    holds_all = strategy.schedule == "gpipe" or any(map(ir.runs_per_microbatch, after_join))
    return strategy.microbatches if holds_all else min(strategy.microbatches, stages)


def _stretches(nodes: list[fx.Node], in_flight: int) -> list[list[fx.Node]]:
    """Cut the forward where few bytes cross, into as many stretches as make the least peak.

    What crosses a cut is kept for every micro-batch in flight, and one stretch of one is made again at a time.
    """
    position = {node: index for index, node in enumerate(nodes)}
    change = [0] * (len(nodes) + 1)
    last_read = [max([position.get(reader, 0) for reader in (node, *ir.readers_of(node))]) for node in nodes]
    for node, last in zip(nodes, last_read, strict=True):
        is_tuple = isinstance(node.meta["val"], tuple | list)
        change[position[node] + 1] += ir.nbytes(node) * (1 + is_tuple)
        change[last + 1] -= ir.nbytes(node) * (1 + is_tuple)
    crossing = list(itertools.accumulate(change))
    saved = list(itertools.accumulate((_saved_bytes([node]) for node in nodes), initial=0))
    cuttable = [index for index, node in enumerate(nodes) if index and node.target is not operator.getitem]

    def cuts_for(count: int) -> list[int]:
        target, cuts = saved[-1] / count, [0]
        while saved[-1] - saved[cuts[-1]] > 1.3 * target:
            aim = saved[cuts[-1]] + target
            low, high = (bisect.bisect(cuttable, aim + slack * target, key=saved.__getitem__) for slack in (-0.3, 0.5))
            if low == len(cuttable):
                break
            window = cuttable[low : max(high, low + 1)]
            cuts.append(min(window, key=lambda cut: (crossing[cut], abs(saved[cut] - aim))))
        return [*cuts, len(nodes)]

    def peak(cuts: list[int]) -> int:
        kept = highest = 0
        for start, end in itertools.pairwise(cuts):
            highest = max(highest, kept + saved[end] - saved[start])
            kept += sum(ir.nbytes(nodes[index]) for index in range(start, end) if last_read[index] >= end)
        return (in_flight - 1) * kept + highest

    best = min(map(cuts_for, range(1, math.isqrt(len(nodes)) + 2)), key=peak)
    return [nodes[start:end] for start, end in itertools.pairwise(best)]


def _recomputing_is_cheaper(stretch: list[fx.Node], device: str, context: Context) -> bool:
    computing = sum(context.costs.seconds(node.meta["work"], device) for node in stretch)
    return computing < 2 * context.costs.copy_seconds(device, device_of(device).host, _saved_bytes(stretch))


def _interior(stretch: list[fx.Node]) -> set[fx.Node]:
    """The nodes to make again. What later stretches read is kept, and so is every random draw."""
    members = set(stretch)
    interior: set[fx.Node] = set()
    for node in stretch:
        if node.target in _NEVER_RECOMPUTED or ir.is_random(node) or ir.is_data_dependent(node):
            continue
        if node.target is operator.getitem and ir.operand(node) not in interior:
            continue
        if all(reader in members or _is_backward(reader) for reader in ir.readers_of(node)):
            interior.add(node)
    return interior


def _reroute(graph: fx.Graph, chosen: set[fx.Node], substitute: Callable[[fx.Node, fx.Node], fx.Node]) -> None:
    """Make backward read `substitute(value, reader)` in place of each chosen value, through any views."""
    views: dict[tuple[fx.Node, fx.Node], fx.Node] = {}

    def through_views(value: fx.Node, base: fx.Node) -> fx.Node:
        if not ir.is_inlined(value):
            return base
        if (value, base) not in views:
            source = through_views(ir.operand(value), base)
            views[value, base] = ir.clone_node(value, lambda each: source if each is ir.operand(value) else each)
        return views[value, base]

    for reader in [node for node in graph.nodes if _is_backward(node) and not ir.is_inlined(node)]:
        for value in reader.all_input_nodes:
            if ir.base_of(value) in chosen:
                with graph.inserting_before(reader):
                    reader.replace_input_with(value, through_views(value, substitute(ir.base_of(value), reader)))


def _recompute(graph: fx.Graph, chosen: set[fx.Node]) -> None:
    copies: dict[tuple[fx.Node, int], fx.Node] = {}
    order = {node: position for position, node in enumerate(graph.nodes)}

    def again(value: fx.Node, reader: fx.Node) -> fx.Node:
        segment = reader.meta["segment"]
        needed, stack = set(), [value]
        while stack:
            node = stack.pop()
            if node not in needed and (node, segment) not in copies and ir.base_of(node) in chosen:
                needed.add(node)
                stack += node.all_input_nodes
        # Recomputing any earlier than the gradient arrives would save nothing.
        grads = [
            base
            for base in map(ir.base_of, reader.all_input_nodes)
            if base.meta["phase"] in BACKWARD and "device" in base.meta
        ]
        for node in sorted(needed, key=order.__getitem__):
            copy = ir.clone_node(
                node, lambda each: copies.get((each, segment), each), phase="input_grad", segment=segment
            )
            copy.meta.update(after=grads, is_recomputed=True)
            if node.target is operator.getitem and "device" in node.meta:
                copy.meta["device"] = ir.operand(copy).meta["device"]
            elif "device" in node.meta and ir.runs_per_microbatch(node) == ir.runs_per_microbatch(reader):
                copy.meta["device"] = reader.meta["device"]
            copies[node, segment] = copy
        return copies[value, segment]

    _reroute(graph, chosen, again)


def _offload(graph: fx.Graph, chosen: set[fx.Node]) -> None:
    offloaded: dict[fx.Node, fx.Node] = {}

    def on_host(value: fx.Node, _: fx.Node) -> fx.Node:
        if value not in offloaded:
            hosts = [name if device_of(name).is_host else device_of(name).host for name in ir.devices_of(value)]
            with graph.inserting_after(value):
                offloaded[value] = ir.add_node(
                    graph,
                    ir.offload,
                    (value,),
                    value,
                    val=value.meta["val"],
                    layout=value.meta.get("layout"),
                    size=value.meta["size"],
                    work=no_work(),
                )
            ir.set_devices(offloaded[value], hosts if len(set(hosts)) > 1 else hosts[:1])
        return offloaded[value]

    _reroute(graph, chosen, on_host)
