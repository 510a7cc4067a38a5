"""All rewriting of a task that is particular to CPUs. Each op stays equal to eager's up to rounding."""

from typing import Any

import torch
from torch import fx

from fxplace.codegen.host import buffers, matmul
from fxplace.codegen.specialize import Specialization
from fxplace.core import ir, torch_compat
from fxplace.core.sizes import is_contiguous, is_dense, shape_of, strides_of

aten = torch.ops.aten


def tune_for_host(task: Specialization, has_compiler: bool) -> None:
    """A compiler plans its own buffers, so only the choice of matmul applies to it."""
    for node in list(task.graph.nodes):
        if node.op != "call_function" or "formula" in node.meta or node.meta["is_data_dependent"]:
            continue
        with task.graph.inserting_before(node):
            tuned = _with_onednn(task, node) or (None if has_compiler else _with_fewer_page_faults(task, node))
        if tuned is not None:
            task.replace(node, tuned)


def _with_onednn(task: Specialization, node: fx.Node) -> fx.Node | None:
    if node.target not in (aten.mm.default, aten.addmm.default, aten.addmm_.default) or node.kwargs:
        return None
    operands: Any = node.args
    *added, left, right = operands
    values, variant = [each.meta["val"] for each in operands], task.variant
    if any(value.dtype is not torch.float32 or 0 in strides_of(value) for value in values):
        return None
    (rows, depth), (_, columns) = map(task.typical_shape, (left, right))
    if node.target is aten.addmm.default and (
        shape_of(values[0]) != shape_of(values[-1])[1:] or not is_contiguous(values[0])
    ):
        return None
    is_left_transposed = not is_contiguous(values[-2])
    if not (is_dense(values[-1]) and matmul.prefers_onednn(rows, depth, columns, is_left_transposed, variant.threads)):
        return None
    linear, weight = torch_compat.onednn_linear(), task.call(right, aten.t.default, right)
    if node.target is aten.addmm_.default:
        return task.call(node, linear.binary, left, added[0], weight, None, "add")
    return task.call(node, linear.default, left, weight, added[0] if added else None, "none", [], "")


def _with_fewer_page_faults(task: Specialization, node: fx.Node) -> fx.Node | None:
    op = node.target
    if op in buffers.IN_PLACE and buffers.may_overwrite_first(node):
        return task.call(node, buffers.IN_PLACE[op], *node.args, **node.kwargs)
    if op in buffers.OVER_FIRST and buffers.may_overwrite_first(node):
        with_out = buffers.OVER_FIRST[op]
        return task.call(node, with_out, *node.args, **node.kwargs, **{buffers.out_name(with_out): ir.operand(node)})
    return None
