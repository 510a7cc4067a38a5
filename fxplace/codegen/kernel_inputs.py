"""What fused kernels assume of their inputs, beyond shape and dtype. A copy or a cut may have broken it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fxplace.core import ir
from fxplace.core.ops import traits
from fxplace.core.ops.traits import Trait

_ALIGNMENT = 16
"""Bytes. Attention kernels load whole vectors, so each row of each input must start on such a boundary."""


def adapters(node: fx.Node, device: torch.device) -> dict[str, Callable[[Tensor], Tensor]]:
    """By argument name, the function that each input of `node` must go through on `device`."""
    if device.type != "cuda" or not traits.has(node.target, Trait.KEEPS_SEED):
        return {}
    found: dict[str, Callable[[Tensor], Tensor]] = {"attn_bias": with_aligned_rows}
    # Outside a CUDA graph it reads the seed on the host, although the trace puts that on the GPU.
    if node.target is torch.ops.aten._scaled_dot_product_efficient_attention_backward.default:
        found |= dict.fromkeys(("philox_seed", "philox_offset"), _where_seeds_are_read)
    return found


def _where_seeds_are_read(seed: Tensor) -> Tensor:
    return seed if torch.cuda.is_current_stream_capturing() else seed.cpu()


def with_aligned_rows(mask: Tensor) -> Tensor:
    """torch pads a mask's rows and slices the padding off again, and a transfer packs that slice."""
    step = _ALIGNMENT // mask.itemsize
    if mask.stride(-1) == 1 and not any(offset % step for offset in (mask.storage_offset(), *mask.stride()[:-1])):
        return mask
    distinct = mask[tuple(slice(None) if stride else slice(0, 1) for stride in mask.stride()[:-1])]
    length = mask.shape[-1]
    padded = mask.new_zeros(*distinct.shape[:-1], length + -length % step)
    return padded[..., :length].copy_(distinct).expand(mask.shape)


def batch_norm_backward(grad: Tensor, input: Tensor, *rest: Any) -> Any:
    """For a micro-batch that may have no rows, on which torch's kernel divides by zero."""
    if input.numel():
        return torch.ops.aten.native_batch_norm_backward.default(grad, input, *rest)
    weight, *_, is_wanted = rest
    zeros = (input if weight is None else weight).new_zeros(input.shape[1])
    results = grad.clone(), zeros, zeros.clone()
    return [each if wanted else None for each, wanted in zip(results, is_wanted, strict=True)]


def needs_single_precision(node: fx.Node, device: torch.device) -> bool:
    """Whether it is a norm in half precision that was traced on another type of device.

    The types disagree on which mixes of dtypes they take, and on the dtype of the statistics that backward reads.
    """
    if not traits.has(node.target, Trait.NATIVE_NORM):
        return False
    traced: Any = ir.operand(node).meta["val"]
    return traced.dtype in (torch.float16, torch.bfloat16) and (traced.device.type == "cuda") != (device.type == "cuda")


class InSinglePrecision:
    def __init__(self, op: Any, dtypes: list[torch.dtype | None]) -> None:
        """Runs `op` in fp32, and gives its results the `dtypes` that were traced."""
        self.__name__ = "in_single_precision"
        self._op = op
        self._dtypes = dtypes

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor | None]:
        results = self._op(*(each.float() if isinstance(each, Tensor) else each for each in args), **kwargs)
        return [each if each is None else each.to(dtype) for each, dtype in zip(results, self._dtypes, strict=True)]
