"""Schedules a task graph, and prices the result in seconds and bytes. The search and the reports both use it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fxplace.planning.costs import Costs
from fxplace.planning.memory.ledger import CommitCost, Ledger, Span
from fxplace.planning.schedule.instructions import Instruction, Sequencer
from fxplace.planning.schedule.job_graph import Job
from fxplace.planning.schedule.pricing import CALLS_A_MESSAGE, jobs_for, launch_seconds
from fxplace.planning.schedule.replays import Replays, are_whole
from fxplace.planning.schedule.scheduler import Timeline, schedule
from fxplace.planning.schedule.tasks import TaskGraph
from fxplace.planning.schedule.unroll import TaskInstance, Unrolling

_CALLS_TO_GUARD_A_SLOT = 8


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
    in_flight: int | None = None
    replays: Replays = field(default_factory=Replays)
    """What the tasks allow."""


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
    replays: Replays
    host_seconds: float
    """What the busiest process takes to issue its GPUs' ops, and to run its own instructions."""


class Simulator:
    """Follows one call."""

    def __init__(self, graph: TaskGraph, setting: Setting, costs: Costs) -> None:
        self._graph, self._setting, self._costs = graph, setting, costs
        self._sequencer = Sequencer(setting.budgeted, setting.prefetches)
        self._barrier = _barrier_seconds(setting.processes, costs)
        self._now = costs.python_seconds(_CALLS_TO_GUARD_A_SLOT * setting.slots, setting.processes[0]) + self._barrier
        self._instructions: list[list[Instruction]] = []
        self._spans: list[Span] = []

    def run(self) -> Simulation:
        graph, setting, costs = self._graph, self._setting, self._costs
        by_segment: dict[int, list[TaskInstance]] = defaultdict(list)
        for instance in Unrolling(graph).instances:
            by_segment[graph.tasks[instance.task].segment].append(instance)
        replays = replace(setting.replays, is_whole=setting.replays.is_whole and are_whole(by_segment.values()))
        loads, host_seconds = [], 0.0
        for segment, commit in enumerate(setting.commits):
            loads.append([instance for instance in by_segment[segment] if instance.kind == "load"])
            instances = [instance for instance in by_segment[segment] if instance.kind != "load"]
            jobs, python = jobs_for(instances, graph, costs, setting.priced_as, replays)
            host_seconds += python + launch_seconds(instances, graph, costs, replays)
            self._add_segment(instances, jobs, schedule(jobs, setting.policy, setting.in_flight), python)
            ends = {device: self._now + costs.seconds(work, device) for device, work in commit.work.items()}
            self._spans += [Span(device, self._now, end, None) for device, end in ends.items()]
            self._now = max(ends.values(), default=self._now)
        ledger = self._finish()
        # A pool has all that comes and goes, and calls that run op by op need as much again beside it.
        replays.pools = {
            name: round(inputs + ledger.peak[name] - setting.resident.get(name, 0))
            for name, inputs in replays.pools.items()
        }
        peaks = {name: round(peak) + replays.pools.get(name, 0) for name, peak in ledger.peak.items()}
        seconds = self._now + (self._barrier if any(commit.work for commit in setting.commits) else 0.0)
        return Simulation(
            setting, loads, self._instructions, self._spans, seconds, peaks, ledger.curve, replays, host_seconds
        )

    def _add_segment(self, instances: list[TaskInstance], jobs: list[Job], timeline: Timeline, python: float) -> None:
        self._instructions.append(self._lay_out(instances, jobs, timeline))
        self._now += max(timeline.makespan, python) + (self._barrier if instances else 0.0)

    def _lay_out(self, instances: list[TaskInstance], jobs: list[Job], timeline: Timeline) -> list[Instruction]:
        self._spans += [
            Span(jobs[job].resource, self._now + timeline.start[job], self._now + timeline.end[job], instances[job])
            for job in timeline.order
        ]
        return self._sequencer.sequence([instances[job] for job in _issue_order(jobs, timeline)])

    def _finish(self) -> Ledger:
        ledger = Ledger(self._graph, self._setting.resident, self._instructions, self._spans)
        return ledger.follow(self._instructions, self._setting.commits)


def sketch(graph: TaskGraph, count: int, simulate: Callable[[TaskGraph], Simulation]) -> Simulation:
    """Simulates the first `count` micro-batches. A full pipeline takes the others at its slowest resource's pace."""
    first = replace(graph, shares=graph.shares[:count], by_row=[each for each in graph.by_row if each < count])
    simulation, busy = simulate(first), defaultdict[str, float](float)
    for span in simulation.spans:
        if span.instance and span.instance.microbatch is not None:
            busy[span.resource] += span.end - span.start
    simulation.step_time += max(busy.values(), default=0.0) * (len(graph.shares) / count - 1)
    return simulation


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
