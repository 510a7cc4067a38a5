"""Within a step, computes the log-probabilities of TRL's losses in plain ops.

TRL saves memory by a loop over tiles, in Triton on a GPU. A capture cannot follow Triton, and the loop would
need a plan for each length and keep all rows on one device. Micro-batches save that memory instead.
"""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def replace_within(is_in_step: Callable[[], bool]) -> None:
    """TRL does not promise its kernel's arguments, so it is kept unless a trial shows that the two agree."""
    caller, kernels = sys.modules.get("trl.trainer.utils"), sys.modules.get("trl.kernels.chunked_logprob")
    original: Any = getattr(caller, "_ChunkedLogProbFunction", None)
    if original is None or kernels is None:
        return
    # Its PyTorch kernels give the same. With Triton, TRL also picks out the tokens, whose count depends on the data.
    vars(kernels)["_TRITON_AVAILABLE"] = False
    if not _agrees_with(original.apply):
        return

    class Head:
        @staticmethod
        def apply(*args: Any) -> Any:
            has_options = any(each is not None for each in args[9:])
            return log_probabilities(*args[:9]) if is_in_step() and not has_options else original.apply(*args)

    vars(caller)["_ChunkedLogProbFunction"] = Head


def log_probabilities(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    _tile_width: int,
    cap: float | None,
    scale: float,
    wanted: Sequence[str],
) -> tuple[Tensor | None, ...]:
    logits = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)).float() * scale
    logits = (logits if cap is None else cap * torch.tanh(logits / cap)) / temperature
    logs, fixed = logits.log_softmax(1), logits.detach()
    return (
        logs.gather(1, targets[:, None]).squeeze(1),
        -(logs.exp() * logs).sum(1) if "entropy" in wanted else None,
        (2 * logs.detach()).logsumexp(1) if "log_sum_sq_probs" in wanted else None,
        fixed.mean(1) if "mean_logits" in wanted else None,
        fixed.argmax(1) == targets if "is_top1" in wanted else None,
        None,
    )


def _agrees_with(original: Callable[..., Any]) -> bool:
    generator = torch.Generator().manual_seed(0)
    hidden, weight, bias = (torch.randn(*shape, generator=generator, device="cpu") for shape in ((9, 4), (3, 4), (3,)))
    wanted = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
    arguments = (hidden, weight, bias, torch.arange(9, device="cpu") % 3, 0.7, 2, 5.0, 1.5, wanted)
    with contextlib.suppress(Exception):
        torch.testing.assert_close(log_probabilities(*arguments), original(*arguments, None, None))
        return True
    return False
