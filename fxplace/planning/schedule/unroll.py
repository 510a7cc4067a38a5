"""Unrolls tasks into instances, one for each micro-batch and replica, and prices them for the scheduler."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fxplace.config.devices import device_of, shares_memory
from fxplace.planning.costs import Costs
from fxplace.planning.schedule.scheduler import Job
from fxplace.planning.schedule.tasks import Task, TaskGraph

# The runtime's own Python, in the cost model's `calls`, as profiles of steps of tiny ops show it.
_CALLS_AN_INSTRUCTION = 20
CALLS_A_MESSAGE = 70
_CALLS_A_TENSOR = 1
"""For each that a task takes or returns, or that a message holds."""


class Buffer(NamedTuple):
    """One bundle's values on one device."""

    bundle: int
    microbatch: int | None
    device: str


@dataclass
class TaskInstance:
    kind: Literal["load", "compute", "copy", "relay", "add", "collective"]
    """A relay copies a bundle as it is. `add` sums two running sums on one device, `collective` those of processes."""
    task: int
    microbatch: int | None
    device: str
    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)
    is_first: bool = True
    """Whether it starts its task's running sums on its device."""

    @property
    def is_copy(self) -> bool:
        return self.kind in ("copy", "relay")

    @property
    def source(self) -> str:
        return self.reads[0].device

    @property
    def leaves_accelerator(self) -> bool:
        return not device_of(self.source).is_host and self.source != self.device


def nearest(sources: Sequence[str], target: str) -> str:
    """The best of `sources` to read from `target`: itself, one that shares its memory, or one in its process."""
    if target in sources:
        return target
    rank = device_of(target).rank
    return max(sources, key=lambda name: (shares_memory(name, target), device_of(name).rank == rank))


class Unrolling:
    def __init__(self, graph: TaskGraph) -> None:
        self._graph = graph
        self._count = len(graph.shares)
        self._spare_ids = iter(range(-1, -(2**62), -1))
        expand = {"load": self._compute, "compute": self._compute, "copy": self._copy, "reduce": self._reduce}
        self.instances = [
            instance for index, task in enumerate(graph.tasks) for instance in expand[task.kind](index, task)
        ]

    def _dealt(self, task: Task) -> list[tuple[int | None, str]]:
        if not task.is_split:
            return [(None, device) for device in task.devices]
        return [(index, task.devices[index % len(task.devices)]) for index in range(self._count)]

    def _compute(self, index: int, task: Task) -> Iterator[TaskInstance]:
        bundles = self._graph.bundles
        instances = self._dealt(task)
        last = {device: microbatch for microbatch, device in instances}
        running: dict[str, list[Buffer]] = {}
        for microbatch, device in instances:
            instance = TaskInstance("load" if task.kind == "load" else "compute", index, microbatch, device)
            for bundle in task.inputs:
                if bundles[bundle].kind != "each":
                    instance.reads.append(Buffer(bundle, None, device))
                else:  # A task that is not split joins every micro-batch.
                    wanted = range(self._count) if microbatch is None else [microbatch]
                    instance.reads += [Buffer(bundle, each, device) for each in wanted]
            instance.is_first = device not in running
            instance.reads += running.get(device, [])
            for bundle in task.outputs:
                is_complete = bundles[bundle].kind == "running" and microbatch == last[device]
                instance.writes.append(Buffer(bundle, None if is_complete else microbatch, device))
            running[device] = [buffer for buffer in instance.writes if bundles[buffer.bundle].kind == "running"]
            yield instance

    def _copy(self, index: int, task: Task) -> Iterator[TaskInstance]:
        bundles = self._graph.bundles
        sources = self._graph.tasks[bundles[task.inputs[0]].producer].devices
        is_each = bundles[task.inputs[0]].kind == "each"
        holders: list[str] = []
        for microbatch, target in self._dealt(task):
            source = (
                sources[microbatch % len(sources)] if is_each and microbatch is not None else nearest(sources, target)
            )
            writes = [Buffer(bundle, microbatch, target) for bundle in task.outputs]
            if microbatch is None and device_of(source).rank != device_of(target).rank:
                # Across processes a broadcast spreads as a tree, and enters each process once.
                parent = nearest(holders or [source], target)
                if device_of(parent).rank != device_of(target).rank:
                    position = len(holders) + 1
                    parent = [source, *holders][position - (1 << (position.bit_length() - 1))]
                holders.append(target)
                if parent != source:
                    yield TaskInstance(
                        "relay", index, None, target, [each._replace(device=parent) for each in writes], writes
                    )
                    continue
            reads = [Buffer(bundle, microbatch if is_each else None, source) for bundle in task.inputs]
            yield TaskInstance("copy", index, microbatch, target, reads, writes)

    def _reduce(self, index: int, task: Task) -> Iterator[TaskInstance]:
        """Sum within each process, then across processes."""
        (bundle,), root = task.inputs, task.devices[0]
        dealt = self._dealt(self._graph.tasks[self._graph.bundles[bundle].producer])
        sums: dict[int | None, Buffer] = {}
        for device in sorted(dict.fromkeys(device for _, device in dealt), key=root.__ne__):
            own, rank = Buffer(bundle, None, device), device_of(device).rank
            sums[rank] = (yield from self._add(index, sums[rank], own)) if rank in sums else own
        total, *others = sums.values()
        if len(others) == 1:  # One message does it, with half the traffic of an all-reduce.
            total = yield from self._add(index, total, others[0])
        elif others:
            total = total._replace(microbatch=next(self._spare_ids))
            yield TaskInstance("collective", index, None, total.device, list(sums.values()), [total])
        if total.device != root:  # A batch with fewer rows than there are replicas may leave the root without any.
            arrived = Buffer(bundle, next(self._spare_ids), root)
            yield TaskInstance("relay", index, None, root, [total], [arrived])
            total = arrived
        yield TaskInstance(
            "compute", index, None, root, [total], [Buffer(output, None, root) for output in task.outputs]
        )

    def _add(self, index: int, own: Buffer, other: Buffer) -> Generator[TaskInstance, None, Buffer]:
        arrived, summed = (own._replace(microbatch=next(self._spare_ids)) for _ in range(2))
        yield TaskInstance("relay", index, None, own.device, [other], [arrived])
        yield TaskInstance("add", index, None, own.device, [own, arrived], [summed])
        return summed


