"""Registering the devices with torch, and covering for the parts of a backend that exist only in C++."""

import functools
import threading

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import autocast, device_module, kernels, transfers

# Ahead of torch's own deserializers, which would ask for an allocator.
_DESERIALIZER_PRIORITY = 7

_install_lock = threading.Lock()
# Kernels stay registered only while their library is alive.
_libraries: list[torch.library.Library] = []


def install() -> None:
    """Register the backend "sim" for the rest of the process. Further calls do nothing."""
    with _install_lock:
        if _libraries:
            return
        _setup_privateuseone_for_python_backend("sim", device_module)
        aten, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
        _libraries.extend((aten, fallbacks))
        kernels.register(aten)
        autocast.register(aten, fallbacks)
        _keep_backward_on_calling_thread()
        _allocate_storages_through_tensors()
        # DataLoader pins as soon as an accelerator exists, and there is no pinned allocator.
        aten.impl("_pin_memory", transfers.pin, "CPU")


def _keep_backward_on_calling_thread() -> None:
    # The engine makes a queue for sim:0 alone. Its switch is per thread, so it is set around each call.
    run_backward = torch.autograd.graph._engine_run_backward

    @functools.wraps(run_backward)
    def run_on_calling_thread(*args, **kwargs):
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward = run_on_calling_thread


def _copy_storage(storage: torch.UntypedStorage, device) -> torch.UntypedStorage:
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.to(device, copy=True).untyped_storage()


def _allocate_storages_through_tensors() -> None:
    # deepcopy and torch.load construct a bare storage, which crashes on a device without an allocator.
    stock_clone = torch.UntypedStorage.clone

    def clone(storage):
        return _copy_storage(storage, storage.device) if storage.device.type == "sim" else stock_clone(storage)

    def restore(storage, location):
        return _copy_storage(storage, location) if location.partition(":")[0] == "sim" else None

    torch.UntypedStorage.clone = clone
    torch.serialization.register_package(_DESERIALIZER_PRIORITY, lambda storage: None, restore)
