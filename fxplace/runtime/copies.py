"""Copies between the devices of one process, on side streams.

The source's worker marks, with an event, when the values are ready. The target's worker starts the copy, so that it
alone decides when its memory is taken, and waits for it only just before the first reader.

Both ends belong to the compute streams' memory pools, and each is kept until its compute stream has waited for the
copy. With `record_stream`, freed blocks would stay unusable for as long as the host runs ahead of the device.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxplace.core.machine.streams import current_stream, has_streams
from fxplace.core.sizes import without_repeats
from fxplace.runtime.pinned_pool import PinnedPool, PinnedPools

Bundles = list[tuple[Any, ...]]
DownloadPools = Sequence[PinnedPool | None]
"""For each value of a copy to the host, where its pinned memory comes from. None leaves that to torch."""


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

    def fetch(self, departed: InFlight, pools: DownloadPools = ()) -> tuple[InFlight, InFlight]:
        """Start the copy. Returns what the target must `land`, and what the source must `release`."""
        copies = self._map(lambda value: value.to(self._target), departed.bundles)
        return InFlight(copies, None), departed

    def land(self, arriving: InFlight) -> Bundles:
        return arriving.bundles

    def release(self, leaving: InFlight) -> None:
        pass

    def finish(self) -> None:
        pass

    def _travels(self, value: Any) -> bool:
        """Fused attention keeps its seed on the host, whichever device it runs on."""
        return isinstance(value, Tensor) and value.device == self._source

    def _map(self, copy: Callable[[Tensor], Tensor], bundles: Bundles) -> Bundles:
        def moved(value: Any) -> Any:
            if not self._travels(value):
                return value
            if 0 not in value.stride():
                return copy(value)
            return copy(without_repeats(value, value.stride())).expand(value.shape)

        return [tuple(map(moved, bundle)) for bundle in bundles]


class StreamRoute(BlockingRoute):
    def __init__(self, source: torch.device, target: torch.device, pools: PinnedPools) -> None:
        super().__init__(source, target)
        self._pools = pools
        self._streams = {
            device: torch.get_device_module(device).Stream(device)
            for device in (source, target)
            if device.type != "cpu"
        }
        self._last_upload: Any = None

    def depart(self, bundles: Bundles) -> InFlight:
        return InFlight(bundles, current_stream(self._source).record_event())

    def fetch(self, departed: InFlight, pools: DownloadPools = ()) -> tuple[InFlight, InFlight]:
        if departed.event is not None:
            self._streams[self._source].wait_event(departed.event)
        if self._target.type == "cpu":
            copies, done = self._copy_to_host(departed.bundles, pools)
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

    def _copy_to_host(self, bundles: Bundles, pools: DownloadPools) -> tuple[Bundles, Any]:
        values, side = itertools.chain.from_iterable(bundles), self._streams[self._source]
        remaining = (pool for value, pool in zip(values, pools, strict=False) if self._travels(value))
        pooled: list[tuple[PinnedPool, Tensor]] = []

        def download(value: Tensor) -> Tensor:
            if (pool := next(remaining, None)) is None:
                return value.to(self._target, non_blocking=True)
            pooled.append((pool, copy := pool.empty_like(value, side)))
            return copy.copy_(value, non_blocking=True)

        with side:
            copies = self._map(download, bundles)
        done = side.record_event()
        for pool, copy in pooled:
            pool.note_copy(copy, done)
        return copies, done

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
            self._pools.state.note_copy(value, done)
            # Pageable memory has been staged by now, and no one else can write to an activation.
            if not self._pools.activations.note_copy(value, done) and value.is_pinned():
                self._last_upload = done
        return copies, done


def route_between(source: torch.device, target: torch.device, pools: PinnedPools) -> BlockingRoute:
    can_overlap = all(each.type == "cpu" or has_streams(each) for each in (source, target))
    return StreamRoute(source, target, pools) if can_overlap else BlockingRoute(source, target)
