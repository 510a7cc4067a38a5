"""Schedules a task graph, and prices the result in seconds and bytes. The search and the reports both use it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fxplace.config.devices import shares_memory
from fxplace.planning.costs import Costs, Work
from fxplace.planning.schedule.instructions import Instruction, Key, Sequencer
from fxplace.planning.schedule.pricing import CALLS_A_MESSAGE, jobs_for
from fxplace.planning.schedule.scheduler import Job, Timeline, schedule
from fxplace.planning.schedule.tasks import TaskGraph
from fxplace.planning.schedule.unroll import Buffer, TaskInstance, Unrolling

_CALLS_TO_GUARD_A_SLOT = 8


class Span(NamedTuple):
    """A task instance on the simulated timeline. The optimizer's spans have none."""

    resource: str
    start: float
    end: float
    instance: TaskInstance | None


@dataclass
class CommitCost:
    """What the caller's thread does after a segment."""

    work: dict[str, Work] = field(default_factory=dict)
    scratch: dict[str, float] = field(default_factory=dict)
    """The optimizer's temporaries, less the old gradients that the commit has just dropped."""
    is_commit: bool = False


@dataclass
class Setting:
    """What a simulation needs besides the tasks. None of it depends on the cost model."""

    policy: str
    commits: Sequence[CommitCost]
    resident: Mapping[str, float]
    budgeted: Collection[str]
    priced_as: Mapping[str, str]
    prefetches: bool
    processes: Sequence[str]
    """A device of each."""
    slots: int
    """How many tensors are guarded and read before the first task can start."""


@dataclass
class Simulation:
    setting: Setting
    loads: list[list[TaskInstance]]
    instructions: list[list[Instruction]]
    """For each segment, in the global order."""
    spans: list[Span]
    step_time: float
    peak_memory: dict[str, int]
    memory_curve: dict[str, list[tuple[float, float]]]
    """For each device, (seconds, bytes) at each of its instructions."""


def simulate(graph: TaskGraph, setting: Setting, costs: Costs) -> Simulation:
    by_segment: dict[int, list[TaskInstance]] = defaultdict(list)
    for instance in Unrolling(graph).instances:
        by_segment[graph.tasks[instance.task].segment].append(instance)
    sequencer = Sequencer(setting.budgeted, setting.prefetches)
    loads, instructions, spans = [], [], []
    barrier = _barrier_seconds(setting.processes, costs)
    now = costs.python_seconds(_CALLS_TO_GUARD_A_SLOT * setting.slots, setting.processes[0]) + barrier
    for segment, commit in enumerate(setting.commits):
        loads.append([instance for instance in by_segment[segment] if instance.kind == "load"])
        instances = [instance for instance in by_segment[segment] if instance.kind != "load"]
        jobs, python = jobs_for(instances, graph, costs, setting.priced_as)
        timeline = schedule(jobs, setting.policy)
        instructions.append(sequencer.sequence([instances[job] for job in _issue_order(jobs, timeline)]))
        spans += [
            Span(jobs[job].resource, now + timeline.start[job], now + timeline.end[job], instances[job])
            for job in timeline.order
        ]
        now += max(timeline.makespan, python) + (barrier if instances else 0.0)
        updates = [Span(device, now, now + costs.seconds(work, device), None) for device, work in commit.work.items()]
        spans += updates
        now = max((span.end for span in updates), default=now)
    now += barrier if any(commit.work for commit in setting.commits) else 0.0
    ledger = _Ledger(graph, setting.resident, instructions, {id(span.instance): span for span in spans})
    for segment_instructions, commit in zip(instructions, setting.commits, strict=True):
        for instruction in segment_instructions:
            ledger.take(instruction)
        ledger.commit(commit)
    peaks = {name: round(peak) for name, peak in ledger.peak.items()}
    return Simulation(setting, loads, instructions, spans, now, peaks, ledger.curve)


def _barrier_seconds(processes: Sequence[str], costs: Costs) -> float:
    """Processes meet before a step, after each segment, and after the optimizer, in rounds that double their reach."""
    first, last = processes[0], processes[-1]
    each_round = costs.link(first, last).latency + costs.python_seconds(2 * CALLS_A_MESSAGE, first)
    return (len(processes) - 1).bit_length() * each_round


def _issue_order(jobs: Sequence[Job], timeline: Timeline) -> list[int]:
    """By start time, but a copy that queues for its link is issued once it is ready.

    A worker issues nothing while it runs a task, so the copy would otherwise wait for the whole of its source's next.
    """
    keys: dict[int, tuple[float, int]] = {}
    last_on_link: dict[str, int] = {}
    for position, index in enumerate(timeline.order):
        job, start = jobs[index], timeline.start[index]
        keys[index] = (start, position)
        if job.role == "copy":
            taken = (job.resource, *job.ports)
            ahead = {last_on_link[each] for each in taken if each in last_on_link}
            if any(timeline.end[earlier] == start for earlier in ahead):
                start = max((timeline.end[need] for need in job.needs), default=0.0)
            keys[index] = max([(start, -1), *(keys[earlier] for earlier in (*ahead, *job.needs))])
            last_on_link.update(dict.fromkeys(taken, index))
    return sorted(timeline.order, key=keys.__getitem__)


