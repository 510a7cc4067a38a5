"""Traces the backward of a loss that the step returns, which its caller is yet to ask for."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, fx

from fxplace.capture.recorder import Recorder
from fxplace.core import ir
from fxplace.core.script import HeldLoss, LossScale

_CALL_IT_INSIDE = "Call `backward()` inside the step."


class ReturnedLoss:
    def __init__(self, recorder: Recorder, loss: Tensor, call_as_step: Callable[..., object]) -> None:
        """Runs its backward, and leaves each `.grad` as it was."""
        self._recorder = recorder
        self._loss = loss
        self._grads: dict[int, int] = {}
        fakes = recorder.fakes
        self._number = len(recorder.numbers)
        scale = recorder.number_input(LossScale(), loss.dtype)
        fakes.drop_hooks(only_old=True)  # The caller's `backward()` runs the real ones.
        before = [each.fake.grad for each in fakes.all if each.fake.is_leaf]
        leaves = {slot: each.fake for slot, each in enumerate(fakes.all) if each.fake.is_leaf}
        for leaf in leaves.values():
            leaf.grad = None
        count = len(fakes.all)
        call_as_step(lambda: loss.backward(scale.reshape(loss.shape)))
        if any(each.requires_grad for each in fakes.all[count:]):
            recorder.refuse(f"only the backward of the returned loss uses `{fakes.all[count].name}`", _CALL_IT_INSIDE)
        for (slot, leaf), old in zip(leaves.items(), before, strict=True):
            if leaf.grad is not None:
                self._grads[slot] = recorder.store(leaf.grad, slot)
            leaf.grad = old

    def describe(self, graph: fx.Graph, differentiable: Mapping[int, Tensor], runs_python: bool) -> HeldLoss:
        """`runs_python` tells of hooks and custom functions in backward, which may do anything with a gradient."""
        scaled = {
            node for node in graph.find_nodes(op="placeholder") if node.meta["read"][:2] == ("number", self._number)
        }
        for node in ir.values(graph):
            if not scaled.isdisjoint(node.all_input_nodes):
                scaled.add(node)
                if node.target is ir.store and node.args[1] not in self._grads.values():
                    what = "the backward of the returned loss keeps or shows a gradient, whose scale is not yet known"
                    self._recorder.refuse(what, _CALL_IT_INSIDE, node.meta["source"])
        may_underflow = any(each.dtype is torch.float16 for node in scaled for each in ir.tensors_of(node))
        keys = frozenset(key for key, value in differentiable.items() if value is self._loss)
        others = frozenset(differentiable.keys() - keys)
        return HeldLoss(keys, self._grads, others, not (runs_python or may_underflow), self._recorder.definition)
