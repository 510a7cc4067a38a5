"""Gives each node of the joint graph its phase, module, source line and unit."""

import itertools
from collections.abc import Collection, Mapping, Sequence

from torch import fx, nn

from fxplace.capture.tracing.dispatch_mode import Tag
from fxplace.config.rules import BACKWARD
from fxplace.core import ir
from fxplace.core.kernel_flags import Flags
from fxplace.core.script import Slot
from fxplace.core.torch_compat import OpOverload


def number_draws(graph: fx.Graph) -> None:
    """Give each random op its `draw`. One that repeats another, as a checkpoint's recomputation does, takes its."""
    firsts: dict[object, fx.Node] = {}
    numbers = itertools.count()
    for node in filter(ir.is_random, ir.values(graph)):
        tag: Tag = node.meta["tag"]
        first = node if tag.draw is None else firsts.setdefault((tag.draw, node.target), node)
        if first is not node:
            node.meta["draw"] = first.meta["draw"]
            graph.output_node().replace_input_with(node, first)  # It does not move the generator on.
        else:
            node.meta["draw"] = next(numbers)
        if tag.is_meant_for_host:
            node.meta["is_drawn_on_host"] = True


def keep_flags(graph: fx.Graph, outer: Flags) -> None:
    """If the step changes torch's flags for some op, every op that depends on them gets its own."""
    nodes = [node for node in ir.values(graph) if getattr(node.meta.get("tag"), "flags", None)]
    if any(node.meta["tag"].flags != outer for node in nodes):
        for node in nodes:
            if isinstance(node.target, OpOverload) and not ir.is_view(node):
                node.meta["flags"] = node.meta["tag"].flags


def label_nodes(
    graph: fx.Graph, slots: Sequence[Slot], names: Mapping[nn.Module, str], helpers: Collection[nn.Module]
) -> None:
    for node in ir.values(graph):
        if tag := node.meta.get("tag"):
            owner = next((module for module in (tag.module, *tag.callers) if module not in helpers), tag.module)
            _label_op(node, slots, names.get(owner, ""))
        else:
            _label_boundary(node, slots)
    _part_backward(graph, slots)
    for node in ir.values(graph):
        if node.target is ir.store and node.meta["slot"] is None:
            node.meta["phase"] = ir.operand(node).meta["phase"]


def _slot_of(node: fx.Node, slots: Sequence[Slot]) -> Slot | None:
    index = ir.slot_index(node)
    return None if index is None else slots[index]


def _label_boundary(node: fx.Node, slots: Sequence[Slot]) -> None:
    slot = _slot_of(node, slots)
    is_state = slot is not None and slot.has_home
    node.meta["module"] = slot.names[0].rpartition(".")[0] if slot and slot.names else ""
    node.meta["phase"] = "update" if is_state or node.op != "placeholder" else "forward"
    node.meta["unit"] = 0 if node.op == "placeholder" else ir.operand(node).meta["unit"]
    is_placed_by_value = node.op != "placeholder" and not node.meta.get("source")
    node.meta["source"] = ir.operand(node).meta["source"] if is_placed_by_value else node.meta.get("source", "")


def _label_op(node: fx.Node, slots: Sequence[Slot], module: str) -> None:
    tag: Tag = node.meta["tag"]
    node.meta.update(module=module, source=tag.source, unit=tag.unit, on=tag.on)
    node.meta["phase"] = "weight_grad" if tag.is_backward else "forward"
    inputs = node.all_input_nodes
    if tag.unit < 0:
        maker = next((source for source in reversed(inputs) if source.op != "placeholder"), None)
        node.meta.update({key: maker.meta.get(key) for key in ("module", "unit", "on")} if maker else {"unit": 0})
    elif tag.may_be_update and inputs and all(_is_about_state(source, slots) for source in inputs):
        # Clipping and averaging belong to the module whose weight they work on.
        large = [source for source in inputs if any(tensor.dim() for tensor in ir.tensors_of(source))]
        node.meta.update(phase="update", module=large[0].meta["module"] if large else "")


def _is_about_state(node: fx.Node, slots: Sequence[Slot]) -> bool:
    if node.op == "placeholder":
        slot = _slot_of(node, slots)
        return slot is None or slot.kind != "argument" or node.meta["read"].kind == "grad"
    return node.meta["phase"] != "forward" or ir.is_constant(ir.base_of(node))


def _part_backward(graph: fx.Graph, slots: Sequence[Slot]) -> None:
    """Move to `input_grad` every backward node that leads to the gradient of an activation or an input."""
    on_data = ir.depending_on_data(graph, slots)
    forward = [node for node in graph.nodes if "tag" in node.meta and node.meta["phase"] == "forward"]
    forward_sequences = {node.meta["tag"].sequence for node in forward}
    activation_sequences = {node.meta["tag"].sequence for node in forward if node in on_data and node.all_input_nodes}

    def feeds_activation(node: fx.Node, user: fx.Node) -> bool:
        if user.op == "output":
            return False
        if user.target is ir.store:
            slot = _slot_of(user, slots)
            return slot is None or slot.kind != "parameter"
        if user.meta["phase"] in ("forward", "input_grad"):
            return True
        tag: Tag = user.meta["tag"]
        if user.meta["phase"] == "update" or tag.sequence in (None, node.meta["tag"].sequence):
            return False
        if ir.op_name(user) == "add":  # The engine sums a tied weight's gradients while it runs the last use's node.
            return False
        # Autograd nodes made during backward, by a checkpoint or a second derivative, work on activations.
        return tag.sequence in activation_sequences or (tag.sequence not in forward_sequences and not ir.is_view(user))

    for node in reversed(graph.nodes):
        is_backward = node.meta.get("phase") in BACKWARD
        if is_backward and (node.meta["tag"].is_recomputed or any(feeds_activation(node, user) for user in node.users)):
            node.meta["phase"] = "input_grad"
