"""Lets weights come and go, so that a device holds only those of the layers that it is working on."""

import math

import torch
from torch import fx

from fxplace.config.rules import BACKWARD
from fxplace.core import ir
from fxplace.passes.support.context import Context
from fxplace.passes.support.rerouting import recompute, repeat_for_each_microbatch, reroute
from fxplace.passes.support.workload import layer_phase_of
from fxplace.planning.costs import no_work
from fxplace.planning.placement.strategy import Weights

_LONG_WAIT = 0.5
"""Nothing of a layer stays on the device while this share of all the weights passes through."""


def fetch_weights(graph: fx.Graph, context: Context) -> None:
    """If the strategy says so, give each module's forward, and its backward, a `refetch` of the weights that it reads.

    Needs a device on every node. Each `refetch` then gets a transfer of its own. What is computed from weights alone,
    such as autocast's copy, is made again in backward.
    """
    if not context.strategy.weights.are_fetched:
        return
    slots = context.script.slots
    weights = _weights(graph, context)
    derived = ir.depending_on_weights(graph, slots) - ir.depending_on_data(graph, slots) - weights
    derived = {node for node in derived if node.meta["phase"] == "forward" and not ir.is_inlined(node)}
    readers = [reader for value in (*weights, *derived) for reader in ir.readers_of(value)]
    # Backward starts where forward ends, so that module keeps its copy.
    last = max((reader for reader in readers if reader.meta["phase"] == "forward"), default=None)
    kept = last and last.meta["module"]
    recompute(graph, {node for node in derived if node.meta["module"] != kept and node.target is not ir.store})
    made: dict[tuple[fx.Node, str, bool], fx.Node] = {}
    clock, last_read = _weights_read(graph, context), dict[tuple[fx.Node, str, bool], float]()

    def refetched(weight: fx.Node, reader: fx.Node) -> fx.Node:
        module = reader.meta["module"]
        key = (weight, module, reader.meta["phase"] in BACKWARD and module != kept)
        is_stale = clock[reader][0] - last_read.get(key, -math.inf) > _LONG_WAIT
        last_read[key] = clock[reader][1]
        if is_stale:
            facts = {name: weight.meta[name] for name in ("val", "size", "device")}
            made[key] = ir.add_node(graph, ir.refetch, (weight,), weight, work=no_work(), **facts)
        return made[key]

    reroute(
        graph, weights, refetched, lambda reader: reader.meta["phase"] != "update" and reader.target is not ir.store
    )
    ir.remove_unused(graph)
    if context.strategy.weights is Weights.FROM_HOST_BY_MICROBATCH:
        fetched = ir.descendants(graph, lambda node: node.target is ir.refetch) - ir.depending_on_data(graph, slots)
        repeat_for_each_microbatch(graph, fetched)


def late_gradient_sums(graph: fx.Graph, context: Context) -> set[fx.Node]:
    """Where a layer's gradient is added to that of an earlier pass through the model, as in a second `backward()`."""
    if not context.strategy.weights.are_fetched:
        return set()
    clock = _weights_read(graph, context)
    return {
        node
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)
        for term in map(ir.base_of, node.all_input_nodes)
        if node.meta["phase"] == "weight_grad"
        and layer_phase_of(term) == layer_phase_of(node)
        and clock[node][0] - clock[term][1] > _LONG_WAIT
    }


def _weights(graph: fx.Graph, context: Context) -> set[fx.Node]:
    return {node for node in graph.find_nodes(op="placeholder") if (slot := context.slot_of(node)) and slot.has_home}


def _weights_read(graph: fx.Graph, context: Context) -> dict[fx.Node, tuple[float, float]]:
    """Before and after each node: how many times over the weights' bytes have been read."""
    weights = _weights(graph, context)
    total, read, clock = sum(map(ir.nbytes, weights)) or 1, 0.0, {}
    for node in ir.values(graph):
        own = () if ir.is_inlined(node) else weights.intersection(map(ir.base_of, node.all_input_nodes))
        clock[node] = read, (read := read + sum(map(ir.nbytes, own)) / total)
    return clock
