"""Schedules a task graph, and prices the result in seconds and bytes. The search and the reports both use it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fxplace.devices import shares_memory
from fxplace.planning.actions import Action, Key, Sequencer
from fxplace.planning.costs import Costs
from fxplace.planning.runs import Buffer, Run, Unrolling, jobs_for
from fxplace.planning.scheduler import Job, Timeline, schedule
from fxplace.planning.tasks import TaskGraph


class Span(NamedTuple):
    """A run on the simulated timeline. The optimizer's spans have no run."""

    resource: str
    start: float
    end: float
    run: Run | None


@dataclass
class CommitCost:
    """What the caller's thread does after a segment."""

    seconds: dict[str, float] = field(default_factory=dict)
    scratch: dict[str, float] = field(default_factory=dict)
    """The optimizer's temporaries, less the old gradients that the commit has just dropped."""
    is_commit: bool = False


@dataclass
class Simulation:
    loads: list[list[Run]]
    actions: list[list[Action]]
    """For each segment, in the global order."""
    spans: list[Span]
    step_time: float
    peak_memory: dict[str, int]
    memory_curve: dict[str, list[tuple[float, float]]]
    """For each device, (seconds, bytes) at each of its actions."""


def simulate(
    graph: TaskGraph,
    policy: str,
    costs: Costs,
    commits: Sequence[CommitCost],
    resident: Mapping[str, float],
    fenced: Collection[str],
    priced_as: dict[str, str],
    prefetches: bool = True,
    lead_in: float = 0.0,
) -> Simulation:
    """`lead_in` is the time that passes before the first task can start."""
    by_segment: dict[int, list[Run]] = defaultdict(list)
    for run in Unrolling(graph).runs:
        by_segment[graph.tasks[run.task].segment].append(run)
    sequencer = Sequencer(fenced, prefetches)
    loads, actions, spans, now = [], [], [], lead_in
    for segment, commit in enumerate(commits):
        loads.append([run for run in by_segment[segment] if run.kind == "load"])
        runs = [run for run in by_segment[segment] if run.kind != "load"]
        jobs = jobs_for(runs, graph, costs, priced_as)
        timeline = schedule(jobs, policy)
        actions.append(sequencer.sequence([runs[job] for job in _issue_order(jobs, timeline)]))
        spans += [
            Span(jobs[job].resource, now + timeline.start[job], now + timeline.end[job], runs[job])
            for job in timeline.order
        ]
        now += timeline.makespan
        spans += [Span(device, now, now + seconds, None) for device, seconds in commit.seconds.items()]
        now += max(commit.seconds.values(), default=0.0)
    ledger = _Ledger(graph, resident, actions, {id(span.run): span for span in spans})
    for segment_actions, commit in zip(actions, commits, strict=True):
        for action in segment_actions:
            ledger.take(action)
        ledger.commit(commit)
    return Simulation(
        loads, actions, spans, now, {name: round(peak) for name, peak in ledger.peak.items()}, ledger.curve
    )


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
            ahead = [last_on_link[job.resource]] if job.resource in last_on_link else []
            if ahead and timeline.end[ahead[0]] == start:
                start = max((timeline.end[need] for need in job.needs), default=0.0)
            keys[index] = max([(start, -1), *(keys[earlier] for earlier in (*ahead, *job.needs))])
            last_on_link[job.resource] = index
    return sorted(timeline.order, key=keys.__getitem__)


class _Ledger:
    """Follows the global order, and counts the bytes on each device."""

    def __init__(
        self, graph: TaskGraph, resident: Mapping[str, float], actions: list[list[Action]], spans: dict[int, Span]
    ) -> None:
        self.used: dict[str, float] = defaultdict(float, resident)
        self.peak: dict[str, float] = defaultdict(float, resident)
        self.curve: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._graph = graph
        self._spans = spans
        self._readers = Counter(key for segment in actions for action in segment for key in action.reads)
        self._held: dict[Key, list[Key]] = {}
        """A ticket keeps alive the buffers that its copy reads."""
        self._sizes: dict[Key, float] = {}
        self._kept: dict[str, float] = defaultdict(float)
        self._rises: dict[tuple[int, float, frozenset[int]], float] = {}
        self._now: dict[str, float] = defaultdict(float)

    def take(self, action: Action) -> None:
        run = action.run
        if action.verb in ("depart", "send", "reduce"):
            self._held[action.writes[0]] = action.reads
            return
        if action.verb == "run" and run.kind == "compute":
            self._compute(action)
        elif action.verb in ("fetch", "receive"):
            is_alias = shares_memory(run.source, run.device) and not any(key in self._sizes for key in run.reads)
            self._allocate(run.writes, is_free=is_alias)
            self._note(run.device, self.used[run.device], self._spans[id(run)].start)
        elif run.kind in ("add", "collective") and action.writes:
            self._allocate(run.writes)
        self._release(action.reads)

    def commit(self, commit: CommitCost) -> None:
        if not commit.is_commit:
            return
        for device, scratch in commit.scratch.items():
            self._note(device, self.used[device] + scratch, self._now[device])
        for device, nbytes in self._kept.items():
            self.used[device] -= nbytes
        self._kept.clear()

    def _compute(self, action: Action) -> None:
        run, bundles = action.run, self._graph.bundles
        task, share = self._graph.tasks[run.task], self._graph.share(run.microbatch)
        dying = frozenset(
            buffer.bundle
            for buffer in run.reads
            if self._readers[buffer] == 1 and buffer in self._sizes and not bundles[buffer.bundle].is_kept
        )
        if (run.task, share, dying) not in self._rises:
            level = highest = 0.0
            for step in task.memory:
                if step.bundle is None or step.bundle in dying:
                    level += step.size.at(share)
                    highest = max(highest, level)
            self._rises[run.task, share, dying] = highest
        sums = [buffer for buffer in run.writes if bundles[buffer.bundle].kind == "running"]
        new_sums = sum(bundles[buffer.bundle].size.fixed for buffer in sums) if run.is_first else 0.0
        span = self._spans[id(run)]
        self._note(run.device, self.used[run.device], span.start)
        self._note(run.device, self.used[run.device] + new_sums + self._rises[run.task, share, dying], span.end)
        self._allocate(run.writes)
        self.used[run.device] += task.kept
        self._kept[run.device] += task.kept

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
