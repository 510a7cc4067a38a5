"""Tensor subclasses that wrap plain tensors, as quantized weights do. Plans know only the plain ones, the *parts*."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxplace.core import containers, torch_compat


def is_wrapper(kind: type) -> bool:
    """A distributed or a nested tensor can be flattened too, but its parts are not all there is to it."""
    return hasattr(kind, "__tensor_flatten__") and not kind.__module__.startswith(("torch.distributed", "torch.nested"))


def parts_of(tensor: Any, name: str = "") -> dict[str, Tensor]:
    """By the way to each. A plain tensor is its own part."""
    if not is_wrapper(type(tensor)):
        return {name: tensor}
    with torch_compat.without_subclasses():
        inner = tensor.__tensor_flatten__()[0]
    return {path: part for key in inner for path, part in parts_of(getattr(tensor, key), f"{name}[{key}]").items()}


def stored_bytes(tensor: Tensor) -> int:
    return sum(part.numel() * part.itemsize for part in parts_of(tensor).values())


def wrappers_in(modules: Iterable[nn.Module]) -> list[Tensor]:
    own = (itertools.chain(each.parameters(recurse=False), each.buffers(recurse=False)) for each in modules)
    return [tensor for tensor in itertools.chain.from_iterable(own) if is_wrapper(type(tensor))]


class Wrapping:
    """All of a wrapper but its parts and its device. Calling it puts one like it around other parts."""

    def __init__(self, wrapper: Any) -> None:
        with torch_compat.without_subclasses():
            self._keys, self._context = wrapper.__tensor_flatten__()
            inner = [getattr(wrapper, key) for key in self._keys]
            self._layout, device = (wrapper.shape, wrapper.stride()), wrapper.device
            # A wrapper of activations has the layout of one of its parts, whatever the sizes of the call.
            self._like = next((at for at, each in enumerate(inner) if _has_layout(each, *self._layout)), None)
        self._kind = type(wrapper)
        self._inner = [Wrapping(each) if is_wrapper(type(each)) else None for each in inner]
        facts = (self._keys, self._context, self._layout if self._like is None else self._like, wrapper.dtype)
        names = [each and each.__name__ for each in self._inner]
        self.__name__: str = f"{self._kind.__module__}.{self!r}{facts}{names}".replace(repr(device), "")

    def __call__(self, parts: Sequence[Tensor]) -> Tensor:
        return self._around(iter(parts))

    def _around(self, parts: Iterator[Tensor]) -> Tensor:
        inner = [next(parts) if each is None else each._around(parts) for each in self._inner]
        with torch_compat.without_subclasses():
            like = None if self._like is None else inner[self._like]
            layout = self._layout if like is None else (like.shape, like.stride())
            context = _on_device(self._context, inner[0].device)
            return self._kind.__tensor_unflatten__(dict(zip(self._keys, inner, strict=True)), context, *layout)  # type: ignore[no-any-return]

    def __hash__(self) -> int:
        return hash(self.__name__)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Wrapping) and (self._kind, self.__name__) == (other._kind, other.__name__)

    def __repr__(self) -> str:
        """The same in every process."""
        return self._kind.__qualname__


def _has_layout(tensor: Tensor, shape: Sequence[Any], strides: Sequence[Any]) -> bool:
    """As text, which asks nothing of a symbol."""
    return repr((tensor.shape, tensor.stride())) == repr((shape, strides))


def _on_device(context: Any, device: torch.device) -> Any:
    if isinstance(context, torch.device):
        return device
    if not containers.is_container(context):
        return context
    items = containers.children(context)
    changed = [(key, _on_device(child, device)) for key, child in items]
    return context if containers.same_children(items, changed) else containers.builder(context)(changed)
