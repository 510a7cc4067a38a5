"""Proves a schedule free of deadlock, of use after free, and of crossed messages."""

from collections import defaultdict
from collections.abc import Sequence

from fxplace.devices import device_of
from fxplace.planning.actions import COMMUNICATION, Action, Key
from fxplace.planning.runs import Buffer, Run


class ScheduleError(AssertionError):
    """A fault in fxplace, not in the user's step."""


def verify_schedule(loads: Sequence[Sequence[Run]], segments: Sequence[Sequence[Action]]) -> None:
    """Replay each worker's own list, with every exchange blocking until its partner arrives.

    Workers drop a value after their last read of it, so one that is written once, before every read, is never
    used after it is freed.
    """
    written: dict[Key, str] = {}
    for segment_loads, actions in zip(loads, segments, strict=True):
        written.update({buffer: run.device for run in segment_loads for buffer in run.writes})
        _verify_message_order(actions)
        queues: dict[str, list[Action]] = defaultdict(list)
        parties: dict[int, list[Action]] = defaultdict(list)
        for action in reversed(actions):
            queues[action.device].append(action)
            if action.verb in COMMUNICATION:
                parties[id(action.run)].append(action)
        started: set[Action] = set()

        def can_start(
            action: Action, started: set[Action] = started, parties: dict[int, list[Action]] = parties
        ) -> bool:
            has_inputs = all(key in written for key in (*action.reads, *action.after))
            return has_inputs and (action.verb != "land" or started.issuperset(parties.get(id(action.run), ())))

        while any(queues.values()):
            before = len(started)
            for queue in queues.values():
                while queue and can_start(queue[-1]):
                    _take(queue[-1], written)
                    started.add(queue.pop())
            if len(started) == before:
                stuck = "; ".join(f"{device} at {_describe(queue[-1])}" for device, queue in queues.items() if queue)
                raise ScheduleError(f"the schedule deadlocks: {stuck}")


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


def _verify_message_order(actions: Sequence[Action]) -> None:
    """NCCL matches by order, so any two processes must start the exchanges that they share in the same order."""
    ranks: dict[int, set[int | None]] = defaultdict(set)
    for action in actions:
        if action.verb in COMMUNICATION:
            ranks[id(action.run)].add(device_of(action.device).rank)
    orders: dict[tuple[int | None, int | None], list[int]] = defaultdict(list)
    previous: dict[int | None, Action] = {}
    for action in actions:
        if action.verb in COMMUNICATION:
            rank = device_of(action.device).rank
            earlier, previous[rank] = previous.get(rank, action), action
            if earlier.device != action.device and not set(earlier.signals) & set(action.after):
                raise ScheduleError(f"the workers of rank {rank} may start {_describe(action)} out of turn")
            for peer in ranks[id(action.run)] - {rank}:
                orders[rank, peer].append(id(action.run))
    for (rank, peer), order in list(orders.items()):
        if order != orders[peer, rank]:
            raise ScheduleError(f"ranks {rank} and {peer} start their exchanges in different orders")


def _describe(action: Action) -> str:
    return f"{action.verb} of task {action.run.task}, micro-batch {action.run.microbatch}"
