"""Copies between devices and the host, and the host's waits for them."""

import ctypes
from typing import NamedTuple

import torch

from . import clocks, memory, storages
from .current import StreamKey, device_index, selected

INTEGER_POISON = 111


class _Download(NamedTuple):
    """A copy to the host that the host has not waited for."""

    stream: StreamKey
    tick: int
    target: torch.Tensor
    values: torch.Tensor

    def precedes(self, clock: clocks.Clock) -> bool:
        return clock.get(self.stream, 0) >= self.tick


_downloads: dict[tuple[StreamKey, int], _Download] = {}
_uploads: list[tuple[clocks.Clock, torch.UntypedStorage, bytes]] = []
"""Copies from pinned memory that the host has not waited for, each with what its source held."""
_copies: list[tuple[str, str, int]] = []


def copies() -> list[tuple[str, str, int]]:
    """The source, target and bytes of each copy between two devices since the last reset."""
    return list(_copies)


def forget_copies() -> None:
    _copies.clear()
    _uploads.clear()


def synchronize(clock: clocks.Clock) -> None:
    """Make the host wait for the clock, and deliver the downloads that it has now waited for."""
    with memory.ledger():
        host_clock = clocks.wait_on_host(clock)
        memory.free_what_the_host_has_waited_for()
        check_uploads()
        if not _downloads:
            return
        # Delivery is not an op of the caller's, so its autograd and tracing modes must not see it.
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._InferenceMode(True):
            for key, download in _downloads.copy().items():
                if download.precedes(host_clock):
                    download.target.copy_(download.values)
                    _downloads.pop(key, None)


def _content(storage: torch.UntypedStorage) -> bytes:
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())


def check_uploads() -> None:
    """A copy from pinned memory reads it some time before the host's wait for it ends."""
    for upload in list(_uploads):
        clock, storage, content = upload
        if is_changed := _content(storage) != content:
            clocks.races.append("missing wait: the host overwrote pinned memory that a copy may still be reading")
        if is_changed or clocks.host_has_passed(clock):
            _uploads[:] = (each for each in _uploads if each is not upload)


def pin(tensor: torch.Tensor, device=None) -> torch.Tensor:
    pinned = tensor.clone()
    pinned.untyped_storage().is_page_locked = True
    return pinned


def _byte_span(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


def _downloads_before(tensor: torch.Tensor, action: str, stream: StreamKey, clock: clocks.Clock) -> list[_Download]:
    """The downloads into a host tensor that the clock comes after. Any others into it are reported."""
    ordered = []
    span = _byte_span(tensor)
    for download in list(_downloads.values()):
        other_span = _byte_span(download.target)
        if span.start >= other_span.stop or other_span.start >= span.stop:
            continue
        if download.precedes(clock):
            ordered.append(download)
        else:
            clocks.races.append(
                f"missing wait: a copy on {clocks.describe(stream)} {action} host memory that "
                f"a copy on {clocks.describe(download.stream)} may still be writing"
            )
    return ordered


def _upload(source: torch.Tensor, target: torch.Tensor, non_blocking: bool) -> None:
    stream = selected.streams[target.device.index]
    with memory.ledger():
        clock = memory.launch("a copy", stream, [], [target.untyped_storage().block])
        if arrived := _downloads_before(source, "reads", stream, clock):
            # The stream sees the values, while the host must go on seeing poison.
            private = source.untyped_storage().clone()
            for download in arrived:
                storages.over_storage(private, download.target).copy_(download.values)
            source = storages.over_storage(private, source)
        storages.host_view(target).copy_(source)
        if non_blocking and hasattr(storage := source.untyped_storage(), "is_page_locked"):
            _uploads.append((clock, storage, _content(storage)))
    if not non_blocking:
        synchronize(clock)


def _download(source: torch.Tensor, target: torch.Tensor, non_blocking: bool) -> None:
    stream = selected.streams[source.device.index]
    # A view of its own, so that writing later leaves the caller's version counter alone.
    target = storages.over_storage(target.untyped_storage(), target)
    with memory.ledger():
        clock = memory.launch("a copy", stream, [source.untyped_storage().block], [])
        _downloads_before(target, "overwrites", stream, clock)
        if non_blocking:
            values = storages.host_view(source).clone()
            target.fill_(torch.nan if target.is_floating_point() or target.is_complex() else INTEGER_POISON)
            _downloads[stream, clock[stream]] = _Download(stream, clock[stream], target, values)
            return
    synchronize(clock)
    target.copy_(storages.host_view(source))


def _copy_on_devices(source: torch.Tensor, target: torch.Tensor) -> None:
    # CUDA copies on the source's current stream, fenced on both sides against the target's current stream.
    stream, target_stream = selected.streams[source.device.index], selected.streams[target.device.index]
    storages.host_view(target).copy_(storages.host_view(source))
    with memory.ledger():
        clocks.wait(stream, clocks.now(target_stream))
        clock = memory.launch("a copy", stream, [source.untyped_storage().block], [target.untyped_storage().block])
        clocks.wait(target_stream, clock)


def copy_from(source, target, non_blocking=False):
    """The kernel behind `copy_`."""
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    if not target.numel():
        return target
    if source.is_cpu:
        _upload(source, target, non_blocking)
    elif target.is_cpu:
        _download(source, target, non_blocking)
    else:
        _copy_on_devices(source, target)
    if source.device != target.device:
        _copies.append((str(source.device), str(target.device), target.nbytes))
    return target


def to_copy(source, *, dtype=None, layout=None, device=None, pin_memory=None, non_blocking=False, memory_format=None):
    """The kernel behind `to`. The stock one asks for pinned memory, which needs an allocator in C++."""
    if not isinstance(source, torch.Tensor):
        return torch.full((), source, dtype=dtype, device=device)
    device = device or source.device
    model = storages.host_view(source) if source.device.type == "sim" else source
    target = torch.empty_like(
        model,
        dtype=dtype,
        device=storages.CPU if device.type == "sim" else device,
        memory_format=memory_format or torch.preserve_format,
    )
    if target.is_meta:
        return target
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if device.type == "sim":
        target = storages.adopt(target, device_index(device))
    return copy_from(source, target, non_blocking)
