"""Times a compiled step against its eager self."""

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxplace.compare.side_by_side import SideBySide
from fxplace.config.devices import DeviceLike, device_of
from fxplace.config.units import format_bytes, format_seconds
from fxplace.core.machine.streams import synchronize
from fxplace.errors import FxplaceError
from fxplace.step import Step


@dataclass(frozen=True)
class Benchmark:
    """The result of `fxplace.benchmark`. Print it for a table."""

    eager_times: list[float]
    """Empty if eager does not fit."""
    compiled_times: list[float]
    predicted_time: float
    eager_device: str
    eager_memory: int | None
    memory: dict[str, int | None]
    """Measured peaks: on a GPU, of reserved memory. None where the device keeps no count, as the host does not."""
    predicted_memory: dict[str, int]
    busy: dict[str, float]
    """The share of the step for which each worker ran tasks. On a GPU, that is the time to launch them."""

    @property
    def speedup(self) -> float:
        """The median, over the rounds, of eager's time over the compiled step's. Infinite if eager does not fit."""
        return statistics.median(self._ratios) if self.eager_times else float("inf")

    @property
    def _ratios(self) -> list[float]:
        return [eager / compiled for eager, compiled in zip(self.eager_times, self.compiled_times, strict=True)]

    def __str__(self) -> str:
        def timing(times: list[float]) -> list[str]:
            low, high = _quartiles(times)
            return [format_seconds(statistics.median(times)), f"{format_seconds(low)} to {format_seconds(high)}"]

        def memory(nbytes: int | None) -> str:
            return "-" if nbytes is None else format_bytes(nbytes)

        eager = [*timing(self.eager_times), "", memory(self.eager_memory)] if self.eager_times else ["does not fit"]
        rows = [
            ["", "time", "middle half", "predicted", "peak memory", "predicted", "busy"],
            [f"eager on {self.eager_device}", *eager],
            ["compiled", *timing(self.compiled_times), format_seconds(self.predicted_time)],
            *(
                [
                    f"  {name}",
                    "",
                    "",
                    "",
                    memory(peak),
                    memory(self.predicted_memory.get(name, 0)),
                    f"{self.busy[name]:.0%}",
                ]
                for name, peak in self.memory.items()
            ),
        ]
        widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if not self.eager_times:
            return "\n".join(
                [*lines, f"Eager runs out of memory on {self.eager_device}, so there is no speedup to give."]
            )
        low, high = _quartiles(self._ratios)
        return "\n".join(
            [*lines, f"Speedup: {self.speedup:.2f}x ({low:.2f}x to {high:.2f}x over {len(self._ratios)} rounds)"]
        )

    __repr__ = __str__


def benchmark(
    step: Step[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    repeats: int = 20,
    device: DeviceLike | None = None,
) -> Benchmark:
    """Time `step` compiled and eager in turns, and restore the state. Print the result, or read its `speedup`."""
    if not isinstance(repeats, int) or repeats < 1:
        raise FxplaceError(f"repeats={repeats!r} is not valid. Give a whole number of at least 1.")
    return Rounds(SideBySide(step, args, kwargs, device)).run(repeats)


def _quartiles(values: list[float]) -> tuple[float, float]:
    low, _, high = statistics.quantiles(values, n=4, method="inclusive") if len(values) > 1 else values * 3
    return low, high


class Rounds:
    """Eager and compiled take turns, so that a machine's changing speed hits both alike."""

    def __init__(self, sides: SideBySide) -> None:
        self._sides = sides
        self._names = sides.own_devices
        self._devices = list(dict.fromkeys(device_of(name).torch for name in self._names))
        self._has_to_move = self._devices != [sides.device] or sides.options.is_distributed
        self._busy: dict[str, float] = defaultdict(float)

    def run(self, repeats: int) -> Benchmark:
        sides = self._sides
        eager_times: list[float] = []
        compiled_times: list[float] = []
        with sides.restoring():
            self._compiled(is_timed=False)
            memory = self._compiled_memory()
            fits = self._eager_fits()
            eager_memory = _peak(sides.device)
            for _ in range(repeats):
                if fits:
                    eager_times.append(self._eager())
                    sides.snapshot.move_to(None)
                if not compiled_times or (fits and self._has_to_move):  # Moving the state back is no part of a step.
                    self._compiled(is_timed=False)
                compiled_times.append(self._compiled(is_timed=True))
        assert sides.compiled_plan is not None
        simulation = sides.compiled_plan.simulation
        busy = {name: self._busy[name] / sum(compiled_times) for name in self._names}
        return Benchmark(
            eager_times,
            compiled_times,
            simulation.step_time,
            str(sides.device),
            eager_memory,
            memory,
            simulation.peak_memory,
            busy,
        )

    def _compiled_memory(self) -> dict[str, int | None]:
        """Before eager runs, since the two sides share the allocator's cache."""
        _restart_peaks(self._devices)
        self._compiled(is_timed=False)
        return {name: _peak(device_of(name).torch) for name in self._names}

    def _eager_fits(self) -> bool:
        try:
            self._eager()
            _restart_peaks([self._sides.device])
            self._eager()  # The optimizer's state exists only from the second step on.
        except torch.OutOfMemoryError:
            pass
        else:
            return True
        gc.collect()  # The error's frames may be in a cycle, with eager's activations.
        self._sides.snapshot.restore()
        return False

    def _eager(self) -> float:
        sides = self._sides
        if self._has_to_move:
            sides.make_whole()
            sides.snapshot.move_to(sides.device)
        args, kwargs = sides.arguments(sides.device)
        return _timed(lambda: sides.eager(args, kwargs), [sides.device])

    def _compiled(self, is_timed: bool) -> float:
        sides = self._sides
        args, kwargs = sides.arguments()
        return _timed(
            lambda: sides.compiled(args, kwargs, sides.watch, self._busy if is_timed else None), self._devices
        )


def _timed(work: Callable[[], object], devices: Sequence[torch.device]) -> float:
    for device in devices:
        synchronize(device)
    start = time.perf_counter()
    work()
    for device in devices:
        synchronize(device)
    return time.perf_counter() - start


def _restart_peaks(devices: Sequence[torch.device]) -> None:
    for device in devices:
        module = torch.get_device_module(device)
        getattr(module, "empty_cache", lambda: None)()
        getattr(module, "reset_peak_memory_stats", lambda _: None)(device)


def _peak(device: torch.device) -> int | None:
    module = torch.get_device_module(device)
    measure = getattr(module, "max_memory_reserved", None) or getattr(module, "max_memory_allocated", None)
    return None if measure is None else int(measure(device))
