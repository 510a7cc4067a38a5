"""Fake inputs, which stand in for the user's tensors while a tape is traced."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxplace.capture.recording.sites import Variable
from fxplace.capture.recording.tape import Input
from fxplace.capture.tracing.varying_sizes import VaryingSizes
from fxplace.core import torch_compat
from fxplace.core.script import Read
from fxplace.core.sizes import dense_strides


@dataclass
class FakeInput:
    real: Tensor
    fake: Tensor
    variable: Variable
    argument: str | None
    shape: Sequence[Any]
    grad: Tensor | None
    """The fake that stands for the real `.grad` as of the last commit."""
    is_optimized: bool = False


class FakeInputs:
    """One for each slot."""

    def __init__(
        self, tracer: Any, fake_mode: torch_compat.FakeTensorMode, device: torch.device, sizes: VaryingSizes
    ) -> None:
        self.sizes = sizes
        self.tracer = tracer
        self._fake_mode = fake_mode
        self.device = device
        self.all: list[FakeInput] = []
        self.reads: dict[fx.Node, Read] = {}

    def add(self, found: Input, variable: Variable, old_grad: Tensor | None) -> Tensor:
        slot, real, argument = len(self.all), found.tensor, found.argument and found.argument[0]
        with torch_compat.outside_trace():
            shape, strides = self.sizes.layout_for(found, slot, variable.name)
            fake, grad = self._empty(shape, strides, real.dtype).requires_grad_(found.layout.requires_grad), None
            if real.requires_grad and real.is_leaf and getattr(real, "grad_dtype", real.dtype) != real.dtype:
                fake.grad_dtype = real.grad_dtype
            if old_grad is not None:
                strides = dense_strides(shape, old_grad) if slot in self.sizes.guards.forms else [*old_grad.stride()]
                fake.grad = grad = self._empty(shape, strides, old_grad.dtype)
        self.all.append(FakeInput(real, fake, variable, argument, shape, grad))
        self._trace(fake, Read("tensor", slot, 0))
        if grad is not None:
            self._trace(grad, Read("grad", slot, 0))
        return fake

    def add_number(self, read: Read, dtype: torch.dtype) -> Tensor:
        with torch_compat.outside_trace(), self._fake_mode:
            fake = torch.empty((), dtype=dtype, device=self.device)
        self._trace(fake, read)
        return fake

    def add_size(self, index: int, number: int, largest: int, name: str) -> Any:
        """For a number on the tape. The tracer knows a symbol only as a size of an input, which no op will read."""
        with torch_compat.outside_trace():
            symbol = self.sizes.symbol_for(index, number, largest, name)
            carrier = self._empty([symbol], [1], torch.uint8)
        self._trace(carrier, Read("number", -1 - index, 0))
        return carrier.shape[0] if number > 0 else -carrier.shape[0]

    def _empty(self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype) -> Tensor:
        # Built from metadata: `from_tensor` would keep the real device, and a weak reference that blocks moves.
        with self._fake_mode:
            return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def _trace(self, fake: Tensor, read: Read) -> None:
        with torch_compat.outside_trace():
            self.reads[torch_compat.add_trace_input(self.tracer, fake)] = read
