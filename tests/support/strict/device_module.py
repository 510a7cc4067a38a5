"""What `torch.sim` holds: the part of torch.cuda that fxplace and torch itself call."""

import contextlib

import torch

from . import memory
from .current import DEVICE_COUNT, device_index, selected
from .streams import Event, Stream, current_stream, default_stream, synchronize

__all__ = ["Event", "Stream", "current_stream", "default_stream", "synchronize"]

memory_allocated = memory.used
max_memory_allocated = memory.peak
reset_peak_memory_stats = memory.reset_peak

# torch.utils.checkpoint saves a backend's random state only when this is set.
_initialized = True


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return DEVICE_COUNT


def get_device_name(device=None):
    device_index(device)
    return "Simulated device"


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def current_device():
    return selected.device


def set_device(device):
    selected.device = device_index(device)


@contextlib.contextmanager
def device(device):
    previous = selected.device
    set_device(device)
    try:
        yield
    finally:
        selected.device = previous


def stream(stream):
    return contextlib.nullcontext() if stream is None else stream


def set_stream(stream):
    selected.device = stream.device_index
    selected.streams[stream.device_index] = stream.key


def mem_get_info(device=None):
    total = memory.capacity(device)
    return max(total - memory.used(device), 0), total


# The devices draw from the host's generator, so that random ops stay bit-equal to a run on the CPU.
def get_rng_state(device=None):
    return torch.get_rng_state()


def set_rng_state(new_state, device=None):
    torch.set_rng_state(new_state)


def manual_seed_all(seed):
    torch.default_generator.manual_seed(seed)
