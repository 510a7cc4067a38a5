"""The captures and plans of one step, the choice among them, and what has made it capture again."""

import copy
import itertools
import logging
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from fxplace.capture.calls.outcomes import TensorMeta
from fxplace.capture.recording.tape import Path, Question, Ref, Tape
from fxplace.capture.tracing.aliasing import minds_aliases
from fxplace.capture.tracing.guards import Change
from fxplace.capture.tracing.recordings import Recordings
from fxplace.capture.tracing.trace import Capture
from fxplace.capture.tracing.varying_sizes import ShapeHistory
from fxplace.config.options import Options
from fxplace.core import ir
from fxplace.core.digest import digest
from fxplace.core.script import Bindings
from fxplace.driver.forecast import Forecast
from fxplace.driver.runnable import Runnable
from fxplace.driver.strategy_cache import Precedent
from fxplace.plan import Plan
from fxplace.runtime.state import can_settle

log = logging.getLogger("fxplace")
_CAPTURES_IN_A_ROW = 3
_MOST_RESIZED = 8
_LIKE_SIZES = 2
"""A strategy still suits tensors that are up to this many times larger or smaller."""


@dataclass(eq=False)
class Entry:
    """One capture, with a plan for each range of sizes that has needed its own."""

    captured: Capture
    paths: list[Path]
    """After each op of its tape."""
    refs: list[Ref]
    """For each slot, the tape's input."""
    forecast: Forecast
    runnables: list[Runnable] = field(default_factory=list)
    serial: int = 0
    has_committed: bool = False
    """Else it has run only to answer a question."""

    def __post_init__(self) -> None:
        self.minds_aliases = minds_aliases(self.captured.script, self.captured.graph)
        self.is_random = any(map(ir.is_random, ir.values(self.captured.graph)))

    def begins_with(self, tape: Tape) -> bool:
        return len(tape.ops) <= len(self.paths) and (not tape.ops or self.paths[len(tape.ops) - 1] is tape.path)

    def delivers(self, tape: Tape, outputs: Collection[Ref], questions: Collection[Question]) -> bool:
        """A result that nobody wants must cost next to nothing."""
        own = self.captured.outputs.keys()
        is_lean = all(tape.layouts[ref].shape.numel() <= 1 for ref in own - outputs)
        return is_lean and own >= set(outputs) and self.captured.answers.keys() >= set(questions)

    def runnable_for(self, bindings: Bindings, microbatches: int | None = None) -> Runnable | None:
        """With `microbatches`, one that was planned for that count."""
        sizes = self.captured.script.by_symbol(bindings.largest_sizes)
        for runnable in self.runnables:
            if (
                runnable.suits(microbatches)
                and (not sizes or runnable.holds(sizes))
                and can_settle(runnable.plan, bindings)
            ):
                return runnable
        return None

    def add(self, runnable: Runnable) -> None:
        resized = [each for each in self.runnables if each.original]
        if len(resized) >= _MOST_RESIZED:
            self.runnables.remove(resized[0])
        self.runnables.append(runnable)


