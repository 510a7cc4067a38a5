"""Deals a replicated stage's weights out among its replicas, so that they share the optimizer's work and state."""

from collections import defaultdict
from collections.abc import Mapping

from fxplace.config.devices import Devices, shares_memory
from fxplace.planning.placement.workload import Assignment, Workload


def owner_among(devices: Devices, layer: int, owners: Mapping[int, int]) -> str:
    return devices[owners.get(layer, 0) % len(devices)]


def deal_owners(workload: Workload, assignment: Assignment) -> dict[int, int]:
    """Each replica gets a run of layers of about equal weight, which keeps the messages few.

    The user's own lists are left alone: they promise everything but the micro-batches to their first device.
    """
    updated = [weight for weight in workload.weights.values() if weight.update.any()]
    if any(block.pin for block in workload.blocks) or not all(weight.is_updated_alone for weight in updated):
        return {}
    stages: dict[Devices, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    for weight in updated:
        stages[assignment[weight.first_use]][weight.first_use[0]] += weight.resident
    owners = {}
    for devices, sizes in stages.items():
        if len(devices) > 1 and not shares_memory(devices[0], devices[-1]):
            before, total = 0, sum(sizes.values()) + 1
            for layer, size in sizes.items():
                owners[layer] = int((before + size / 2) / total * len(devices))
                before += size
    return owners
