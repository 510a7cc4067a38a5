"""Records `flex_attention` as ordinary ops, so that it is placed and split like any other attention.

Its mask function runs once, on indices that broadcast. The mask is thus dense, and no block is skipped.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxplace.capture.calls.forms import tensors_among
from fxplace.capture.recording import sites
from fxplace.core import torch_compat

if TYPE_CHECKING:
    from fxplace.capture.recording.recorder import Recorder

_RANK = 4
"""Sample, head, query and key."""


def attend(recorder: "Recorder", _: Any, args: Any, __: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, and each row's log-sum-exp and largest score in base 2."""
    query, key, value, score_mod, block_mask, scale = args[:6]
    with recorder:
        shape = (*query.shape[:3], key.shape[2])
        indices = [_along(dim, size, query.device) for dim, size in enumerate(shape)]
        mask = _for_each_element(recorder, block_mask[-1], *indices)
        # Only torch's fused kernel goes by the blocks. They can differ from the function if they are made by hand.
        if sites.is_under_compile("flex_attention") and (blocks := torch_compat.flex_blocks(block_mask)):
            mask = (mask & _spread(indices, *blocks[0])) | _spread(indices, *blocks[1])
        mask = mask.reshape(*[1] * (_RANK - mask.dim()), *mask.shape)
        if dtype := torch_compat.autocast_dtype(recorder.device.type):
            query, key, value = (each.to(dtype) for each in (query, key, value))
        if (groups := query.shape[1] // key.shape[1]) > 1:
            key, value = (each[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2) for each in (key, value))
        key, value = (each.expand(shape[0], -1, -1, -1) for each in (key, value))
        with torch_compat.autocast_as(recorder.device.type, None):
            wide = torch.promote_types(query.dtype, torch.float32)
            plain = query.to(wide) @ key.to(wide).mT * scale
            changed = _for_each_element(recorder, score_mod, plain, *indices)
            scores = torch.where(mask, changed.to(wide), -math.inf).expand(shape)
            if changed is plain:  # Then no plan computes the scores, unless the step uses the statistics.
                output = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
            else:
                output = torch.ops.aten._safe_softmax(scores, -1).to(query.dtype) @ value
            is_empty = (scores == -math.inf).all(-1, keepdim=True)
            totals = scores.masked_fill(is_empty, 0).logsumexp(-1).masked_fill(is_empty.squeeze(-1), -math.inf)
            return output, totals / math.log(2), scores.detach().amax(-1) / math.log(2)


def _along(dim: int, size: int, device: torch.device) -> Tensor:
    return torch.arange(size, device=device)[tuple(slice(None) if each == dim else None for each in range(_RANK))]


def _spread(indices: list[Tensor], counts: Tensor | None, columns: Tensor, sizes: tuple[int, int]) -> Tensor | bool:
    """Whether each element lies in one of the listed blocks."""
    if counts is None:
        return False
    rows, wanted = indices[2].flatten() // sizes[0], indices[3].flatten() // sizes[1]
    is_listed = torch.arange(columns.shape[-1], device=columns.device) < counts[..., None]
    blocks = torch.arange(-(-len(wanted) // sizes[1]), device=columns.device)
    dense = ((columns[..., None] == blocks) & is_listed[..., None]).any(-2)
    return dense.index_select(-2, rows).index_select(-1, wanted)


def _for_each_element(recorder: "Recorder", function: Callable[..., Any], *operands: Tensor) -> Tensor:
    with _PerElement(recorder, operands):
        result = function(*operands)
    return result if isinstance(result, Tensor) else torch.tensor(result)


class _PerElement(TorchFunctionMode):
    """The function takes its operands for scalars. Each value that follows from them has four dimensions in front."""

    def __init__(self, recorder: "Recorder", operands: tuple[Tensor, ...]) -> None:
        super().__init__()
        self._recorder, self._values = recorder, {id(each): each for each in operands}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = [each for each in tensors_among((args, kwargs)) if id(each) in self._values]
        name = getattr(function, "__name__", "")
        if not own or name.startswith("new_") or name == "__get__":
            return function(*args, **kwargs or {})
        index = args[1] if name == "__getitem__" else None
        parts = index if type(index) is tuple else (index,)
        is_lookup = all(isinstance(each, Tensor | int) for each in parts)
        if is_lookup:  # An int would be a dimension of its own, and not one of those that broadcast.
            leading = args[0].shape[:_RANK] if id(args[0]) in self._values else ()
            parts = (*(_along(dim, size, args[0].device) for dim, size in enumerate(leading)), *parts)
            args = (args[0], tuple(torch.full((), each) if type(each) is int else each for each in parts))
        result = function(*args, **kwargs or {})
        is_elementwise = isinstance(result, Tensor) and all(each.dim() == _RANK for each in (*own, result))
        if not (is_lookup or is_elementwise):
            what = f"a function of `flex_attention` calls `{name}`, which is not elementwise"
            self._recorder.refuse(what, "Use only lookups and elementwise ops, as the fused kernel needs too.")
        self._values[id(result)] = result
        return result
