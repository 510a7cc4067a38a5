"""The graphs of one call's sizes, and the choice of which sizes get graphs."""

import logging
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from fxplace.config.devices import device_of
from fxplace.core.script import Bindings
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.runtime.call_state import CallState
from fxplace.runtime.graphs.pools import GraphPools
from fxplace.runtime.graphs.replay import Replay, ReplaySite, Untrusted, storages_of

log = logging.getLogger("fxplace")
MOST_SIZES = 8
"""For each plan."""
_MOST_COUNTED = 4096


class GraphSet:
    """All are captured in one call. A later capture could not know which of the pool's memory is in use."""

    def __init__(self, plan: CompiledPlan, pools: GraphPools, fixed: set[int]) -> None:
        self.is_complete = self.is_stale = False
        self._plan, self._pools, self._fixed = plan, pools, fixed
        self._replays: dict[int, Replay] = {}

    def run(self, site: ReplaySite, inputs: list[Any], call: CallState) -> Sequence[Any]:
        if not self.is_complete:
            return self._capture(site, inputs, call)
        if replay := self._replays.get(site.number):
            if (outputs := replay.run(inputs, call)) is not None:
                return outputs
            self.is_stale = True
        return site.operation(inputs, call)

    def _capture(self, site: ReplaySite, inputs: list[Any], call: CallState) -> Sequence[Any]:
        obstacles = self._plan.simulation.replays.obstacles
        if any(site.name in names for names in obstacles.values()):
            return site.operation(inputs, call)
        replay = Replay(site)
        try:
            outputs = replay.capture(inputs, call, self._pools, self._fixed)
        except Untrusted as failure:
            log.info("`%s` runs op by op: %s", site.name, failure)
            obstacles.setdefault(f"a capture failed ({failure})", []).append(site.name)
            return failure.outputs
        self._replays[site.number] = replay
        return outputs


class StepGraphs:
    """Those of all the plans of a step."""

    def __init__(self) -> None:
        self._pools: GraphPools | None = None
        self._sets: weakref.WeakKeyDictionary[Any, dict[Hashable, GraphSet]] = weakref.WeakKeyDictionary()
        self._waits: weakref.WeakKeyDictionary[Any, Counter[Hashable]] = weakref.WeakKeyDictionary()

    def clear(self) -> None:
        """Gives the pools back."""
        self._pools = None
        self._sets.clear()
        self._waits.clear()

    def for_call(self, owner: Any, plan: CompiledPlan, bindings: Bindings) -> GraphSet | None:
        """None if the call runs op by op, as the first with any sizes does. `owner` stands for the plan."""
        sets, calls = self._sets.setdefault(owner, {}), self._waits.setdefault(owner, Counter())
        if (found := sets.get(key := (*bindings.sizes, bindings.shards))) and found.is_complete and not found.is_stale:
            return found
        sets.pop(key, None)
        if len(calls) > _MOST_COUNTED:
            calls.clear()
        calls[key] += 1
        # Where weights keep moving, or calls keep ending early, ever fewer of the calls pay for a capture.
        if calls[key] < 2 or calls[key].bit_count() > 1 or len(sets) >= MOST_SIZES or not self._has_room(plan):
            return None
        self._pools, script = self._pools or GraphPools(), plan.script
        homes = (bindings.tensors[slot] for slot in plan.homes if slot not in script.rebound.values())
        sets[key] = GraphSet(plan, self._pools, storages_of(homes))
        return sets[key]

    def _has_room(self, plan: CompiledPlan) -> bool:
        """The plan has counted the pool of one set. Other sizes may find none of its blocks of use."""
        if not any(self._sets.values()):
            self._pools = None
        return self._pools is None or all(
            plan.simulation.peak_memory[name] + self._pools.reserved[device_of(name).torch] <= plan.room[name]
            for name in plan.simulation.replays.pools.keys() & plan.room.keys()
        )
