"""A null GPU: a small C library, preloaded under torch's real CUDA build, that accepts every call and computes nothing.

All of torch's host code runs: the CUDA trace, the choice of kernels and their argument checks, both caching allocators
and `ProcessGroupNCCL`. Streams are wall-clock deadlines. No value, no Triton kernel and no real speed can be seen.

`python -m tests.support.null_gpu ARGS` runs `python ARGS` on it.
"""

import ctypes
import os

IS_LOADED = "NULL_GPU_LIBRARY" in os.environ


def _library():
    return ctypes.CDLL(os.environ["NULL_GPU_LIBRARY"])


def counter(name):
    """One of the library's `null_` variables. Its `value` can be read and set."""
    return ctypes.c_long.in_dll(_library(), f"null_{name}")


def counted(name, work):
    before = counter(name).value
    work()
    return counter(name).value - before


def contexts():
    """The GPUs on which this process has opened a context."""
    flags = (ctypes.c_long * 8).in_dll(_library(), "null_has_context")
    return [index for index, is_open in enumerate(flags) if is_open]
