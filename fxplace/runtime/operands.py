"""Brings an op's tensors together on one device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxplace.core import torch_compat


def operands_of(*arguments: Any) -> list[Tensor]:
    return [each for each in torch_compat.tree_leaves(arguments) if isinstance(each, Tensor)]


def on_one_device(
    arguments: Any,
    written: Sequence[Tensor],
    preferred: torch.device | None = None,
    stays: Callable[[Tensor], bool] = lambda _: False,
) -> Any:
    """That of what the op writes, or else `preferred` if an operand lies there, or else that of the largest."""
    tensors = operands_of(arguments)
    candidates = written or [each for each in tensors if each.device == preferred] or [max(tensors, key=Tensor.numel)]
    device = candidates[0].device
    return torch_compat.tree_map_only(Tensor, lambda each: each if stays(each) else each.to(device), arguments)
