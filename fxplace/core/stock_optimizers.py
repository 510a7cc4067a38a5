"""What is known of optimizers, and of torch's own above all."""

from typing import Any

import torch
from torch import optim

from fxplace.core import torch_compat
from fxplace.core.live_optimizers import unwrapped
from fxplace.core.optimizer_trial import passes_trial

STATE_COPIES = {
    "SGD": 0,
    "Adafactor": 0,
    "Adagrad": 1,
    "ASGD": 1,
    "Muon": 1,
    "RMSprop": 1,
    **dict.fromkeys(("Adam", "AdamW", "Adamax", "Adadelta", "NAdam", "RAdam", "Rprop"), 2),
}
"""torch's own optimizers, which all treat each parameter on its own, and how many copies of it they keep."""
EXTRA_STATE = ("momentum", "centered", "amsgrad")


def treats_parameters_apart(optimizer: optim.Optimizer) -> bool:
    """Whether each rank can update its own parameters alone."""
    if getattr(optimizer, "scaler", None) is not None:  # Accelerate's wrapper would look for overflows on one rank.
        return False
    inner = unwrapped(optimizer)
    return not torch_compat.has_step_hooks(inner) and (is_stock(inner) or passes_trial(inner))


def is_stock(optimizer: optim.Optimizer) -> bool:
    """Whether its `step` is one of torch's own, with no hooks. A subclass that only sets defaults counts."""
    definer = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind) and not _is_inherited(kind))
    is_torchs = definer.__name__ in STATE_COPIES and definer is getattr(optim, definer.__name__, None)
    return is_torchs and not torch_compat.has_step_hooks(optimizer)


def _is_inherited(kind: type) -> bool:
    """torch wraps `step` on every class that it sees, even one that does not define it."""
    return not getattr(vars(kind)["step"], "__qualname__", "").startswith(kind.__qualname__)


def leaves_kernel_open(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    chosen = group.get("fused") is not None or group.get("foreach") is not None
    is_plain = (
        not (group.get("capturable") or group.get("differentiable")) and torch.get_default_dtype() is torch.float32
    )
    return type(optimizer) in (optim.Adam, optim.AdamW) and is_plain and not chosen and isinstance(group["lr"], float)
