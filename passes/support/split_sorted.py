"""Follows the batch through a sort and back, as a mixture of experts sorts its tokens by expert.

Each micro-batch sorts its own rows. That is exact for as long as a sorted row depends on the row that it came from, and
not on its place. So the sort's indices may only move rows, and its counts may only delimit a grouped matmul's groups.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxplace.core import ir
from fxplace.core.ir import OPAQUE, PARTIAL, Layout, Order, Split
from fxplace.core.ops import counted_ops
from fxplace.core.sizes import Dim, exact_quotient, shape_of
from fxplace.passes.support.split_rules import tensor_arguments

aten = torch.ops.aten
GROUPED_MATMULS = (counted_ops.grouped_mm, aten._grouped_mm.default)
Ways = tuple[list[Layout], list[Layout]]


def order_of(layout: Layout) -> Order | None:
    return layout.order if isinstance(layout, Split) else None


def has_indices(layout: Layout) -> bool:
    """Whether its values count rows within the micro-batch, so that no ordinary rule applies."""
    return (order := order_of(layout)) is not None and order.holds != "rows"


def follow_sort(node: fx.Node, offered: Callable[[fx.Node], Layout], batch: Dim) -> Ways | None:
    """The layouts of the arguments and of the results, if the node is one of the ops that a sort calls for."""
    if node.target in GROUPED_MATMULS:
        return _grouped_matmul(node, offered)
    if not ir.is_aten(node) or any(map(ir.is_data_dependent, (node, *node.all_input_nodes))):
        return None
    name, layouts = ir.op_name(node), [offered(value) for value in tensor_arguments(node)]
    if name == "cumsum" and layouts == [PARTIAL] and all(user.target in GROUPED_MATMULS for user in node.users):
        return [PARTIAL], [OPAQUE]
    first: Any = layouts[0] if len(layouts) == 1 else None
    if name == "sort" and isinstance(first, Split) and first.order is None and node.meta["val"][0].dim() == 1:
        return [first], [first._replace(order=Order(node.name, holds)) for holds in ("rows", "sources")]
    if name == "floor_divide" and has_indices(first) and first.order.holds == "sources":
        is_whole = type(divisor := node.args[1]) is int and divisor > 0
        return (
            ([first], [first._replace(order=first.order._replace(share=first.order.share * divisor))])
            if is_whole
            else None
        )
    return _move_rows(node, layouts, batch) if len(layouts) > 1 and has_indices(layouts[1]) else None


def _move_rows(node: fx.Node, layouts: list[Any], batch: Dim) -> Ways | None:
    """Reads or writes rows by a sort's indices."""
    arguments, (table, indices, *values) = ir.arguments(node), tensor_arguments(node)
    order, rows = layouts[1].order, shape_of(table.meta["val"])[:1]
    is_by_rows = arguments.get("indices") == [indices] or (arguments.get("index") is indices and arguments["dim"] == 0)
    if not is_by_rows or not rows or (rows[0] * order.share,) != shape_of(indices.meta["val"]):
        return None
    if exact_quotient(rows[0], layouts[1].outer * batch) is None:
        return None
    unsorted = Split(0, layouts[1].outer)
    in_order, name = unsorted._replace(order=Order(order.sort, "rows")), ir.op_name(node)
    if name in ("index", "index_select"):
        return [unsorted, layouts[1]], [in_order]
    adds = name == "index_add" or arguments.get("accumulate")
    if name in ("index_copy", "index_put", "index_add") and (adds or order.share == 1):
        is_row_by_row = shape_of(values[0].meta["val"])[:1] == shape_of(indices.meta["val"])
        if is_row_by_row and values[0].meta["val"].dim() == table.meta["val"].dim():
            return [unsorted, layouts[1], in_order], [unsorted]
    return None


def _grouped_matmul(node: fx.Node, offered: Callable[[fx.Node], Layout]) -> Ways | None:
    if len(arguments := tensor_arguments(node)) != 3:
        return None
    left, right, offsets = arguments
    split: Any = offered(left)
    order = order_of(split)
    if order is None or has_indices(split) or offered(offsets) is not OPAQUE or not _delimits(offsets, order):
        return None
    ranks = left.meta["val"].dim(), right.meta["val"].dim()
    if ranks == (2, 3) and split.dim == 0:
        return [split, None, OPAQUE], [split]
    return ([split, split._replace(dim=0), OPAQUE], [PARTIAL]) if ranks == (2, 2) and split.dim == 1 else None


def _delimits(offsets: fx.Node, order: Order) -> bool:
    """Whether each sorted row falls into the group of its own key, wherever it lies."""
    if ir.op_name(offsets) != "cumsum" or ir.op_name(counts := ir.operand(offsets)) != "histc":
        return False
    keys = ir.operand(counts)
    while ir.op_name(keys) == "_to_copy" and keys.meta["val"].itemsize >= 4:
        keys = ir.operand(keys)
    if keys.target is not operator.getitem or keys.args[1] != 0 or (sort := ir.operand(keys)).name != order.sort:
        return False
    # A key below the histogram would go uncounted, and push every later row out of its group.
    return not ir.arguments(sort)["descending"] and ir.arguments(counts)["min"] <= 0 and _is_index(ir.operand(sort))


def _is_index(node: fx.Node) -> bool:
    """Whether it is sure to hold no negative number."""
    while ir.op_name(node) in ("view", "clone", "slice", "gather", "squeeze", "unsqueeze", "t", "transpose"):
        node = ir.operand(node)
    if node.target is operator.getitem:
        return ir.op_name(ir.operand(node)) in ("topk", "sort", "max") and bool(node.args[1] == 1)
    return ir.op_name(node) == "argmax"
