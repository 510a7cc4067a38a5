"""Seeing the same bytes as a host tensor and as a device tensor.

Each device storage carries `host`, the CPU storage that owns its bytes, and `block`, its record in the ledger.
"""

import ctypes

import torch

from . import memory

CPU = torch.device("cpu")
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_DLPACK_DEVICE_OFFSET = 8
_DLPACK_EXTENSION_DEVICE = 12
_DLPackDevice = ctypes.c_int32 * 2
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_as_strided = torch.ops.aten.as_strided.default
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset


def _relabelled(host: torch.UntypedStorage, dtype: torch.dtype, device: int) -> torch.Tensor:
    # DLPack is the only way to choose a device index from Python.
    capsule = torch._C._to_dlpack(torch.empty(0, dtype=dtype, device=CPU).set_(host))
    label = _DLPackDevice.from_address(_capsule_address(capsule, b"dltensor") + _DLPACK_DEVICE_OFFSET)
    label[:] = _DLPACK_EXTENSION_DEVICE, device
    return torch._C._from_dlpack(capsule)


def laid_out_like(base: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    return _as_strided.redispatch(CPU_KEYS, base, model.shape, model.stride(), model.storage_offset())


def over_storage(storage: torch.UntypedStorage, model: torch.Tensor) -> torch.Tensor:
    """A host tensor over `storage` that reads its bytes as `model` does."""
    view = torch.empty(0, dtype=model.dtype, device=CPU)
    view.set_(storage, model.storage_offset(), model.shape, model.stride())
    if model.is_conj():
        torch._C._set_conj(view, True)
    if model.is_neg():
        torch._C._set_neg(view, True)
    return view


def host_view(tensor: torch.Tensor) -> torch.Tensor:
    return over_storage(tensor.untyped_storage().host, tensor)


def adopt(host_tensor: torch.Tensor, device: int) -> torch.Tensor:
    """Hand a new host tensor's storage to a device, without copying."""
    host = host_tensor.untyped_storage()
    flat = _relabelled(host, host_tensor.dtype, device)
    storage = flat.untyped_storage()
    storage.host = host
    storage.block = memory.track(storage, device)
    memory.charge(storage.block, host.nbytes())
    return laid_out_like(flat, host_tensor)


def follow_resize(tensor: torch.Tensor, view: torch.Tensor) -> None:
    """Repeat on a device tensor whatever resizing a CPU kernel did to its host view."""
    storage = tensor.untyped_storage()
    if storage.nbytes() != storage.host.nbytes():
        storage = _resized(storage)
        memory.charge(storage.block, storage.nbytes())
    if storage is not tensor.untyped_storage() or tensor.shape != view.shape or tensor.stride() != view.stride():
        _set_storage.redispatch(CPU_KEYS, tensor, storage, view.storage_offset(), view.shape, view.stride())


def _resized(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    def over(host: torch.UntypedStorage) -> torch.UntypedStorage:
        return _relabelled(host, torch.uint8, storage.block.device).untyped_storage()

    if hasattr(storage, "_swap_data_ptr_"):
        # Swapping keeps other views of the storage valid. Only a swap with an empty storage may change the size.
        for host in (torch.UntypedStorage(0), storage.host):
            storage._swap_data_ptr_(over(host))
        return storage
    # torch 2.11 cannot swap. The block is released with the first storage, so its successor keeps that alive.
    successor = over(storage.host)
    successor.host, successor.block, successor.forerunner = storage.host, storage.block, storage
    return successor
