"""What a trace has assumed of a tape besides its path, checked on every call."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxplace.capture.calls.forms import Number
from fxplace.capture.calls.outcomes import TensorMeta
from fxplace.capture.tracing.numbers import NumberGuards
from fxplace.capture.tracing.size_guards import SizeGuards
from fxplace.core import kernel_flags
from fxplace.core.script import Bindings


class Given(NamedTuple):
    """What a call gives a plan, slot by slot. It comes from a tape, or is a guess at one."""

    tensors: list[Tensor]
    layouts: list[TensorMeta]
    numbers: Sequence[Number]
    dropped: Collection[int]
    """The `id`s of the tensors whose gradient is set to None before any op uses it."""


class Change(NamedTuple):
    what: str
    source: str = ""
    is_minor: bool = False
    """Whether the next capture is likely to do about the same work."""


def old_grad(tensor: Tensor, dropped: Collection[int]) -> Tensor | None:
    return None if id(tensor) in dropped or not tensor.is_leaf else tensor.grad


def grad_facts(grad: Tensor | None, is_varying: bool) -> tuple[Any, ...] | None:
    if grad is None:
        return None
    return (
        grad.dtype,
        grad.layout,
        grad.layout is torch.strided and (grad.is_contiguous() if is_varying else grad.stride()),
    )


@dataclass
class Guards:
    sizes: SizeGuards
    numbers: NumberGuards
    names: list[str]
    layouts: list[TensorMeta]
    devices: dict[int, torch.device]
    """Of the slots that have no home."""
    grads: dict[int, tuple[Any, ...] | None]
    """Only the gradients that some op uses."""
    flags: kernel_flags.Flags = field(default_factory=kernel_flags.present)

    def bind(self, given: Given) -> Bindings | Change:
        """The numbers are checked apart, since that needs the tape."""
        varying, tensors = self.sizes.forms, given.tensors
        for slot, layout in enumerate(self.layouts) if given.layouts != self.layouts else ():
            if slot not in varying and (new := given.layouts[slot]) != layout:
                what = f"`{self.names[slot]}` was {_described(layout)}, and is {_described(new)}"
                return Change(what, is_minor=new[2:] == layout[2:])
        for slot, device in self.devices.items():
            if tensors[slot].device != device:
                return Change(f"`{self.names[slot]}` was on {device}, and is on {tensors[slot].device}", is_minor=True)
        for slot, facts in self.grads.items():
            if grad_facts(old_grad(tensors[slot], given.dropped), slot in varying) != facts:
                return Change(f"`{self.names[slot]}.grad` {'is new' if facts is None else 'has changed'}")
        if kernel_flags.present() != self.flags:
            return Change("torch's settings for kernels have changed")
        bindings = Bindings(list(tensors), given.numbers, self.sizes.read(tensors, given.numbers))
        return (self._changed_size(bindings) if self.sizes.variables else None) or bindings

    def _changed_size(self, bindings: Bindings) -> Change | None:
        for slot in self.sizes.misfits(bindings.tensors, bindings.sizes):
            return Change(f"`{self.names[slot]}` is {_described(TensorMeta.of(bindings.tensors[slot]))}", is_minor=True)
        if min(bindings.sizes) < 1 and (variable := self.sizes.refused_zero(bindings.sizes)):
            return Change(f"{variable.name} is 0, or has another sign", is_minor=True)
        for assumption in self.sizes.broken(bindings.sizes):
            for variable, value in self.sizes.involved(assumption, bindings.sizes):
                return Change(f"{variable.name} is {value}, and the step depends on that", assumption.source, True)
        return None


def _described(layout: TensorMeta) -> str:
    return f"{tuple(layout.shape)} with strides {layout.strides}"
