"""Which ops a CUDA graph can hold. A replay launches their kernels again, and repeats nothing that the host did."""

import torch
from torch import fx

from fxplace.core import ir, torch_compat
from fxplace.core.ops import traits
from fxplace.core.ops.traits import Trait

_INDEXING = (torch.ops.aten.index.Tensor, torch.ops.aten.index_put.default)


def obstacle_to_capture(node: fx.Node) -> str | None:
    op = node.target
    if not isinstance(op, torch_compat.OpOverload) or op.is_view:
        return None
    if op.namespace != "aten":
        return f"`{ir.op_name(node)}` runs Python, which a replay would skip"
    indices = [each for each in node.args[1] if each is not None] if op in _INDEXING else []  # type: ignore[union-attr]
    has_mask = any(each.meta["val"].dtype in (torch.bool, torch.uint8) for each in indices)  # type: ignore[union-attr]
    takes_number = op.overloadpacket in (torch.ops.aten.masked_fill, torch.ops.aten.index_fill) and isinstance(
        node.args[-1], fx.Node
    )
    if (
        has_mask
        or takes_number
        or traits.has(op, Trait.READS_ON_HOST)
        or any(map(ir.is_data_dependent, (node, *node.all_input_nodes)))
    ):
        return f"`{ir.op_name(node)}` reads a value on the host"
    return None
