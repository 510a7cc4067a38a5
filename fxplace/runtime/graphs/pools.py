"""The memory and the streams on which a step's graphs are captured.

All graphs of one call are captured in the order in which they will be replayed, while the schedule frees each value as
usual. So they can share one pool on each GPU, which grows no larger than the plan's peak. Calls never overlap, so
other sizes and other plans share it too.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fxplace.core import torch_compat


class GraphPools:
    def __init__(self) -> None:
        self.reserved: Counter[torch.device] = Counter()
        """Bytes."""
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._handle = torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def capturing(self, graph: Any, devices: Sequence[torch.device]) -> Iterator[None]:
        """The other devices join the capture on streams that fork from the first one's."""
        first, *others = map(self._stream, devices)
        before = list(map(torch.cuda.memory_reserved, devices))
        with torch_compat.ONE_TRACE_AT_A_TIME, contextlib.ExitStack() as stack:
            for stream in others:
                stack.enter_context(stream)
                stack.enter_context(torch_compat.allocating_from(self._handle, stream.device))
            stack.enter_context(first)
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                for stream in others:
                    stream.wait_stream(first)
                yield
                for stream in others:
                    first.wait_stream(stream)
            except BaseException:
                self._abandon(graph, first.device)
                raise
            try:
                graph.capture_end()
            except RuntimeError:
                self._abandon(None, first.device)
                raise
        for device, old in zip(devices, before, strict=True):
            self.reserved[device] += max(0, torch.cuda.memory_reserved(device) - old)

    def _stream(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
            weakref.finalize(self, torch_compat.hold_pool(self._handle, device)).atexit = False
        return self._streams[device]

    def _abandon(self, graph: Any, device: torch.device) -> None:
        """A failed capture leaves the allocator and the generator in the middle of it. One that works ends that."""
        with contextlib.suppress(RuntimeError):
            if graph is not None:
                graph.capture_end()
                return
        with contextlib.suppress(RuntimeError):
            torch_compat.stop_allocating_from(self._handle, device)
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin(capture_error_mode="thread_local")
        torch.zeros((), device=device)
        empty.capture_end()
