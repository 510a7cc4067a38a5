"""Proves a schedule free of deadlock, of use after free, and of crossed messages."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import networkx as nx

from fxplace.config.devices import device_of
from fxplace.planning.schedule.instructions import COMMUNICATION, Instruction, Key
from fxplace.planning.schedule.unroll import Buffer, TaskInstance

Parties = Mapping[int, Sequence[Instruction]]
"""The instructions that start each exchange, by the `id` of its task instance."""
Written = dict[tuple[bool | None, Key], str]
"""The device that made each value, by whether it is the next batch's. A signal is for either batch."""


class ScheduleError(AssertionError):
    """A fault in fxplace, not in the user's step."""


def verify_schedule(loads: Sequence[Sequence[TaskInstance]], segments: Sequence[Sequence[Instruction]]) -> None:
    """Replay each worker's own list, with every exchange blocking until all its parties have reached it.

    That is the worst case, and what the first use of a connection does. Workers drop a value after their last read
    of it, so one that is written once, before every read, is never used after it is freed.
    """
    # What a turn makes for the next batch, the turn before has made for this one.
    ahead = (each for each in itertools.chain.from_iterable(segments) if each.instance.is_ahead)
    written: Written = {(False, key): each.device for each in ahead for key in each.writes}
    for segment_loads, instructions in itertools.zip_longest(loads, segments, fillvalue=()):
        for instance in segment_loads:
            written.update(dict.fromkeys(itertools.product((False, True), instance.writes), instance.device))
        parties: dict[int, list[Instruction]] = defaultdict(list)
        for instruction in instructions:
            if instruction.verb in COMMUNICATION:
                parties[id(instruction.instance)].append(instruction)
        _verify_parties(parties)
        _verify_message_order(instructions, parties)
        _replay(instructions, parties, written)


def _replay(instructions: Sequence[Instruction], parties: Parties, written: Written) -> None:
    queues: dict[str, list[Instruction]] = defaultdict(list)
    for instruction in reversed(instructions):
        queues[instruction.device].append(instruction)

    needs = functools.cache(_needs)  # A worker that waits is asked again in every round.

    def is_ready(instruction: Instruction) -> bool:
        return queues[instruction.device][-1] is instruction and all(map(written.__contains__, needs(instruction)))

    while any(queues.values()):
        is_stuck = True
        for queue in queues.values():
            while queue:
                together = parties[id(queue[-1].instance)] if queue[-1].verb in COMMUNICATION else queue[-1:]
                if not all(map(is_ready, together)):
                    break
                for instruction in together:
                    _take(queues[instruction.device].pop(), written)
                is_stuck = False
        if is_stuck:
            stuck = "; ".join(f"{device} at {_describe(queue[-1])}" for device, queue in queues.items() if queue)
            raise ScheduleError(f"the schedule deadlocks: {stuck}")


def _verify_parties(parties: Parties) -> None:
    for first, *others in parties.values():
        expected = [first.verb] * len(first.instance.members) or ["receive", "send"]
        if sorted(instruction.verb for instruction in (first, *others)) != expected:
            raise ScheduleError(f"{_describe(first)} on {first.device} has no partner in another process")


def _needs(instruction: Instruction) -> list[tuple[bool | None, Key]]:
    return _tagged(instruction, instruction.reads, instruction.after)


def _tagged(instruction: Instruction, values: Sequence[Key], signals: Sequence[Key]) -> list[tuple[bool | None, Key]]:
    return [*((instruction.instance.is_ahead, key) for key in values), *((None, key) for key in signals)]


def _take(instruction: Instruction, written: Written) -> None:
    for batch, key in _needs(instruction):
        if device_of(written[batch, key]).rank != device_of(instruction.device).rank:
            raise ScheduleError(f"{_describe(instruction)} on {instruction.device} reads {key} from another process")
        if instruction.verb == "run" and isinstance(key, Buffer) and key.device != instruction.device:
            raise ScheduleError(f"{_describe(instruction)} on {instruction.device} reads {key} from another device")
    for batch, key in _tagged(instruction, instruction.writes, instruction.signals):
        if (batch, key) in written:
            raise ScheduleError(f"{_describe(instruction)} on {instruction.device} writes {key} a second time")
        written[batch, key] = instruction.device


def _verify_message_order(instructions: Sequence[Instruction], parties: Parties) -> None:
    """NCCL matches by order, so some one order of the exchanges must agree with that of every process."""
    orders: dict[int | None, list[int]] = defaultdict(list)
    previous: dict[int | None, Instruction] = {}
    for instruction in instructions:
        if instruction.verb in COMMUNICATION:
            rank = device_of(instruction.device).rank
            earlier, previous[rank] = previous.get(rank, instruction), instruction
            if earlier.device != instruction.device and not set(earlier.signals) & set(instruction.after):
                raise ScheduleError(f"the workers of rank {rank} may start {_describe(instruction)} out of turn")
            orders[rank].append(id(instruction.instance))
    graph: nx.DiGraph[int] = nx.DiGraph(edge for order in orders.values() for edge in itertools.pairwise(order))
    if not nx.is_directed_acyclic_graph(graph):
        ranks = sorted({device_of(each.device).rank or 0 for edge in nx.find_cycle(graph) for each in parties[edge[0]]})
        raise ScheduleError(f"ranks {' and '.join(map(str, ranks))} start their exchanges in different orders")


def _describe(instruction: Instruction) -> str:
    return f"{instruction.verb} of task {instruction.instance.task}, micro-batch {instruction.instance.microbatch}"
