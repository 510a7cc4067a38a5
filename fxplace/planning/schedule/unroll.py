"""Unrolls tasks into instances, one for each micro-batch and replica."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fxplace.config.devices import device_of, shares_memory
from fxplace.planning.schedule.tasks import Task, TaskGraph


class Buffer(NamedTuple):
    """One bundle's values on one device."""

    bundle: int
    microbatch: int | None
    device: str


@dataclass
class TaskInstance:
    kind: Literal["load", "compute", "copy", "relay", "add", "reduce", "broadcast"]
    """A relay copies a bundle as it is, and `add` sums two running sums on one device. The last two are collectives."""
    task: int
    microbatch: int | None
    device: str
    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)
    is_first: bool = True
    """Whether it starts its task's running sums on its device."""
    members: tuple[str, ...] = ()
    """A collective's devices, one in each process. The first is `device`, its root."""
    is_ahead: bool = False
    """Whether it works on the next batch, which a turn of `step.stream` has beside its own."""

    @property
    def moved(self) -> list[Buffer]:
        """What one message of it holds."""
        return self.reads if self.kind == "broadcast" else self.writes

    def hops(self) -> list[tuple[str, str]]:
        """The source and the target of each copy that it makes. A collective passes its data along a chain."""
        if self.members:
            return list(itertools.pairwise(self.members[:: -1 if self.kind == "reduce" else 1]))
        return [(self.source, self.device)] if self.is_copy and self.source != self.device else []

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
                    wanted = self._graph.by_row if microbatch is None else [microbatch]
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
        dealt = self._dealt(task)
        ranks, supplied = ({device_of(name).rank for name in names} for names in (task.devices, sources))
        if not task.is_split and len(ranks) > 1 and not ranks <= supplied:
            yield from self._spread(index, task, sources)
            return
        for microbatch, target in dealt:
            source = (
                sources[microbatch % len(sources)] if is_each and microbatch is not None else nearest(sources, target)
            )
            reads = [Buffer(bundle, microbatch if is_each else None, source) for bundle in task.inputs]
            yield TaskInstance("copy", index, microbatch, target, reads, _buffers(task.outputs, microbatch, target))

    def _spread(self, index: int, task: Task, sources: Sequence[str]) -> Iterator[TaskInstance]:
        """Bring a whole value to several processes. It enters each once."""

        def copy(target: str) -> TaskInstance:
            reads = _buffers(task.inputs, None, nearest(sources, target))
            return TaskInstance("copy", index, None, target, reads, _buffers(task.outputs, None, target))

        def relay(source: str, target: str) -> TaskInstance:
            reads = _buffers(task.outputs, None, source)
            return TaskInstance("relay", index, None, target, reads, _buffers(task.outputs, None, target))

        supplied = {device_of(source).rank for source in sources}
        gates: dict[int | None, str] = {}
        for target in task.devices:
            if device_of(target).rank in supplied:
                yield copy(target)
            else:
                gates.setdefault(device_of(target).rank, target)
        # Each source starts with the process after its own, so that no one process relays for them all.
        start = device_of(sources[0]).rank or 0
        remote = [gates[rank] for rank in sorted(gates, key=lambda rank: ((rank or 0) < start, rank))]
        root = next((target for target in task.devices if device_of(target).rank in supplied), None)
        if root is None:
            yield copy(root := remote.pop(0))
        members = (root, *remote)
        if _takes_a_collective(members):
            writes = [buffer for target in remote for buffer in _buffers(task.outputs, None, target)]
            yield TaskInstance(
                "broadcast", index, None, root, _buffers(task.outputs, None, root), writes, members=members
            )
        else:
            for position, target in enumerate(remote, start=1):
                yield relay(members[position - (1 << (position.bit_length() - 1))], target)
        for target in task.devices:
            if (gate := gates.get(device_of(target).rank, target)) != target:
                yield relay(gate, target)

    def _reduce(self, index: int, task: Task) -> Iterator[TaskInstance]:
        """Sum within each process, then across processes."""
        (bundle,), root = task.inputs, task.devices[0]
        dealt = self._dealt(self._graph.tasks[self._graph.bundles[bundle].producer])
        sums: dict[int | None, Buffer] = {}
        for device in sorted(dict.fromkeys(device for _, device in dealt), key=root.__ne__):
            own, rank = Buffer(bundle, None, device), device_of(device).rank
            sums[rank] = (yield from self._add(index, sums[rank], own)) if rank in sums else own
        total, *others = sums.values()
        if _takes_a_collective(members := tuple(each.device for each in sums.values())):
            total = total._replace(microbatch=next(self._spare_ids))
            yield TaskInstance("reduce", index, None, total.device, list(sums.values()), [total], members=members)
        elif others:  # The sum goes round the ring, so that no process holds more than one other's term.
            start = device_of(total.device).rank or 0
            ring = sorted(sums.values(), key=lambda each: ((rank := device_of(each.device).rank or 0) <= start, rank))
            total = ring[0]
            for own in ring[1:]:
                total = yield from self._add(index, own, total)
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


def _buffers(bundles: Sequence[int], microbatch: int | None, device: str) -> list[Buffer]:
    return [Buffer(bundle, microbatch, device) for bundle in bundles]


def _takes_a_collective(members: Sequence[str]) -> bool:
    """Between hosts, plain messages do. gloo's `reduce` sends a quarter more, and its `broadcast` is the same tree."""
    return len(members) > 2 and not any(device_of(name).is_host for name in members)
