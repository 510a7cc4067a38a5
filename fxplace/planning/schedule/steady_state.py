"""Schedules a delayed update, in which each batch enters while the one before it leaves.

The schedule of a lone batch is cut in time into three legs. One turn runs a batch's exit together with
the next one's entry, and then that one's middle beside the optimizer. So a turn has each job once.
"""

import enum
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fxplace.planning.schedule.job_graph import Job, JobGraph
from fxplace.planning.schedule.scheduler import Timeline, Turn, default_cap, schedule_in_turns

_CUTS = (0.5, 0.45, 0.55, 0.4, 0.6)
"""As shares of a lone batch's time. Near its middle the pipeline is full, and the two sides are equally long."""
_WORTH = 0.99
"""A later candidate must be quicker by this factor. The first holds the least in flight."""


class Leg(enum.IntEnum):
    ENTRY = 0
    """Beside the exit of the batch before."""
    MIDDLE = 1
    """Beside the update of the batch before."""
    EXIT = 2


class Section(NamedTuple):
    """Some of the jobs, scheduled together."""

    indices: list[int]
    jobs: list[Job]
    timeline: Timeline


class SteadyState(NamedTuple):
    legs: list[Leg]
    overlap: Section
    """The exit of one batch, and the entry of the next."""
    middle: Section
    seconds: float


def steady_state(
    jobs: Sequence[Job], alone: Timeline, policy: str, update: float | None, may_overlap: bool
) -> SteadyState:
    """`update` is the optimizer's time, if it can run beside the next batch. `may_overlap` is for the graph itself."""
    loads: dict[str, float] = defaultdict(float)
    for job in jobs:
        loads[job.resource] += job.duration
    bound = max([update or 0.0, *loads.values()])
    best = None
    for legs, turns in _candidates(jobs, alone, policy, update, may_overlap):
        overlap = _section(jobs, alone, legs, turns, (Leg.ENTRY, Leg.EXIT))
        middle = _section(jobs, alone, legs, turns, (Leg.MIDDLE,))
        seconds = overlap.timeline.makespan + max(middle.timeline.makespan, update or 0.0)
        if best is None or seconds < _WORTH * best.seconds:
            best = SteadyState(legs, overlap, middle, seconds)
        if _WORTH * best.seconds <= bound:
            break
    assert best is not None
    return best


def _candidates(
    jobs: Sequence[Job], alone: Timeline, policy: str, update: float | None, may_overlap: bool
) -> Iterator[tuple[list[Leg], list[Turn]]]:
    def cut(entry_ends: float, exit_starts: float) -> list[Leg]:
        return [Leg((start >= entry_ends) + (start >= exit_starts)) for start in alone.start]

    yield cut(0.0, 0.0 if update is None else math.inf), []
    if may_overlap:
        graph, half = JobGraph(jobs), (update or 0.0) / 2
        visits = [([each.jobs for each in stage.visits], default_cap(stage, policy)) for stage in graph.stages()]
        for share in _CUTS:
            legs = cut(share * alone.makespan - half, share * alone.makespan + half)
            yield legs, [turn for own, cap in visits for turn in _admissions(own, cap, legs)]


def _admissions(visits: list[list[int]], cap: int, legs: Sequence[Leg]) -> Iterator[Turn]:
    """A stage's cap holds across batches: a micro-batch enters once the one that is `cap` before it has left."""
    for position, entering in enumerate(visits[:cap]):
        for leaving in visits[earlier : earlier + 1] if (earlier := len(visits) + position - cap) >= 0 else ():
            pairs = itertools.product(leaving, entering)
            yield from ((old, new) for old, new in pairs if (legs[old], legs[new]) == (Leg.EXIT, Leg.ENTRY))


def _section(
    jobs: Sequence[Job], alone: Timeline, legs: Sequence[Leg], turns: list[Turn], chosen: tuple[Leg, ...]
) -> Section:
    """Within a leg each device keeps its order. Between legs, the job with the longer way to go comes first."""
    indices = [index for index, leg in enumerate(legs) if leg in chosen]
    place = {index: position for position, index in enumerate(indices)}
    own = [
        jobs[index]._replace(needs=tuple(place[need] for need in jobs[index].needs if legs[need] == legs[index]))
        for index in indices
    ]
    chains: dict[tuple[str, Leg], list[int]] = defaultdict(list)
    ends = dict.fromkeys(chosen, 0.0)
    for index in filter(place.__contains__, alone.order):
        ends[legs[index]] = max(ends[legs[index]], alone.end[index])
        if jobs[index].role != "copy":
            chains[jobs[index].resource, legs[index]].append(index)
    pairs = itertools.chain(turns, *map(itertools.pairwise, chains.values()))
    ranking = sorted(filter(place.__contains__, alone.order), key=lambda index: alone.start[index] - ends[legs[index]])
    timeline = schedule_in_turns(
        own, [place[index] for index in ranking], [(place[one], place[other]) for one, other in pairs if one in place]
    )
    return Section(indices, own, timeline)
