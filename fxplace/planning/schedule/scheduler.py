"""One list scheduler for every policy.

A policy is a priority among ready jobs and a cap on each device's micro-batches in flight. Where a textbook order
has a device wait although a job is ready, the policy adds turns: pairs of jobs on one device that run in that order.
Turns and caps give way when nothing else can run, so no graph deadlocks.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import pairwise

from fxplace.planning.schedule.job_graph import Job, JobGraph, Role, Stage

Turn = tuple[int, int]


@dataclass(frozen=True)
class Timeline:
    """When each job runs. `order` is by start time, topological, and agrees with each resource's own order."""

    order: list[int]
    start: list[float]
    end: list[float]
    makespan: float


def schedule(jobs: Sequence[Job], policy: str, in_flight: int | None = None) -> Timeline:
    """Order `jobs`, given in topological order, on their resources.

    `in_flight` replaces the policy's cap: none for gpipe, p - s on stage s of p for 1f1b, and p for zero-bubble.
    A device with work on both sides of a join has to hold every micro-batch, so caps count each side apart.
    """
    if policy == "layerwise":
        return _layerwise(jobs)
    graph = JobGraph(jobs)
    stages = graph.stages()
    ranking = _rank(graph, policy)
    caps = [in_flight or default_cap(stage, policy) for stage in stages]
    candidates = _candidate_turns(graph, stages, caps, policy)
    timelines = (_ListScheduler(graph, ranking, stages, caps, turns).run() for turns in candidates)
    return min(timelines, key=lambda timeline: timeline.makespan)


def schedule_in_turns(jobs: Sequence[Job], ranking: list[int], turns: list[Turn]) -> Timeline:
    """With no caps. `ranking` has all jobs, the most urgent first."""
    return _ListScheduler(JobGraph(jobs), ranking, [], [], turns).run()


def _layerwise(jobs: Sequence[Job]) -> Timeline:
    """For fetched weights. A device takes all of its micro-batches through one window before it starts the next."""
    ranking = sorted(range(len(jobs)), key=lambda index: (jobs[index].window, jobs[index].microbatch or 0))
    by_device = defaultdict(list)
    for index in ranking:
        if jobs[index].role != "copy" and jobs[index].microbatch is not None:
            by_device[jobs[index].resource].append(index)
    return schedule_in_turns(jobs, ranking, [turn for own in by_device.values() for turn in pairwise(own)])


def most_in_flight(policy: str, microbatches: int, depth: int, pipeline_depth: int) -> int:
    """How many of its `microbatches` a stage may hold between their forward and their backward. See `Stage`."""
    return {"1f1b": depth, "zero-bubble": pipeline_depth}.get(policy, microbatches)


def default_cap(stage: Stage, policy: str) -> int:
    return most_in_flight(policy, len(stage.visits), stage.depth, stage.pipeline_depth)


def _candidate_turns(graph: JobGraph, stages: list[Stage], caps: list[int], policy: str) -> list[list[Turn]]:
    """The sets of turns to try: the textbook order where the policy promises it, else that and plain greed too."""
    if policy == "gpipe":
        uncapped = all(cap >= len(stage.visits) for stage, cap in zip(stages, caps, strict=True))
        return [list(_warm_up_turns(graph, stages, caps)) if uncapped else []]
    if policy == "1f1b" and caps == [stage.depth for stage in stages]:
        turns = list(_warm_up_turns(graph, stages, caps))
        if _is_linear(stages):
            return [turns]
    else:
        # Warm-ups fall evenly from the cap on the first stage to 1 on the last.
        warm_ups = [
            1 + (stage.depth - 1) * (cap - 1) // max(1, stage.pipeline_depth - 1)
            for stage, cap in zip(stages, caps, strict=True)
        ]
        turns = [*_warm_up_turns(graph, stages, warm_ups), *_alternation_turns(graph, stages, warm_ups)]
        if policy == "zero-bubble":
            turns += _deferral_turns(graph, stages, caps, warm_ups)
    # Greed wins with room to spare. Under a tight cap it starts jobs just before more urgent ones arrive.
    return [turns, []] if turns else [[]]


def _rank(graph: JobGraph, policy: str) -> list[int]:
    """All jobs, the most urgent first. Within a class, the oldest micro-batch leads."""
    deferred = {"gpipe": ("input_grad", "weight_grad", "update"), "1f1b": (), "zero-bubble": ("weight_grad",)}[policy]

    def urgency(index: int) -> tuple[int, int, int, bool]:
        job = graph.jobs[index]
        if job.microbatch is None:
            return (3 if graph.closing[index] else 0), 0, 0, job.role == "update"
        return (2 if job.role in deferred else 1), graph.stretch[index], job.microbatch, job.role == "weight_grad"

    return sorted(range(len(graph.jobs)), key=urgency)


