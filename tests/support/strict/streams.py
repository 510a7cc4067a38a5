"""Streams and events, shaped like those of torch.cuda."""

import itertools

import torch

from . import clocks, memory, transfers
from .current import DEVICE_COUNT, device_index, selected

# CUDA also deals side streams from a pool of this size. Here it keeps clocks short in a long test run.
POOL_SIZE = 32

_DEVICE_TYPE = int(torch._C._autograd.DeviceType.PrivateUse1)
_side_stream_ids = [itertools.cycle(range(1, POOL_SIZE + 1)) for _ in range(DEVICE_COUNT)]


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, *, stream_id=None):
        index = device_index(device)
        if stream_id is None:
            stream_id = next(_side_stream_ids[index])
        stream = super().__new__(cls, stream_id=stream_id, device_index=index, device_type=_DEVICE_TYPE)
        stream.key = (index, stream_id)
        return stream

    def __enter__(self):
        selected.saved.append((selected.device, selected.streams[self.device_index]))
        selected.device = self.device_index
        selected.streams[self.device_index] = self.key
        return self

    def __exit__(self, *exception):
        selected.device, selected.streams[self.device_index] = selected.saved.pop()

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        with memory.ledger():
            clocks.wait(self.key, event.clock)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        self.record_event().synchronize()

    def query(self):
        return self.record_event().query()


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.clock = {}

    def record(self, stream=None):
        with memory.ledger():
            self.clock = clocks.now(selected.streams[selected.device] if stream is None else stream.key)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        transfers.synchronize(self.clock)

    def query(self):
        """Always true, so that polling ends. A host that has seen the event complete is ordered after it."""
        self.synchronize()
        return True


def current_stream(device=None) -> Stream:
    index, stream_id = selected.streams[device_index(device)]
    return Stream(index, stream_id=stream_id)


def default_stream(device=None) -> Stream:
    return Stream(device, stream_id=0)


def synchronize(device=None) -> None:
    with memory.ledger():
        for stream in clocks.streams_of(device_index(device)):
            transfers.synchronize(clocks.now(stream))


def record_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    with memory.ledger():
        block = tensor.untyped_storage().block
        block.recorded = {*block.recorded, (stream.device_index, stream.stream_id)}
