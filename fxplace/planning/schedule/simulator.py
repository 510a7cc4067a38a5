"""Schedules a task graph, and prices the result in seconds and bytes. The search and the reports both use it."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fxplace.planning.costs import Costs
from fxplace.planning.schedule.instructions import Instruction, Sequencer
from fxplace.planning.schedule.ledger import CommitCost, Ledger, Span
from fxplace.planning.schedule.pricing import CALLS_A_MESSAGE, jobs_for, launch_seconds
from fxplace.planning.schedule.replays import Replays, are_whole
from fxplace.planning.schedule.scheduler import Job, Timeline, schedule
from fxplace.planning.schedule.steady_state import steady_state
from fxplace.planning.schedule.tasks import TaskGraph
from fxplace.planning.schedule.unroll import Leg, TaskInstance, Unrolling

_CALLS_TO_GUARD_A_SLOT = 8


class StreamSetting(NamedTuple):
    overlaps_batches: bool
    updates_aside: bool
    """Whether the optimizer can run while the workers go on with the next batch."""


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
    stream: StreamSetting | None = None
    in_flight: int | None = None
    replays: Replays = field(default_factory=Replays)
    """What the tasks allow."""


@dataclass
class Simulation:
    setting: Setting
    loads: list[list[TaskInstance]]
    instructions: list[list[Instruction]]
    """For each segment, in the global order. A stream's first has entries and exits, and one more has its middle."""
    spans: list[Span]
    step_time: float
    peak_memory: dict[str, int]
    memory_curve: dict[str, list[tuple[float, float]]]
    """For each device, (seconds, bytes) at each of its instructions."""
    replays: Replays
    host_seconds: float
    """What the busiest process takes to issue its GPUs' ops, and to run its own instructions."""


def simulate(graph: TaskGraph, setting: Setting, costs: Costs) -> Simulation:
    """One call, or for a stream one turn of its steady state."""
    by_segment: dict[int, list[TaskInstance]] = defaultdict(list)
    for instance in Unrolling(graph).instances:
        by_segment[graph.tasks[instance.task].segment].append(instance)
    replays = replace(setting.replays, is_whole=setting.replays.is_whole and are_whole(by_segment.values()))
    sequencer = Sequencer(setting.budgeted, setting.prefetches)
    loads, instructions, spans = [], [], list[Span]()
    barrier = _barrier_seconds(setting.processes, costs)
    checks = costs.python_seconds(_CALLS_TO_GUARD_A_SLOT * setting.slots, setting.processes[0]) + barrier
    now = checks * (2 if setting.stream else 1)  # A stream also checks the batch that enters.
    middle, middle_ends, host_seconds = [], 0.0, 0.0

    def lay_out(instances: Sequence[TaskInstance], jobs: Sequence[Job], timeline: Timeline) -> list[Instruction]:
        spans.extend(
            Span(jobs[job].resource, now + timeline.start[job], now + timeline.end[job], instances[job])
            for job in timeline.order
        )
        return sequencer.sequence([instances[job] for job in _issue_order(jobs, timeline)])

    for segment, commit in enumerate(setting.commits):
        loads.append([instance for instance in by_segment[segment] if instance.kind == "load"])
        instances = [instance for instance in by_segment[segment] if instance.kind != "load"]
        jobs, python = jobs_for(instances, graph, costs, setting.priced_as, replays)
        host_seconds += python + launch_seconds(instances, graph, costs, replays)
        timeline = schedule(jobs, setting.policy, setting.in_flight)
        if setting.stream and segment == 0:
            update = _update_seconds(setting.commits, costs) if setting.stream.updates_aside else None
            steady = steady_state(jobs, timeline, setting.policy, update, setting.stream.overlaps_batches)
            for instance, leg in zip(instances, steady.legs, strict=True):
                instance.leg = leg
            instructions.append(lay_out([instances[job] for job in steady.overlap.indices], *steady.overlap[1:]))
            now += max(steady.overlap.timeline.makespan, python - steady.middle.timeline.makespan) + barrier
            middle = lay_out([instances[job] for job in steady.middle.indices], *steady.middle[1:])
            middle_ends = now + steady.middle.timeline.makespan
        else:
            instructions.append(lay_out(instances, jobs, timeline))
            now += max(timeline.makespan, python) + (barrier if instances else 0.0)
        updates = [Span(device, now, now + costs.seconds(work, device), None) for device, work in commit.work.items()]
        spans += updates
        now = max((span.end for span in updates), default=now)
    now = max(now, middle_ends) + (barrier if any(commit.work for commit in setting.commits) else 0.0)
    ledger = _count_memory(graph, setting, instructions, middle, spans)
    # A pool has all that comes and goes, and calls that run op by op need as much again beside it.
    replays.pools = {
        name: round(inputs + ledger.peak[name] - setting.resident.get(name, 0))
        for name, inputs in replays.pools.items()
    }
    peaks = {name: round(peak) + replays.pools.get(name, 0) for name, peak in ledger.peak.items()}
    if setting.stream:
        loads.append([])
        instructions.append(middle)
    return Simulation(setting, loads, instructions, spans, now, peaks, ledger.curve, replays, host_seconds)


def sketch(graph: TaskGraph, setting: Setting, costs: Costs, count: int) -> Simulation:
    """Simulates the first `count` micro-batches. A full pipeline takes the others at its slowest resource's pace."""
    first = replace(graph, shares=graph.shares[:count], by_row=[each for each in graph.by_row if each < count])
    simulation, busy = simulate(first, setting, costs), defaultdict[str, float](float)
    for span in simulation.spans:
        if span.instance and span.instance.microbatch is not None:
            busy[span.resource] += span.end - span.start
    simulation.step_time += max(busy.values(), default=0.0) * (len(graph.shares) / count - 1)
    return simulation


def _update_seconds(commits: Sequence[CommitCost], costs: Costs) -> float:
    return sum(max((costs.seconds(work, name) for name, work in each.work.items()), default=0.0) for each in commits)


def _count_memory(
    graph: TaskGraph, setting: Setting, segments: list[list[Instruction]], middle: list[Instruction], spans: list[Span]
) -> Ledger:
    leaving = Ledger(graph, setting.resident, [*segments, middle], {id(span.instance): span for span in spans})
    entering, first = leaving.for_another_batch(), [*segments[0], *middle]
    for instruction in first:  # What the turn before has left.
        if instruction.instance.leg is not Leg.EXIT:
            leaving.take(instruction)
    leaving.restart_clock()
    for instructions, commit in zip([first, *segments[1:]], setting.commits, strict=True):
        for instruction in instructions:
            (leaving if instruction.instance.leg is Leg.EXIT else entering).take(instruction)
        leaving.commit(commit)
    return leaving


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
