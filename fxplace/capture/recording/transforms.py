"""Calls under `vmap`, `grad` and torch.func's other transforms, which wrap tensors in tensors of their own.

torch runs such a call itself, and `StrayOps` records what that does to the placeholders inside the wrappers.
"""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fxplace.capture.calls.forms import map_arguments
from fxplace.core import torch_compat

if TYPE_CHECKING:
    from fxplace.capture.recording.recorder import Recorder


def leave_to_torch(recorder: "Recorder", function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_arguments(functools.partial(_on_the_tape, recorder), (args, kwargs))
    had_grad = recorder.had_grad
    recorder.had_grad = had_grad and torch.is_grad_enabled()
    try:
        with torch_compat.without_subclasses():
            return function(*args, **kwargs)
    finally:
        recorder.had_grad = had_grad


def wrap(recorder: "Recorder", original: Any, tensor: Tensor, *args: Any) -> Any:
    """Where a transform takes its inputs."""
    with recorder.mode_off():
        return original(_on_the_tape(recorder, tensor), *args)


def is_unwrapped(value: object) -> bool:
    return isinstance(value, Tensor) and not torch_compat.is_transformed(value)


def _on_the_tape(recorder: "Recorder", value: Any) -> Any:
    """torch compares devices, and only placeholders are all on one."""
    if type(value) not in (Tensor, nn.Parameter) or not is_unwrapped(value):
        return value
    with torch_compat.without_transforms(), torch.enable_grad():
        return recorder.record(torch.ops.aten.alias.default, (value,))
