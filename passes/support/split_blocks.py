"""Follows the batch through ops that join or part tensors along it, as `cat([chosen, rejected])` and `chunk` do.

A dimension that holds the batch several times over is a `Split` with that `outer`. Each time is a block, of which a
micro-batch has its own rows. So these ops can run on a micro-batch if they move whole blocks.
"""

from typing import Any

from torch import Tensor, fx

from fxplace.core import ir
from fxplace.core.ir import Split
from fxplace.core.sizes import Dim, exact_quotient, expression, shape_of
from fxplace.passes.support.split_rules import rule_for, tensor_arguments

_MOVE_BLOCKS = ("cat", "slice", "slice_backward", "slice_scatter", "split", "split_with_sizes")
POSITIONS = ("start", "end", "split_size", "split_sizes")
"""The arguments that count along the dimension, and so shrink with the micro-batch."""


def follow_blocks(node: fx.Node, split: Split, position: int) -> tuple[list[Split], list[Split]] | None:
    """The layouts of the arguments and of the results, given `split` on the argument at `position`."""
    if ir.op_name(node) not in _MOVE_BLOCKS or rule_for(node) is None:
        return None
    arguments, inputs = ir.arguments(node), [each.meta["val"] for each in tensor_arguments(node)]
    rank = inputs[position].dim()
    if (
        arguments["dim"] % rank != split.dim
        or arguments.get("step", 1) != 1
        or any(each.dim() != rank for each in inputs)
    ):
        return None
    block = exact_quotient(shape_of(inputs[position])[split.dim], split.outer)

    def blocks_in(size: Dim) -> Any:
        count = block and exact_quotient(size, block)
        return count if type(count) is int else None

    def layouts(tensors: list[Tensor]) -> list[Split]:
        return [Split(split.dim, blocks_in(shape_of(each)[split.dim])) for each in tensors]

    found = layouts(inputs), layouts(list(ir.tensors_of(node)))
    starts_at_block = blocks_in(0 if arguments.get("start") is None else expression(arguments["start"])) is not None
    return found if starts_at_block and all(each.outer for side in found for each in side) else None
