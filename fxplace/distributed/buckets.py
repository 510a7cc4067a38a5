"""How tensors lie in a message. Both ends know every shape from the plan, so only data is sent."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, fx

from fxplace.core import torch_compat
from fxplace.core.ir import local_shape
from fxplace.core.sizes import ROWS, START, Dim, Extent, dense_strides, evaluator, memory_order, without_repeats
from fxplace.planning.schedule.pricing import SENT_ALONE
from fxplace.runtime.copies import Bundles

_ALIGNMENT = 16
"""Elements. Some kernels need their inputs aligned."""


class _Item(NamedTuple):
    """A tensor as it travels: in its traced memory order, with no gaps, and each expanded dimension once."""

    shape: list[int]
    strides: tuple[int, ...]
    order: list[int]
    span: int
    dtype: torch.dtype

    @classmethod
    def of(cls, value: Tensor, shape: Sequence[int]) -> Self:
        strides = tuple(dense_strides(shape, value))
        span = math.prod(size for size, stride in zip(shape, strides, strict=True) if stride or not size)
        return cls(list(shape), strides, memory_order(value), span, value.dtype)

    @property
    def is_plain(self) -> bool:
        return self.span > 0 and self.strides == torch.empty(self.shape, device="meta").stride()


@dataclass
class _Message:
    dtype: torch.dtype
    size: int = 0
    pieces: list[int] = field(default_factory=list)
    """The positions of its items, and for each gap between them, minus its length."""
    forms: list[Tensor] = field(default_factory=list)
    """For each piece, a `meta` tensor of the shape in which it is cut out."""

    def add(self, piece: int, shape: Sequence[int]) -> None:
        self.pieces.append(piece)
        self.forms.append(torch.empty(shape, device="meta"))
        self.size += math.prod(shape)

    def join(self, tensors: Sequence[Tensor], device: torch.device) -> Tensor:
        gaps = {at: torch.zeros(-at, dtype=self.dtype, device=device) for at in set(self.pieces) if at < 0}
        flat = torch_compat.flatten_together([tensors[at] if at >= 0 else gaps[at] for at in self.pieces])
        return flat.resolve_conj().resolve_neg()


class Bucket:
    """Lays some bundles out as flat buffers. torch joins and cuts each in one call: a model has many small tensors."""

    def __init__(self, bundles: Sequence[Sequence[fx.Node]], shapes: Sequence[Sequence[int]]) -> None:
        self._ends = list(itertools.accumulate(map(len, bundles), initial=0))
        items = [
            _Item.of(node.meta["val"], shape) for node, shape in zip(itertools.chain(*bundles), shapes, strict=True)
        ]
        self._rearranged = {position: item for position, item in enumerate(items) if not item.is_plain}
        messages: dict[object, _Message] = {}
        for position, item in enumerate(items):
            if item.span:
                is_alone = item.span * item.dtype.itemsize >= SENT_ALONE
                message = messages.setdefault(position if is_alone else item.dtype, _Message(item.dtype))
                if gap := -message.size % _ALIGNMENT:
                    message.add(-gap, [gap])
                message.add(position, [item.span] if position in self._rearranged else item.shape)
        self._messages = list(messages.values())

    def blank(self, device: torch.device) -> list[Tensor]:
        return [torch.empty(each.size, dtype=each.dtype, device=device) for each in self._messages]

    def pack(self, bundles: Bundles, device: torch.device) -> list[Tensor]:
        """A tensor that travels alone, and already lies as it must, is its own buffer."""
        tensors = list(itertools.chain.from_iterable(bundles))
        for position, item in self._rearranged.items():
            tensors[position] = without_repeats(tensors[position], item.strides).permute(item.order)
        tensors = [each if each.device == device else each.to(device) for each in tensors]
        return [message.join(tensors, device) for message in self._messages]

    def unpack(self, buffers: Sequence[Tensor], device: torch.device) -> Bundles:
        found: dict[int, Tensor] = {}
        for message, buffer in zip(self._messages, buffers, strict=True):
            found.update(zip(message.pieces, torch_compat.cut_apart(buffer.to(device), message.forms), strict=True))
        for position, item in self._rearranged.items():
            flat = found[position] if item.span else torch.empty(0, dtype=item.dtype, device=device)
            found[position] = flat.as_strided(item.shape, item.strides)
        return [tuple(map(found.__getitem__, range(start, end))) for start, end in itertools.pairwise(self._ends)]


def bucket_maker(
    bundles: Sequence[Sequence[fx.Node]], batch: Dim, symbols: tuple[Any, ...]
) -> Callable[[Extent], Bucket]:
    """Gives the bucket for a call's sizes. One whose shapes never vary, as those of weights, is made once."""
    shapes = [tuple(local_shape(node, ROWS, batch)) for node in itertools.chain(*bundles)]
    formulas = list(dict.fromkeys(size for shape in shapes for size in shape if type(size) is not int))
    evaluate = evaluator(tuple(formulas), (START, ROWS, *symbols))

    @functools.lru_cache(maxsize=64)
    def make(values: tuple[int, ...]) -> Bucket:
        known = dict(zip(formulas, values, strict=True))
        return Bucket(bundles, [[known.get(size, size) for size in shape] for shape in shapes])

    return lambda extent: make(evaluate(*extent))
