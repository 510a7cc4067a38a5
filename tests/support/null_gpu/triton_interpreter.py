"""What Triton's interpreter lacks for Inductor's kernels. It waits for the stream, and so hides their races."""

import ctypes
import functools
import math
import threading

import numpy as np
import torch
import triton.language as tl
from triton.backends.nvidia import driver
from triton.language.extra import libdevice
from triton.runtime import interpreter

_AS_IN_NUMPY = "tanh exp exp2 expm1 log log1p log2 sqrt sin cos floor ceil trunc isinf isnan signbit fmod"
_LIBDEVICE = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    "pow": np.power,
    "nearbyint": np.rint,
    "erf": np.vectorize(math.erf),
    "rsqrt": lambda values: 1 / np.sqrt(values),
}
_one_at_a_time = threading.Lock()
"""The interpreter patches the language's modules while a kernel runs."""


def _on_blocks(function, *operands):
    blocks = [each for each in operands if isinstance(each, tl.tensor)]
    values = np.asarray(function(*(each.handle.data if isinstance(each, tl.tensor) else each for each in operands)))
    dtype = tl.int1 if values.dtype == bool else blocks[0].dtype
    handle = interpreter.TensorHandle(values if dtype is tl.int1 else values.astype(blocks[0].handle.data.dtype), dtype)
    is_block = any(each.type.is_block() for each in blocks)
    return tl.tensor(handle, tl.block_type(dtype, list(values.shape)) if is_block else dtype)


def _upload_changes(_, on_device, on_host, named_on_device, named_on_host):
    """The interpreter's own writes the inputs back too, which would race with their other readers."""
    pairs = zip((*on_device, *named_on_device.values()), (*on_host, *named_on_host.values()), strict=True)
    for pair in pairs:
        if isinstance(pair[0], torch.Tensor):
            target, source = (each.new_empty(0, dtype=torch.uint8).set_(each.untyped_storage()) for each in pair)
            if not torch.equal(target.cpu(), source):
                target.copy_(source)


def _with_bfloat16(atomic):
    """The interpreter keeps bf16 as integers, and its atomics would add those."""

    def update(builder, kind, pointers, values, mask, *order):
        if values.dtype.scalar != tl.bfloat16:
            return atomic(builder, kind, pointers, values, mask, *order)
        assert kind.name == "FADD", kind
        before = np.zeros_like(values.data)
        for place in map(tuple, np.argwhere(mask.data)):
            cell = ctypes.c_uint16.from_address(int(pointers.data[place]))
            before[place], terms = cell.value, torch.tensor([cell.value, int(values.data[place])], dtype=torch.uint16)
            cell.value = int(terms.view(torch.bfloat16).sum().view(torch.uint16))
        return interpreter.TensorHandle(before, values.dtype.scalar)

    return update


def install():
    driver.CudaUtils.__init__ = lambda _: None  # It would compile the launcher, which is not needed.
    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, functools.partial(_on_blocks, function))
    builder = interpreter.InterpreterBuilder
    builder.create_atomic_rmw = _with_bfloat16(builder.create_atomic_rmw)
    run = interpreter.GridExecutor.__call__

    def run_alone(*args, **kwargs):
        with _one_at_a_time:
            return run(*args, **kwargs)

    interpreter.GridExecutor.__call__ = run_alone
    interpreter.GridExecutor._restore_args_dev = _upload_changes
