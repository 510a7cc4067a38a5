"""Fake inputs, which stand in for the user's tensors while the step is traced."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.hooks import RemovableHandle

from fxplace.capture.guards import attributes_of, is_traceable
from fxplace.capture.tensors.varying_sizes import VaryingSizes
from fxplace.core import torch_compat
from fxplace.core.script import Read
from fxplace.core.sizes import dense_strides


@dataclass
class FakeInput:
    real: Tensor
    fake: Tensor
    name: str
    layout: tuple[list[Any], list[Any]]
    """The shape and strides that it starts with."""
    grad: Tensor | None
    """The fake that stands for the real `.grad` as of the last commit."""
    requires_grad: bool
    """Of the real tensor, as of the last commit."""
    attributes: dict[str, Any]
    """Those that the user has put on it, as of the last commit."""
    own_attributes: set[str]
    """Those that every fake tensor has."""
    is_grad_assigned: bool = False
    """Since the last commit."""
    is_first_grad_gone: bool = False
    is_first_grad_seen: bool = False
    """Whether the step depends on the gradient that the call starts with."""
    is_optimized: bool = False
    old_hooks: Sequence[RemovableHandle] = ()

    @property
    def has_new_hook(self) -> bool:
        old = {handle.id for handle in self.old_hooks}
        return any((getattr(self.fake, name) or {}).keys() - old for name in torch_compat.TENSOR_HOOKS)

    def note_grad_read(self, _: object = None) -> None:
        self.is_first_grad_seen |= not self.is_first_grad_gone

    def note_grad_assigned(self) -> None:
        self.is_grad_assigned = self.is_first_grad_gone = True


class FakeInputs:
    """One fake input for each slot, made when the step first comes near its tensor."""

    def __init__(
        self, tracer: Any, fake_mode: torch_compat.FakeTensorMode, device: torch.device, sizes: VaryingSizes
    ) -> None:
        self.sizes = sizes
        self.tracer = tracer
        self._fake_mode = fake_mode
        self.device = device
        self.all: list[FakeInput] = []
        self.reads: dict[fx.Node, Read] = {}
        self._slots: dict[int, int] = {}

    def slot_of(self, fake: object) -> int | None:
        return self._slots.get(id(fake))

    def find(self, fake: object) -> FakeInput | None:
        slot = self.slot_of(fake)
        return None if slot is None else self.all[slot]

    def add(self, real: Tensor, name: str, argument: str | None, show: Callable[[Any], Any]) -> None:
        """`show` gives what the step should call in place of a hook."""
        slot = len(self.all)
        with torch_compat.outside_trace():
            layout = self.sizes.layout_for(real, slot, name, argument)
            fake = self._empty(*layout, real.dtype).requires_grad_(real.requires_grad)
            if isinstance(real, nn.Parameter):
                with self._fake_mode:
                    fake = nn.Parameter(fake, real.requires_grad)
            own = set(vars(fake))
            attributes = attributes_of(real)
            vars(fake).update(attributes)
            if real.requires_grad and real.is_leaf and getattr(real, "grad_dtype", real.dtype) != real.dtype:
                fake.grad_dtype = real.grad_dtype
            grad = None
            if real.is_leaf and real.grad is not None and is_traceable(real.grad):
                strides = dense_strides(layout[0], real.grad) if slot in self.sizes.guards.forms else real.grad.stride()
                grad = self._empty(layout[0], strides, real.grad.dtype)
            fake.grad = grad
            fake_input = FakeInput(real, fake, name, layout, grad, real.requires_grad, attributes, own)
            if real.requires_grad:
                noting = fake.register_post_accumulate_grad_hook(fake_input.note_grad_read)
                fake_input.old_hooks = [*_copy_hooks(real, fake, show), noting]
        self.all.append(fake_input)
        self._slots[id(fake)] = slot
        self._trace(fake, Read("tensor", slot, 0))
        if grad is not None:
            self._trace(grad, Read("grad", slot, 0))

    def drop_hooks(self, *, only_old: bool = False) -> None:
        """The cycle collector cannot see through a tensor's hooks, so they would keep the user's model alive.

        With `only_old`, those that the step has added stay.
        """
        for fake_input in self.all:
            for handle in fake_input.old_hooks:
                handle.remove()
            for name in () if only_old else torch_compat.TENSOR_HOOKS:
                (getattr(fake_input.fake, name) or {}).clear()

    def add_number(self, read: Read, dtype: torch.dtype) -> Tensor:
        with torch_compat.outside_trace(), self._fake_mode:
            fake = torch.empty((), dtype=dtype, device=self.device)
        self._trace(fake, read)
        return fake

    def _empty(self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype) -> Tensor:
        # Built from metadata: `from_tensor` would keep the real device, and a weak reference that blocks moves.
        with self._fake_mode:
            return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def _trace(self, fake: Tensor, read: Read) -> None:
        with torch_compat.outside_trace():
            self.reads[torch_compat.add_trace_input(self.tracer, fake)] = read


def _copy_hooks(real: Tensor, fake: Tensor, show: Callable[[Any], Any]) -> Iterator[RemovableHandle]:
    on_grad, on_accumulate = (getattr(real, name) or {} for name in torch_compat.TENSOR_HOOKS)
    for hook in on_grad.values():
        yield fake.register_hook(show(hook))
    for hook in on_accumulate.values():
        yield fake.register_post_accumulate_grad_hook(show(hook))


def hooks_of(tensor: Tensor) -> list[Any]:
    return [hook for name in torch_compat.TENSOR_HOOKS for hook in (getattr(tensor, name) or {}).values()]
