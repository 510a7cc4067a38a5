"""Spares the host its page faults, which can take a third of a step with large tensors.

An accelerator's allocator keeps what is freed. The host's gives large blocks back to the system, and faults every page
of the next one in again. So an op writes over an input that nothing else reads.
"""

from typing import Any

import torch
from torch import fx

from fxplace.core import ir, torch_compat
from fxplace.core.sizes import is_contiguous, shape_of

aten = torch.ops.aten
IN_PLACE = {
    aten.add.Tensor: aten.add_.Tensor,
    aten.sub.Tensor: aten.sub_.Tensor,
    aten.mul.Tensor: aten.mul_.Tensor,
    aten.div.Tensor: aten.div_.Tensor,
    aten.relu.default: aten.relu_.default,
    aten.tanh.default: aten.tanh_.default,
    aten.sigmoid.default: aten.sigmoid_.default,
}
"""These write over their first argument."""
OVER_FIRST = {
    aten.gelu_backward.default: aten.gelu_backward.grad_input,
    aten.silu_backward.default: aten.silu_backward.grad_input,
    aten.tanh_backward.default: aten.tanh_backward.grad_input,
    aten.sigmoid_backward.default: aten.sigmoid_backward.grad_input,
    aten.threshold_backward.default: aten.threshold_backward.grad_input,
    aten._log_softmax.default: aten._log_softmax.out,
    aten._log_softmax_backward_data.default: aten._log_softmax_backward_data.out,
}
"""These may be given their first argument as `out`: they read each element before they write it."""


def out_name(op: Any) -> str:
    return str(torch_compat.schema_of(op).arguments[-1].name)


def may_overwrite_first(node: fx.Node) -> bool:
    """Whether the first argument is made in this task for this op alone, and lies as the result would."""
    first = node.args[0]
    # In half precision, `mul_.Scalar` rounds its number first, which the plain op does not.
    is_plain = node.meta["val"].dtype in (torch.float32, torch.float64) and is_contiguous(node.meta["val"])
    if (
        not isinstance(first, fx.Node)
        or "formula" in first.meta
        or not is_plain
        or _form(first) != _form(node)
        or first in node.args[1:]
    ):
        return False
    while len(first.users) == 1 and ir.is_aten(first) and ir.is_view(first):
        first = ir.operand(first)
    return len(first.users) == 1 and _has_own_storage(first)


def _has_own_storage(node: fx.Node) -> bool:
    """The `unsafe` ops return views without saying so, and a custom op may return a tensor that it keeps."""
    is_ours = getattr(node.target, "namespace", "") == "mkldnn"
    return is_ours or (ir.is_aten(node) and not ir.shares_storage(node))


def _form(node: fx.Node) -> object:
    value = node.meta["val"]
    return shape_of(value), value.dtype, is_contiguous(value), value.is_conj(), value.is_neg(), node.meta.get("layout")
