"""Runs a `GradScaler` for real, on gradients that lie on any devices."""

from collections.abc import Callable

from torch.amp import GradScaler
from torch.optim import Optimizer

from fxplace.core import torch_compat
from fxplace.core.script import Bindings, HeldCall
from fxplace.runtime.commits import optimizers


def make_scaler_call(
    call: HeldCall, bindings: Bindings, share_overflow: Callable[[GradScaler, Optimizer], None]
) -> None:
    """`share_overflow` makes the ranks agree, if there are several."""
    scaler = call.scaler
    assert scaler is not None
    torch_compat.start_scaler(scaler)
    if call.optimizer is not None and call.method == "step":
        with optimizers.local_only([bindings.tensors[slot] for slot in call.slots]):
            share_overflow(scaler, call.optimizer)
    optimizers.make_call(call, bindings)
