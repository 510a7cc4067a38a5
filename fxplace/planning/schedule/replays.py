"""Decides what `cuda_graphs=True` replays.

Where a process's GPUs need nothing of the host between their inputs and their results, each segment is one graph, with
its copies between GPUs. Otherwise each run of a task is a graph, and copies and messages are issued around it.
"""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fxplace.config.devices import device_of
from fxplace.planning.schedule.unroll import Buffer, TaskInstance

NO_ROOM = "the graphs' pools would not fit the budget"


@dataclass
class Replays:
    tasks: frozenset[int] = frozenset()
    obstacles: dict[str, list[str]] = field(default_factory=dict)
    """For each reason, the names of the GPUs' tasks that run op by op. The runtime adds those that it finds."""
    is_whole: bool = False
    """Whether each segment is one graph."""
    pools: dict[str, int] = field(default_factory=dict)
    """By device, the bytes that the graphs keep."""


class Side(enum.IntEnum):
    """Of a segment's one graph."""

    BEFORE = 0
    INSIDE = 1
    AFTER = 2


def is_cuda(name: str) -> bool:
    return device_of(name).type == "cuda"


def sides_of(instances: Iterable[TaskInstance]) -> dict[int, Side] | None:
    """By `id`, for a segment's instances in an order in which they can run. None if the host works in the middle."""
    sides: dict[int, Side] = {}
    made: dict[Buffer, Side] = {}
    for instance in instances:
        latest = max((made.get(buffer, Side.BEFORE) for buffer in instance.reads), default=Side.BEFORE)
        if is_cuda(instance.device) and (not instance.is_copy or is_cuda(instance.source)):
            if latest is Side.AFTER:
                return None
            side = Side.INSIDE
        else:
            side = Side.BEFORE if latest is Side.BEFORE else Side.AFTER
        sides[id(instance)] = side
        made.update(dict.fromkeys(instance.writes, side))
    return sides


def are_whole(segments: Iterable[Sequence[TaskInstance]]) -> bool:
    return all(sides_of(each for each in instances if each.kind != "load") is not None for instances in segments)
