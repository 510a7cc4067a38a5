"""The null GPU: four GPUs for torch's real CUDA build, on a machine that has none.

`python -m tests.support.null_gpu ARGS` runs `python ARGS` on it.

- `driver/` is preloaded in place of CUDA, cuBLAS, cuDNN and NCCL, so all of torch's host code runs: the choice of
  kernels and their checks, both caching allocators, CUDA graphs and `ProcessGroupNCCL`.
- `kernels/` gives values. Where an op launches a kernel, its CPU kernel is queued on the stream instead. An op that has
  none raises. With `GPU_VALUES=0` nothing is computed and the host reads zeros, for large models and host timings.
- Queued work really runs later. `GPU_ORDER` says when: `late`, the default, runs only what a wait forces, `early` runs
  side streams as soon as they may, `now` runs everything at once, and a number draws a mix. Unordered accesses to the
  same bytes are counted as races in any order.
"""

import contextlib
import ctypes
import functools
import os
import warnings

IS_LOADED = "NULL_GPU_FOLDER" in os.environ
HAS_VALUES = bool(os.environ.get("NULL_GPU_KERNELS"))
_driver = ctypes.CDLL(None) if IS_LOADED else None
_order = [os.environ.get("GPU_ORDER", "late")]


def install():
    """torch calls this at the end of its own import."""
    from tests.support.null_gpu import cudnn

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That kernels are overridden.
        cudnn.install()
        if HAS_VALUES:
            from tests.support.null_gpu import triton_interpreter

            ctypes.CDLL(os.environ["NULL_GPU_KERNELS"]).wrap_cuda_kernels()
            triton_interpreter.install()


def counter(name):
    """One of the driver's `null_` variables. Its `value` can be read and set.

    `slowdown` multiplies the time for which the host may poll, or do something else, before queued work is run.
    """
    return ctypes.c_long.in_dll(_driver, f"null_{name}")


def counted(name, work):
    before = counter(name).value
    work()
    return counter(name).value - before


def contexts():
    """The GPUs on which this process has opened a context."""
    flags = (ctypes.c_long * 8).in_dll(_driver, "null_has_context") if IS_LOADED else ()
    return [index for index, is_open in enumerate(flags) if is_open]


@contextlib.contextmanager
def in_order(order):
    """As `GPU_ORDER`, for a while. None changes nothing."""
    with contextlib.ExitStack() as stack:
        if order is not None:
            stack.callback(_set_order, _order[0])
            _set_order(order)
        yield


def _set_order(order):
    _order[0] = order
    _driver.null_set_order(str(order).encode())


@contextlib.contextmanager
def without_values():
    """As `GPU_VALUES=0`, for a while. It does nothing on other devices."""
    with contextlib.ExitStack() as stack:
        if IS_LOADED:
            stack.callback(setattr, counter("computes"), "value", counter("computes").value)
            counter("computes").value = 0
        yield


def as_here():
    """A picklable function that gives another process this one's order and values."""
    return functools.partial(_adopt, _order[0], counter("computes").value) if IS_LOADED else int


def _adopt(order, computes):
    _set_order(order)
    counter("computes").value = computes


def take_races():
    """How many the work that has run since the last call has had. Other devices count none."""
    if not IS_LOADED:
        return 0
    races, counter("races").value = counter("races").value, 0
    return races
