"""Turns scheduled task instances into instructions: one global order, of which each worker follows its own part.

An instruction waits only for instructions before it in that order, so no schedule can deadlock. Sends and receives
keep it too, which is what NCCL needs, since it matches them by order alone.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fxplace.config.devices import device_of, shares_memory
from fxplace.planning.schedule.unroll import Buffer, TaskInstance

Verb = Literal["run", "depart", "fetch", "send", "receive", "reduce", "broadcast", "land", "release", "wait"]
COMMUNICATION = ("send", "receive", "reduce", "broadcast")


class Ticket(NamedTuple):
    """What one instruction of a copy hands to the next."""

    instance: int
    stage: str


Key = Buffer | Ticket


@dataclass(eq=False)
class Instruction:
    """
    - `run` computes.
    - `depart` marks the point on the source's stream from which a copy may start, and `fetch` starts it.
    - `send`, `receive`, `reduce` and `broadcast` start an exchange between processes.
    - `land` makes the device wait for a copy or an exchange. `release` does so at a copy's source, and frees that.
    - `wait` makes the worker wait for another worker.
    """

    verb: Verb
    device: str
    instance: TaskInstance
    reads: list[Key] = field(default_factory=list)
    writes: list[Key] = field(default_factory=list)
    after: list[Ticket] = field(default_factory=list)
    signals: list[Ticket] = field(default_factory=list)
    """Tickets that carry nothing, for other instructions' `after`."""


