"""The current device and each device's current stream, which belong to a thread as they do in CUDA."""

import threading

import torch

DEVICE_COUNT = 4

# A device index and a stream id. Id 0 is the default stream.
StreamKey = tuple[int, int]


class _Selection(threading.local):
    def __init__(self):
        self.device = 0
        self.streams = [(index, 0) for index in range(DEVICE_COUNT)]
        self.saved = []


selected = _Selection()


def device_index(device: torch.device | str | int | None) -> int:
    """Resolve any spelling of a device; one without an index means the current device."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "sim":
            raise ValueError(f"Expected a sim device, but got {device}.")
        device = device.index
    if device is None:
        return selected.device
    if not 0 <= device < DEVICE_COUNT:
        raise RuntimeError(f"invalid device ordinal {device}: the devices are sim:0 to sim:{DEVICE_COUNT - 1}.")
    return device
