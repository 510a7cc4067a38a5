"""Keeps a stand-in from answering questions about itself otherwise than what it stands for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxplace.capture.recorder import Recorder
from fxplace.capture.stand_ins import scalars, texts, unread
from fxplace.core import torch_compat


def type_of(recorder: Recorder, original: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1:
        return original(*args, **kwargs)
    value = args[0]
    if fake_input := recorder.fakes.find(value):
        return type(fake_input.real)
    if type(value) is torch_compat.FakeTensor:
        return nn.Parameter if isinstance(value, nn.Parameter) else Tensor
    if type(value) in (torch.SymInt, torch.SymFloat, torch.SymBool):
        return value.node.pytype
    if type(value) is texts.DeferredText:
        return str
    return value.__class__ if scalars.is_symbolic(value) or unread.index_of(value) is not None else type(value)


def id_of(recorder: Recorder, original: Callable[[object], int], value: object) -> int:
    slot = recorder.fakes.slot_of(value)
    return original(value) if slot is None else recorder.assume_of_slot(slot, id)


def length(recorder: Recorder, original: Callable[[Any], int], value: Any) -> Any:
    """The builtin would fix a varying size."""
    if isinstance(value, torch_compat.FakeTensor) and value.dim():
        return value.shape[0]
    if type(value) in (str, texts.DeferredText) and recorder.texts.are_in(value):
        return scalars.of_text(recorder, len, value)
    return original(value)
