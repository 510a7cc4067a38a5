"""What a home shows the other ranks: its state as the last call left it, even once it has written to it."""

from typing import Any

import torch
from torch import Tensor

from fxplace.core import torch_compat
from fxplace.distributed.shells import needs_no_data
from fxplace.errors import PeerError

SNAPSHOT = "_fxplace_snapshot"


class TensorSnapshot:
    """It shares the tensor's memory until either side is written."""

    def __init__(self, tensor: Tensor, may_share_lazily: bool) -> None:
        self.is_on_host = tensor.is_cpu
        self._original = tensor.detach()
        twin = torch_compat.copy_on_write(self._original) if may_share_lazily else None
        self._value = self._original if twin is None else twin
        self._version = torch_compat.version_of(tensor)

    @property
    def is_alias(self) -> bool:
        """For memory that torch cannot copy on write, such as pinned blocks. A write then spoils the snapshot."""
        return self._value is self._original

    def form(self) -> Tensor:
        return torch.empty_like(self._original, device="meta")

    def read(self) -> Tensor:
        """A copy on the host."""
        value = self._value
        result = value.to("cpu", copy=True)
        if value is self._original and self.is_alias and torch_compat.version_of(value) != self._version:
            raise PeerError("which has overwritten it since the last call. Read it before any rank writes to it.")
        return result

    def set_apart(self) -> None:
        """Before something that takes the memory's address, which would make torch copy it within the GPU."""
        is_intact = torch_compat.version_of(self._original) == self._version
        if is_intact if self.is_alias else not self._value.is_cpu:
            self._value = self.read()

    def release(self) -> Tensor:
        """Returns the tensor, for `end_sharing` once all snapshots of its storage are released."""
        self._value = self._original
        return self._original


def end_sharing(tensor: Tensor) -> None:
    """This copies nothing. Until then, the allocator would ignore `record_stream` on the tensor."""
    tensor.untyped_storage().data_ptr()


class Guarded(Tensor):
    """A tensor whose snapshot is an alias. It is copied before the first op, which may be a write through `.data`."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if needs_no_data(function) and function != vars(torch_compat.TensorBase)["data"].__get__:
            with torch_compat.without_subclasses():
                return function(*args, **(kwargs or {}))
        for each in torch_compat.tree_leaves((args, kwargs)):
            if isinstance(each, Guarded):
                unguard(each)
        return function(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return unguard(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unguard(self).__reduce_ex__(protocol)


def unguard(tensor: Tensor) -> Tensor:
    snapshot, tensor.__class__ = vars(tensor).pop(SNAPSHOT)
    snapshot.set_apart()
    return tensor
