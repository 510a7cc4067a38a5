"""Puts the captured graph into the plain form that the other passes expect."""

import functools
import operator
from typing import Any

import torch
from torch import fx

from fxplace.core import ir, torch_compat
from fxplace.core.ops import traits
from fxplace.core.ops.traits import Trait
from fxplace.core.sizes import depends_on_data, expression, is_contiguous, memory_order, shape_of, strides_of
from fxplace.passes.support.context import Context

aten = torch.ops.aten
_FILLS = {"ones_like": 1, "new_ones": 1, "ones": 1, "zeros_like": 0, "new_zeros": 0, "zeros": 0, "zero": 0}
_GIVEN_FILLS = ("full_like", "new_full")
_EMPTY = ("empty_like", "new_empty", "new_empty_strided")


def simplify(graph: fx.Graph, context: Context) -> None:
    """Turn tensors made in another's image into constants, take `_foreach` ops apart, and drop idle views.

    Afterwards no node reads another for its shape alone, so backward's seed does not wait for the loss.
    """
    for node in list(graph.nodes):
        if not isinstance(node.target, torch_compat.OpOverload):
            continue
        if node.target is aten._unsafe_view.default:
            node.target = aten.view.default
        if ir.is_data_dependent(node):
            continue
        with graph.inserting_before(node):
            name = ir.op_name(node)
            if name in _FILLS or name in _GIVEN_FILLS or name in _EMPTY:
                node.replace_all_uses_with(_constant(node, context))
            elif traits.has(node.target, Trait.FOREACH):
                _take_apart(node, context)
            elif name in _WITHOUT_SAVED_STATE:
                _WITHOUT_SAVED_STATE[name](node, context)
            elif name == "slice_backward" and shape_of(ir.operand(node).meta["val"]) == shape_of(node.meta["val"]):
                # Of a slice that takes everything, which torch skips only where it knows the size.
                whole = ir.operand(node)
                if not is_contiguous(whole.meta["val"]):
                    whole = context.call(node, aten.clone.default, whole, memory_format=torch.contiguous_format)
                node.replace_all_uses_with(whole)
            elif ir.is_view(node):
                _drop_if_idle(node)
    ir.remove_unused(graph)


def _constant(node: fx.Node, context: Context) -> fx.Node:
    value, name = node.meta["val"], ir.op_name(node)
    order = list(range(value.dim())) if is_contiguous(value) else memory_order(value)
    shape = [value.shape[dim] for dim in order]
    if name in _EMPTY:
        made = context.call(node, aten.empty.memory_format, shape, dtype=value.dtype, device=value.device)
    else:
        fill = _FILLS[name] if name in _FILLS else ir.arguments(node)["fill_value"]
        made = context.call(node, aten.full.default, shape, fill, dtype=value.dtype, device=value.device)
    if is_contiguous(value):
        return made
    return context.call(node, aten.permute.default, made, [order.index(dim) for dim in range(value.dim())])


def _log_sigmoid_backward(node: fx.Node, context: Context) -> None:
    grad, value, _ = node.args
    slope = context.call(node, aten.sigmoid.default, context.call(node, aten.neg.default, value))
    node.replace_all_uses_with(context.call(node, aten.mul.Tensor, grad, slope))


def _batch_norm_backward(node: fx.Node, context: Context) -> None:
    """In evaluation mode the running statistics are all that it needs."""
    arguments = ir.arguments(node)
    if not arguments["train"] and arguments["save_mean"] is not None:
        saved = arguments["save_mean"].meta["val"]
        nothing = context.call(node, aten.empty.memory_format, [0], dtype=saved.dtype, device=saved.device)
        node.args = tuple((arguments | {"save_mean": nothing, "save_invstd": nothing}).values())


def _cudnn_batch_norm_backward(node: fx.Node, context: Context) -> None:
    """AOTAutograd makes the forward native, so the reserve that cuDNN's backward needs was never filled."""
    value, grad, *statistics, epsilon, _ = node.args
    node.target = aten.native_batch_norm_backward.default
    node.args = (grad, value, *statistics, True, epsilon, [True, True, True])


_WITHOUT_SAVED_STATE = {
    "log_sigmoid_backward": _log_sigmoid_backward,
    "native_batch_norm_backward": _batch_norm_backward,
    "cudnn_batch_norm_backward": _cudnn_batch_norm_backward,
}
"""Backward ops that read scratch data of their forward, which differs by device and has no rows to split."""


def _drop_if_idle(view: fx.Node) -> None:
    """Replace a view with the earliest of its ancestors that shows the same elements in the same way."""
    value, ancestor = view.meta["val"], view
    same = None
    while (
        isinstance(value, torch.Tensor) and ir.is_view(ancestor) and ir.op_name(ancestor) not in ("_conj", "_neg_view")
    ):
        ancestor = ir.operand(ancestor)
        if _geometry(ancestor.meta["val"]) == _geometry(value) and not ir.is_data_dependent(ancestor):
            same = ancestor
    if same is not None:
        view.replace_all_uses_with(same)


def _geometry(value: object) -> object:
    if not isinstance(value, torch.Tensor) or any(map(depends_on_data, value.shape)):
        return None
    return shape_of(value), strides_of(value), expression(value.storage_offset()), value.dtype


def _take_apart(node: fx.Node, context: Context) -> None:
    """A `_foreach` op would drag the tensors of every device to one."""
    name = ir.op_name(node).removeprefix("_foreach_")
    packet = getattr(aten, "linalg_vector_norm" if name == "norm" else name, None)
    for user in list(node.users):
        if packet is None or user.target is not operator.getitem:
            continue
        position: Any = user.args[1]
        args = [arg[position] if isinstance(arg, list) else arg for arg in node.args]
        single = _call_fitting_overload(functools.partial(context.call, user), packet, args, node.kwargs)
        if single is not None and _geometry(single.meta["val"]) == _geometry(user.meta["val"]):
            single.meta["module"] = (
                ir.operand(single).meta["module"] if single.meta["phase"] == "update" else single.meta["module"]
            )
            user.replace_all_uses_with(single)


def _call_fitting_overload(
    call: "functools.partial[fx.Node]", packet: object, args: list[object], kwargs: object
) -> fx.Node | None:
    fake_args, fake_kwargs = fx.node.map_arg((args, kwargs), lambda value: value.meta["val"])  # type: ignore[type-var]
    overload = torch_compat.resolve_overload(packet, fake_args, fake_kwargs)
    return None if overload is None else call(overload, *args, **kwargs)  # type: ignore[arg-type]
