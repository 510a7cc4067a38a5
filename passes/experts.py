"""Puts a mixture's experts into a form that the batch can be followed through."""

import itertools
import operator
from collections.abc import Sequence

import torch
from torch import fx

from fxplace.core import ir
from fxplace.core.ops import traits
from fxplace.core.ops.traits import Trait
from fxplace.core.sizes import expression, shape_of, strides_of
from fxplace.passes.support import split_rules
from fxplace.passes.support.context import Context
from fxplace.passes.support.split_rules import tensor_arguments
from fxplace.passes.support.split_sorted import GROUPED_MATMULS

aten = torch.ops.aten


def straighten_experts(graph: fx.Graph, context: Context) -> None:
    """In each module with a grouped matmul, undo the sort with its own indices, and merge loops over chunks of rows.

    transformers sums the experts' results in chunks. That bounds memory, as micro-batches do, and would join them.
    """
    modules = {node.meta["module"] for node in graph.nodes if node.target in GROUPED_MATMULS}
    merging = _Merging(context)
    for node in [node for node in ir.values(graph) if node.meta["module"] in modules and ir.is_aten(node)]:
        with graph.inserting_before(node):
            is_cat = node.target is aten.cat.default and ir.arguments(node)["dim"] == 0
            new = merging.whole(tensor_arguments(node)) if is_cat else _without_inverse(node, context)
        if new is not None and _form(new) == _form(node):
            node.replace_all_uses_with(new)
    ir.remove_unused(graph)


def _form(node: fx.Node) -> object:
    return shape_of(node.meta["val"]), strides_of(node.meta["val"]), node.meta["val"].dtype


def _without_inverse(node: fx.Node, context: Context) -> fx.Node | None:
    """To read rows by a permutation's inverse is to write them by the permutation, and the other way around."""
    if node.target not in (aten.index.Tensor, aten.index_put.default):
        return None
    arguments, rows = ir.arguments(node), node.meta["val"].shape
    order = _inverted_by(arguments["indices"][0]) if len(arguments["indices"]) == 1 else None
    if order is None or shape_of(arguments["self"].meta["val"])[:1] != shape_of(order.meta["val"]):
        return None
    if node.target is aten.index.Tensor:
        blank = context.call(
            node, aten.empty.memory_format, rows, dtype=node.meta["val"].dtype, device=node.meta["val"].device
        )
        return context.call(node, aten.index_copy.default, blank, 0, order, arguments["self"])
    is_backward = split_rules.is_zeros(arguments["self"]) and _form(arguments["values"]) == _form(node)
    return context.call(node, aten.index_select.default, arguments["values"], 0, order) if is_backward else None


def _inverted_by(node: fx.Node) -> fx.Node | None:
    """The indices of a sort, if the node is `argsort` of them, or `inverse[indices] = arange(n)`."""

    def sorted_by(value: fx.Node) -> fx.Node | None:
        is_order = value.target is operator.getitem and value.args[1] == 1 and value.meta["val"].dim() == 1
        return ir.operand(value) if is_order and ir.op_name(ir.operand(value)) == "sort" else None

    order = None
    if (sort := sorted_by(node)) and not ir.arguments(sort)["descending"]:
        order = ir.operand(sort)
    elif node.target is aten.index_put.default and len(tensor_arguments(node)) == 3:
        _, indices, values = tensor_arguments(node)
        size = shape_of(indices.meta["val"])
        if not ir.arguments(node)["accumulate"] and shape_of(node.meta["val"]) == size and len(size) == 1:
            order = indices if split_rules.counts_rows(values, size[0]) else None
    return order if order and sorted_by(order) and not ir.is_data_dependent(order) else None


class _Merging:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._made: dict[tuple[fx.Node, ...], fx.Node | None] = {}

    def whole(self, chunks: Sequence[fx.Node]) -> fx.Node | None:
        """What the chunks are, one after the other along the first dimension."""
        if (key := tuple(chunks)) not in self._made:
            is_alike = len({(each.target, each.meta["val"].dtype) for each in chunks}) == 1 < len(chunks)
            self._made[key] = (_source_of(chunks) or self._on_wholes(chunks)) if is_alike else None
        return self._made[key]

    def _on_wholes(self, chunks: Sequence[fx.Node]) -> fx.Node | None:
        """Not for a matmul, whose backward would keep the chunks alive."""
        first, rule = chunks[0], split_rules.rule_for(chunks[0])
        if (
            rule is None
            or ir.is_random(first)
            or traits.has(first.target, Trait.MATMUL)
            or len(ir.tensors_of(first)) > 1
        ):
            return None
        sizes = split_rules.size_arguments(first)
        if len({repr(_settings(chunk, sizes)) for chunk in chunks}) > 1:
            return None
        # A chunk of one row lets an op pass for another, as `squeeze` or a broadcast does.
        ways = {_dimensions(chunk) for chunk in chunks if shape_of(chunk.meta["val"])[:1] != (1,)}
        if len(ways) != 1 or (dims := ways.pop()) is None:
            return None
        wholes = [
            self.whole(own) if dim == 0 else own[0] if dim is None and len(set(own)) == 1 else None
            for dim, own in zip(dims, zip(*map(tensor_arguments, chunks), strict=True), strict=True)
        ]
        if None in wholes:
            return None
        remaining = iter(wholes)
        args, kwargs = fx.node.map_arg((first.args, first.kwargs), lambda _: next(remaining))
        shape = [sum(chunk.meta["val"].shape[0] for chunk in chunks), *first.meta["val"].shape[1:]]
        given = [shape if name in sizes else each for name, each in zip(ir.arguments(first), args, strict=False)]
        merged = self._context.call(first, first.target, *given, **kwargs)
        return merged if shape_of(merged.meta["val"]) == tuple(map(expression, shape)) else None


def _settings(node: fx.Node, sizes: Sequence[str]) -> list[object]:
    plain = fx.node.map_arg([each for name, each in ir.arguments(node).items() if name not in sizes], lambda _: None)
    return [*plain, shape_of(node.meta["val"])[1:]]


def _dimensions(node: fx.Node) -> tuple[split_rules.Axis, ...] | None:
    """Those of its arguments that go with its result's first."""
    rule = split_rules.rule_for(node)
    if rule is split_rules.reshape:
        return (0,) if shape_of(ir.operand(node).meta["val"])[:1] == shape_of(node.meta["val"])[:1] else None
    options = (option for option in (rule(node) if rule else ()) if not option.renumbers_rows)
    return next((tuple(option.inputs) for option in options if option.outputs[0] == 0), None)


def _source_of(chunks: Sequence[fx.Node]) -> fx.Node | None:
    """The tensor that they are all the pieces of, in order."""
    first = chunks[0]
    if first.target not in (operator.getitem, aten.slice.Tensor) or len(set(map(ir.operand, chunks))) > 1:
        return None
    source = ir.operand(first)
    if first.target is operator.getitem:
        is_split = ir.op_name(source) in ("split", "split_with_sizes") and ir.arguments(source)["dim"] == 0
        is_all = is_split and [each.args[1] for each in chunks] == list(range(len(source.meta["val"])))
        return ir.operand(source) if is_all else None
    *starts, end = itertools.accumulate((shape_of(each.meta["val"])[0] for each in chunks), initial=0)
    given = [(each["dim"], expression(each["start"] or 0), each["step"]) for each in map(ir.arguments, chunks)]
    return source if given == [(0, start, 1) for start in starts] and end == shape_of(source.meta["val"])[0] else None
