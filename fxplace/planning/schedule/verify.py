"""Proves a schedule free of deadlock, of use after free, and of crossed messages."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from fxplace.config.devices import device_of
from fxplace.planning.schedule.instructions import COMMUNICATION, Action, Key
from fxplace.planning.schedule.unroll import Buffer, Run

Parties = Mapping[int, Sequence[Action]]
"""The actions that start each exchange, by the `id` of its run."""


class ScheduleError(AssertionError):
    """A fault in fxplace, not in the user's step."""


def verify_schedule(loads: Sequence[Sequence[Run]], segments: Sequence[Sequence[Action]]) -> None:
    """Replay each worker's own list, with every exchange blocking until all its parties have reached it.

    That is the worst case, and what the first use of a connection does. Workers drop a value after their last read
    of it, so one that is written once, before every read, is never used after it is freed.
    """
    written: dict[Key, str] = {}
    for segment_loads, actions in zip(loads, segments, strict=True):
        written.update({buffer: run.device for run in segment_loads for buffer in run.writes})
        parties: dict[int, list[Action]] = defaultdict(list)
        for action in actions:
            if action.verb in COMMUNICATION:
                parties[id(action.run)].append(action)
        _verify_parties(parties)
        _verify_message_order(actions, parties)
        _replay(actions, parties, written)


def _replay(actions: Sequence[Action], parties: Parties, written: dict[Key, str]) -> None:
    queues: dict[str, list[Action]] = defaultdict(list)
    for action in reversed(actions):
        queues[action.device].append(action)

    def is_ready(action: Action) -> bool:
        return queues[action.device][-1] is action and all(key in written for key in (*action.reads, *action.after))

    while any(queues.values()):
        is_stuck = True
        for queue in queues.values():
            while queue:
                together = parties[id(queue[-1].run)] if queue[-1].verb in COMMUNICATION else queue[-1:]
                if not all(map(is_ready, together)):
                    break
                for action in together:
                    _take(queues[action.device].pop(), written)
                is_stuck = False
        if is_stuck:
            stuck = "; ".join(f"{device} at {_describe(queue[-1])}" for device, queue in queues.items() if queue)
            raise ScheduleError(f"the schedule deadlocks: {stuck}")


def _verify_parties(parties: Parties) -> None:
    for first, *others in parties.values():
        expected = ["reduce"] * len(first.run.reads) if first.verb == "reduce" else ["receive", "send"]
        if sorted(action.verb for action in (first, *others)) != expected:
            raise ScheduleError(f"{_describe(first)} on {first.device} has no partner in another process")


def _take(action: Action, written: dict[Key, str]) -> None:
    for key in (*action.reads, *action.after):
        if device_of(written[key]).rank != device_of(action.device).rank:
            raise ScheduleError(f"{_describe(action)} on {action.device} reads {key} from another process")
        if action.verb == "run" and isinstance(key, Buffer) and key.device != action.device:
            raise ScheduleError(f"{_describe(action)} on {action.device} reads {key} from another device")
    for key in (*action.writes, *action.signals):
        if key in written:
            raise ScheduleError(f"{_describe(action)} on {action.device} writes {key} a second time")
        written[key] = action.device


def _verify_message_order(actions: Sequence[Action], parties: Parties) -> None:
    """NCCL matches by order, so any two processes must start the exchanges that they share in the same order."""
    orders: dict[tuple[int | None, int | None], list[int]] = defaultdict(list)
    previous: dict[int | None, Action] = {}
    for action in actions:
        if action.verb in COMMUNICATION:
            rank = device_of(action.device).rank
            earlier, previous[rank] = previous.get(rank, action), action
            if earlier.device != action.device and not set(earlier.signals) & set(action.after):
                raise ScheduleError(f"the workers of rank {rank} may start {_describe(action)} out of turn")
            for peer in {device_of(party.device).rank for party in parties[id(action.run)]} - {rank}:
                orders[rank, peer].append(id(action.run))
    for (rank, peer), order in list(orders.items()):
        if order != orders[peer, rank]:
            raise ScheduleError(f"ranks {rank} and {peer} start their exchanges in different orders")


def _describe(action: Action) -> str:
    return f"{action.verb} of task {action.run.task}, micro-batch {action.run.microbatch}"
