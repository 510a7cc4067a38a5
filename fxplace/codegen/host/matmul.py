"""Chooses the host's matrix multiplication by measurement.

Which of torch's default BLAS and oneDNN is faster depends on the processor and the shape. Both keep full single
precision.
"""

import functools
import statistics

import torch
from torch import Tensor

from fxplace.core import torch_compat
from fxplace.core.machine.disk_cache import remembered
from fxplace.core.machine.timing import seconds_for, using_threads

_FEWEST_FLOPS = 2**23
_LARGEST_PROBE = 1024
_WORTH_SWITCHING = 0.9


def prefers_onednn(rows: int, depth: int, columns: int, is_left_transposed: bool, threads: int) -> bool:
    """Whether oneDNN should multiply a single-precision rows x depth matrix by a depth x columns one."""
    if (
        torch_compat.onednn_linear() is None
        or not torch.backends.mkldnn.enabled
        or 2 * rows * depth * columns < _FEWEST_FLOPS
    ):
        return False
    sizes = (min(_LARGEST_PROBE, 1 << (size.bit_length() - 1)) for size in (rows, depth, columns))
    return _is_onednn_faster(*sizes, is_left_transposed, threads)


@functools.cache
def _is_onednn_faster(rows: int, depth: int, columns: int, is_left_transposed: bool, threads: int) -> bool:
    def measure() -> float:
        left = (
            torch.ones(depth, rows, device="cpu").float().t()
            if is_left_transposed
            else torch.ones(rows, depth, device="cpu").float()
        )
        right = torch.ones(depth, columns, device="cpu").float()
        ratios = []
        with using_threads(threads), torch_compat.without_autocast():
            for _ in range(5):
                default = seconds_for(lambda: torch.mm(left, right), repeats=1)
                ratios.append(seconds_for(lambda: onednn_matmul(left, right), repeats=1) / default)
        return statistics.median(ratios)

    try:
        return (
            remembered(f"matmul {rows} {depth} {columns} {is_left_transposed} {threads}", measure, float)
            < _WORTH_SWITCHING
        )
    except RuntimeError:  # This build or processor lacks the kernel.
        return False


def onednn_matmul(left: Tensor, right: Tensor) -> Tensor:
    linear = torch_compat.onednn_linear()
    assert linear is not None
    result: Tensor = linear.default(left, right.t(), None, "none", [], "")
    return result
