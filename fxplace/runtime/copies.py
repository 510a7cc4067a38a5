"""Copies between the devices of one process, on side streams.

The source's worker marks, with an event, when the values are ready. The target's worker starts the copy, so that it
alone decides when its memory is taken, and waits for it only just before the first reader.

Both ends belong to the compute streams' memory pools, and each is kept until its compute stream has waited for the
copy. With `record_stream`, freed blocks would stay unusable for as long as the host runs ahead of the device.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxplace.core.machine.streams import current_stream, has_streams
from fxplace.runtime.pinned_pool import PinnedPool

Bundles = list[tuple[Any, ...]]


class InFlight(NamedTuple):
    """One end of a copy."""

    bundles: Bundles
    event: Any


class BlockingRoute:
    """The way from one device to another where one has no streams, as MPS has none."""

    def __init__(self, source: torch.device, target: torch.device) -> None:
        self._source, self._target = source, target

    def depart(self, bundles: Bundles) -> InFlight:
        return InFlight(bundles, None)

    def fetch(self, departed: InFlight, is_offload: bool = False) -> tuple[InFlight, InFlight]:
        """Start the copy. Returns what the target must `land`, and what the source must `release`."""
        copies = self._map(lambda value: value.to(self._target), departed.bundles)
        return InFlight(copies, None), departed

    def land(self, arriving: InFlight) -> Bundles:
        return arriving.bundles

    def release(self, leaving: InFlight) -> None:
        pass

    def finish(self) -> None:
        pass

    def _map(self, copy: Callable[[Tensor], Tensor], bundles: Bundles) -> Bundles:
        def moved(value: Any) -> Any:
            # Fused attention keeps its seed on the host, whichever device it runs on.
            if not isinstance(value, Tensor) or value.device != self._source:
                return value
            if 0 not in value.stride():
                return copy(value)
            return copy(without_repeats(value, value.stride())).expand(value.shape)

        return [tuple(map(moved, bundle)) for bundle in bundles]


class Route(BlockingRoute):
    def __init__(self, source: torch.device, target: torch.device, pool: PinnedPool) -> None:
        super().__init__(source, target)
        self._pool = pool
        self._streams = {
            device: torch.get_device_module(device).Stream(device)
            for device in (source, target)
            if device.type != "cpu"
        }
        self._last_upload: Any = None

    def depart(self, bundles: Bundles) -> InFlight:
        return InFlight(bundles, current_stream(self._source).record_event())

    def fetch(self, departed: InFlight, is_offload: bool = False) -> tuple[InFlight, InFlight]:
        if departed.event is not None:
            self._streams[self._source].wait_event(departed.event)
        if self._target.type == "cpu":
            side = self._streams[self._source]
            with side:
                copies = self._map(self._offload if is_offload else self._download, departed.bundles)
            done = side.record_event()
        else:
            copies, done = self._copy_to_device(departed.bundles)
        return InFlight(copies, done), InFlight(departed.bundles, done)

    def land(self, arriving: InFlight) -> Bundles:
        if self._target.type == "cpu":
            arriving.event.synchronize()
        else:
            current_stream(self._target).wait_event(arriving.event)
        return arriving.bundles

    def release(self, leaving: InFlight) -> None:
        current_stream(self._source).wait_event(leaving.event)

    def finish(self) -> None:
        """Make later work, such as the optimizer's write to a weight, wait for the copies that still read it."""
        for device, stream in self._streams.items():
            current_stream(device).wait_stream(stream)
        if self._last_upload is not None:  # The caller may refill its pinned batch as soon as the step returns.
            self._last_upload.synchronize()
            self._last_upload = None

    def _download(self, value: Tensor) -> Tensor:
        return value.to(self._target, non_blocking=True)

    def _offload(self, value: Tensor) -> Tensor:
        if self._source.type != "cuda":
            return self._download(value)
        return self._pool.empty_like(value, self._streams[self._source]).copy_(value, non_blocking=True)

    def _copy_to_device(self, bundles: Bundles) -> tuple[Bundles, Any]:
        pairs: list[tuple[Tensor, Tensor]] = []

        def allocate(value: Tensor) -> Tensor:
            pairs.append((value, torch.empty_like(value, device=self._target)))
            return pairs[-1][1]

        copies, side = self._map(allocate, bundles), self._streams[self._target]
        side.wait_stream(current_stream(self._target))  # Queued kernels may still use the memory just allocated.
        with contextlib.ExitStack() as stack:
            for stream in self._streams.values():
                stack.enter_context(stream)
            for value, copy in pairs:
                copy.copy_(value, non_blocking=True)
        done = side.record_event()
        for value, _ in pairs if self._source.type == "cpu" else ():
            if not self._pool.note_reader(value, done):
                self._last_upload = done
        return copies, done


def route_between(source: torch.device, target: torch.device, pool: PinnedPool) -> BlockingRoute:
    can_overlap = all(each.type == "cpu" or has_streams(each) for each in (source, target))
    return Route(source, target, pool) if can_overlap else BlockingRoute(source, target)


def without_repeats(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Narrow each expanded dimension to one element."""
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)]
