"""Rewrites a call as one turn of `step.stream`, in which the early work is that of the next batch."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Self

from fxplace.planning.costs import Costs
from fxplace.planning.memory.ledger import CommitCost, Ledger
from fxplace.planning.schedule.instructions import Instruction
from fxplace.planning.schedule.job_graph import Job
from fxplace.planning.schedule.scheduler import Timeline
from fxplace.planning.schedule.simulator import Setting, Simulator
from fxplace.planning.schedule.steady_state import Leg, Section, steady_state
from fxplace.planning.schedule.tasks import TaskGraph
from fxplace.planning.schedule.unroll import TaskInstance


class TurnSimulator(Simulator):
    """Its first segment holds both batches. It adds a last one, for the next batch's work beside the commits."""

    def __init__(
        self, graph: TaskGraph, setting: Setting, costs: Costs, overlaps_batches: bool, updates_aside: bool
    ) -> None:
        """`updates_aside` is whether the optimizer can run while the workers go on with the next batch."""
        super().__init__(graph, setting, costs)
        self._now *= 2  # Both batches are checked.
        self._overlaps_batches = overlaps_batches
        updates = ([costs.seconds(work, name) for name, work in each.work.items()] for each in setting.commits)
        self._update = sum(max(each, default=0.0) for each in updates) if updates_aside else None

    def _add_segment(self, instances: list[TaskInstance], jobs: list[Job], timeline: Timeline, python: float) -> None:
        if self._instructions:
            return super()._add_segment(instances, jobs, timeline, python)

        def laid_out(section: Section) -> list[Instruction]:
            return self._lay_out([instances[job] for job in section.indices], section.jobs, section.timeline)

        legs, overlap, middle, _ = steady_state(
            jobs, timeline, self._setting.policy, self._update, self._overlaps_batches
        )
        for instance, leg in zip(instances, legs, strict=True):
            instance.is_ahead = leg is not Leg.EXIT
        self._instructions.append(laid_out(overlap))
        self._now += max(overlap.timeline.makespan, python - middle.timeline.makespan) + self._barrier
        self._aside, self._aside_ends = laid_out(middle), self._now + middle.timeline.makespan
        return None

    def _finish(self) -> Ledger:
        first, *others = self._instructions
        self._instructions.append(self._aside)
        self._now = max(self._now, self._aside_ends)
        ledger = _TwoBatchLedger(self._graph, self._setting.resident, self._instructions, self._spans)
        return ledger.follow([[*first, *self._aside], *others], self._setting.commits)


class _TwoBatchLedger(Ledger):
    """Keeps the next batch's buffers apart from this one's, in the same totals."""

    def follow(self, segments: Sequence[Sequence[Instruction]], commits: Sequence[CommitCost]) -> Self:
        self._next = ahead = copy.copy(self)
        ahead._readers, ahead._held, ahead._sizes, ahead._kept = self._readers.copy(), {}, {}, defaultdict(float)
        for instruction in itertools.chain.from_iterable(segments):
            if instruction.instance.is_ahead:  # The turn before has done as much for this batch.
                super().take(instruction)
        self._now.clear()
        self.curve.clear()
        return super().follow(segments, commits)

    def take(self, instruction: Instruction) -> None:
        Ledger.take(self._next if instruction.instance.is_ahead else self, instruction)
