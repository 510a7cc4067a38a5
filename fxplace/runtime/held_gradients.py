"""Gives a returned loss a `grad_fn`, which hands the gradients that the call has computed to autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxplace.core import torch_compat
from fxplace.core.script import Bindings, HeldLoss
from fxplace.errors import FxplaceError
from fxplace.runtime.cluster import Cluster

RunAgain = Callable[[float], list[Tensor]]
"""Gives the gradients of the loss times a scale."""


@dataclass
class _Held:
    grads: list[Tensor]
    scale: float
    run_again: RunAgain | None
    """None if scaling the gradients gives the same."""
    cluster: Cluster
    leaves: list[Tensor]

    def hand_over(self, incoming: Tensor, retain: bool) -> list[Tensor | None]:
        """What autograd is to pass on. Across ranks, adding to `.grad` is a change that all must make together."""
        if self.cluster.rank is None:
            return list(self.take(incoming, retain))
        with self.cluster.updating(self.leaves, incoming.item()):
            grads = self.take(incoming, retain)
            for leaf in reversed(self.leaves):
                if not leaf.is_meta:
                    leaf.backward(grads.pop())
                elif leaf.grad is None:
                    leaf.grad = torch.empty_like(leaf)
        return [None]

    def take(self, incoming: Tensor, retain: bool) -> list[Tensor]:
        if self.run_again and (scale := incoming.item()) != self.scale:
            self.grads, self.scale = [], torch.nan  # Their memory is needed.
            self.grads, self.scale = self.run_again(scale), scale
        grads = [each.clone() for each in self.grads] if retain else self.grads
        for device in () if self.run_again else {each.device for each in grads}:
            torch_compat.multiply_all(
                [each for each in grads if each.device == device], incoming.reshape(()).to(device)
            )
        return grads


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Callable[[], Tensor], held: _Held, *_leaves: Tensor) -> Tensor:
        ctx.held = held
        return value()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise FxplaceError("a compiled loss has no second derivative. Take the first one inside the step.")
        if ctx.held is None:
            raise RuntimeError("Trying to backward through the graph a second time. Pass `retain_graph=True` first.")
        retain = torch_compat.backward_retains_graph()
        grads = ctx.held.hand_over(incoming, retain)
        ctx.held = ctx.held if retain else None  # Autograd copies a gradient that anything else refers to.
        return (None, None, *grads)


class _NotTheLoss(torch.autograd.Function):
    """Were it only detached, a loss that the caller adds it to would silently lack its share of the gradients."""

    @staticmethod
    def forward(ctx: Any, value: Callable[[], Tensor], source: str, _anchor: Tensor) -> Tensor:
        ctx.source = source
        return value()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise FxplaceError(
            f"{ctx.source}: only the loss that the step returns can be differentiated, and this is another of its "
            "values. Add all terms to the loss inside the step."
        )


def own_keys(loss: HeldLoss, bindings: Bindings) -> list[int]:
    """Of the gradients that this process holds."""
    return [key for slot, key in loss.grads.items() if not bindings.tensors[slot].is_meta]


def attach(loss: HeldLoss, bindings: Bindings, run_again: RunAgain | None, cluster: Cluster) -> None:
    """Takes the gradients out of the stored values, and gives a history to those that have one in eager."""
    stored, leaves = bindings.stored, [bindings.tensors[slot] for slot in loss.grads]
    grads = unshared([stored.pop(key) for key in own_keys(loss, bindings)])
    held = _Held(grads, bindings.loss_scale, run_again, cluster, leaves)
    thawed = [each for each in leaves if not each.requires_grad]  # The step has turned it on.
    try:
        with torch.enable_grad():
            for leaf in thawed:
                leaf.requires_grad_()
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            inputs = leaves if cluster.rank is None else [anchor]
            stored[loss.key] = _Loss.apply(stored[loss.key].clone, held, *inputs)  # type: ignore[no-untyped-call]
            for key in loss.others:
                stored[key] = _NotTheLoss.apply(stored[key].detach, loss.source, anchor)  # type: ignore[no-untyped-call]
    finally:
        for leaf in thawed:
            leaf.requires_grad_(False)


def unshared(grads: Sequence[Tensor]) -> list[Tensor]:
    """Two parameters may have one gradient, which must be scaled only once."""
    first = {each.untyped_storage(): position for position, each in enumerate(grads)}
    return [each if first[each.untyped_storage()] == position else each.clone() for position, each in enumerate(grads)]
