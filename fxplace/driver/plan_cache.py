"""The captures and plans of one step, the choice among them, and what has made it capture again."""

import copy
import itertools
import logging
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fxplace.capture.aliasing import minds_aliases
from fxplace.capture.guards import Change, same_value
from fxplace.capture.stand_ins.unread import ReadHistory, name_of
from fxplace.capture.tensors.varying_sizes import ShapeHistory
from fxplace.capture.trace import Capture
from fxplace.config.options import Options
from fxplace.core.digest import digest
from fxplace.core.script import UNKNOWN, Bindings
from fxplace.driver.joined_batch import JoinedBatch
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
    runnables: list[Runnable] = field(default_factory=list)
    serial: int = 0

    def __post_init__(self) -> None:
        self.path = [condition.expected for condition in self.captured.script.conditions]
        self.minds_aliases = minds_aliases(self.captured.script, self.captured.graph)

    def runnable_for(self, bindings: Bindings) -> Runnable | None:
        sizes = self.captured.script.by_symbol(bindings.largest_sizes)
        for runnable in self.runnables:
            if (not sizes or runnable.holds(sizes)) and can_settle(runnable.plan, bindings):
                return runnable
        return None

    def add(self, runnable: Runnable) -> None:
        resized = [each for each in self.runnables if each.original]
        if len(resized) >= _MOST_RESIZED:
            self.runnables.remove(resized[0])
        self.runnables.append(runnable)


