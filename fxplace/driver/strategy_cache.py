"""Strategies that a search has chosen, so that a later run, or a like graph, need not search.

A strategy only steers the passes, which check it and make an exact plan of any. So a wrong one costs speed at worst.
"""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import fx

from fxplace.core import ir
from fxplace.core.digest import digest
from fxplace.core.machine import disk_cache
from fxplace.passes.support.context import Context
from fxplace.passes.support.workload import is_planned, layer_phase_of
from fxplace.planning.footprint import Footprint
from fxplace.planning.placement.strategy import Strategy

_FORMAT = 3
_MORE_ROOM = 1.25
"""A budget that has grown by more than this may allow a faster plan. Default budgets differ a little on each run."""


def key_for(graph: fx.Graph, context: Context, footprints: Mapping[int, Footprint], microbatches: int | None) -> str:
    """`graph` has been through the preparing passes. The cache adds torch's version and the processor."""
    version = "unknown"
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        version = importlib.metadata.version("fxplace")
    places = [(node.meta["layer"], node.meta["phase"], node.meta["pin"]) for node in ir.values(graph)]
    settings = dataclasses.replace(context.options, models={}, microbatches=microbatches, timeout=0, max_plans=0)
    facts = (
        places,
        settings,
        context.costs.to_json(),
        context.required_homes,
        context.sizes,
        context.locations,
        footprints,
    )
    return f"strategy {_FORMAT} {version} {digest(graph)} {facts!r}"


def save(key: str, strategy: Strategy, budgets: Mapping[str, int]) -> None:
    text = json.dumps({"budgets": dict(budgets), "strategy": strategy.to_json()})
    disk_cache.write(key, {"text": text, "checksum": _checksum(key, text)})


def load(key: str, budgets: Mapping[str, int]) -> Strategy | None:
    """None if there is no entry, or a damaged or stale one."""

    def parse(entry: Any) -> Strategy | None:
        saved = json.loads(entry["text"])
        is_current = all(budgets[name] <= _MORE_ROOM * before for name, before in saved["budgets"].items())
        if not is_current or entry["checksum"] != _checksum(key, entry["text"]):
            return None
        return Strategy.from_json(saved["strategy"])

    return disk_cache.read(key, parse)


def _checksum(key: str, text: str) -> str:
    return hashlib.sha256(f"{key} {text}".encode()).hexdigest()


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
