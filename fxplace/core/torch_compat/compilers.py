"""Dynamo and Inductor."""

import contextlib
import copy
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxplace.core.torch_compat.ops import with_plain_dispatch

COMPILED_CALL = "compile_wrapper"
"""The name of the function that `torch.compile` returns."""
FLEX_ATTENTION = torch.ops.higher_order.flex_attention


def flex_blocks(block_mask: Sequence[Any]) -> list[Any] | None:
    """The counts, columns and size of a block mask's partial blocks, and of its full ones. None if it has no blocks."""
    sizes = block_mask[-3], block_mask[-2]
    return None if sizes[0] >= 2**30 else [(*block_mask[2:4], sizes), (*block_mask[4:6], sizes)]


def keeping_triton_ops() -> contextlib.AbstractContextManager[Any]:
    """AOTAutograd would replace a `triton_op` with its launches, which only Inductor can run."""
    return importlib.import_module("torch._functorch.config").patch(decompose_custom_triton_ops=False)  # type: ignore[no-any-return]


def allow_nested_compile() -> contextlib.AbstractContextManager[Any]:
    """Trace through `torch.compile` instead of refusing it."""
    return importlib.import_module("torch._dynamo").config.patch(error_on_nested_fx_trace=False)  # type: ignore[no-any-return]


def inductor_compile(module: fx.GraphModule, inputs: Sequence[Any], settings: dict[str, Any]) -> Callable[..., Any]:
    """`inputs` are fake tensors and symbolic sizes."""
    with with_plain_dispatch(), torch.no_grad():
        compiled: Callable[..., Any] = importlib.import_module("torch._inductor").compile(
            copy.deepcopy(module), inputs, settings
        )
    return compiled
