"""Batches a task's many small ops on weights into `_foreach` calls, each of which launches one kernel.

The passes take such calls apart, so that each weight's work can go to its own device.
"""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from fxplace.codegen.specialize import Specialization
from fxplace.core import ir

aten = torch.ops.aten
_FOREACH: dict[Any, Any] = {
    aten.linalg_vector_norm.default: aten._foreach_norm.Scalar,
    aten.mul.Tensor: aten._foreach_mul.Tensor,
    aten.add_.Tensor: aten._foreach_add.List,
}
_BATCH_BYTES = 2**25
"""A batch holds its inputs and its results at once, which the plan's count of bytes leaves to the headroom."""


def batch_small_ops(task: Specialization) -> None:
    """Each op waits in its batch until one of the batch's results is read, or the batch is full."""
    batches: dict[Hashable, list[fx.Node]] = {}
    waiting: dict[fx.Node, Hashable] = {}

    def flush(key: Hashable, reader: fx.Node) -> None:
        members = batches.pop(key)
        for member in members:
            del waiting[member]
        if len(members) > 1:
            with task.graph.inserting_before(reader):
                _merge(task, members)

    for node in list(task.graph.nodes):
        for source in node.all_input_nodes:
            if source in waiting:
                flush(waiting[source], node)
        if (key := _batch_key(node)) is not None:
            if sum(ir.operand(each).meta["bytes"] for each in batches.get(key, ())) > _BATCH_BYTES:
                flush(key, node)
            batches.setdefault(key, []).append(node)
            waiting[node] = key


def _batch_key(node: fx.Node) -> Hashable | None:
    """Equal for the ops that one call can do."""
    if node.target not in _FOREACH or node.kwargs or node.meta["is_data_dependent"]:
        return None
    arguments: Any = node.args
    first, *rest = arguments
    if not isinstance(first, fx.Node) or first.meta["bytes"] > _BATCH_BYTES or "formula" in first.meta:
        return None
    dtype = first.meta["val"].dtype
    if node.target is aten.add_.Tensor:  # Only running sums are added to in place.
        return (node.target, dtype) if rest[0].meta["val"].dtype == dtype else None
    if node.meta["phase"] != "update" or len(rest) > 1:
        return None
    is_scaling = bool(rest) and isinstance(rest[0], fx.Node) and getattr(rest[0].meta["val"], "ndim", None) == 0
    return (node.target, dtype, *rest) if is_scaling or node.target is not aten.mul.Tensor else None


def _merge(task: Specialization, members: list[fx.Node]) -> None:
    first = members[0]
    rest = [[member.args[1] for member in members]] if first.target is aten.add_.Tensor else first.args[1:]
    merged = task.call(first, _FOREACH[first.target], [member.args[0] for member in members], *rest)
    merged.meta["val"] = [member.meta["val"] for member in members]
    for position, member in enumerate(members):
        task.replace(member, task.call(member, operator.getitem, merged, position))
