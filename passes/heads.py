"""Parts attention by heads, so that everything else can be cut along the tokens (Ulysses)."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from fxplace.core import ir
from fxplace.core.ops import traits
from fxplace.core.ops.traits import Trait
from fxplace.core.sizes import memory_order, shape_of
from fxplace.passes.support.context import Context
from fxplace.passes.support.split_rules import rule_for, tensor_arguments

aten = torch.ops.aten
_BY_QUERY_HEADS = ("query", "out", "logsumexp", "grad_out", "grad_out_")
MASKS = ("attn_mask", "attn_bias")


class _Group(NamedTuple):
    queries: range
    keys: range


_Parts = dict[tuple[fx.Node, tuple[range, ...]], list[fx.Node]]
"""For a value and the heads of each group, each group's own. Backward finds those of its forward here."""


def is_fused_attention(node: fx.Node) -> bool:
    return traits.has(node.target, Trait.ATTENTION) and rule_for(node) is not None


def split_heads(graph: fx.Graph, context: Context) -> None:
    """If the strategy has `head_groups`, run each attention once for each group of heads, with that `part`.

    A group's inputs are then joined on one replica, and its results are cut again. Those copies are an all-to-all.
    """
    if not context.strategy.head_groups:
        return
    parts: _Parts = {}
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if node.target is aten.cat.default:
                _drop_empty_cache(node, context)
            elif is_fused_attention(node) and _can_be_parted(node):
                _part(node, parts, context)
    ir.remove_unused(graph)


def _drop_empty_cache(node: fx.Node, context: Context) -> None:
    """transformers appends the keys and values to an empty cache, along the tokens."""
    filled = [each for each in tensor_arguments(node) if 0 not in shape_of(each.meta["val"])]
    if len(filled) == 1 and filled[0].meta["val"].dtype == node.meta["val"].dtype:
        node.replace_all_uses_with(_concatenated(filled, node, context))


def _can_be_parted(node: fx.Node) -> bool:
    """Dropout's backward replays a seed for all heads at once."""
    arguments = ir.arguments(node)
    shapes = [shape_of(arguments[name].meta["val"]) for name in ("query", "key", "value")]
    has_heads = all(len(shape) == 4 and type(shape[1]) is int for shape in shapes) and shapes[1][1] == shapes[2][1]
    learns_bias = arguments.get("grad_input_mask", [False] * 4)[3]
    return has_heads and not arguments.get("dropout_p") and not learns_bias


def _groups(queries: int, keys: int, count: int) -> list[_Group]:
    """Whole key heads where there are enough. Else several groups share one."""
    ratio = queries // keys
    return [
        _Group(
            range(own.start * ratio + some.start, (own.start + own.size - 1) * ratio + some.start + some.size),
            range(own.start, own.start + own.size),
        )
        for own in ir.micro_rows(keys, min(keys, count))
        for some in ir.micro_rows(ratio, min(ratio, max(1, count // keys)))
    ]


def _part(node: fx.Node, parts: _Parts, context: Context) -> None:
    arguments = ir.arguments(node)
    queries, keys = (arguments[name].meta["val"].shape[1] for name in ("query", "key"))
    groups = _groups(queries, keys, context.strategy.head_groups)
    by_query, by_key = tuple(group.queries for group in groups), tuple(group.keys for group in groups)

    def own(name: str, value: Any, number: int) -> Any:
        if not isinstance(value, fx.Node):
            return value
        dealt = by_key if name in ("key", "value") else by_query
        heads = dealt[number]
        if name in MASKS:
            has_heads = value.meta["val"].dim() > 2 and shape_of(value.meta["val"])[-3] != 1
            return context.call(node, aten.slice.Tensor, value, -3, heads.start, heads.stop) if has_heads else value
        if name not in ("key", "value", *_BY_QUERY_HEADS):
            return parts[value, dealt][number] if (value, dealt) in parts else value
        made = parts.setdefault((value, dealt), [])
        if len(made) == number:
            picked = context.call(node, aten.slice.Tensor, value, 1, heads.start, heads.stop)
            made.append(context.call(node, aten.clone.default, picked))
        return made[number]

    calls = []
    for number in range(len(groups)):
        given = {name: own(name, value, number) for name, value in arguments.items()}
        calls.append(
            context.call(
                node,
                node.target,
                *list(given.values())[: len(node.args)],
                **{name: given[name] for name in node.kwargs},
            )
        )
        calls[-1].meta["part"] = number
    is_backward = traits.has(node.target, Trait.BACKWARD)
    for user in list(node.users):
        position: Any = user.args[1]
        results = [context.call(user, operator.getitem, call, position) for call in calls]
        if is_backward and position:  # The groups that share a key head each have a term of its gradient.
            sums: dict[range, fx.Node] = {}
            for group, term in zip(groups, results, strict=True):
                sums[group.keys] = (
                    context.call(user, aten.add.Tensor, sums[group.keys], term) if group.keys in sums else term
                )
            whole = _concatenated(list(sums.values()), user, context)
        else:
            whole = _concatenated(results, user, context) if position < 2 else results[0]
        if not is_backward:
            parts[whole, by_query] = results
        user.replace_all_uses_with(whole)


def _concatenated(pieces: list[fx.Node], like: fx.Node, context: Context) -> fx.Node:
    """Along the heads, in the memory order of `like`, on which the views that follow rely."""
    order = memory_order(like.meta["val"])
    permuted = [context.call(like, aten.permute.default, each, order) for each in pieces]
    if len(pieces) == 1:
        whole = context.call(like, aten.clone.default, permuted[0], memory_format=torch.contiguous_format)
    else:
        whole = context.call(like, aten.cat.default, permuted, order.index(1))
    return context.call(like, aten.permute.default, whole, [order.index(dim) for dim in range(len(order))])