class _Ledger:
    """Follows the global order, and counts the bytes on each device."""

    def __init__(
        self,
        graph: TaskGraph,
        resident: Mapping[str, float],
        instructions: list[list[Instruction]],
        spans: dict[int, Span],
    ) -> None:
        self.used: dict[str, float] = defaultdict(float, resident)
        self.peak: dict[str, float] = defaultdict(float, resident)
        self.curve: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._graph = graph
        self._spans = spans
        self._readers = Counter(key for segment in instructions for instruction in segment for key in instruction.reads)
        self._held: dict[Key, list[Key]] = {}
        """A ticket keeps alive the buffers that its copy reads."""
        self._sizes: dict[Key, float] = {}
        self._kept: dict[str, float] = defaultdict(float)
        self._rises: dict[tuple[int, float, frozenset[int], bool], float] = {}
        self._now: dict[str, float] = defaultdict(float)

    def take(self, instruction: Instruction) -> None:
        instance = instruction.instance
        if instruction.verb in ("depart", "send", "reduce", "broadcast") and instruction.reads:
            self._held[instruction.writes[0]] = instruction.reads
            return
        if instruction.verb == "run" and instance.kind == "compute":
            self._compute(instruction)
        elif instruction.verb in ("fetch", "receive"):
            is_alias = shares_memory(instance.source, instance.device) and not any(
                key in self._sizes for key in instance.reads
            )
            self._allocate(instance.writes, is_free=is_alias)
            self._note(instance.device, self.used[instance.device], self._spans[id(instance)].start)
            if instruction.verb == "fetch" and instance.leaves_accelerator:
                self._held[instruction.writes[1]] = instruction.reads
                return
        elif instruction.verb == "broadcast":
            self._allocate([buffer._replace(device=instruction.device) for buffer in instance.reads])
            self._note(instruction.device, self.used[instruction.device], self._spans[id(instance)].start)
        elif instance.kind in ("add", "reduce") and instruction.writes:
            self._allocate(instance.writes)
        self._release(instruction.reads)

    def commit(self, commit: CommitCost) -> None:
        if not commit.is_commit:
            return
        for device, scratch in commit.scratch.items():
            self._note(device, self.used[device] + scratch, self._now[device])
        for device, nbytes in self._kept.items():
            self.used[device] -= nbytes
        self._kept.clear()

    def _compute(self, instruction: Instruction) -> None:
        instance, bundles = instruction.instance, self._graph.bundles
        task, share = self._graph.tasks[instance.task], self._graph.share(instance.microbatch)
        dying = frozenset(
            buffer.bundle
            for buffer in instance.reads
            if self._readers[buffer] == 1 and buffer in self._sizes and not bundles[buffer.bundle].is_kept
        )
        case = (instance.task, share, dying, instance.is_first)
        if case not in self._rises:
            level = highest = 0.0
            for step in task.memory:
                if (step.bundle is None or step.bundle in dying) and (instance.is_first or not step.starts_sum):
                    level += step.size.at(share)
                    highest = max(highest, level)
            self._rises[case] = highest
        span = self._spans[id(instance)]
        self._note(instance.device, self.used[instance.device], span.start)
        self._note(instance.device, self.used[instance.device] + self._rises[case], span.end)
        self._allocate(instance.writes)
        self.used[instance.device] += task.kept
        self._kept[instance.device] += task.kept

    def _allocate(self, buffers: Sequence[Buffer], is_free: bool = False) -> None:
        for buffer in () if is_free else buffers:
            bundle = self._graph.bundles[buffer.bundle]
            nbytes = bundle.size.at(self._graph.share(buffer.microbatch) if bundle.kind == "each" else 1.0)
            self.used[buffer.device] += nbytes
            if bundle.is_kept:
                self._kept[buffer.device] += nbytes
            else:
                self._sizes[buffer] = nbytes

    def _release(self, keys: Sequence[Key]) -> None:
        for key in keys:
            self._readers[key] -= 1
            if not self._readers[key]:
                self._release(self._held.pop(key, ()))
                if isinstance(key, Buffer):
                    self.used[key.device] -= self._sizes.pop(key, 0.0)

    def _note(self, device: str, nbytes: float, seconds: float) -> None:
        self._now[device] = max(self._now[device], seconds)
        self.peak[device] = max(self.peak[device], nbytes)
        self.curve[device].append((self._now[device], nbytes))
