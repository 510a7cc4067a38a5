"""Devices, their libraries, process groups and the profiler."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch


def default_generator(device: torch.device) -> torch.Generator:
    """A device with no generator of its own draws from the host's."""
    module = torch.get_device_module(device)
    if device.type == "mps":
        return module._get_default_mps_generator()  # type: ignore[no-any-return]
    if hasattr(module, "init"):
        module.init()  # The list of generators is empty until then.
    generators = getattr(module, "default_generators", None)
    return generators[device.index] if generators else torch.default_generator


def pin(address: int, nbytes: int) -> None:
    portable = 1  # Pinned for every GPU.
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, nbytes, portable))


def unpin(address: int) -> None:
    torch.cuda.cudart().cudaHostUnregister(address)


def register_generator(graph: Any, generator: torch.Generator) -> None:
    """From torch 2.14, a capture finds its generators by itself."""
    if torch.__version__ < "2.14":
        graph.register_generator_state(generator)


def hold_pool(handle: Any, device: torch.device) -> Callable[[], None]:
    """Keeps a private pool of the allocator's until the function that it returns is called."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, handle)
    stop_allocating_from(handle, device)
    return functools.partial(torch._C._cuda_releasePool, device.index, handle)


def stop_allocating_from(handle: Any, device: torch.device) -> None:
    torch._C._cuda_endAllocateToPool(device.index, handle)


@contextlib.contextmanager
def allocating_from(handle: Any, device: torch.device) -> Iterator[None]:
    """A graph routes only the allocations of its own device."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, handle)
    try:
        yield
    finally:
        stop_allocating_from(handle, device)
        torch._C._cuda_releasePool(device.index, handle)


def empty_pinned_cache() -> None:
    torch._C._host_emptyCache()


@contextlib.contextmanager
def switched(library: Any, is_on: bool) -> Iterator[None]:
    """Turn cuDNN or oneDNN on or off. Their own `flags` also reset TF32, and may raise for that."""
    put = torch._C._set_cudnn_enabled if library is torch.backends.cudnn else torch._C._set_mkldnn_enabled
    was_enabled = library.enabled
    put(is_on)
    try:
        yield
    finally:
        put(was_enabled)


def onednn_linear() -> Any:
    if not torch.backends.mkldnn.is_available():
        return None
    return getattr(torch.ops.mkldnn, "_linear_pointwise", None)


def store_of(group: Any) -> Any:
    """The key-value store through which a process group's ranks found each other."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def prefixed(store: Any, prefix: str) -> Any:
    return torch._C._distributed_c10d.PrefixStore(prefix, store)


def nccl_backend(store: Any, rank: int, size: int, timeout: Any) -> Any:
    backend: Any = torch.distributed.ProcessGroupNCCL
    options = backend.Options()
    options._timeout = timeout
    return backend(store, rank, size, options)


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)


def is_profiling_one_thread() -> bool:
    """Whether a profiler is on that sees only the thread that started it, as one does by default."""
    return is_profiling() and torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
