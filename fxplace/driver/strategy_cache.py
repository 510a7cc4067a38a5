"""Strategies that a search has chosen, so that a like graph need not search.

A strategy only steers the passes, which check it and make an exact plan of any. So a wrong one costs speed at worst.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import fx

from fxplace.core import ir
from fxplace.core.digest import digest
from fxplace.core.machine import disk_cache
from fxplace.passes.support.context import Context
from fxplace.passes.support.workload import is_planned, layer_phase_of
from fxplace.planning.memory.footprint import Footprint
from fxplace.planning.placement.strategy import Strategy

_MORE_ROOM = 1.25
"""A budget that has grown by more than this may allow a faster plan. Default budgets differ a little on each run."""


def setting_of(context: Context, footprints: Mapping[int, Footprint]) -> object:
    """All that steers a search, but for the graph and the budgets. The cache adds torch's version and the processor."""
    options = dataclasses.replace(context.options, models={}, timeout=0, max_plans=0)
    return options, context.costs.to_json(), context.required_homes, context.sizes, context.locations, footprints


def key_for(graph: fx.Graph, context: Context, footprints: Mapping[int, Footprint], microbatches: int | None) -> str:
    """`graph` has been through the preparing passes."""
    places = [(node.meta["layer"], node.meta["phase"], node.meta["pin"]) for node in ir.values(graph)]
    return (
        f"strategy {disk_cache.own_source()} {digest(graph)} {(places, microbatches, setting_of(context, footprints))}"
    )


def has_more_room(budgets: Mapping[str, int], before: Mapping[str, int]) -> bool:
    return any(budgets[name] > _MORE_ROOM * each for name, each in before.items())


def save(key: str, strategy: Strategy, budgets: Mapping[str, int]) -> None:
    disk_cache.write(key, {"budgets": dict(budgets), "strategy": strategy.to_json()})


def load(key: str, budgets: Mapping[str, int]) -> Strategy | None:
    """None if there is no entry, or a damaged or stale one."""

    def parse(entry: Any) -> Strategy | None:
        return None if has_more_room(budgets, entry["budgets"]) else Strategy.from_json(entry["strategy"])

    return disk_cache.read(key, parse)


class Precedent(NamedTuple):
    """The strategy of another capture of the same step."""

    strategy: Strategy
    layers: dict[int, str]

    @classmethod
    def of(cls, graph: fx.Graph, strategy: Strategy) -> "Precedent":
        return cls(strategy, _layer_names(graph))

    def carried_over(self, graph: fx.Graph) -> Strategy:
        """Layers are matched by name. One that is new goes where the layer before it is."""
        numbers = {name: number for number, name in self.layers.items()}
        earlier = {number: numbers.get(name, -1) for number, name in _layer_names(graph).items()}
        known = self.strategy.assignment
        assignment: dict[tuple[int, str], tuple[str, ...]] = {}
        last = next(iter(known.values()))
        for layer, phase in dict.fromkeys(map(layer_phase_of, ir.values(graph))):
            old = earlier.get(layer, -1)
            forward = known.get((old, "forward")) or assignment.get((layer, "forward")) or last
            last = assignment[layer, phase] = known.get((old, phase), forward)
        owners = {layer: self.strategy.owners[old] for layer, old in earlier.items() if old in self.strategy.owners}
        return dataclasses.replace(self.strategy, assignment=assignment, owners=owners)


def _layer_names(graph: fx.Graph) -> dict[int, str]:
    """By the first weight that each reads, and its turn among the layers that read that one first."""
    names: dict[int, str] = {}
    turns: dict[str, int] = {}
    for node in filter(is_planned, ir.values(graph)):
        weights = [
            base
            for base in map(ir.base_of, node.all_input_nodes)
            if base.op == "placeholder" and base.meta["phase"] == "update"
        ]
        if weights and node.meta["layer"] not in names:
            module = weights[0].meta["module"]
            turns[module] = turns.get(module, 0) + 1
            names[node.meta["layer"]] = f"{module} {turns[module]}"
    return names
