"""One call's pass over the instructions, by workers or by the reference interpreter."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from queue import SimpleQueue
from typing import Any

import torch

from fxplace.config.devices import device_of
from fxplace.core import torch_compat
from fxplace.core.machine.streams import current_stream, has_streams
from fxplace.runtime.call_state import CallState
from fxplace.runtime.program import BoundInstruction
from fxplace.runtime.workers import Aborted, Workers


class Executor:
    """Each worker keeps its own values and has one inbox, so nothing is locked."""

    def __init__(self, call: CallState, devices: Iterable[str], busy: dict[str, float] | None) -> None:
        self.call = call
        self._values: dict[str, dict[int, Any]] = {device: {} for device in devices}
        self._inboxes: dict[str, SimpleQueue[tuple[int, Any] | None]] = {
            device: SimpleQueue() for device in self._values
        }
        self._is_aborted = False
        self._busy = busy
        self._is_observed = busy is not None or torch_compat.is_profiling()

    def load(self, key: int, value: Any, readers: Sequence[str]) -> None:
        for device in readers:
            self._values[device][key] = value

    def value(self, key: int, device: str) -> Any:
        return self._values[device][key]

    def interpret(self, program: Sequence[BoundInstruction]) -> None:
        """The reference: one thread follows the global order, in which nothing ever has to wait."""
        with _kernel_modes():
            for bound in program:
                self.execute(bound)

    def running(
        self,
        by_device: Mapping[str, Sequence[BoundInstruction]],
        workers: Workers,
        threads: Mapping[str, int],
        on_abort: Callable[[], None],
    ) -> contextlib.AbstractContextManager[None]:
        devices = {name: device_of(name).torch for name in by_device}
        # Workers adopt the caller's streams, so that the step is ordered with the caller's own work.
        streams = {name: current_stream(device) for name, device in devices.items() if has_streams(device)}
        jobs = {name: functools.partial(self._walk, by_device[name], streams.get(name)) for name in by_device}

        def abort() -> None:
            self.abort()
            on_abort()

        return workers.running(jobs, threads, abort)

    def abort(self) -> None:
        self._is_aborted = True
        for inbox in self._inboxes.values():
            inbox.put(None)

    def replace_values(self, replace: Callable[[Any], Any]) -> None:
        """Only while no worker runs. `replace` gets each tensor or number that a later instruction will read."""
        for device, values in self._values.items():
            while not self._inboxes[device].empty():
                self._receive(device)
            values.update({key: tuple(map(replace, bundle)) for key, bundle in values.items()})

    def close(self) -> None:
        """Drop every value now, although a traceback may keep this object alive."""
        for values in self._values.values():
            values.clear()
        self._inboxes = {device: SimpleQueue() for device in self._inboxes}
        self._is_aborted = False
        self.call.stored.clear()
        self.call.stored_rows.clear()

    def _walk(self, program: Sequence[BoundInstruction], stream: Any) -> None:
        if stream is not None:
            torch.get_device_module(stream.device).set_stream(stream)  # It selects the device too.
        with _kernel_modes():
            for bound in program:
                if self._is_aborted:
                    raise Aborted
                self.execute(bound)

    def execute(self, bound: BoundInstruction) -> None:
        values = self._values[bound.device]
        for key in bound.awaits:
            while key not in values:
                self._receive(bound.device)
        inputs = [values[key] for key in bound.reads]
        for key in bound.frees:
            del values[key]
        try:
            results = self._observe(bound, inputs) if self._is_observed else bound.operation(inputs, self.call)
        except Exception as error:
            error.add_note(f"fxplace was running `{bound.name}` on {bound.device}.")
            raise
        inputs.clear()
        self._post(bound, list(results))

    def _observe(self, bound: BoundInstruction, inputs: list[Any]) -> Sequence[Any]:
        if self._busy is None:
            with torch.profiler.record_function(f"fxplace {bound.device} {bound.name}"):
                return bound.operation(inputs, self.call)
        start = time.perf_counter()
        results = bound.operation(inputs, self.call)
        self._busy[bound.device] += (time.perf_counter() - start) * bound.is_task
        return results

    def _post(self, bound: BoundInstruction, results: list[Any]) -> None:
        results += [None] * len(bound.signals)
        for (key, readers), value in zip((*bound.writes, *bound.signals), results, strict=False):
            for device in readers:
                if device == bound.device:
                    self._values[device][key] = value
                else:
                    self._inboxes[device].put((key, value))

    def _receive(self, device: str) -> None:
        message = self._inboxes[device].get()
        if message is None:
            raise Aborted
        self._values[device][message[0]] = message[1]


@contextlib.contextmanager
def _kernel_modes() -> Iterator[None]:
    """The graph already holds the backward and every cast."""
    with (
        torch.no_grad(),
        torch_compat.without_autocast(),
        torch_compat.below_autograd(),
    ):
        yield