def instance_bytes(instance: TaskInstance, graph: TaskGraph) -> float:
    return sum(graph.bundles[buffer.bundle].size.at(graph.share(instance.microbatch)) for buffer in instance.writes)


def jobs_for(
    instances: Sequence[TaskInstance], graph: TaskGraph, costs: Costs, priced_as: Mapping[str, str]
) -> list[Job]:
    """One job for each of a segment's instances. What earlier segments wrote is there from the start."""
    writer = {buffer: position for position, instance in enumerate(instances) for buffer in instance.writes}
    of_task = {(instance.task, instance.microbatch): position for position, instance in enumerate(instances)}
    seconds: dict[tuple[int, str, float], float] = {}
    handling = _handling_calls(instances, graph, writer)
    jobs = []
    for position, instance in enumerate(instances):
        task, share = graph.tasks[instance.task], graph.share(instance.microbatch)
        needs = {writer[buffer] for buffer in instance.reads if buffer in writer}
        needs.update(
            of_task[earlier, instance.microbatch] for earlier in task.after if (earlier, instance.microbatch) in of_task
        )
        microbatch = None if task.is_setup else instance.microbatch
        if instance.is_copy or instance.kind == "collective":
            source = instance.reads[-1].device
            link = costs.link(source, instance.device)
            duration = (
                instance_bytes(instance, graph)
                / link.bandwidth
                * (2 - 2 / len(instance.reads) if instance.kind == "collective" else 1)
            )
            jobs.append(
                Job(f"{source} > {instance.device}", duration, tuple(sorted(needs)), "copy", microbatch, link.latency)
            )
            continue
        key = (instance.task, instance.device, share)
        if key not in seconds:
            seconds[key] = costs.seconds(task.work, priced_as.get(instance.device, instance.device), share)
        duration = (
            3 * instance_bytes(instance, graph) / costs.rates(instance.device).bytes
            if instance.kind == "add"
            else seconds[key]
        )
        if duration and device_of(instance.device).is_host:  # An accelerator computes while its worker is in Python.
            duration += costs.python_seconds(handling[position], instance.device)
        jobs.append(Job(instance.device, duration, tuple(sorted(needs)), task.role, microbatch))
    return jobs


def interpreter_seconds(instances: Sequence[TaskInstance], graph: TaskGraph, costs: Costs) -> float:
    """The Python of the busiest process. Its workers share one GIL, so no segment can take less than this."""
    writer = {buffer: position for position, instance in enumerate(instances) for buffer in instance.writes}
    calls: dict[str, float] = defaultdict(float)
    for instance, own in zip(instances, _handling_calls(instances, graph, writer), strict=True):
        calls[instance.device] += own
    seconds: dict[int | None, float] = defaultdict(float)
    for device, count in calls.items():
        seconds[device_of(device).rank] += costs.python_seconds(count, device)
    return max(seconds.values(), default=0.0)


def _handling_calls(instances: Sequence[TaskInstance], graph: TaskGraph, writer: dict[Buffer, int]) -> list[float]:
    """What each instance's worker spends in Python, on it and on the copies that it makes or reads."""
    reader = {
        buffer: position for position, instance in reversed(list(enumerate(instances))) for buffer in instance.reads
    }
    counts = [len(bundle.values) for bundle in graph.bundles]
    calls = [float(_CALLS_AN_INSTRUCTION)] * len(instances)
    for position, instance in enumerate(instances):
        if not (instance.is_copy or instance.kind == "collective"):
            calls[position] += _CALLS_A_TENSOR * sum(
                counts[buffer.bundle] for buffer in (*instance.reads, *instance.writes)
            )
        else:
            source, taker = instance.reads[-1], reader.get(instance.writes[0], position)
            is_message = device_of(source.device).rank != device_of(instance.device).rank
            tensors = sum(counts[buffer.bundle] for buffer in instance.writes)
            for payer in (writer.get(source, taker), taker):
                calls[payer] += CALLS_A_MESSAGE + _CALLS_A_TENSOR * tensors if is_message else _CALLS_AN_INSTRUCTION / 2
    return calls
