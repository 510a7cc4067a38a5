"""Which of a plan's exchanges between ranks go over NCCL, whose every communicator takes memory on its GPUs."""

from collections import Counter
from collections.abc import Iterable

from fxplace.config.devices import Devices, device_of
from fxplace.planning.schedule.simulator import Simulation
from fxplace.planning.schedule.tasks import TaskGraph
from fxplace.planning.schedule.unroll import TaskInstance


def ends_of(instance: TaskInstance) -> Devices:
    return tuple(sorted(instance.members or (instance.source, instance.device)))


def nccl_groups(tasks: TaskGraph, simulation: Simulation) -> set[Devices]:
    """The GPUs of each communicator. Two that exchange only scalars, such as the loss or a norm, use gloo."""
    carries_tensors = [any(getattr(value.meta["val"], "ndim", 0) for value in each.values) for each in tasks.bundles]
    exchanges = {
        ends_of(each.instance)
        for instructions in simulation.instructions
        for each in instructions
        if each.verb in ("reduce", "broadcast")
        or (each.verb == "send" and any(carries_tensors[buffer.bundle] for buffer in each.instance.moved))
    }
    return {ends for ends in exchanges if all(device_of(name).type == "cuda" for name in ends)}


def communicators_on(groups: Iterable[Devices]) -> Counter[str]:
    return Counter(name for group in groups for name in group)