class PlanCache:
    def __init__(self, options: Options) -> None:
        self.shapes = ShapeHistory(options.batch_dim, has_changed=options.shards > 1)
        self.entries: list[Entry] = []
        """The most recently used first."""
        self._options = options
        self.recordings = Recordings()
        self._serials = itertools.count()
        self._reasons: Counter[str] = Counter()
        self._streak = 0
        """How many calls in a row have needed a capture."""
        self._last_miss = 1
        self._warned_of: set[str] = set()

    def copy(self) -> "PlanCache":
        """One that starts with the same plans. What it learns stays with it."""
        twin = PlanCache(self._options)
        twin.entries, twin.shapes = list(map(copy.copy, self.entries)), copy.deepcopy(self.shapes)
        for entry in twin.entries:
            entry.runnables = list(entry.runnables)
        twin.recordings = self.recordings.copy()
        return twin

    def in_use(self) -> list[Plan]:
        entries = sorted((each for each in self.entries if each.has_committed), key=lambda entry: entry.serial)
        used: dict[object, Plan] = {}
        for each in (each for entry in entries for each in entry.runnables if each.executable):
            # The same placed graph at other sizes is the same plan, unless it has fewer micro-batches.
            used.setdefault(((each.original or each).public, each.public.microbatches), each.public)
        return list(used.values())

    def with_path(self, tape: Tape) -> list[Entry]:
        return [each for each in self.entries if len(each.paths) == len(tape.ops) and each.begins_with(tape)]

    def note_use(self, entry: Entry) -> None:
        self.entries.remove(entry)
        self.entries.insert(0, entry)

    def training_microbatches(self) -> int | None:
        trained = (each for each in self.entries if each.has_committed and each.captured.is_training)
        return next((each.runnables[0].plan.strategy.microbatches for each in trained), None)

    def note_miss(self, tape: Tape, misses: Mapping[Entry, Change], call: int) -> None:
        """`misses` says why each capture with the tape's path does not suit it. `call` counts the step's calls."""
        change = min(misses.values(), key=lambda each: not each.is_minor, default=None) or self._fork(tape)
        if change is None or call == self._last_miss:
            return
        self._streak, self._last_miss = self._streak * (call == self._last_miss + 1) + 1, call
        self._reasons[change.what] += 1
        log.info("%s: capturing again, because %s", change.source, change.what)
        if self._streak >= _CAPTURES_IN_A_ROW and change.source not in self._warned_of:
            self._warned_of.add(change.source)
            obstacle = next(filter(None, (each.captured.obstacle for each in misses)), None)
            warnings.warn(
                f"fxplace: {change.source}: {self._streak} calls in a row have each needed a capture, now because "
                f"{change.what}. Keep it the same, or do it with tensors."
                + f" Its sizes cannot vary: {obstacle}"
                * bool(obstacle),
                stacklevel=2,
            )

    def _fork(self, tape: Tape) -> Change | None:
        """Where the tape leaves the path of the last one that was committed."""
        last = next((each for each in self.entries if each.has_committed), None)
        if last is None or not tape.ops:
            return None
        pairs = zip(tape.ops, last.paths, strict=False)
        op = next(
            (op for op, path in pairs if op.path is not path), tape.ops[min(len(tape.ops), len(last.paths) + 1) - 1]
        )
        return Change(f"the step takes another path at {op.path.site.line}", op.path.site.line)

    def precedent(self, tape: Tape, misses: Mapping[Entry, Change], layouts: Sequence[TensorMeta]) -> Precedent | None:
        """A strategy that should suit the next capture: that for other sizes, or for the other way of a branch."""
        others = [each for each in self.entries if each.has_committed and each.captured.is_training and tape.has_asked]
        for entry in [each for each, change in misses.items() if change.is_minor] or others[:1] * (not misses):
            olds, news = _amounts(entry.captured.guards.layouts, len(entry.paths)), _amounts(layouts, len(tape.ops))
            if all(old / _LIKE_SIZES <= new <= old * _LIKE_SIZES for old, new in zip(olds, news, strict=True)):
                plan = entry.runnables[0].plan
                return Precedent.of(plan.graph, plan.strategy) if plan.strategy.assignment else None
        return None

    def add(self, entry: Entry) -> None:
        entry.serial, (runnable,) = next(self._serials), entry.runnables
        guards = entry.captured.guards
        self.shapes.note_capture(guards.names, [each.shape for each in guards.layouts])
        # A step that sets something on first use takes another way through Python then, but runs the same plan.
        for first in (each.runnables[0] for each in self.entries[:1] if each.paths[-1:] != entry.paths[-1:]):
            if len(first.plan.graph.nodes) == len(runnable.plan.graph.nodes) and digest(first.plan.graph) == digest(
                runnable.plan.graph
            ):
                runnable.public = first.public
        self.entries.insert(0, entry)
        for has_committed in (True, False):
            for dropped in [each for each in self.entries[1:] if each.has_committed == has_committed][
                self._options.max_plans - has_committed :
            ]:
                self.entries.remove(dropped)
                self._warn_of_dropping()

    def _warn_of_dropping(self) -> None:
        if "max_plans" not in self._warned_of:
            self._warned_of.add("max_plans")
            culprits = "; ".join(f"{name} ({count} times)" for name, count in self._reasons.most_common(3))
            warnings.warn(
                f"fxplace: the step needs more than max_plans={self._options.max_plans} plans, so the least recently "
                f"used are dropped. What keeps changing: {culprits}. "
                "Pass changing values as tensors, or raise `max_plans`.",
                stacklevel=2,
            )


def _amounts(layouts: Sequence[TensorMeta], ops: int) -> tuple[int, int, int]:
    """Of weights, of the first argument and of ops."""
    trained = sum(each.shape.numel() for each in layouts if each.requires_grad)
    return trained, max((each.shape.numel() for each in layouts[:1]), default=0), ops
