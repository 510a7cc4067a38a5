"""Makes a recorded call on one device, in a way that fake tensors can follow and the passes can split."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxplace.capture.calls import fused_rnn, stock_functions
from fxplace.core import torch_compat

SET_DATA = vars(torch_compat.TensorBase)["data"].__set__


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device) -> Any:
    if "device" in kwargs or function in torch_compat.factory_functions():
        kwargs = {**kwargs, "device": device}
        kwargs.pop("pin_memory", None)
    if function is Tensor.to and len(args) > 1 and _names_a_device(args[1]):
        args = (args[0], device, *args[2:])
    if getattr(function, "__name__", "") in fused_rnn.MODES and not kwargs:
        return fused_rnn.trace_rnn(function.__name__, *args)
    if isinstance(function, torch_compat.SCRIPTED):
        return torch_compat.run_unfused(function, args, kwargs)
    return _SUBSTITUTES.get(function, function)(*args, **kwargs)


def makes_host_tensor(function: Any, kwargs: dict[str, Any]) -> bool:
    return function in torch_compat.factory_functions() and str(kwargs.get("device") or "cpu") == "cpu"


def _names_a_device(value: object) -> bool:
    return isinstance(value, str | int | torch.SymInt | torch.device)


def _adaptive_pool(pool: Any, rank: int, input: Tensor, output_size: Any) -> Tensor:
    """Global pooling is a mean. torch's own adds an `as_strided` for channels-last, which cannot be split."""
    is_global = output_size in (1, (1,) * rank, [1] * rank)
    return input.mean(tuple(range(-rank, 0)), keepdim=True) if is_global else pool(input, output_size)


def _set_data(tensor: Tensor, value: Tensor) -> None:
    """Cutting the trace later makes sure that nothing can tell this from a copy."""
    tensor.data.copy_(value.detach())


_SUBSTITUTES: dict[Any, Any] = {
    F.ctc_loss: stock_functions.ctc_loss,
    F.adaptive_avg_pool1d: functools.partial(_adaptive_pool, F.adaptive_avg_pool1d, 1),
    F.adaptive_avg_pool2d: functools.partial(_adaptive_pool, F.adaptive_avg_pool2d, 2),
    getattr(F, "linear_cross_entropy", None): stock_functions.linear_cross_entropy,
    SET_DATA: _set_data,
}
