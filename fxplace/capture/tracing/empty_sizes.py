"""Lets a plan serve a call in which a size is 0, as when an expert gets no rows.

torch traces with every size taken to be at least 1, and so leaves out its short cuts for empty tensors. Most ops need
none. The sizes that reach any other op must stay positive.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fxplace.core import ir
from fxplace.core.ops import traits
from fxplace.core.ops.traits import Trait
from fxplace.core.sizes import Dim, evaluator, expression, shape_of

aten = torch.ops.aten


class EmptySizes(NamedTuple):
    sizes: tuple[Dim, ...]
    positive: tuple[Dim, ...]
    slices: tuple[tuple[Dim, ...], ...]
    """The size, start, end, step and traced length of each. The trace may have dropped a clamp."""

    @classmethod
    def of(cls, graph: fx.Graph) -> "EmptySizes | None":
        """None if no size may be 0."""
        sizes: dict[Dim, None] = {}
        positive: dict[Dim, None] = {}
        slices: dict[tuple[Dim, ...], None] = {}
        for node in ir.values(graph):
            if ir.is_data_dependent(node):
                return None
            sizes |= dict.fromkeys(_sizes_of(node))
            if not _takes_empty(node):
                positive |= {size: None for each in (node, *node.all_input_nodes) for size in _sizes_of(each)}
            elif node.target is aten.view.default and -1 in (asked := list(map(expression, node.args[1]))):  # type: ignore[arg-type]
                positive |= {size: None for size in asked if type(size) is not int}
            elif node.target is aten.slice.Tensor:
                _, dim, start, end, step = ir.arguments(node).values()
                size, length = ir.operand(node).meta["val"].shape[dim], node.meta["val"].shape[dim]
                bounds = (0 if start is None else start, size if end is None else end, step)
                slices[tuple(map(expression, (size, *bounds, length)))] = None
        return cls(tuple(sizes), tuple(positive), tuple(slices))

    def allows(self, symbols: tuple[Any, ...], values: Sequence[int]) -> bool:
        sizes, positive, *slices = (
            evaluator(each, symbols)(*values) for each in (self.sizes, self.positive, *self.slices)
        )
        are_as_traced = (len(range(size)[start:end:step]) == length for size, start, end, step, length in slices)
        return min(sizes, default=0) >= 0 and min(positive, default=1) > 0 and all(are_as_traced)


def _sizes_of(node: fx.Node) -> list[Dim]:
    return [size for tensor in ir.tensors_of(node) for size in shape_of(tensor) if type(size) is not int]


def _takes_empty(node: fx.Node) -> bool:
    if ir.is_aten(node):
        is_pointwise = torch.Tag.pointwise in node.target.tags  # type: ignore[union-attr]
        return is_pointwise or ir.is_view(node) or traits.has(node.target, Trait.TAKES_EMPTY)
    return node.op != "call_function" or node.target is operator.getitem or node.target in ir.OWN_OPS
