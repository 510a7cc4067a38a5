"""Placements in which some devices take only forward work, or only weight gradients, for the others."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

from fxplace.config.devices import Devices
from fxplace.planning.costs import Costs
from fxplace.planning.placement.workload import Assignment, Workload

_ROOM_FOR_WEIGHTS = 0.6
"""The share of a side device's memory that they may take. Activations need the rest."""
_LEAST_WORK = 0.1
"""For each byte of a layer's weights, as a share of the average. An embedding would take room and spare no time."""


def moved_aside(
    workload: Workload, together: Assignment, side: Devices, phase: str, costs: Costs, budgets: Mapping[str, float]
) -> Iterator[Assignment]:
    """Give `side` the `phase` of as many of the first layers as it has time and memory for.

    It takes them as replicas or as stages. The last layer stays, since its backward follows its forward at once.
    """
    there, here, nbytes = (defaultdict[int, float](float) for _ in range(3))
    total = 0.0
    for block in workload.blocks:
        total += (seconds := costs.seconds(block.work, together[block.layer_phase][0]))
        if block.layer_phase[1] == phase and block.is_split:
            here[block.layer_phase[0]] += seconds
            there[block.layer_phase[0]] += max(costs.seconds(block.work, name) for name in side)
    for weight in workload.weights.values():
        nbytes[weight.first_use[0]] += weight.borrowed(gradients=0 if phase == "forward" else workload.batch)
    # The forward moves as one piece, so that a micro-batch changes sides once.
    least = 0.0 if phase == "forward" else _LEAST_WORK * sum(here.values()) / (sum(nbytes.values()) or 1)
    layers = [layer for layer in sorted(there)[:-1] if here[layer] >= least * nbytes[layer]]
    loads, reliefs, sizes = (
        list(itertools.accumulate(map(each.__getitem__, layers))) for each in (there, here, nbytes)
    )
    width = len({name for devices in together.values() for name in devices})
    room = _ROOM_FOR_WEIGHTS * min(budgets[name] for name in side)
    layouts: list[list[Devices]] = [[side], [(name,) for name in side]]
    # A forward that the backward's devices compute again does not shorten their work.
    for stages, relieves in itertools.product(layouts, (True, phase != "forward")):
        in_time = sum(
            load / len(side) <= (total - relieves * relief) / width for load, relief in zip(loads, reliefs, strict=True)
        )
        if count := min(in_time, bisect.bisect(sizes, room * len(stages))):
            dealt = sizes if count < in_time else loads
            places = (min(len(stages) - 1, int(each / (dealt[count - 1] or 1) * len(stages) - 1e-9)) for each in dealt)
            yield {**together, **{(layer, phase): stages[next(places)] for layer in layers[:count]}}
