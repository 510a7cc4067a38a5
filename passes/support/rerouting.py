"""Makes readers take a value from elsewhere: from a copy, from computing it again, or from its first draw."""

import operator
from collections.abc import Callable, Collection

from torch import fx

from fxplace.config.rules import BACKWARD
from fxplace.core import ir


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("phase") in BACKWARD and node.target is not operator.getitem


def reroute(
    graph: fx.Graph,
    chosen: set[fx.Node],
    substitute: Callable[[fx.Node, fx.Node], fx.Node],
    applies: Callable[[fx.Node], bool] = is_backward,
) -> None:
    """Make those that it `applies` to read `substitute(value, reader)` for each chosen value, through any views."""
    views: dict[tuple[fx.Node, fx.Node], fx.Node] = {}

    def through_views(value: fx.Node, base: fx.Node) -> fx.Node:
        if not ir.is_inlined(value):
            return base
        if (value, base) not in views:
            source = through_views(ir.operand(value), base)
            views[value, base] = ir.clone_node(value, lambda each: source if each is ir.operand(value) else each)
        return views[value, base]

    for reader in [node for node in ir.values(graph) if applies(node) and not ir.is_inlined(node)]:
        for value in reader.all_input_nodes:
            if ir.base_of(value) in chosen:
                with graph.inserting_before(reader):
                    reader.replace_input_with(value, through_views(value, substitute(ir.base_of(value), reader)))


def recompute(graph: fx.Graph, chosen: set[fx.Node], applies: Callable[[fx.Node], bool] = is_backward) -> None:
    copies: dict[tuple[fx.Node, int], fx.Node] = {}
    order = {node: position for position, node in enumerate(graph.nodes)}

    def again(value: fx.Node, reader: fx.Node) -> fx.Node:
        segment = reader.meta["segment"]
        needed, stack = set(), [value]
        while stack:
            node = stack.pop()
            if node not in needed and (node, segment) not in copies and ir.base_of(node) in chosen:
                needed.add(node)
                stack += node.all_input_nodes
        # Recomputing any earlier than the gradient arrives would save nothing.
        grads = [
            base
            for base in map(ir.base_of, reader.all_input_nodes)
            if base.meta["phase"] in BACKWARD and "device" in base.meta
        ]
        for node in sorted(needed, key=order.__getitem__):
            copy = ir.clone_node(
                node, lambda each: copies.get((each, segment), each), phase="input_grad", segment=segment
            )
            copy.meta.update(after=grads, is_recomputed=True)
            if node.target is operator.getitem and "device" in node.meta:
                copy.meta["device"] = ir.operand(copy).meta["device"]
            elif "device" in node.meta and ir.runs_per_microbatch(node) == ir.runs_per_microbatch(reader):
                copy.meta["device"] = reader.meta["device"]
            copies[node, segment] = copy
        return copies[value, segment]

    reroute(graph, chosen, again, applies)


def share_draws(graph: fx.Graph, place_of: Callable[[fx.Node], object]) -> bool:
    """A seed gives the same numbers only on one device and for the same rows. Returns whether it changed the graph.

    Where a random op's recomputation has another place than the op, its readers get the op's own result.
    """
    apart = {node: first for node, first in ir.repeated_draws(graph).items() if place_of(node) != place_of(first)}
    for node, first in apart.items():
        parts = {user.args[1]: user for user in first.users if user.target is operator.getitem}
        for part in [user for user in node.users if user.target is operator.getitem]:
            if part.args[1] not in parts:
                own = {key: part.meta[key] for key in ("val", "layout", "size", "work") if key in part.meta}
                where = {"device": first.meta["device"]} if "device" in first.meta else {}
                with graph.inserting_after(first):
                    picked = ir.add_node(graph, operator.getitem, (first, part.args[1]), first, **own, **where)
                parts[part.args[1]] = picked
            part.replace_all_uses_with(parts[part.args[1]])
        node.replace_all_uses_with(first)
    if apart:
        ir.remove_unused(graph)
    return bool(apart)


def repeat_for_each_microbatch(graph: fx.Graph, candidates: Collection[fx.Node]) -> None:
    """Give each micro-batch its own of those whole values that only micro-batches read, so that none is kept."""
    repeatable: set[fx.Node] = set()

    def takes_one_each(user: fx.Node) -> bool:
        return user in repeatable or (ir.runs_per_microbatch(user) and user.target is not ir.cut)

    for node in reversed(graph.nodes):
        is_whole = node.op == "call_function" and not ir.runs_per_microbatch(node)
        if is_whole and node in candidates and all(map(takes_one_each, node.users)):
            repeatable.add(node)
    for node in ir.values(graph):
        if node in repeatable and (not ir.is_inlined(node) or any(map(ir.runs_per_microbatch, node.all_input_nodes))):
            node.meta["layout"] = ir.OPAQUE