def _is_linear(stages: list[Stage]) -> bool:
    """Whether depths fall from stage to stage. Between equals, a full warm-up would wait on the neighbour's cap."""
    depths = [(stage.stretch, stage.depth) for stage in stages if stage.trains and stage.depth > 1]
    return len(set(depths)) == len(depths) and not any(stage.revisited for stage in stages)


def _with_role(graph: JobGraph, stage: Stage, role: Role) -> list[list[int]]:
    return [[index for index in visit.jobs if graph.jobs[index].role == role] for visit in stage.visits]


def _warm_up_turns(graph: JobGraph, stages: list[Stage], warm_ups: list[int]) -> Iterator[Turn]:
    """Keep each stage's forward its warm-up's count of micro-batches ahead of its backward."""
    for stage, warm_up in zip(stages, warm_ups, strict=True):
        if not stage.trains:
            continue
        forwards = [[index for index in visit.jobs if not graph.backward[index]] for visit in stage.visits]
        for position, visit in enumerate(stage.visits):
            if ahead := forwards[min(position + warm_up, len(forwards)) - 1]:
                yield from ((ahead[-1], index) for index in visit.jobs if graph.backward[index])


def _alternation_turns(graph: JobGraph, stages: list[Stage], warm_ups: list[int]) -> Iterator[Turn]:
    """Keep the forward no further ahead than the warm-up, even where the cap has room."""
    for stage, warm_up in zip(stages, warm_ups, strict=True):
        forwards = _with_role(graph, stage, "forward")[warm_up:]
        for earlier, later in zip(_with_role(graph, stage, "input_grad"), forwards, strict=False):
            if earlier:
                yield from ((earlier[-1], index) for index in later)


def _deferral_turns(graph: JobGraph, stages: list[Stage], caps: list[int], warm_ups: list[int]) -> Iterator[Turn]:
    """Put off weight gradients for as long as the cap allows.

    With alternation, that is ZB-H1 at a cap of p and ZB-H2 at 2p - 1 (Qi et al., ICLR 2024).
    """
    for stage, cap, warm_up in zip(stages, caps, warm_ups, strict=True):
        if cap > warm_up:
            input_grads = _with_role(graph, stage, "input_grad")
            for position, weight_grads in enumerate(_with_role(graph, stage, "weight_grad")):
                if earlier := input_grads[min(position + cap - warm_up, len(input_grads) - 1)]:
                    yield from ((earlier[-1], index) for index in weight_grads)


class _Admissions:
    """Lets micro-batches onto each stage in order, so that the oldest can always finish and free its place."""

    def __init__(self, job_count: int, stages: list[Stage], caps: list[int]) -> None:
        self._visits = [visit for stage in stages for visit in stage.visits]
        self._stage_of = [number for number, stage in enumerate(stages) for _ in stage.visits]
        self._room = list(caps)
        self._queues: list[list[int]] = [[] for _ in stages]
        self._admitted = [False] * len(self._visits)
        self._outstanding = [len(visit.jobs) + len(visit.awaited) for visit in self._visits]
        self.visit_of = [-1] * job_count
        self.awaiting: dict[int, list[int]] = defaultdict(list)
        for number, visit in reversed(list(enumerate(self._visits))):
            self._queues[self._stage_of[number]].append(number)
            for index in visit.jobs:
                self.visit_of[index] = number
            for index in visit.awaited:
                self.awaiting[index].append(number)
        for stage_number in range(len(stages)):
            self._fill(stage_number)

    def allows(self, index: int) -> bool:
        return self.visit_of[index] < 0 or self._admitted[self.visit_of[index]]

    def admit(self, visit: int) -> list[int]:
        """Let a visit in, over the cap if need be, and return its jobs."""
        self._admitted[visit] = True
        self._room[self._stage_of[visit]] -= 1
        return self._visits[visit].jobs

    def advance(self, visit: int) -> list[int]:
        """Record that one of a visit's jobs ended or one of its readers started. Returns the jobs this lets in."""
        self._outstanding[visit] -= 1
        if self._outstanding[visit]:
            return []
        self._room[self._stage_of[visit]] += 1
        return self._fill(self._stage_of[visit])

    def _fill(self, stage: int) -> list[int]:
        released, queue = [], self._queues[stage]
        while queue and self._room[stage] > 0:
            visit = queue.pop()
            if not self._admitted[visit]:
                released += self.admit(visit)
        return released


