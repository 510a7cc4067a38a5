"""`step.stream` with a staleness of 1: fetches each batch one turn early, and yields each result after its commit."""

import inspect
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any

import torch

from fxplace.capture.calls.outcomes import TensorMeta
from fxplace.capture.tracing.guards import Given
from fxplace.core import torch_compat
from fxplace.core.machine.streams import has_streams, selecting
from fxplace.core.script import Bindings
from fxplace.driver.dispatch import Dispatcher, argument_tensors
from fxplace.driver.plan_cache import Entry
from fxplace.driver.runnable import Runnable
from fxplace.runtime.delayed.carry import Carry
from fxplace.runtime.delayed.executable import TurnExecutable
from fxplace.runtime.interrupts import HeldInterrupts


class DelayedCalls:
    """It shares the step's workers and homes. Between two results no worker runs, and no message is under way."""

    def __init__(self, dispatcher: Dispatcher, batches: Iterator[inspect.BoundArguments]) -> None:
        self._dispatcher, self._session = dispatcher.with_staleness(), dispatcher.session
        self._batches = batches
        self._fetched: list[inspect.BoundArguments | BaseException] = []
        """The next batch, or the error that is due in its place."""
        self._interrupts = HeldInterrupts()
        """A Ctrl-C between a batch's commit and its result waits until that has been yielded."""
        self._carry = Carry(self._interrupts.hold)
        self._users_device = torch.device("cpu")

    def results(self) -> Generator[Any, None, None]:
        carry = self._carry
        try:
            self._fetch()
            while not isinstance(upcoming := self._fetched.pop(), BaseException):
                self._users_device = _current(self._session.first_device)
                self._arguments = upcoming.arguments
                try:
                    result = self._dispatcher.run(upcoming, self._start)
                finally:
                    carry.current, carry.has_committed = None, False
                    self._interrupts.stop_holding()
                yield result
                self._interrupts.deliver()
            if not isinstance(upcoming, StopIteration):
                raise upcoming
        finally:
            carry.delayed, carry.ahead, self._fetched = {}, None, []
            self._interrupts.deliver()

    def _fetch(self) -> None:
        if not self._fetched:
            try:
                with selecting(self._users_device):
                    self._fetched.append(next(self._batches))
            except Exception as error:
                self._fetched.append(error)

    def _start(self, entry: Entry, runnable: Runnable, bindings: Bindings, draws: Any) -> Generator[bool, None, None]:
        if runnable.executable is None:
            runnable.executable = TurnExecutable(
                runnable.plan, entry.captured.modules, self._session, runnable.functions
            )
        executable = runnable.executable
        assert isinstance(executable, TurnExecutable)
        executable.start_turn(self._carry, bindings)
        self._fetch()
        self._carry.is_last = isinstance(self._fetched[0], BaseException)
        following = self._bind_next(entry, runnable, bindings) if executable.overlaps else None
        yield from executable.finish_turn(self._carry, bindings, following)

    def _bind_next(self, entry: Entry, runnable: Runnable, present: Bindings) -> Bindings | None:
        """The next batch's values, if its Python does what this one's has, and the same plan suits it."""
        (arguments,), has_next = self._fetched, not self._carry.is_last
        if self._dispatcher.options.shards > 1:
            has_next = all(theirs[0] for theirs in self._session.cluster.all_gather_ints([has_next]))
        if not has_next or isinstance(arguments, BaseException):
            return None
        batch, guards = self._dispatcher.joined(arguments), entry.captured.guards
        found, tensors = argument_tensors(batch.arguments if batch else arguments), list(present.tensors)
        layouts = [
            TensorMeta.of(each)._replace(requires_grad=old.requires_grad)
            for each, old in zip(tensors, guards.layouts, strict=True)
        ]
        for slot in (slot for slot, each in enumerate(entry.captured.script.slots) if each.argument):
            if (tensor := found.get(guards.names[slot])) is None:
                return None
            tensors[slot], layouts[slot] = tensor, TensorMeta.of(tensor)
            if layouts[slot][2:] != guards.layouts[slot][2:] or tensor.dim() != len(guards.layouts[slot].shape):
                return None
        dropped = {id(tensors[slot]) for slot, facts in guards.grads.items() if facts is None}
        given = Given(tensors, layouts, self._next_numbers(present.numbers, guards.numbers.free, arguments), dropped)
        bindings = self._dispatcher.selection.bind(entry, given, batch)
        return bindings if isinstance(bindings, Bindings) and entry.runnable_for(bindings) is runnable else None

    def _next_numbers(
        self, numbers: Sequence[Any], free: Collection[int], arguments: inspect.BoundArguments
    ) -> list[Any]:
        """One that equals an argument is taken to be that."""
        old, new = map(torch_compat.tree_leaves, (dict(self._arguments), dict(arguments.arguments)))
        successors = {
            one: other for one, other in zip(old, new, strict=False) if type(one) is type(other) in (int, float)
        }
        return [successors.get(each, each) if index in free else each for index, each in enumerate(numbers)]


def _current(device: torch.device) -> torch.device:
    """The selected one of its kind."""
    return (
        torch.device(device.type, torch.get_device_module(device).current_device()) if has_streams(device) else device
    )