class PlanCache:
    def __init__(self, options: Options) -> None:
        self.changing: set[str] = set()
        """The numbers that have changed between calls, which later captures take as inputs."""
        self.shapes = ShapeHistory(options.batch_dim, has_changed=options.shards > 1)
        self.reads = ReadHistory()
        self._options = options
        self._entries: list[Entry] = []
        """The most recently used first."""
        self._serials = itertools.count()
        self._reasons: Counter[str] = Counter()
        self._streak = 0
        """How many calls in a row have needed a capture, those for another branch aside."""
        self._warned_of: set[str] = set()
        self._initialising: Entry | None = None

    def copy(self) -> "PlanCache":
        """One that starts with the same plans. What it learns stays with it."""
        twin = PlanCache(self._options)
        twin._entries = [Entry(entry.captured, list(entry.runnables), entry.serial) for entry in self._entries]
        twin.changing, twin.shapes = set(self.changing), copy.deepcopy(self.shapes)
        return twin

    def in_use(self) -> list[Plan]:
        entries = sorted(self._entries, key=lambda entry: entry.serial)
        used: dict[object, Plan] = {}
        for each in (each for entry in entries for each in entry.runnables if each.executable):
            # The same placed graph at other sizes is the same plan, unless it has fewer micro-batches.
            used.setdefault(((each.original or each).public, each.public.microbatches), each.public)
        return list(used.values())

    def find(
        self, arguments: dict[str, Any], known: Sequence[Any], sampled: dict[Any, Any], batch: JoinedBatch | None
    ) -> tuple[Entry, Bindings] | None:
        """A capture whose assumptions hold, and whose path starts with the `known` outcomes."""
        for entry in self._entries:
            if len(entry.path) < len(known) or not all(map(same_value, known, entry.path)):
                continue
            bindings = entry.captured.guards.bind(arguments, dict(sampled))
            if bindings is not None and (batch is None or batch.bind(entry.captured, bindings)):
                self._entries.remove(entry)
                self._entries.insert(0, entry)
                self._streak *= bool(known)
                return entry, bindings
        return None

    def note_miss(self, arguments: dict[str, Any], branch: str | None) -> Precedent | None:
        """Learn from what has changed. Returns a strategy that should suit the next capture, if there is one."""
        self._initialising = None
        if branch:
            self._reasons[f"the branch at {branch}"] += 1
            log.info("capturing again, because the branch at %s went another way", branch)
            return _precedent(self._entries[0]) if self._entries and self._entries[0].captured.is_training else None
        self._streak += 1
        misses = [(entry, *entry.captured.guards.changes(arguments)) for entry in self._entries]
        misses = sorted(
            (miss for miss in misses if miss[1]), key=lambda miss: not all(each.is_minor for each in miss[1])
        )
        if not misses:
            return None
        entry, changes, bindings = misses[0]
        self._reasons.update(change.name for change in changes[:3])
        log.info("capturing again, because %s", "; ".join(f"{each.name} {each.how}" for each in changes[:3]))
        if self._streak >= _CAPTURES_IN_A_ROW:
            self._warn_of(changes[0], entry.captured)
        is_own_doing = [any(change.name.startswith(name) for name in entry.captured.written) for change in changes]
        if all(is_own_doing) and not any(change.is_minor for change in changes):
            self._initialising = entry
        is_alike = self._learn(entry.captured, changes, bindings)
        is_same_work = all(change.is_minor or own for change, own in zip(changes, is_own_doing, strict=True))
        return _precedent(entry) if is_alike and is_same_work else None

    def _learn(self, captured: Capture, changes: list[Change], bindings: Bindings) -> bool:
        """Returns whether the tensors are about as large as those that the capture was planned for."""
        self.changing.update(change.name for change in changes if change.is_number)
        self.reads.changing.update(filter(None, (name_of(key) for change in changes for key in change.keys)))
        is_alike = True
        for slot in (change.slot for change in changes if change.slot is not None):
            described, tensor = captured.script.slots[slot], bindings.tensors[slot]
            if described.kind != "parameter":
                old = captured.shapes[slot]
                self.shapes.note_change(described.argument, tuple(old), tuple(tensor.shape))
                is_alike &= old.numel() / _LIKE_SIZES <= tensor.numel() <= old.numel() * _LIKE_SIZES
        if any(change.source is not None for change in changes):
            guards = captured.guards.sizes
            self.shapes.special_at_one |= guards.ones_in(guards.broken(bindings.sizes), bindings.sizes)
        return is_alike

    def _warn_of(self, change: Change, captured: Capture) -> None:
        if change.name in self._warned_of:
            return
        self._warned_of.add(change.name)
        cause = (
            f" Its sizes cannot vary: {self.shapes.obstacle}"
            if change.slot is not None and self.shapes.obstacle
            else ""
        )
        warnings.warn(
            f"fxplace: {change.source or captured.line_of(change.name)}: {self._streak} calls in a row have each "
            f"needed a capture, now because {change.name} {change.how}. Keep it the same, pass it as a tensor, or use "
            f"it outside the step.{cause}",
            stacklevel=2,
        )

    def add(self, captured: Capture, runnable: Runnable) -> Entry:
        entry = Entry(captured, [runnable], next(self._serials))
        if entry.path and entry.path[-1] is UNKNOWN:
            return entry  # It runs only to find out where a branch goes.
        self.shapes.note_capture(captured.names, captured.shapes)
        # A step that sets something on first use takes another way through Python then, but runs the same plan.
        if (first := self._initialising) and digest(first.runnables[0].plan.graph) == digest(runnable.plan.graph):
            runnable.public = first.runnables[0].public
        self._entries.insert(0, entry)
        if len(self._entries) > self._options.max_plans:
            self._entries.pop()
            self._warn_of_dropping()
        return entry

    def _warn_of_dropping(self) -> None:
        if "max_plans" not in self._warned_of:
            self._warned_of.add("max_plans")
            culprits = ", ".join(f"{name} ({count} times)" for name, count in self._reasons.most_common(3))
            warnings.warn(
                f"fxplace: the step needs more than max_plans={self._options.max_plans} plans, so the least recently "
                f"used are dropped. What keeps changing: {culprits}. "
                "Pass changing values as tensors, or raise `max_plans`.",
                stacklevel=2,
            )


def _precedent(entry: Entry) -> Precedent | None:
    plan = entry.runnables[0].plan
    return Precedent.of(plan.graph, plan.strategy) if plan.strategy.assignment else None