class _ListScheduler:
    """Steps through time, giving each idle resource its most urgent ready job."""

    def __init__(
        self, graph: JobGraph, ranking: list[int], stages: list[Stage], caps: list[int], turns: list[Turn]
    ) -> None:
        jobs = graph.jobs
        self._graph = graph
        self._ranking = ranking
        self._rank = [0] * len(jobs)
        for rank, index in enumerate(ranking):
            self._rank[index] = rank
        self._admissions = _Admissions(len(jobs), stages, caps)
        self._next_in_turn: dict[int, list[int]] = defaultdict(list)
        self._turns_left = [0] * len(jobs)
        for earlier, later in turns:
            self._next_in_turn[earlier].append(later)
            self._turns_left[later] += 1
        self._needs_left = [len(job.needs) for job in jobs]
        self._inputs_at = [0.0] * len(jobs)
        # (time, job) when the job's inputs arrive; (time, ~job) when it ends.
        self._events = [(0.0, index) for index, job in enumerate(jobs) if not job.needs]
        # Jobs whose inputs have arrived are either ready, by resource, or held back by a turn or a cap.
        self._ready: dict[str, list[int]] = defaultdict(list)
        self._held: set[int] = set()
        self._held_by_age: list[tuple[int, int, int]] = []
        self._busy: set[str] = set()
        self._can_start: dict[str, None] = {}  # A dict, because a set of strings iterates differently in each run.
        self._now = 0.0
        self._order: list[int] = []
        self._start = [0.0] * len(jobs)
        self._end = [0.0] * len(jobs)

    def run(self) -> Timeline:
        events = self._events
        while len(self._order) < len(self._start):
            if self._can_start:
                self._dispatch()
            elif events:
                self._now = events[0][0]
            else:
                self._give_way()
            while events and events[0][0] <= self._now:
                event = heappop(events)[1]
                if event >= 0:
                    self._offer(event)
                else:
                    self._finish(~event)
        return Timeline(self._order, self._start, self._end, max(self._end, default=0.0))

    def _dispatch(self) -> None:
        jobs, ranking, ready = self._graph.jobs, self._ranking, self._ready
        # Jobs that take no time go first: what they release should compete for this same instant.
        instant = [resource for resource in self._can_start if jobs[ranking[ready[resource][0]]].duration == 0]
        for resource in instant or list(self._can_start):
            while resource in self._can_start:
                job = jobs[index := ranking[rank := heappop(ready[resource])]]
                if taken := next((each for each in (job.resource, *job.ports) if each in self._busy), None):
                    heappush(ready[taken], rank)  # It is looked at again when that comes free.
                else:
                    self._begin(index)
                if not ready[resource]:
                    self._can_start.pop(resource, None)

    def _offer(self, index: int) -> None:
        job = self._graph.jobs[index]
        if self._turns_left[index] <= 0 and self._admissions.allows(index):
            self._held.discard(index)
            heappush(self._ready[job.resource], self._rank[index])
            if job.resource not in self._busy:
                self._can_start[job.resource] = None
        elif index not in self._held:
            self._held.add(index)
            heappush(self._held_by_age, (self._graph.stretch[index], job.microbatch or 0, index))

    def _release(self, indices: list[int]) -> None:
        for index in indices:
            if index in self._held:
                self._offer(index)

    def _begin(self, index: int) -> None:
        jobs, inputs_at, needs_left = self._graph.jobs, self._inputs_at, self._needs_left
        job = jobs[index]
        end = self._now + job.duration
        self._order.append(index)
        self._start[index], self._end[index] = self._now, end
        for resource in (job.resource, *job.ports):
            self._busy.add(resource)
            self._can_start.pop(resource, None)
        heappush(self._events, (end, ~index))
        for consumer in self._graph.consumers[index]:
            arrival = end if jobs[consumer].resource == job.resource else end + job.delay
            if arrival > inputs_at[consumer]:
                inputs_at[consumer] = arrival
            needs_left[consumer] -= 1
            if not needs_left[consumer]:
                heappush(self._events, (inputs_at[consumer], consumer))
        if followers := self._next_in_turn.get(index):
            for follower in followers:
                self._turns_left[follower] -= 1
            self._release(followers)
        for visit in self._admissions.awaiting.get(index, ()):
            self._release(self._admissions.advance(visit))

    def _finish(self, index: int) -> None:
        job = self._graph.jobs[index]
        for resource in (job.resource, *job.ports):
            self._busy.remove(resource)
            if self._ready[resource]:
                self._can_start[resource] = None
        if (visit := self._admissions.visit_of[index]) >= 0:
            self._release(self._admissions.advance(visit))

    def _give_way(self) -> None:
        """Nothing runs and nothing will: drop the turns, or failing that let the oldest held micro-batch in."""
        if self._next_in_turn:
            self._next_in_turn.clear()
            self._turns_left = [0] * len(self._turns_left)
            self._release(sorted(self._held))
            return
        index = heappop(self._held_by_age)[-1]
        if index in self._held:
            self._release(self._admissions.admit(self._admissions.visit_of[index]))
