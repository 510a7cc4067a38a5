"""`step.stream` with a staleness of 1: fetches each batch one turn early, and yields each result after its commit."""

import dataclasses
import inspect
from collections.abc import Generator, Iterator
from typing import Any

import torch

from fxplace.core.machine.streams import has_streams, selecting
from fxplace.core.script import Bindings, Sample
from fxplace.driver.dispatch import Dispatcher
from fxplace.driver.plan_cache import Entry
from fxplace.driver.runnable import Runnable
from fxplace.runtime.commits.rollback import Rollback
from fxplace.runtime.interrupts import HeldInterrupts
from fxplace.runtime.stream.carry import Carry
from fxplace.runtime.stream.executable import StreamExecutable


class Stream(Dispatcher):
    """It shares the step's workers and homes. Between two results no worker runs, and no message is under way."""

    def __init__(self, dispatcher: Dispatcher, batches: Iterator[inspect.BoundArguments]) -> None:
        vars(self).update(vars(dispatcher), cache=dispatcher.stream_cache)
        self.options = dataclasses.replace(self.options, staleness=1)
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
                self._users_device = _current(self.session.first_device)
                try:
                    self.run(upcoming)
                except BaseException as error:
                    if not carry.results:
                        raise
                    self._fetched = [error]
                finally:
                    carry.current = None
                    self._interrupts.stop_holding()
                yield carry.results.pop()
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

    def _execute(
        self, entry: Entry, runnable: Runnable, bindings: Bindings, rollback: Rollback, busy: dict[str, float] | None
    ) -> Any:
        executable = runnable.executable
        assert isinstance(executable, StreamExecutable)
        executable.start_turn(self._carry, bindings, rollback)
        self._fetch()
        self._carry.is_last = isinstance(self._fetched[0], BaseException)
        following = self._bind_next(entry, runnable) if executable.overlaps else None
        return executable.finish_turn(self._carry, bindings, rollback, following)

    def _bind_next(self, entry: Entry, runnable: Runnable) -> Bindings | None:
        """The next batch's values as things stand, if the same plan suits it."""
        (arguments,), script = self._fetched, entry.captured.script
        has_next = not self._carry.is_last
        if self.options.shards > 1:
            has_next = all(theirs[0] for theirs in self.session.cluster.all_gather_ints([has_next]))
        if not has_next or isinstance(arguments, BaseException):
            return None
        read = [*script.samples, *(leaf for expression, _ in script.numbers for leaf in expression.leaves())]
        if any(isinstance(each, Sample) and each.is_reading for each in read):
            self._carry.note("the step draws a Python number or reads a clock")
            return None
        batch = self.joined(arguments)
        bindings = entry.captured.guards.bind((batch.arguments if batch else arguments).arguments, {})
        if bindings is None or (batch and not batch.bind(entry.captured, bindings)):
            return None
        return bindings if entry.runnable_for(bindings) is runnable else None


def _current(device: torch.device) -> torch.device:
    """The selected one of its kind."""
    return (
        torch.device(device.type, torch.get_device_module(device).current_device()) if has_streams(device) else device
    )
