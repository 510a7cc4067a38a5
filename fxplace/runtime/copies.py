"""Copies between the devices of one process, on side streams.

The source's worker marks, with an event, when the values are ready. The target's worker starts the copy, so
that it alone decides when its memory is taken, and waits for it only just before the first reader.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Bundles = list[tuple[Any, ...]]


def current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device)


def mark(stream: Any, device: torch.device) -> Any:
    event = torch.get_device_module(device).Event()
    event.record(stream)
    return event


class Route:
    """The way from one device to another."""

    def __init__(self, source: torch.device, target: torch.device) -> None:
        self._source, self._target = source, target
        self._streams = {
            device: torch.get_device_module(device).Stream(device)
            for device in (source, target)
            if device.type != "cpu"
        }

    def depart(self, bundles: Bundles) -> tuple[Bundles, Any]:
        return bundles, mark(current_stream(self._source), self._source)

    def fetch(self, bundles: Bundles, ready: Any, prepare: Callable[[Bundles], Bundles]) -> tuple[Bundles, Any]:
        """Start to copy `prepare(bundles)`. Returns the copies and the event that ends them."""
        if ready is not None:
            side = self._streams[self._source]
            side.wait_event(ready)
            _keep_for(side, bundles, self._source)
        with contextlib.ExitStack() as stack:
            for stream in self._streams.values():
                stack.enter_context(stream)
            copies = [tuple(map(self._copy, bundle)) for bundle in prepare(bundles)]
        last = self._target if self._target in self._streams else self._source
        return copies, mark(self._streams[last], last)

    def land(self, copies: Bundles, done: Any) -> Bundles:
        if self._target.type == "cpu":
            done.synchronize()
        else:
            stream = current_stream(self._target)
            stream.wait_event(done)
            _keep_for(stream, copies, self._target)
        return copies

    def finish(self) -> None:
        """Make later work, such as the optimizer's write to a weight, wait for the copies that still read it."""
        for device, stream in self._streams.items():
            current_stream(device).wait_stream(stream)

    def _copy(self, value: Any) -> Any:
        # Fused attention keeps its seed on the host, whichever device it runs on.
        if not isinstance(value, Tensor) or value.device != self._source:
            return value
        if 0 not in value.stride():
            return value.to(self._target, non_blocking=True)
        return without_repeats(value, value.stride()).to(self._target, non_blocking=True).expand(value.shape)


def without_repeats(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Narrow each expanded dimension to one element."""
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)]


def _keep_for(stream: Any, bundles: Bundles, device: torch.device) -> None:
    """The allocator may reuse freed memory at once, unless it knows that another stream still works on it."""
    for bundle in bundles:
        for value in bundle:
            if isinstance(value, Tensor) and value.device == device and value.numel():
                value.record_stream(stream)
