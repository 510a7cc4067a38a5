"""Rewrites means over the batch as sums, which micro-batches can add up."""

import math
import operator

import torch
from torch import fx

from fxplace.core import ir, torch_compat
from fxplace.core.sizes import shape_of
from fxplace.passes.support.context import Context

aten = torch.ops.aten
NONE, MEAN, SUM = 0, 1, 2
ELEMENTWISE_LOSSES = (
    "mse_loss",
    "smooth_l1_loss",
    "huber_loss",
    "soft_margin_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)


def expose_sums(graph: fx.Graph, context: Context) -> None:
    """Turn each mean into a sum and a division by the whole batch's count.

    The count of a class loss comes from the labels alone, so backward need not wait for every forward.
    """
    for node in list(graph.nodes):
        if not isinstance(node.target, torch_compat.OpOverload) or any(
            map(ir.is_data_dependent, (node, *node.all_input_nodes))
        ):
            continue
        name = ir.op_name(node)
        with graph.inserting_before(node):
            if name == "mean" and 0 not in shape_of(node.meta["val"]):
                _rewrite_mean(node, context)
            elif name in ("nll_loss_forward", "nll_loss2d_forward"):
                _rewrite_class_loss(node, context)
            elif name in ELEMENTWISE_LOSSES and ir.arguments(node)["reduction"] != NONE:
                _rewrite_loss(node, context)
            elif name.removesuffix("_backward") in ELEMENTWISE_LOSSES and ir.arguments(node)["reduction"] == MEAN:
                _rewrite_loss_backward(node, context)
    ir.remove_unused(graph)


def _sum(node: fx.Node, context: Context, value: fx.Node, dims: object = None, keepdim: bool = False) -> fx.Node:
    """A sum in at least single precision: half precision could overflow before the division."""
    dtype = torch.promote_types(ir.tensors_of(node)[0].dtype, torch.float32)
    return context.call(node, aten.sum.dim_IntList, value, dims, keepdim, dtype=dtype)


def _as_result(node: fx.Node, context: Context, value: fx.Node) -> fx.Node:
    dtype = ir.tensors_of(node)[0].dtype
    return value if value.meta["val"].dtype == dtype else context.call(node, aten._to_copy.default, value, dtype=dtype)


def _with(node: fx.Node, context: Context, **changes: object) -> fx.Node:
    return context.call(node, node.target, *(ir.arguments(node) | changes).values())


def _rewrite_mean(node: fx.Node, context: Context) -> None:
    arguments, value = ir.arguments(node), ir.operand(node)
    total = _sum(node, context, value, arguments.get("dim"), bool(arguments.get("keepdim")))
    shape = value.meta["val"].shape
    count = math.prod(shape[dim] for dim in arguments.get("dim") or range(len(shape))) if shape else 1
    node.replace_all_uses_with(_as_result(node, context, context.call(node, aten.div.Scalar, total, count)))


def _rewrite_loss(node: fx.Node, context: Context) -> None:
    losses = _with(node, context, reduction=NONE)
    total = _sum(node, context, losses)
    if ir.arguments(node)["reduction"] == MEAN:
        total = context.call(node, aten.div.Scalar, total, losses.meta["val"].numel())
    node.replace_all_uses_with(_as_result(node, context, total))


def _rewrite_loss_backward(node: fx.Node, context: Context) -> None:
    arguments = ir.arguments(node)
    grad = context.call(node, aten.div.Scalar, arguments["grad_output"], node.meta["val"].numel())
    node.replace_all_uses_with(_with(node, context, grad_output=grad, reduction=SUM))


def _rewrite_class_loss(node: fx.Node, context: Context) -> None:
    arguments = ir.arguments(node)
    labels, weight, reduction = arguments["target"], arguments["weight"], arguments["reduction"]
    if not labels.meta["val"].dim():
        return
    loss = context.call(node, operator.getitem, _with(node, context, reduction=NONE), 0)
    if reduction != NONE:
        loss = _sum(node, context, loss)
    if reduction == MEAN:
        counted = context.call(node, aten.ne.Scalar, labels, arguments["ignore_index"])
        if weight is not None:
            classes = context.call(
                node, aten.mul.Tensor, context.call(node, aten._to_copy.default, labels, dtype=torch.int64), counted
            )
            counted = context.call(
                node, aten.mul.Tensor, context.call(node, aten.index.Tensor, weight, [classes]), counted
            )
        divisor = _sum(node, context, counted)
        loss = context.call(node, aten.div.Tensor, loss, divisor)
    else:  # Backward takes a total weight that it never reads.
        example = node.meta["val"][1]
        divisor = context.call(node, aten.full.default, [], 1, dtype=example.dtype, device=example.device)
    results = [_as_result(node, context, value) for value in (loss, divisor)]
    for user in list(node.users):
        user.replace_all_uses_with(results[user.args[1]])  # type: ignore[index]
