"""Recomputes saved activations, or offloads them to the host, to fit memory or to spare a link."""

import bisect
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable

from torch import fx

from fxplace.config.devices import Devices, device_of
from fxplace.core import ir
from fxplace.passes.costing import tensor_bytes
from fxplace.passes.support.context import Context
from fxplace.passes.support.rerouting import is_backward, recompute, reroute, share_draws
from fxplace.passes.support.workload import is_planned
from fxplace.planning.costs import no_work
from fxplace.planning.memory.formulas import activation_peak, borrowed_bytes

_NEVER_RECOMPUTED = (ir.cut, ir.join, ir.total, ir.accumulate, ir.store)


def fit_memory(graph: fx.Graph, context: Context) -> None:
    """Take the strategy's share of each device's saved activations off it between forward and backward.

    The earliest go first, since they would be held the longest. Each stretch of the forward is recomputed or
    offloaded, whichever is allowed and cheaper. Weights are never copied, and no activation more than once.
    Where backward runs on other devices, those also recompute the strategy's share of what would cross to them.
    A random op is recomputed, for the user's checkpoints too, only on the devices that first ran it.
    """
    options = context.options
    share_draws(graph, ir.devices_of)
    if not (context.strategy.evicted or context.strategy.recomputed_across) and True not in (
        options.offload,
        options.recompute,
    ):
        return
    heavy = ir.depending_on_weights(graph, context.script.slots)
    on_data = ir.depending_on_data(graph, context.script.slots)
    forward: dict[Devices, list[fx.Node]] = defaultdict(list)
    for node in ir.values(graph):
        is_kernel = node.op == "call_function" and not ir.is_inlined(node)
        if is_kernel and node.meta["phase"] == "forward" and "is_fused" not in node.meta:
            forward[ir.devices_of(node)].append(node)
    joins = {node for node in heavy if node.target in (ir.join, ir.total)}
    stages = sum(any(map(ir.runs_per_microbatch, nodes)) for nodes in forward.values())
    if any(map(ir.runs_per_microbatch, ir.descendants(graph, joins.__contains__))):
        stages = context.strategy.microbatches  # They all wait at the join.
    recomputed: set[fx.Node] = set()

    def weight_bytes(node: fx.Node) -> float:
        """What a stretch holds for its fetched weights and their gradients, on the scale of the whole batch."""
        if not context.strategy.weights.are_fetched or node not in on_data:
            return 0.0
        read = (base for base in map(ir.base_of, node.all_input_nodes) if base not in on_data)
        sizes = ((tensor_bytes(each, context.sizes), each.itemsize) for base in read for each in ir.tensors_of(base))
        return sum(borrowed_bytes(*each, context.strategy.microbatches) for each in sizes) / context.share

    evicting: dict[Devices, float] = {}
    for devices, nodes in forward.items():
        share = max(context.strategy.evicted.get(device, 0.0) for device in devices)
        may_offload = options.offload is not False and not device_of(devices[0]).is_host
        waits_on_host = context.strategy.is_layerwise and may_offload and share > 1
        held = 1 if waits_on_host else context.strategy.held_microbatches(max(stages, 1), len(devices))
        if held == 1:  # Backward starts with the last stretch, so there is no gain in making that again.
            stretches = _stretches(nodes, held, weight_bytes)[:-1]
        else:
            stretches = [stretch for run in _between(joins, nodes) for stretch in _stretches(run, held, weight_bytes)]
        for stretch in _earliest(stretches, 1.0 if options.recompute is True else share):
            is_cheaper = not may_offload or share > 1 or _recomputing_is_cheaper(stretch, devices[0], context)
            if options.recompute is True or (
                options.recompute == "auto" and options.offload is not True and is_cheaper
            ):
                recomputed |= _interior(stretch)
        if context.strategy.recomputed_across and (parted := _layers_with_backward_off(devices, graph)):
            runs = _between(joins, [node for node in nodes if node.meta["layer"] in parted])
            across = [stretch for run in runs for stretch in _stretches(run, max(held, 2), weight_bytes)]
            recomputed.update(*_cheapest_to_recompute(across, context))
        if may_offload:
            evicting[devices] = (
                1.0 if options.offload is True else share - 1 if recomputed.intersection(nodes) else share
            )
    recompute(graph, recomputed)
    share_draws(graph, ir.devices_of)
    offloaded: set[fx.Node] = set()
    for devices, share in evicting.items():
        saved = [[node] for node in forward[devices] if node in on_data and _is_saved(node) and _has_size(node)]
        offloaded.update(node for (node,) in _earliest(saved, share))
        if share > 0:  # An input that lies on the host is fetched again instead of being held.
            inputs = {ir.base_of(source) for node in forward[devices] for source in node.all_input_nodes}
            offloaded.update(node for node in inputs - heavy if node.op == "placeholder" and _is_on_host(node))
    _offload(graph, offloaded)
    ir.remove_unused(graph)


