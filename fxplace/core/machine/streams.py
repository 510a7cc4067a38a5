"""An accelerator's streams. The host has none, and nor has MPS."""

import contextlib
from typing import Any

import torch


def has_streams(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(torch.get_device_module(device), "current_stream")


def current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device)


def synchronize(device: torch.device) -> None:
    if has_streams(device):
        current_stream(device).synchronize()
    elif device.type != "cpu":
        torch.get_device_module(device).synchronize()


def selecting(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make `device` the current one. Otherwise torch opens a context, of half a gigabyte, on device 0."""
    return torch.get_device_module(device).device(device) if has_streams(device) else contextlib.nullcontext()
