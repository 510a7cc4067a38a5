"""A tensor whose data lies on another rank. Each op fetches the data, and what an op writes is kept for the home."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fxplace.core import torch_compat
from fxplace.core.checksums import Checksums
from fxplace.core.wrappers import parts_of
from fxplace.errors import FxplaceError

REMOTE, GRAD_KEEPER = "_fxplace_remote", "_fxplace_grad_keeper"
"""Attributes of a shell. The second, if there is one, has the shell's `grad`."""
HOST = torch.device("cpu")
_VIEW_ATTRIBUTES = {vars(torch_compat.TensorBase)[name].__get__ for name in ("T", "mT", "H", "mH", "real", "imag")}
_NEED_NO_DATA = {
    *("__get__", "__set__", "__len__", "__dir__", "size", "dim", "ndimension", "numel", "nelement", "element_size"),
    *("stride", "storage_offset", "dim_order", "is_contiguous", "is_floating_point", "is_complex", "is_signed"),
    *("is_conj", "is_neg", "is_inference", "is_same_size", "has_names", "requires_grad_", "retain_grad"),
    *("register_hook", "register_post_accumulate_grad_hook"),
}
_GIVE_MEMORY = {"data_ptr", "const_data_ptr", "untyped_storage", "storage"}


class Remote:
    """The storage that a shell shares with its views."""

    _last_fetched: ClassVar[tuple["Remote", Tensor] | None] = None
    """Ops on one tensor tend to come in a row."""

    def __init__(self, like: Tensor, device: torch.device, fetch: Callable[[], Tensor] | None) -> None:
        """With no `fetch`, it stands for `like` itself."""
        self.form = _meta_like(like)
        self.device = device
        self.fetch = fetch
        self.held = None if fetch else _bytes_of(like)
        """This rank's own version of the bytes, once something has written them or may do so."""
        self._checksum: object = None

    @property
    def is_written(self) -> bool:
        return self.held is not None and Checksums({"": self.held}).facts() != self._checksum

    def read(self) -> Tensor:
        """Its bytes, which must stay as they are."""
        if self.held is not None:
            return self.held
        if (last := Remote._last_fetched) is None or last[0] is not self:
            assert self.fetch is not None
            value, data = self.fetch(), self.blank()
            if not isinstance(value, Tensor) or (value.shape, value.dtype) != (self.form.shape, self.form.dtype):
                raise FxplaceError("this tensor no longer exists on its home rank, or has another shape or dtype.")
            _view(data, self.form).copy_(value)
            last = Remote._last_fetched = self, data
        return last[1]

    def hold(self) -> Tensor:
        if self.held is None:
            self.held, Remote._last_fetched = self.read(), None
            self._checksum = Checksums({"": self.held}).facts()
        return self.held

    def write(self, data: Tensor) -> None:
        self.held, self._checksum = data if self.held is None else self.held.copy_(data), None

    def blank(self) -> Tensor:
        return torch.zeros(self.form.untyped_storage().nbytes(), dtype=torch.uint8, device=HOST)

    def forget(self) -> None:
        """From now on it has the home's value again."""
        self.held = Remote._last_fetched = None

    def expire(self, reason: str) -> None:
        def refuse() -> Tensor:
            raise FxplaceError(f"this tensor stood for data on another rank, {reason}. To keep a value, `clone()` it.")

        self.fetch = refuse
        self.forget()

    def shell(self, like: Tensor | None = None) -> Tensor:
        """`like` is a view of the storage."""
        shell = _meta_like(self.form if like is None else like)
        vars(shell)[REMOTE], shell.__class__ = self, Shell
        return shell


