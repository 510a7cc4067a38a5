"""What rules must say about each module and phase, if they are to give a plan's devices again."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import fx

from fxplace.config.devices import Devices
from fxplace.config.rules import BACKWARD, Rule, last_match
from fxplace.core import ir
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.report.outline import kernels


class Demand(NamedTuple):
    names: tuple[str, ...]
    """The module names that it answers to."""
    phase: str
    devices: Devices | None
    """None for ops that are spread over devices. No rule may cover those, so that they follow their inputs again."""
    is_split: bool = False
    """What runs once a step goes to a list's first device, whatever the others are."""
    on: Devices | None = None
    is_follower: bool = False
    """Whether it gets there with no rule too, by following the layer that feeds it."""

    def accepts(self, devices: Devices | None) -> bool:
        return self.devices == (devices if self.is_split or devices is None else devices[:1])

    def is_met(self, rules: Sequence[Rule]) -> bool:
        if self.on:
            rules = [rule for rule in rules if rule.phase in ("backward", *BACKWARD)]
        rule = last_match(rules, self.names, self.phase)
        return self.accepts(rule.devices if rule else self.on)


def demands_of(plan: CompiledPlan) -> list[Demand]:
    groups: dict[tuple[tuple[str, ...], str], dict[Demand, None]] = defaultdict(dict)
    for demand in _of_ops(plan):
        groups[demand.names, demand.phase][demand] = None
    first_uses = _first_uses(plan.graph)
    moved: dict[tuple[str, ...], Demand] = {}
    for index, home in sorted(plan.homes.items()):
        names = tuple(dict.fromkeys(name.rpartition(".")[0] for name in plan.script.slots[index].names))
        demand = Demand(names or ("",), "update", (home,))
        groups[demand.names, "update"][demand] = None
        if first_uses.get(index, home) != home:
            moved.setdefault(demand.names, demand)
    demands = []
    for (names, phase), group in groups.items():
        ruled = [demand for demand in group if not demand.on]
        if ruled and not any(all(other.accepts(demand.devices) for other in ruled) for demand in ruled):
            # Without a rule a parameter lives at its first use, so one that lives elsewhere needs its rule.
            ruled = [moved[names] if phase == "update" and names in moved else Demand(names, phase, None)]
        demands += [*ruled, *(demand for demand in group if demand.on)]
    return demands


def _of_ops(plan: CompiledPlan) -> Iterator[Demand]:
    assignment = plan.strategy.assignment
    parameters = [slot for slot in plan.script.slots if slot.kind == "parameter"]
    weighted = {name.rpartition(".")[0] for slot in parameters for name in slot.names or [""]}
    # A norm's backward makes both halves' results. Rules that differ between the halves would part it.
    results = plan.graph.find_nodes(op="call_function", target=operator.getitem)
    halves = [node for node in results if node.meta["phase"] == "weight_grad" and not ir.is_inlined(node)]
    for node in (*kernels(plan.graph), *halves):
        module, phase, on = node.meta["module"], node.meta["phase"], node.meta.get("on")
        if node.meta.get("is_recomputed") or (on and phase not in BACKWARD):
            continue
        layer = node.meta["layer"]
        is_parted = phase in BACKWARD and assignment.get((layer, phase)) != assignment.get((layer, "forward"))
        is_follower = not (node.meta["pin"] or module in weighted or is_parted)
        names = plan.module_names.get(module, (module,))
        yield Demand(names, phase, ir.devices_of(node), ir.runs_per_microbatch(node), on, is_follower)


def _first_uses(graph: fx.Graph) -> dict[int, str]:
    first: dict[int, str] = {}
    for node in kernels(graph):
        for source in map(ir.base_of, node.all_input_nodes):
            while source.target is ir.transfer:
                source = ir.base_of(ir.operand(source))
            if source.op == "placeholder" and (index := ir.slot_index(source)) is not None:
                first.setdefault(index, ir.devices_of(node)[0])
    return first
