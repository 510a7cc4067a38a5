"""Poses the placement of a workload on stages as a problem for the partitioner."""

import itertools
import math
from typing import Any

import networkx as nx
import numpy as np

from fxplace.config.devices import Devices
from fxplace.planning.costs import Costs, Work
from fxplace.planning.placement.workload import LayerPhase, Workload


def solver_graph(
    workload: Workload, stages: list[Devices], count: int, costs: Costs, is_parted: bool, by_size: bool
) -> "nx.DiGraph[Any]":
    """Its nodes are the blocks' positions, the weights and the inputs. Times are for a step of `count` micro-batches.

    With `is_parted`, a layer's phases may go to different stages. With `by_size`, it balances the weights' bytes.
    """
    hops = [costs.link(one[0], other[0]) for one, other in itertools.pairwise(stages)]
    bandwidth = min((hop.bandwidth for hop in hops), default=math.inf)
    latency = max((hop.latency for hop in hops), default=0.0)
    pins = {block.layer_phase: block.pin for block in reversed(workload.blocks)}
    is_pinned = any(block.pin for block in workload.blocks)
    pinned_layers = {
        block.layer_phase[0]: block.pin for block in workload.blocks if block.pin and block.layer_phase[1] == "forward"
    }
    graph: nx.DiGraph[Any] = nx.DiGraph()

    unit_seconds = np.array([costs.unit_seconds(stage[-1]) for stage in stages])

    def seconds_by_stage(work: Work) -> list[float]:
        return list((unit_seconds * work.sum(0)).sum(1).tolist())

    def group(layer_phase: LayerPhase, pin: Devices | None = None) -> object:
        return (layer_phase if is_parted else layer_phase[0]), pin

    def only_on(stage_of: str | None, times: list[float]) -> list[float]:
        allowed = [stage_of is None or stage_of in stage for stage in stages]
        return (
            [time if fits else math.inf for time, fits in zip(times, allowed, strict=True)] if any(allowed) else times
        )

    for position, block in enumerate(workload.blocks):
        runs = count if block.is_split else 1
        totals = seconds_by_stage(block.work * [[runs], [1]])
        times = [
            math.inf if not block.pin and block.barred.intersection(stage)
            else 0.0 if by_size
            else total / min(runs, len(block.pin or stage))
            for stage, total in zip(stages, totals, strict=True)
        ]  # fmt: skip
        pin = block.pin or (None if is_parted else pinned_layers.get(block.layer_phase[0]))
        graph.add_node(
            position, time=only_on(pin[0] if pin else None, times), group=group(block.layer_phase, block.pin)
        )
        for need, nbytes in block.needs.items():
            graph.add_edge(need, position, cost=0 if by_size else (nbytes / bandwidth + latency) / len(stages[0]))
    first_readers: dict[int, int] = {}
    for position, block in enumerate(workload.blocks) if not by_size else ():
        for slot, (nbytes, _) in block.inputs.items():  # A second stage that reads an input needs a second copy.
            if (first := first_readers.setdefault(slot, position)) != position:
                graph.add_node(("input", slot), time=[0.0] * len(stages), group=graph.nodes[first]["group"])
                graph.add_edge(("input", slot), position, cost=nbytes / bandwidth)
    for slot, weight in workload.weights.items():
        times = [float(weight.resident)] * len(stages) if by_size else seconds_by_stage(weight.update)
        pin = pins.get(weight.first_use)
        if weight.home is None or any(weight.home in stage for stage in stages):
            owner = (
                group(weight.first_use, pin)
                if weight.home is None or (not is_pinned and not is_parted)
                else ("weight", slot)
            )
            graph.add_node(("weight", slot), time=only_on(weight.home, times), size=weight.resident, group=owner)
    for position, block in enumerate(workload.blocks):
        for slot in block.weights:
            if ("weight", slot) in graph and not by_size:
                weight = workload.weights[slot]
                graph.add_edge(("weight", slot), position, cost=(1 + weight.is_trained) * weight.nbytes / bandwidth)
    return graph
