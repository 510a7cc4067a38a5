"""Runs a `GradScaler` for real, on gradients that lie on any devices."""

from collections.abc import Callable
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from fxplace.core import torch_compat
from fxplace.core.script import Bindings, Call
from fxplace.runtime.commits import optimizers


def make_scaler_call(call: Call, bindings: Bindings, share_overflow: Callable[[GradScaler, Optimizer], None]) -> None:
    """`share_overflow` makes the ranks agree, if there are several."""
    scaler = call.owner
    with _BlockingDownloads():
        torch_compat.start_scaler(scaler)
        if call.optimizer is not None and call.method == "step":
            with optimizers.local_only([bindings.tensors[slot] for slot in call.slots]):
                share_overflow(scaler, call.optimizer)
        optimizers.make_call(call, bindings)


class _BlockingDownloads(TorchFunctionMode):
    """A scaler copies its scale and flags between devices without waiting, so the host would read them too early."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.Tensor.to and kwargs.get("non_blocking"):
            target = kwargs.get("device", args[1] if len(args) > 1 else None)
            kwargs = {**kwargs, "non_blocking": not str(target).startswith("cpu")}
        return function(*args, **kwargs)
