"""Traces the backward of a loss that the step returns, which its caller is yet to ask for."""

from collections.abc import Callable

import torch
from torch import Tensor, fx

from fxplace.capture.tracing.trace_log import TraceLog
from fxplace.core import ir
from fxplace.core.script import HeldLoss
from fxplace.errors import CaptureError


class ReturnedLoss:
    def __init__(self, log: TraceLog, loss: Tensor, backward: Callable[[Tensor], None]) -> None:
        """Runs its backward, and leaves each `.grad` as it was."""
        self._grads: dict[int, int] = {}
        self._number, self._source = len(log.numbers), log.line
        scale = log.number_input(None, loss.dtype)
        leaves = {slot: each.fake for slot, each in enumerate(log.fakes.all)}
        before = [leaf.grad for leaf in leaves.values()]
        for leaf in leaves.values():
            leaf.grad = None
        backward(scale.reshape(loss.shape))
        for (slot, leaf), old in zip(leaves.items(), before, strict=True):
            if leaf.grad is not None:
                self._grads[slot] = log.store(leaf.grad, slot)
            leaf.grad = old

    def describe(self, graph: fx.Graph, key: int, others: frozenset[int], runs_python: bool) -> HeldLoss:
        """`runs_python` tells of hooks and custom functions in backward, which may do anything with a gradient."""
        scaled = {
            node for node in graph.find_nodes(op="placeholder") if node.meta["read"][:2] == ("number", self._number)
        }
        for node in ir.values(graph):
            if not scaled.isdisjoint(node.all_input_nodes):
                scaled.add(node)
                if node.target is ir.store and node.args[1] not in self._grads.values():
                    raise CaptureError(
                        f"{ir.operand(node).meta['source']}: the backward of the returned loss keeps or shows a "
                        "gradient, whose scale is not yet known. Call `backward()` inside the step."
                    )
        may_underflow = any(each.dtype is torch.float16 for node in scaled for each in ir.tensors_of(node))
        return HeldLoss(key, self._grads, others, not (runs_python or may_underflow), self._source)
