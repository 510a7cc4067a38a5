"""Short texts that differ when tensors or numbers do."""

import zlib
from typing import Any

import torch
from torch import Tensor

from fxplace.core.machine.streams import current_stream, has_streams

_ROW_BYTES = 8 * 1021
"""A prime count of words, so that a tensor's own rows seldom line up with these."""
_READ_WHOLE = 2**16
"""Bytes."""


class Checksums:
    """Of the values as they are now. Reading them later waits for no kernel that is launched in between."""

    def __init__(self, values: dict[str, Any]) -> None:
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor) and not value.is_meta}
        self._texts = {name: repr(value) for name, value in values.items() if not isinstance(value, Tensor)}
        self._sketches = {
            name: _sketch(tensor).to("cpu", non_blocking=has_streams(tensor.device), copy=True)
            for name, tensor in tensors.items()
        }
        devices = {tensor.device for tensor in tensors.values()}
        self._arrivals = [current_stream(device).record_event() for device in devices if has_streams(device)]

    def facts(self) -> dict[str, str]:
        for event in self._arrivals:
            event.synchronize()
        return {name: f"{zlib.crc32(each.numpy().data):08x}" for name, each in self._sketches.items()} | self._texts


def _sketch(tensor: Tensor) -> Tensor:
    """Its bytes, or for a large tensor their integer sums by row and by column, which every device gets alike."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    if len(data) <= _READ_WHOLE:
        return data
    data = data.clone() if data.storage_offset() % 8 else data
    end = len(data) - len(data) % _ROW_BYTES
    words = data[:end].view(torch.int64).view(-1, _ROW_BYTES // 8)
    return torch.cat([words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), data[end:]])
