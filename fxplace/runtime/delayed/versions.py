"""Copies that keep a tensor's present contents for a batch in flight."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fxplace.core.sizes import strided_copy
from fxplace.runtime.pinned_pool import PinnedPool

Copies = dict[Tensor, Tensor]


def copies_of(tensors: Iterable[Tensor], pool: PinnedPool | None = None) -> Copies:
    """`pool` gives the memory for copies of pinned tensors."""
    return {tensor: _copy(tensor.detach(), pool) for tensor in tensors}


def _copy(tensor: Tensor, pool: PinnedPool | None) -> Tensor:
    """With the same strides, which the plan was made for."""
    strides, is_pinned = tensor.stride(), tensor.is_cpu and torch.cuda.is_initialized() and tensor.is_pinned()
    if is_pinned and pool and torch.empty_like(tensor, device="meta").stride() == strides:
        return pool.empty_like(tensor).copy_(tensor)
    return strided_copy(tensor, is_pinned)


def redirecting(copies: Mapping[Tensor, Tensor]) -> Callable[[Any], Any]:
    """A function that turns a view of one of the tensors into the same view of its copy, and leaves all else."""
    by_storage = defaultdict(list)
    for tensor, copy in copies.items():
        by_storage[tensor.untyped_storage()].append((tensor.storage_offset() * tensor.itemsize, copy.untyped_storage()))

    def redirect(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value in copies:
            return copies[value]
        for start, storage in by_storage.get(value.untyped_storage(), ()):
            if 0 <= (offset := value.storage_offset() * value.itemsize - start) < storage.nbytes():
                return value.data.set_(storage, offset // value.itemsize, value.shape, value.stride())
        return value

    return redirect
