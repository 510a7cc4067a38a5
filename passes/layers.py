"""Gathers units into the layers that the planner places."""

from torch import fx

from fxplace.core import ir
from fxplace.passes.support.context import Context


def find_layers(graph: fx.Graph, context: Context) -> None:
    """Set `layer` on every node.

    Each module with weights of its own is a layer, and so is any other unit that reads a weight or is pinned.
    The remaining units join the layer that feeds them, else the first that they feed, and share its pins. So rules
    that name the weighted modules are enough to fix a placement.
    """
    owners = {
        name.rpartition(".")[0] for slot in context.script.slots if slot.kind == "parameter" for name in slot.names
    }
    forward = [node for node in ir.values(graph) if node.meta["phase"] == "forward" and _is_work(node)]
    keys: dict[int, object] = {}
    for node in forward:
        unit, module, pin = node.meta["unit"], node.meta["module"], node.meta["pin"]
        slots = (context.slot_of(ir.base_of(source)) for source in node.all_input_nodes)
        if module and module in owners:
            keys.setdefault(unit, (module, pin))
        elif pin or any(slot and slot.kind == "parameter" for slot in slots):
            keys.setdefault(unit, (unit, pin))
    _spread(forward, keys)
    numbers: dict[object, int] = {}
    layers = {node.meta["unit"]: numbers.setdefault(keys.get(node.meta["unit"]), len(numbers)) for node in forward}
    previous = 0
    for unit in sorted({node.meta["unit"] for node in ir.values(graph)}):
        previous = layers.setdefault(unit, previous)
    for node in ir.values(graph):
        node.meta["layer"] = layers[node.meta["unit"]]
    work = [node for node in ir.values(graph) if _is_work(node) and node.meta["phase"] != "update"]
    pins = {(node.meta["layer"], node.meta["phase"]): node.meta["pin"] for node in work if node.meta["pin"]}
    for node in work:
        node.meta["pin"] = node.meta["pin"] or pins.get((node.meta["layer"], node.meta["phase"]))


def _is_work(node: fx.Node) -> bool:
    return node.op == "call_function" and not ir.is_inlined(node) and node.target is not ir.store


def _spread(forward: list[fx.Node], keys: dict[int, object]) -> None:
    units = {node: node.meta["unit"] for node in forward}
    sources = {
        node: [units[base] for base in map(ir.base_of, node.all_input_nodes) if base in units] for node in forward
    }
    for node in forward:
        if feeding := [unit for unit in sources[node] if unit in keys]:
            keys.setdefault(units[node], keys[max(feeding)])
    first_reader: dict[int, int] = {}
    for node in reversed(forward):
        unit = units[node]
        if unit not in keys and unit in first_reader:
            keys[unit] = keys[first_reader[unit]]
        if unit in keys:
            first_reader.update(dict.fromkeys(sources[node], unit))