class Shell(Tensor):
    """A `meta` tensor underneath, which claims to be on a device of this rank."""

    is_meta = False
    device = property(lambda self: remote_of(self).device)
    is_cpu = property(lambda self: self.device.type == "cpu")
    is_cuda = property(lambda self: self.device.type == "cuda")

    def get_device(self) -> int:
        return -1 if self.device.index is None else int(self.device.index)

    def detach(self) -> Tensor:
        with torch_compat.without_subclasses():
            return remote_of(self).shell(self)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        is_whole = isinstance(value, Shell) and _layout(value) == _layout(remote_of(value).form)
        if not is_whole:
            value = value.detach().clone() if isinstance(value, Shell) else value.detach()
        remote = remote_of(value) if is_whole else Remote(value, value.device, None)
        with torch_compat.without_subclasses():
            vars(torch_compat.TensorBase)["data"].__set__(self, _meta_like(value))
        vars(self)[REMOTE] = remote

    @property
    def grad(self) -> Tensor | None:
        return vars(self)[GRAD_KEEPER].grad if GRAD_KEEPER in vars(self) else None

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if GRAD_KEEPER in vars(self):
            vars(self)[GRAD_KEEPER].grad = value
        elif value is not None:
            raise FxplaceError("a view of a tensor on another rank cannot have a gradient. `clone()` it first.")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with torch_compat.without_subclasses():
            if (key := id(remote := remote_of(self))) not in memo:  # Tied tensors stay tied.
                memo[key] = remote.read().to(remote.device, copy=True)
            twin = self._real(memo[key])
        vars(twin).update(copy.deepcopy(vars(twin), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved from the host, and so takes no room on a GPU."""
        with torch_compat.without_subclasses():
            return self._real(remote_of(self).hold()).__reduce_ex__(protocol)

    def _real(self, data: Tensor) -> Tensor:
        real = _view(data, self).requires_grad_(self.requires_grad)
        real = nn.Parameter(real, self.requires_grad) if isinstance(self, nn.Parameter) else real
        vars(real).update({key: value for key, value in vars(self).items() if not key.startswith("_fxplace")})
        return real

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "_has_compatible_shallow_copy_type":  # Or `Module.to` would make a new parameter.
            return True
        if name == "__dlpack__" or kwargs.get("async_op"):
            raise FxplaceError(f"`{name}` could write to a tensor on another rank unseen. Give it a `clone()`.")
        with torch_compat.without_subclasses():
            if needs_no_data(function):
                return function(*args, **kwargs)
            if name == "equal" and len(args) == 2 and args[0].shape != args[1].shape:
                return False
            if name in _GIVE_MEMORY:
                return function(_view(remote_of(args[0]).hold(), args[0]))
            result = _Op(name, args, kwargs).run(function)
        if name in ("numpy", "__array__"):
            result.flags.writeable = False
        return result


class _Op:
    """One call of a torch function, on real tensors in place of its shells."""

    def __init__(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        self._name, self._arguments = name, (args, kwargs)
        self._loaded: dict[Remote, tuple[Tensor | None, Tensor]] = {}
        """The bytes as they were, unless all will be overwritten, and the bytes that the op works on."""
        self._pairs: dict[int, tuple[Tensor, Tensor]] = {}
        """Each real operand with its shell."""
        targets = [each for each in (*args[1:], *kwargs.values()) if isinstance(each, str | torch.device)]
        self._is_download = name == "cpu" or (name == "to" and "cpu" in map(str, targets))

    def run(self, function: Callable[..., Any]) -> Any:
        args, kwargs = torch_compat.tree_map_only(Shell, self._load, self._arguments)
        if not self._pairs:
            raise FxplaceError(f"`{self._name}` cannot reach a tensor on another rank here. Give it a `clone()`.")
        result = function(*args, **kwargs)
        for real, shell in self._pairs.values():
            is_moved = _storage(real) is not _storage(self._loaded[remote_of(shell)][1])
            if is_moved or real.grad_fn or _layout(real) != _layout(shell):
                raise FxplaceError(
                    f"`{self._name}` would change the shape, storage or history of a tensor that lives on another "
                    "rank. Write under `torch.no_grad()`, or assign `.data`."
                )
        # The bytes tell of a write, since some kernels leave the version counter alone.
        for remote, (before, data) in self._loaded.items():
            if before is None or (data is not before and not torch.equal(before, data := data.to(before.device))):
                remote.write(data)
        return torch_compat.tree_map_only(Tensor, self._as_shell, result) if _has_tensors(result) else result

    def _load(self, shell: Tensor) -> Tensor:
        remote, args = remote_of(shell), self._arguments[0]
        if remote not in self._loaded:
            device = HOST if self._is_download else remote.device
            is_whole = shell.nbytes == remote.form.untyped_storage().nbytes()
            is_source = any(isinstance(each, Shell) and remote_of(each) is remote for each in args[1:2])
            if self._name == "copy_" and shell is args[0] and is_whole and not is_source:
                self._loaded[remote] = None, remote.blank()
            else:
                before = remote.read()
                is_own = before is remote.held and device == remote.device and self._name not in ("numpy", "__array__")
                self._loaded[remote] = before, before.to(device, copy=not is_own)
        real = _view(self._loaded[remote][1], shell)
        if shell.requires_grad:
            real.requires_grad_().register_hook(_refuse_gradient)
        self._pairs[id(real)] = real, shell
        return real

    def _as_shell(self, result: Tensor) -> Tensor:
        """A result that shares an operand's memory must pass its writes on."""
        for remote, (before, data) in self._loaded.items():
            is_alias = result.layout is torch.strided and _storage(result) is _storage(data)
            if is_alias and (before is None or data.device == remote.device):
                if id(result) in self._pairs:
                    return self._pairs[id(result)][1]
                if result.is_conj() or result.is_neg():
                    raise FxplaceError(f"`{self._name}` cannot view a tensor on another rank. Give it a `clone()`.")
                return remote.shell(result).requires_grad_(result.requires_grad)
        return result


def needs_no_data(function: Any) -> bool:
    return getattr(function, "__name__", "") in _NEED_NO_DATA and function not in _VIEW_ATTRIBUTES


def remote_of(shell: Tensor) -> Remote:
    return vars(shell)[REMOTE]  # type: ignore[no-any-return]


@functools.cache
def mixed_with(mixin: type, kind: type) -> type:
    """The class that a tensor of `kind` takes on between calls."""
    return mixin if kind is Tensor else type(f"{mixin.__name__}{kind.__name__}", (mixin, kind), {})


@functools.cache
def mend_grouping() -> None:
    """torch sorts tensors by device in C++, which would take a shell for `meta`, and send its partners there."""
    original = getattr(*torch_compat.GROUPING_BY_DEVICE)

    def blank(shell: Tensor) -> Tensor:
        return torch.empty(0, dtype=shell.dtype, device=shell.device)

    def group(lists: Any, with_indices: bool = False) -> Any:
        if not any(isinstance(each, Shell) for tensors in lists for each in tensors):
            return original(lists, with_indices)
        blanks = torch_compat.tree_map_only(Shell, blank, lists)
        return {
            key: ([[tensors[at] for at in indices if tensors] for tensors in lists], indices if with_indices else [])
            for key, (_, indices) in original(blanks, True).items()
        }

    setattr(*torch_compat.GROUPING_BY_DEVICE, group)


@functools.cache
def mend_wrapper(kind: Any) -> None:
    """A wrapper's dispatch runs with torch functions off, and would take its parts for plain `meta` tensors."""
    original = kind.__torch_dispatch__

    def dispatch(_: type, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = (each for each in torch_compat.tree_leaves((args, kwargs)) if isinstance(each, Tensor))
        has_shells = any(isinstance(part, Shell) for each in tensors for part in parts_of(each).values())
        with torch_compat.with_torch_functions() if has_shells else contextlib.nullcontext():
            return original(op, types, args, kwargs or {})

    kind.__torch_dispatch__ = classmethod(dispatch)


def _refuse_gradient(_: Tensor) -> None:
    raise FxplaceError(
        "`backward()` has reached a weight that lives on another rank, which plain PyTorch can only read. Compile this "
        "step too, or call `step.gather()` on every rank first."
    )


def _has_tensors(value: Any) -> bool:
    """`tolist()` may give a million numbers."""
    return isinstance(value, Tensor) or (isinstance(value, tuple | list) and any(map(torch.is_tensor, value[:8])))


def _storage(tensor: Tensor) -> Any:
    return tensor.untyped_storage()


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _view(data: Tensor, like: Tensor) -> Tensor:
    blank = torch.empty(0, dtype=like.dtype, device=data.device)
    return blank.set_(data.untyped_storage(), like.storage_offset(), like.shape, like.stride())


def _meta_like(like: Tensor) -> Tensor:
    last = sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    flat = torch.empty(like.storage_offset() + (last + 1 if like.numel() else 0), dtype=like.dtype, device="meta")
    return flat.as_strided(like.shape, like.stride(), like.storage_offset()).detach()
