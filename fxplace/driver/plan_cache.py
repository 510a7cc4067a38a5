"""The plans of one step, and the choice among them."""

import itertools
import logging
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from fxplace.capture.aliasing import minds_aliases
from fxplace.capture.guards import Guards, same_value
from fxplace.core.script import UNKNOWN, Bindings
from fxplace.plan import Plan
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.runtime.executable import Executable
from fxplace.runtime.state import can_settle

log = logging.getLogger("fxplace")


@dataclass(eq=False)
class Entry:
    compiled_plan: CompiledPlan
    guards: Guards
    modules: list[nn.Module]
    serial: int = 0
    executable: Executable | None = None
    """Made when it first runs."""

    def __post_init__(self) -> None:
        self.plan = Plan(self.compiled_plan)
        self.path = [condition.expected for condition in self.compiled_plan.script.conditions]
        self.minds_aliases = minds_aliases(self.compiled_plan.script, self.compiled_plan.graph)


class PlanCache:
    def __init__(self, max_plans: int) -> None:
        self.changing: set[str] = set()
        """The numbers that have changed between calls, which later captures take as inputs."""
        self._max_plans = max_plans
        self._entries: list[Entry] = []
        """The most recently used first."""
        self._serials = itertools.count()
        self._reasons: Counter[str] = Counter()
        self._has_warned = False

    def in_use(self) -> list[Plan]:
        return [entry.plan for entry in sorted(self._entries, key=lambda entry: entry.serial) if entry.executable]

    def find(
        self, arguments: dict[str, Any], known: Sequence[Any], sampled: dict[Any, Any]
    ) -> tuple[Entry, Bindings] | None:
        """A plan whose assumptions hold, and whose path starts with the `known` outcomes."""
        for entry in list(self._entries):
            if len(entry.path) < len(known) or not all(map(same_value, known, entry.path)):
                continue
            bindings = entry.guards.bind(arguments, dict(sampled))
            if bindings is None:
                continue
            self._entries.remove(entry)
            if can_settle(entry.compiled_plan, bindings):
                self._entries.insert(0, entry)
                return entry, bindings
        return None

    def note_miss(self, arguments: dict[str, Any], branch: str | None) -> None:
        """Log why no plan fits, and remember the numbers that changed."""
        changes = [] if branch else [entry.guards.changes(arguments) for entry in self._entries]
        closest = min(filter(None, changes), key=lambda found: not all(each.is_number for each in found), default=[])
        self.changing.update(change.name for change in closest if change.is_number)
        reasons = [f"the branch at {branch}"] if branch else [change.name for change in closest[:3]]
        self._reasons.update(reasons)
        if reasons:
            why = (
                f"{reasons[0]} went another way"
                if branch
                else "; ".join(f"{each.name} {each.how}" for each in closest[:3])
            )
            log.info("capturing again, because %s", why)

    def add(self, entry: Entry) -> None:
        if entry.path and entry.path[-1] is UNKNOWN:
            return  # It runs only to find out where a branch goes.
        entry.serial = next(self._serials)
        self._entries.insert(0, entry)
        if len(self._entries) <= self._max_plans:
            return
        self._entries.pop()
        if not self._has_warned:
            self._has_warned = True
            culprits = ", ".join(f"{name} ({count} times)" for name, count in self._reasons.most_common(3))
            warnings.warn(
                f"fxplace: the step needs more than max_plans={self._max_plans} plans, so the least recently used "
                f"are dropped. What keeps changing: {culprits}. Pad shapes to a few sizes, pass changing values as "
                "tensors, or raise `max_plans`.",
                stacklevel=2,
            )
