"""Ops and their dispatch."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload


def schema_of(op: Any) -> Any:
    return op._schema


def overload_of_custom_op(definition: Any) -> Any:
    """Anything but what `torch.library.custom_op` returns is left as it is."""
    return getattr(definition, "_opoverload", definition)


def python_kernel_of(op: Any) -> Any:
    """The function that `torch.library.custom_op` has made it from, if any."""
    return getattr(torch._library.custom_ops.OPDEFS.get(op._name), "_init_fn", None)


def overload_name(op: Any) -> str:
    return str(op._overloadname)


def resolve_overload(packet: Any, args: Any, kwargs: Any) -> OpOverload | None:
    try:
        name = torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs)
    except RuntimeError:
        return None
    overload: OpOverload = getattr(packet, name)
    return overload


@functools.cache
def has_kernel(op: OpOverload, device_type: str) -> bool:
    is_private = device_type == torch._C._get_privateuse1_backend_name()
    key = "PrivateUse1" if is_private else torch._C._dispatch_key_for_device(device_type)
    return not torch._C._dispatch_has_kernel(op.name()) or bool(
        torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), key)
    )


def has_effect(op: Any) -> bool:
    return importlib.import_module("torch._higher_order_ops.effects")._get_effect(op) is not None


def decomposition(op: Any) -> Callable[..., Any]:
    return importlib.import_module("torch._decomp").decomposition_table[op]  # type: ignore[no-any-return]


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    """Skip autograd's kernels and its view tracking: the graph already holds the backward."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def without_decompositions() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisablePythonDispatcher()


@contextlib.contextmanager
def with_plain_dispatch() -> Iterator[None]:
    """Bring back autograd's kernels, which a running task skips."""
    keys = torch._C.DispatchKeySet
    default_in = keys(torch.DispatchKey.BackendSelect) | keys(torch.DispatchKey.ADInplaceOrView)
    with torch._C._ForceDispatchKeyGuard(default_in, keys(torch.DispatchKey.Undefined)), without_autocast():
        yield


def written_arguments(op: Any) -> list[str]:
    return [each.name for each in schema_of(op).arguments if each.alias_info and each.alias_info.is_write]