def _is_on_host(node: fx.Node) -> bool:
    return device_of(ir.devices_of(node)[0]).is_host


def _has_size(node: fx.Node) -> bool:
    """A scalar is not worth a copy. Attention's seed is on the host already, and fetching it back would block."""
    return bool(getattr(node.meta["val"], "ndim", 1))


def _is_saved(node: fx.Node) -> bool:
    return (
        node.meta.get("layout") is not ir.OPAQUE
        and not ir.is_data_dependent(node)
        and any(map(is_backward, ir.readers_of(node)))
    )


def _saved_bytes(nodes: list[fx.Node]) -> int:
    return sum(ir.nbytes(node) for node in nodes if _is_saved(node))


def _earliest(stretches: list[list[fx.Node]], share: float) -> list[list[fx.Node]]:
    sizes = list(map(_saved_bytes, stretches))
    before = itertools.accumulate(sizes, initial=0)
    return [stretch for stretch, done in zip(stretches, before, strict=False) if done < share * sum(sizes)]


def _layers_with_backward_off(devices: Devices, graph: fx.Graph) -> set[int]:
    backward = (node for node in ir.values(graph) if node.meta["phase"] == "input_grad" and is_planned(node))
    return {node.meta["layer"] for node in backward if not set(ir.devices_of(node)) <= set(devices)}


def _cheapest_to_recompute(stretches: list[list[fx.Node]], context: Context) -> list[set[fx.Node]]:
    """The interiors that spare the link the most bytes for each second of computing, up to the strategy's share."""
    offers = []
    for interior in (_interior(stretch, keeps_draws=True) for stretch in stretches):
        seconds = math.fsum(context.costs.seconds(node.meta["work"], ir.devices_of(node)[0]) for node in interior)
        offers.append((interior, _saved_bytes(list(interior)), seconds))
    offers.sort(key=lambda offer: offer[2] / max(offer[1], 1))
    wanted = context.strategy.recomputed_across * sum(nbytes for _, nbytes, _ in offers)
    before = itertools.accumulate((nbytes for _, nbytes, _ in offers), initial=0)
    return [interior for (interior, _, _), done in zip(offers, before, strict=False) if done < wanted]


def _between(joins: set[fx.Node], nodes: list[fx.Node]) -> list[list[fx.Node]]:
    """What was made again on one side of a join would be held, for every micro-batch, until the other."""
    cuts = [index for index, node in enumerate(nodes) if index and node in joins]
    return [nodes[start:end] for start, end in itertools.pairwise([0, *cuts, len(nodes)])]


def _stretches(nodes: list[fx.Node], in_flight: int, weight_bytes: Callable[[fx.Node], float]) -> list[list[fx.Node]]:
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
    weights = list(itertools.accumulate(map(weight_bytes, nodes), initial=0.0))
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

    def peak(cuts: list[int]) -> float:
        kept = highest = 0.0
        for start, end in itertools.pairwise(cuts):
            highest = max(highest, kept + saved[end] - saved[start] + weights[end] - weights[start])
            kept += sum(ir.nbytes(nodes[index]) for index in range(start, end) if last_read[index] >= end)
        return activation_peak(kept, highest, in_flight)

    most = math.isqrt(len(nodes)) + 1
    # Fetched weights call for shorter stretches than activations do.
    counts = [*range(1, most + 1), *(most << power for power in range(1, most.bit_length()) if weights[-1])]
    best = min(map(cuts_for, counts), key=peak)
    return [nodes[start:end] for start, end in itertools.pairwise(best)]


def _recomputing_is_cheaper(stretch: list[fx.Node], device: str, context: Context) -> bool:
    computing = sum(context.costs.seconds(node.meta["work"], device) for node in stretch)
    return computing < 2 * context.costs.copy_seconds(device, device_of(device).host, _saved_bytes(stretch))


def _interior(stretch: list[fx.Node], keeps_draws: bool = False) -> set[fx.Node]:
    """The nodes to make again. What later stretches read is kept."""
    members = set(stretch)
    interior: set[fx.Node] = set()
    for node in stretch:
        if node.target in _NEVER_RECOMPUTED or (keeps_draws and ir.is_random(node)) or ir.is_data_dependent(node):
            continue
        if node.target is operator.getitem and ir.operand(node) not in interior:
            continue
        if all(reader in members or is_backward(reader) for reader in ir.readers_of(node)):
            interior.add(node)
    return interior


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

    reroute(graph, chosen, on_host)
