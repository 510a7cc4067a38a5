"""Deals a replicated stage's weights out among its replicas, so that they share the optimizer's work and state."""

from collections import defaultdict
from collections.abc import Mapping

from fxplace.config.devices import Devices, shares_memory, spans_ranks
from fxplace.planning.placement.strategy import Strategy
from fxplace.planning.placement.workload import Workload


def owner_among(devices: Devices, layer: int, owners: Mapping[int, int]) -> str:
    return devices[owners.get(layer, 0) % len(devices)]


def deal_owners(workload: Workload, strategy: Strategy) -> dict[int, int]:
    """Each replica gets a run of layers of about equal weight, which keeps the messages few.

    The user's own lists within one process are left alone: they promise all but the micro-batches to their first.
    """
    updated = [weight for weight in workload.weights.values() if weight.update.any()]
    if not all(weight.is_updated_alone for weight in updated):
        return {}
    pins = {block.layer_phase: block.pin for block in reversed(workload.blocks) if block.pin}
    stages: dict[Devices, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    for weight in workload.weights.values() if strategy.weights.are_fetched else updated:
        devices = pins.get(weight.first_use) or strategy.assignment[strategy.home_side(weight.first_use)]
        if not pins or spans_ranks(devices):
            stages[devices][weight.first_use[0]] += weight.resident
    owners = {}
    for devices, sizes in stages.items():
        if len(devices) > 1 and not shares_memory(devices[0], devices[-1]):
            before, total = 0, sum(sizes.values()) + 1
            for layer, size in sizes.items():
                owners[layer] = int((before + size / 2) / total * len(devices))
                before += size
    return owners
