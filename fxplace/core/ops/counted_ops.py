"""Kernels that read counts from a tensor, which a trace cannot, as ops whose results have fixed shapes."""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_library = torch.library.Library("fxplace", "FRAGMENT")
_library.define(
    "ctc(Tensor log_probs, Tensor targets, Tensor frames, Tensor letters, int blank, bool zero_infinity)"
    " -> (Tensor, Tensor)"
)
_library.define("grouped_mm(Tensor left, Tensor right, Tensor? offsets) -> Tensor")
ctc = torch.ops.fxplace.ctc.default
"""Returns each sample's loss, and its gradient."""
grouped_mm = torch.ops.fxplace.grouped_mm.default
"""torch's own can be traced only in bf16."""


def _ctc(
    log_probs: Tensor, targets: Tensor, frames: Tensor, letters: Tensor, blank: int, zero_infinity: bool
) -> tuple[Tensor, Tensor]:
    given = (log_probs, targets.long(), frames.tolist(), letters.tolist())
    losses, alphas = aten._ctc_loss.default(*given, blank, zero_infinity)
    grads = aten._ctc_loss_backward.default(torch.ones_like(losses), *given, losses, alphas, blank, zero_infinity)
    return losses.masked_fill(losses == torch.inf, 0) if zero_infinity else losses, grads.contiguous()


def _fake_ctc(log_probs: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return log_probs.new_empty(log_probs.shape[1]), log_probs.new_empty(log_probs.shape)


def _grouped_mm(left: Tensor, right: Tensor, offsets: Tensor | None) -> Tensor:
    return aten._grouped_mm.default(left, right, offsets).contiguous()  # type: ignore[no-any-return]


def _fake_grouped_mm(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    groups = () if left.dim() != right.dim() else offsets.shape if left.dim() == 2 else left.shape[:1]
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]))


for _name, _real, _fake in (("ctc", _ctc, _fake_ctc), ("grouped_mm", _grouped_mm, _fake_grouped_mm)):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fxplace::{_name}", _fake, lib=_library)