class Sequencer:
    def __init__(self, budgeted: Collection[str], prefetches: bool) -> None:
        """A device in `budgeted` may not run ahead of the readers of its copies, so its memory is as simulated."""
        self._budgeted = budgeted
        self._prefetches = prefetches
        self._instance_count = 0
        self._by_rank: dict[int | None, list[Instruction]] = defaultdict(list)
        self._places: dict[Instruction, int] = {}
        """In the global order. One that was put ahead of another has the same place."""
        self._arrivals: dict[tuple[bool, Buffer], list[Instruction]] = {}
        """For a buffer that is on its way, the instructions that its device has yet to take."""
        self._last_instructions: dict[Instruction, None] = {}
        self._fences: dict[str, list[Instruction]] = defaultdict(list)
        self._sending: dict[str, list[Instruction]] = defaultdict(list)

    def sequence(self, instances: Sequence[TaskInstance]) -> list[Instruction]:
        """The instructions of one segment, from its task instances in order of their simulated start."""
        self._by_rank, self._places, self._last_instructions = defaultdict(list), {}, {}
        following: dict[int, TaskInstance] = {}
        upcoming: dict[str, TaskInstance] = {}
        for position, instance in reversed(list(enumerate(instances))):
            if instance.kind == "compute":
                if instance.device in upcoming:
                    following[position] = upcoming[instance.device]
                upcoming[instance.device] = instance
        for position, instance in enumerate(instances):
            self._instance_count += 1
            self._await(_in_its_batch(instance, instance.reads))
            if instance.kind == "reduce":
                self._add_reduce(instance)
            elif instance.kind == "broadcast":
                self._add_broadcast(instance)
            elif instance.is_copy:
                self._add_copy(instance)
            else:
                if position in following and self._prefetches and not device_of(instance.device).is_host:
                    self._start_fetches(_in_its_batch(following[position], following[position].reads))
                self._emit(Instruction("run", instance.device, instance, list(instance.reads), list(instance.writes)))
        self._await(list(self._arrivals))
        for instruction in self._last_instructions:
            self._emit(instruction)
        self._fences.clear()
        self._sending.clear()
        in_order = sorted(itertools.chain(*self._by_rank.values()), key=self._places.__getitem__)
        return _take_turns(in_order, self._instance_count)

    def _append(self, instruction: Instruction) -> None:
        self._by_rank[device_of(instruction.device).rank].append(instruction)
        self._places[instruction] = len(self._places)

    def _emit(self, instruction: Instruction) -> None:
        verb, device, instance = instruction.verb, instruction.device, instruction.instance
        if verb == "run" or verb == "fetch":
            for fetch in self._fences.pop(device, ()):
                fetch.signals.append(ticket := Ticket(self._instance_count, f"fence {len(self._places)}"))
                self._append(Instruction("wait", device, fetch.instance, after=[ticket]))
        self._append(instruction)
        if verb == "run":
            for finish in self._sending.pop(device, ()):
                del self._last_instructions[finish]
                self._append(finish)
        elif verb == "fetch" and instance.leaves_accelerator:
            release = Instruction("release", instance.source, instance, instruction.writes[1:])
            if self._prefetches:
                self._finish_later(release)
            else:
                self._append(release)
        elif verb == "fetch" and device != instance.source and instance.source in self._budgeted:
            others = [each for each in self._fences[instance.source] if each.device != device]
            self._fences[instance.source] = [*others, instruction]

    def _await(self, buffers: Sequence[tuple[bool, Buffer]]) -> None:
        self._start_fetches(buffers)
        for buffer in buffers:
            pending = self._arrivals.pop(buffer, [])
            while pending:
                self._emit(pending.pop(0))

    def _start_fetches(self, buffers: Sequence[tuple[bool, Buffer]]) -> None:
        for buffer in buffers:
            pending = self._arrivals.get(buffer)
            if pending and pending[0].verb == "fetch":
                self._emit(pending.pop(0))

    def _add_copy(self, instance: TaskInstance) -> None:
        source, target = device_of(instance.source), device_of(instance.device)
        departed, moving, sent = (Ticket(self._instance_count, stage) for stage in ("departed", "moving", "sent"))
        reads: list[Key] = list(instance.reads)
        land = Instruction("land", instance.device, instance, [moving], list(instance.writes))
        if source.rank != target.rank:
            self._emit(Instruction("send", instance.source, instance, reads, [sent]))
            self._post_early(Instruction("receive", instance.device, instance, [], [moving]))
            self._finish_later(Instruction("land", instance.source, instance, [sent]))
            pending = [land]
        elif shares_memory(instance.source, instance.device):
            pending = [Instruction("fetch", instance.device, instance, reads, list(instance.writes))]
        elif source.is_host:
            pending = [Instruction("fetch", instance.device, instance, reads, [moving]), land]
        else:
            self._emit(Instruction("depart", instance.source, instance, reads, [departed]))
            pending = [Instruction("fetch", instance.device, instance, [departed], [moving, sent]), land]
            if target.is_host:  # The source starts a copy to the host itself, to be rid of the memory at once.
                pending[0].device = instance.source
                self._emit(pending.pop(0))
        self._arrivals.update(dict.fromkeys(_in_its_batch(instance, instance.writes), pending))

    def _finish_later(self, finish: Instruction) -> None:
        """A sender holds its buffer until it has waited for the send, which a budgeted device does one task later."""
        self._last_instructions[finish] = None
        if finish.device in self._budgeted:
            self._sending[finish.device].append(finish)

    def _add_reduce(self, instance: TaskInstance) -> None:
        for buffer in instance.reads:
            ticket = Ticket(self._instance_count, f"reducing on {buffer.device}")
            self._post_early(Instruction("reduce", buffer.device, instance, [buffer], [ticket]))
            if buffer.device == instance.device:
                self._arrivals[instance.is_ahead, instance.writes[0]] = [
                    Instruction("land", instance.device, instance, [ticket], list(instance.writes))
                ]
            else:
                self._finish_later(Instruction("land", buffer.device, instance, [ticket]))

    def _add_broadcast(self, instance: TaskInstance) -> None:
        sent = Ticket(self._instance_count, "sent")
        self._emit(Instruction("broadcast", instance.device, instance, list(instance.reads), [sent]))
        self._finish_later(Instruction("land", instance.device, instance, [sent]))
        for device in instance.members[1:]:
            moving = Ticket(self._instance_count, f"moving to {device}")
            self._post_early(Instruction("broadcast", device, instance, [], [moving]))
            buffers = [buffer._replace(device=device) for buffer in instance.reads]
            pending = [Instruction("land", device, instance, [moving], [*buffers])]
            self._arrivals.update(dict.fromkeys(_in_its_batch(instance, buffers), pending))

    def _post_early(self, exchange: Instruction) -> None:
        """Start a receive or a sum as early as its data and the order of exchanges allow, to overlap with tasks.

        A receive takes memory, so a budgeted device posts it only one task ahead.
        """
        own, place = self._by_rank[device_of(exchange.device).rank], None
        for position in reversed(range(len(own))):
            instruction = own[position]
            if instruction.verb in COMMUNICATION or any(key in instruction.writes for key in exchange.reads):
                break
            if instruction.device == exchange.device and instruction.verb == "run":
                place = position
                if not exchange.reads and exchange.device in self._budgeted:
                    break
        if place is None:
            self._append(exchange)
        else:
            self._places[exchange] = self._places[own[place]]
            own.insert(place, exchange)


def _in_its_batch(instance: TaskInstance, buffers: Sequence[Buffer]) -> list[tuple[bool, Buffer]]:
    """Neither of two batches waits for the other's buffers."""
    return [(instance.is_ahead, buffer) for buffer in buffers]


def _take_turns(instructions: list[Instruction], serial: int) -> list[Instruction]:
    """Make the workers of one process start their exchanges in the global order."""
    previous: dict[int | None, Instruction] = {}
    for position, instruction in enumerate(instructions):
        if instruction.verb in COMMUNICATION:
            earlier = previous.get(device_of(instruction.device).rank)
            if earlier is not None and earlier.device != instruction.device:
                earlier.signals.append(ticket := Ticket(serial, f"turn {position}"))
                instruction.after.append(ticket)
            previous[device_of(instruction.device).rank] = instruction
    return instructions
