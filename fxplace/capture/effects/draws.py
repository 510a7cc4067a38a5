"""Python's and NumPy's random numbers, and clocks. The step gets a symbolic number, which every call reads anew."""

import copy
import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from fxplace.capture.python.authorship import Author, asker
from fxplace.capture.python.bytecode import first_mention
from fxplace.capture.python.patches import Patches
from fxplace.capture.python.state_tracker import StateTracker
from fxplace.capture.stand_ins import scalars
from fxplace.core import torch_compat
from fxplace.core.readings import Readings
from fxplace.core.script import Sample

CLOCKS = [f"{name}{unit}" for name in ("time", "perf_counter", "monotonic", "process_time") for unit in ("", "_ns")]
_SCRATCH: dict[type, Callable[[], Any]] = {
    random.Random: random.Random,
    np.random.RandomState: np.random.RandomState,
    np.random.Generator: np.random.default_rng,
}
_OUTSIDE = "Draw it outside the step, and pass it as an argument."


def functions_of(module: Any) -> list[str]:
    """Those of `random` or `numpy.random` that use its global generator."""
    return [name for name in dir(module) if type(getattr(getattr(module, name), "__self__", None)) in _SCRATCH]


class Draws:
    def __init__(self, tracker: StateTracker, patches: Patches, readings: Readings) -> None:
        self._tracker = tracker
        self._recorder = tracker.recorder
        self._patches = patches
        self._readings = readings
        self._reads: list[Callable[[], Any]] = []
        self._clock_reads = 0
        self._clocked_at: object = None
        self._numpy_state = np.random.get_state()

    def stand_in(self, value: Any) -> Any:
        """For a generator, or a method of one."""
        if type(value) in _SCRATCH:
            return _Generator(value, self.stand_in)
        is_method = type(getattr(value, "__self__", None)) in _SCRATCH if callable(value) else False
        return self._patches.redirected(value, self.draw) if is_method else None

    def draw(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        generator, name = method.__self__, method.__name__
        if asker() is Author.TORCH:
            with self._patches.paused():
                return method(*args, **kwargs)
        if isinstance(generator, random.Random) and name == "choice":
            return args[0][self.draw(generator.randrange, len(args[0]))]
        args, kwargs = torch_compat.tree_map(scalars.settled, (args, kwargs))
        with self._patches.paused():
            args, kwargs = copy.deepcopy((args, kwargs))
            example = getattr(_SCRATCH[type(generator)](), name)(*copy.deepcopy(args), **kwargs)
            if not isinstance(example, int | float | np.integer | np.floating):
                library = "Python's `random`" if isinstance(generator, random.Random) else "`numpy.random`"
                self._recorder.refuse(f"the step calls `{name}` of {library}, which gives no single number", _OUTSIDE)
            if self._recorder.pieces[-1].conditions:
                self._recorder.refuse(
                    "the step draws a Python number after a branch on a tensor", "Draw it before the branch."
                )
            key = f"draw {len(self._reads)} {id(generator)} {name} {args} {kwargs}"
            self._reads.append(functools.partial(self._readings.take, key, functools.partial(method, *args, **kwargs)))
            # Where no branch on a tensor comes first, it is drawn as the call starts, and can choose the plan.
            commit = self._recorder.commit_count if self._recorder.condition_count else 0
            sample = Sample(key, commit, functools.partial(_in_order, tuple(self._reads)), is_reading=True)
            self._recorder.samples.append(sample)
        return scalars.SymbolicScalar(self._recorder, sample, scalars.plain_kind(type(example)))

    def clock(self, original: Any) -> Any:
        """One that follows some ops is read when the call first needs it, which is at the commit for what is kept."""
        with self._patches.paused():
            if asker() is not Author.USER:
                return original()
            graph = self._recorder.tracer.graph
            latest = next((node for node in reversed(graph.nodes) if node.op == "call_function"), None)
            if self._clock_reads and self._clocked_at != (latest, self._recorder.commit_count):
                what = f"the step times its own work with `{original.__name__}`, which runs only later"
                self._recorder.refuse(what, "Read the clock around the call of the step.")
            self._clocked_at, self._clock_reads = (latest, self._recorder.commit_count), self._clock_reads + 1
            key = f"clock {self._clock_reads} {original.__name__}"
            read = functools.partial(self._readings.take, key, original)
            sample = Sample(key, self._recorder.commit_count, read, is_reading=True)
            self._recorder.samples += [sample] * (latest is None)
            return scalars.SymbolicScalar(self._recorder, sample, type(original()))

    def check_unseen(self) -> None:
        """C code, such as SciPy's, may draw from NumPy's global generator. With other threads, that cannot be told."""
        is_same = all(map(np.array_equal, np.random.get_state(), self._numpy_state))
        if not is_same and not self._reads and not self._tracker.writers.may_be_others:
            np.random.set_state(self._numpy_state)
            line = first_mention(self._tracker.executed, "random")
            self._recorder.refuse("the step draws from `numpy.random` in a way that cannot be repeated", _OUTSIDE, line)


class _Generator:
    def __init__(self, real: Any, stand_in: Callable[[Any], Any]) -> None:
        self._real, self._stand_in = real, stand_in

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._real, name)
        return self._stand_in(member) or member


def _in_order(reads: tuple[Callable[[], Any], ...]) -> Any:
    """The last of them, once the generators have given all that came before it."""
    return [read() for read in reads][-1]
