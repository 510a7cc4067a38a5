"""Finds attention masks that are just the causal one.

Seeing fake tensors, Hugging Face builds a dense mask where eager would pass `is_causal=True`, which takes half the
work. A mask that follows from sizes alone can be worked out during the trace.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor, fx

from fxplace.capture.python.authorship import current_line
from fxplace.capture.recorder import Recorder
from fxplace.core import ir, torch_compat
from fxplace.core.ops import traits
from fxplace.core.ops.traits import Trait
from fxplace.core.sizes import Values, shape_of, value_of, varies

_LARGEST_MASK = 2**29


class CausalMasks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._verdicts: dict[fx.Node, bool] = {}

    def is_causal(self, mask: Tensor, query: Tensor, key: Tensor) -> bool:
        node, length = self._recorder.node_of(mask), shape_of(query)[-2]
        is_square = shape_of(mask)[-2:] == (length, length) and shape_of(key)[-2] == length
        if (
            not is_square
            or mask.requires_grad
            or mask.dim() > query.dim()
            or (steps := _steps_from_sizes(node)) is None
        ):
            return False
        if node not in self._verdicts:
            sizes = self._recorder.fakes.sizes
            values = {variable.symbol: value for variable, value in zip(sizes.variables, sizes.values, strict=True)}
            check = functools.partial(_gives_causal_mask, steps)
            self._verdicts[node] = math.prod(value_of(size, values) for size in mask.shape) <= _LARGEST_MASK and check(
                values
            )
            if self._verdicts[node] and values:
                sizes.guards.checks.append((check, current_line()))
        return self._verdicts[node]


def _steps_from_sizes(mask: fx.Node) -> list[fx.Node] | None:
    """The nodes that make it, in order. None if it depends on anything else than sizes."""
    found: set[fx.Node] = set()
    pending = [mask]
    while pending:
        if (node := pending.pop()) in found:
            continue
        found.add(node)
        if not varies(node.meta.get("val")):
            if node.op != "call_function" or ir.is_random(node) or traits.has(node.target, Trait.UNINITIALISED):
                return None
            pending += node.all_input_nodes
    for alias in (aliases := list(found)):
        for user in set(alias.users) - found if isinstance(alias.meta.get("val"), Tensor) else ():
            if ir.is_mutating(user):  # It may have changed the mask since.
                return None
            aliases += [user] * ir.is_view(user)
    return sorted(found)


def _gives_causal_mask(steps: list[fx.Node], sizes: Values) -> bool:
    values: dict[fx.Node, Any] = {}
    with torch_compat.outside_trace(), torch_compat.without_autocast(), torch.no_grad():
        for node in steps:
            if varies(node.meta.get("val")):
                values[node] = value_of(node.meta["val"], sizes)
                continue
            op: Any = node.target
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = op(*args, **({**kwargs, "device": "cpu"} if "device" in kwargs else kwargs))
        mask = values[steps[-1]]
        expected = torch.ones(mask.shape[-2:], dtype=torch.bool, device="cpu").tril()
        if mask.dtype is not torch.bool:
            mask, expected = mask.clamp(min=(lowest := torch.finfo(mask.dtype).min)), ~expected * lowest
        return bool((mask == expected).all())
