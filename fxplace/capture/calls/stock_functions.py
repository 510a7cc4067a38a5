"""torch's own functions that read a tensor's values in C++ or in Python, written as ops that a trace can follow."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxplace.core import torch_compat
from fxplace.core.ops import counted_ops


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    frames, letters = (
        torch.as_tensor(each, device=log_probs.device).reshape(-1) for each in (input_lengths, target_lengths)
    )
    if torch.is_autocast_enabled(log_probs.device.type) and log_probs.dtype is not torch.float64:
        log_probs = log_probs.float()
    is_batched = log_probs.dim() == 3
    samples = log_probs if is_batched else log_probs.unsqueeze(1)
    losses: Tensor = _Ctc.apply(samples, targets, frames, letters, blank, zero_infinity)  # type: ignore[no-untyped-call]
    if reduction == "none":
        return losses if is_batched else losses.squeeze(0)
    return {"mean": (losses / letters.clamp(min=1)).mean, "sum": losses.sum}[reduction]()


class _Ctc(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> Any:
        losses, grads = counted_ops.ctc(*arguments)
        context.save_for_backward(grads)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return context.saved_tensors[0] * grad[None, :, None], *[None] * 5


def packed_fields(_: object, data: Tensor, batch_sizes: Any = None, order: Any = None, inverse: Any = None) -> Any:
    """Unlike torch's own, it lets the batch sizes be on the device that the step is traced on."""
    data, batch_sizes = (data[0], data[1]) if batch_sizes is None else (data, batch_sizes)
    return data, batch_sizes, order, nn.utils.rnn.invert_permutation(order) if inverse is None else inverse


def batch_norm(original: Any, module: Any, input: Tensor) -> Any:
    """With `momentum=None`, torch reads the count of batches into a Python number."""
    if module.momentum is not None or not (module.training and module.track_running_stats):
        return original(module, input)
    torch_compat.check_batch_norm_input(module, input)
    statistics = torch.zeros_like(module.running_mean), torch.zeros_like(module.running_var)
    output = F.batch_norm(input, *statistics, module.weight, module.bias, True, 1.0, module.eps)
    count = module.num_batches_tracked.add_(1)
    for running, latest in zip((module.running_mean, module.running_var), statistics, strict=True):
        running.add_((latest - running) / count)
    return output


def linear_cross_entropy(input: Tensor, linear_weight: Tensor, target: Tensor, **settings: Any) -> Tensor:
    """The chunked kernel's mean is over its own rows, and its sum can be split. That would overflow in fp16."""
    function: Callable[..., Tensor] = F.linear_cross_entropy
    if settings.get("reduction") == "none":  # Its chunked backward is a Python loop over all rows. Tiles do the same.
        settings["options"] = None
    is_chunked = settings.get("options") is not None and target.dtype is torch.int64 and input.dim() == 2
    if not is_chunked or settings.get("reduction", "mean") != "mean" or input.dtype is torch.float16:
        return function(input, linear_weight, target, **settings)
    total = function(input, linear_weight, target, **settings | {"reduction": "sum"})
    is_counted = target != (-100 if settings.get("ignore_index") is None else settings["ignore_index"])
    weights = is_counted if settings.get("weight") is None else settings["weight"][target * is_counted] * is_counted
    count = weights.sum(dtype=torch.promote_types(total.dtype, torch.float32))
    # With no label, the loss is NaN and the gradients are zero.
    return torch.where(count == 0, torch.nan, total / torch.where(count == 0, 1, count)).to(total.dtype)
