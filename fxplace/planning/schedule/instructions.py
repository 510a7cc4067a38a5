"""Turns scheduled runs into actions: one global order, of which each worker follows its own part.

An action waits only for actions before it in that order, so no schedule can deadlock. Sends and receives
keep it too, which is what NCCL needs, since it matches them by order alone.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fxplace.config.devices import device_of, shares_memory
from fxplace.planning.schedule.unroll import Buffer, Run

Verb = Literal["run", "depart", "fetch", "send", "receive", "reduce", "land", "wait"]
COMMUNICATION = ("send", "receive", "reduce")


class Ticket(NamedTuple):
    """What one action of a copy hands to the next."""

    run: int
    stage: str


Key = Buffer | Ticket


@dataclass(eq=False)
class Action:
    """
    - `run` computes.
    - `depart` marks the point on the source's stream from which a copy may start, and `fetch` starts it.
    - `send`, `receive` and `reduce` start an exchange between processes.
    - `land` makes the device wait for a copy or an exchange. `wait` makes the worker wait for another worker.
    """

    verb: Verb
    device: str
    run: Run
    reads: list[Key] = field(default_factory=list)
    writes: list[Key] = field(default_factory=list)
    after: list[Ticket] = field(default_factory=list)
    signals: list[Ticket] = field(default_factory=list)
    """Tickets that carry nothing, for other actions' `after`."""


class Sequencer:
    def __init__(self, fenced: Collection[str], prefetches: bool) -> None:
        """A device in `fenced` may not run ahead of the readers of its copies, so its memory is as simulated."""
        self._fenced = fenced
        self._prefetches = prefetches
        self._run_count = 0
        self._actions: list[Action] = []
        self._arrivals: dict[Buffer, list[Action]] = {}
        """For a buffer that is on its way, the actions that its device has yet to take."""
        self._last_actions: list[Action] = []
        self._fences: dict[str, list[Action]] = defaultdict(list)
        self._sending: dict[str, list[Action]] = defaultdict(list)

    def sequence(self, runs: Sequence[Run]) -> list[Action]:
        """The actions of one segment, from its runs in order of their simulated start."""
        self._actions, self._last_actions = [], []
        following: dict[int, Run] = {}
        upcoming: dict[str, Run] = {}
        for position, run in reversed(list(enumerate(runs))):
            if run.kind == "compute":
                if run.device in upcoming:
                    following[position] = upcoming[run.device]
                upcoming[run.device] = run
        for position, run in enumerate(runs):
            self._run_count += 1
            self._await(run.reads)
            if run.kind == "collective":
                self._add_collective(run)
            elif run.is_copy:
                self._add_copy(run)
            else:
                if position in following and self._prefetches and not device_of(run.device).is_host:
                    self._start_fetches(following[position].reads)
                self._emit(Action("run", run.device, run, list(run.reads), list(run.writes)))
        self._await(list(self._arrivals))
        for action in self._last_actions:
            self._emit(action)
        self._fences.clear()
        self._sending.clear()
        return _take_turns(self._actions, self._run_count)

    def _emit(self, action: Action) -> None:
        if action.verb == "run" or action.verb == "fetch":
            for fetch in self._fences.pop(action.device, ()):
                fetch.signals.append(ticket := Ticket(self._run_count, f"fence {len(self._actions)}"))
                self._actions.append(Action("wait", action.device, fetch.run, after=[ticket]))
        self._actions.append(action)
        if action.verb == "run":
            for finish in self._sending.pop(action.device, ()):
                self._last_actions.remove(finish)
                self._actions.append(finish)
        if action.verb == "fetch" and action.device != action.run.source and action.run.source in self._fenced:
            self._fences[action.run.source] = [
                each for each in self._fences[action.run.source] if each.device != action.device
            ]
            self._fences[action.run.source].append(action)

    def _await(self, buffers: Sequence[Buffer]) -> None:
        self._start_fetches(buffers)
        for buffer in buffers:
            pending = self._arrivals.pop(buffer, [])
            while pending:
                self._emit(pending.pop(0))

    def _start_fetches(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            pending = self._arrivals.get(buffer)
            if pending and pending[0].verb == "fetch":
                self._emit(pending.pop(0))

    def _add_copy(self, run: Run) -> None:
        source, target = device_of(run.source), device_of(run.device)
        departed, moving, sent = (Ticket(self._run_count, stage) for stage in ("departed", "moving", "sent"))
        reads: list[Key] = list(run.reads)
        land = Action("land", run.device, run, [moving], list(run.writes))
        if source.rank != target.rank:
            self._emit(Action("send", run.source, run, reads, [sent]))
            self._post_early(Action("receive", run.device, run, [], [moving]))
            self._finish_later(Action("land", run.source, run, [sent]))
            pending = [land]
        elif shares_memory(run.source, run.device):
            pending = [Action("fetch", run.device, run, reads, list(run.writes))]
        elif source.is_host:
            pending = [Action("fetch", run.device, run, reads, [moving]), land]
        else:
            self._emit(Action("depart", run.source, run, reads, [departed]))
            pending = [Action("fetch", run.device, run, [departed], [moving]), land]
            if target.is_host:  # The source starts a copy to the host itself, to be rid of the memory at once.
                pending[0].device = run.source
                self._emit(pending.pop(0))
        self._arrivals.update(dict.fromkeys(run.writes, pending))

    def _finish_later(self, finish: Action) -> None:
        """A sender holds its buffer until it has waited for the send, which a fenced device does one task later."""
        self._last_actions.append(finish)
        if finish.device in self._fenced:
            self._sending[finish.device].append(finish)

    def _add_collective(self, run: Run) -> None:
        for buffer in run.reads:
            ticket = Ticket(self._run_count, f"reducing on {buffer.device}")
            self._post_early(Action("reduce", buffer.device, run, [buffer], [ticket]))
            if buffer.device == run.device:
                self._arrivals[run.writes[0]] = [Action("land", run.device, run, [ticket], list(run.writes))]
            else:
                self._last_actions.append(Action("land", buffer.device, run, [ticket]))

    def _post_early(self, exchange: Action) -> None:
        """Start a receive or a sum as early as its data and the order of exchanges allow, to overlap with tasks.

        A receive takes memory, so a fenced device posts it only one task ahead.
        """
        rank, place = device_of(exchange.device).rank, len(self._actions)
        for position in reversed(range(len(self._actions))):
            action = self._actions[position]
            is_earlier_exchange = action.verb in COMMUNICATION and device_of(action.device).rank == rank
            if is_earlier_exchange or any(key in action.writes for key in exchange.reads):
                break
            if action.device == exchange.device and action.verb == "run":
                place = position
                if exchange.verb == "receive" and exchange.device in self._fenced:
                    break
        self._actions.insert(place, exchange)


def _take_turns(actions: list[Action], serial: int) -> list[Action]:
    """Make the workers of one process start their exchanges in the global order."""
    previous: dict[int | None, Action] = {}
    for position, action in enumerate(actions):
        if action.verb in COMMUNICATION:
            earlier = previous.get(device_of(action.device).rank)
            if earlier is not None and earlier.device != action.device:
                earlier.signals.append(ticket := Ticket(serial, f"turn {position}"))
                action.after.append(ticket)
            previous[device_of(action.device).rank] = action
    return actions
