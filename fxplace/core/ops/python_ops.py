"""An op that calls one of Python's functions on numbers held in tensors, where torch's own op has other rules."""

import builtins
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MODULES = {module.__name__: module for module in (builtins, operator, math, np)}
_library = torch.library.Library("fxplace", "FRAGMENT")
_library.define("python_number(str module, str name, Tensor[] operands, ScalarType dtype) -> Tensor")


def call(function: Callable[..., Any], operands: list[Tensor], dtype: torch.dtype) -> Tensor:
    name = function.__name__
    module = next(key for key, each in _MODULES.items() if inspect.unwrap(getattr(each, name, id)) is function)
    return torch.ops.fxplace.python_number(module, name, operands, dtype)  # type: ignore[no-any-return]


def _run(module: str, name: str, operands: list[Tensor], dtype: torch.dtype) -> Tensor:
    return operands[0].new_full((), getattr(_MODULES[module], name)(*(each.item() for each in operands)), dtype=dtype)


_library.impl("python_number", _run, "CompositeExplicitAutograd")
torch.library.register_fake(
    "fxplace::python_number", lambda _, __, operands, dtype: operands[0].new_empty((), dtype=dtype), lib=_library
)
