"""Applies the user's rules and `fxplace.on` to the nodes."""

import functools
from collections import defaultdict
from collections.abc import Mapping

from torch import fx

from fxplace.config.devices import Devices, spans_ranks
from fxplace.config.rules import BACKWARD, Rule, last_match, require_matches
from fxplace.core import ir
from fxplace.core.homes import Home
from fxplace.errors import PlacementError
from fxplace.passes.support.context import Context


def pin_nodes(graph: fx.Graph, context: Context) -> None:
    """Set `pin` on every op: the devices that the user chose for it, or None."""
    rules = context.options.rules
    require_matches(rules, [name for names in context.module_names.values() for name in names])
    backward_rules = [rule for rule in rules if rule.phase in ("backward", *BACKWARD)]

    @functools.cache
    def pin(module: str, phase: str, on: Devices | None) -> Devices | None:
        if on and phase not in BACKWARD:
            return on
        rule = last_match(backward_rules if on else rules, context.module_names.get(module, (module,)), phase)
        if rule and phase == "update" and _shares_homes(rule):
            return None  # It follows the gradient that it reads.
        return rule.devices if rule else on

    for node in ir.values(graph):
        node.meta["pin"] = pin(node.meta["module"], node.meta["phase"], node.meta.get("on"))
    for unit, module in _detours(graph).items():
        for node in unit:
            node.meta["pin"] = pin(module, node.meta["phase"], None)


def _detours(graph: fx.Graph) -> dict[tuple[fx.Node, ...], str]:
    """Code outside any module whose activations would leave a device and come straight back, with the module before.

    Only `"*"` can name such code, and it is meant for what other rules leave over.
    """
    units: dict[int, list[fx.Node]] = defaultdict(list)
    for node in ir.values(graph):
        if node.meta["pin"] and not node.meta["module"] and not node.meta.get("on") and node.op == "call_function":
            units[node.meta["unit"]] += [node] * (node.meta["phase"] != "update")
    found = {}
    for nodes in units.values():
        before: list[fx.Node] = []
        reached: set[fx.Node] = set()
        for node in (each for each in nodes if each.meta["phase"] == "forward" and not ir.is_inlined(each)):
            sources = [ir.base_of(value) for value in node.all_input_nodes]
            made = [each for each in sources if each.op == "call_function" and each.meta["module"]]
            before += made
            reached |= {node} if made or reached.intersection(sources) else set()
        after = [each for node in reached for each in ir.readers_of(node) if each.meta["phase"] == "forward"]
        after = [each for each in after if each not in reached]
        pins = {each.meta["pin"] for each in (*before, *after)}
        if (
            after
            and all(each.meta["module"] for each in after)
            and len(pins) == 1
            and pins != {min(reached).meta["pin"]}
        ):
            found[tuple(nodes)] = before[0].meta["module"]
    return found


def required_homes(context: Context, inherited: Mapping[int, Home], is_training: bool) -> dict[int, Home]:
    """The homes that `update` rules ask for, merged with those that earlier plans chose."""
    devices = context.options.devices
    homes = {}
    for index, slot in enumerate(context.script.slots):
        if not slot.has_home:
            continue
        modules = [name.rpartition(".")[0] for name in slot.names] or [""]
        rule = last_match(context.options.rules, modules, "update")
        is_shared = rule and _shares_homes(rule) and last_match(context.options.rules, modules, "forward") is rule
        old = inherited.get(index)
        if old and old.is_fixed:
            way_out = "Delete the step that placed it, or call its `gather()` first"
            if old.device not in devices:
                raise PlacementError(
                    f'{slot.name} lives on "{old.device}", where an earlier step trains it, and that is not in '
                    f"devices={list(devices)}. {way_out}, or add the device."
                )
            if rule and old.device not in rule.devices[: None if is_shared else 1]:
                raise PlacementError(
                    f'the rule "{rule.selector}" puts {slot.name} on "{rule.devices[0]}", but an earlier step trains '
                    f'it on "{old.device}". {way_out}, or limit the rule to ":forward" and ":backward".'
                )
            homes[index] = old
        elif rule and not is_shared:
            homes[index] = Home(rule.devices[0], is_training)
        elif old and old.device in (rule.devices if rule else devices) and not is_training:
            homes[index] = old
    return homes


def _shares_homes(rule: Rule) -> bool:
    """Whether it makes replicas on several ranks, among which the planner deals out the weights."""
    return rule.phase is None and spans_ranks(rule.devices)
