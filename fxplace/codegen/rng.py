"""Random ops whose results do not depend on the placement or on thread timing.

Each call takes one seed from torch's generator, and each (op, micro-batch) derives its own from that. A
recomputation starts from the same seed, or in a plan that draws as eager does, from the same state of the generator.
"""

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxplace.core import torch_compat
from fxplace.core.sizes import without_repeats

_MASK = 2**64 - 1
_DRAWS_IN_CACHE = 2**15
_WIDEST_LOAD = 32
"""Bytes."""
_locks: dict[object, threading.Lock] = defaultdict(threading.Lock)


def new_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def seed_of(seed: int, microbatch: int | None, number: int) -> int:
    """That of one random op, from the call's."""
    return _derive(_derive(seed, -1 if microbatch is None else microbatch), number)


def _derive(seed: int, part: int) -> int:
    """SplitMix64's finaliser, which makes neighbouring parts give unrelated seeds."""
    mixed = (seed + (part + 1) * 0x9E3779B97F4A7C15) & _MASK
    mixed = ((mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    mixed = ((mixed ^ (mixed >> 27)) * 0x94D049BB133111EB) & _MASK
    return mixed ^ (mixed >> 31)


class _Layout(NamedTuple):
    """Which element gets which number depends on the strides, and on CUDA on the width of the kernel's loads."""

    strides: tuple[int, ...]
    misalignment: int

    @classmethod
    def of(cls, value: Any) -> "_Layout | None":
        return cls(value.stride(), value.data_ptr() % _WIDEST_LOAD) if isinstance(value, Tensor) else None

    def impose_on(self, tensor: Tensor) -> Tensor:
        if _Layout.of(tensor) == self:
            return tensor
        offset = self.misalignment // tensor.itemsize
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, self.strides, strict=True))
        copy = tensor.new_empty(offset + span).as_strided(tensor.shape, self.strides, offset)
        without_repeats(copy, self.strides).copy_(without_repeats(tensor, self.strides))
        return copy


FirstDraws = dict[int, tuple[Tensor | None, list[_Layout | None]]]
"""For each op that is recomputed: the generator's state if there is no seed, and the layouts of its arguments."""


class Draws(NamedTuple):
    """What the random ops of one micro-batch draw from."""

    seed: int
    """The call's. 0 if they use the generator as it stands."""
    firsts: FirstDraws
    microbatch: int | None = None
    generator_for: Callable[[int | None, int], torch.Generator] | None = None
    """While a CUDA graph is captured, in which no generator can be seeded."""


class RandomOp:
    def __init__(self, op: Any, number: int, device: torch.device, is_repeated: bool) -> None:
        self.__name__ = "draw"
        self._op = op
        self._number = number
        self._device = device
        self._is_repeated = is_repeated
        self._generator = torch_compat.default_generator(device)
        names = [argument.name for argument in torch_compat.schema_of(op).arguments]
        self._draws_masks_on_host = op is torch.ops.aten.bernoulli.p and self._generator is torch.default_generator
        self._has_own_generator = "generator" in names and device.type in ("cpu", "cuda")

    def __call__(self, draws: Draws, /, *args: Any, **kwargs: Any) -> Any:
        start: Any = draws.seed and seed_of(draws.seed, draws.microbatch, self._number)
        if first := draws.firsts.get(self._number):
            pairs = zip(args, first[1], strict=True)
            args = tuple(layout.impose_on(each) if layout else each for each, layout in pairs)
        elif self._is_repeated:
            state = None if draws.seed else self._generator.get_state()
            draws.firsts[self._number] = state, list(map(_Layout.of, args))
        if not draws.seed:
            return self._from_default(first[0], args, kwargs) if first else self._op(*args, **kwargs)
        if self._draws_masks_on_host and args[0].dtype is torch.float32:
            return dropout_mask(start, *args)
        if draws.generator_for:
            start = draws.generator_for(draws.microbatch, self._number)
        elif self._has_own_generator:
            start = torch.Generator(self._device).manual_seed(start)
        if self._has_own_generator:
            return self._op(*args, **kwargs | {"generator": start})
        return self._from_default(start, args, kwargs)

    def _from_default(self, start: Any, args: Any, kwargs: Any) -> Any:
        """The op can use only its device's default generator, which other workers may share."""
        generator = self._generator
        with _locks[generator]:
            is_captured = isinstance(start, torch.Generator)
            put: Any = generator.graphsafe_set_state if is_captured else generator.set_state
            before = generator.graphsafe_get_state() if is_captured else generator.get_state()
            try:
                generator.manual_seed(start) if isinstance(start, int) else put(start)
                return self._op(*args, **kwargs)
            finally:
                put(before)


def dropout_mask(seed: int, like: Tensor, share: float) -> Tensor:
    """`bernoulli`, from 32 bits an element. torch's CPU kernel is serial, and takes a quarter of a BERT's step."""
    mask, bits = torch.empty(like.shape, dtype=torch.float32, device="cpu"), np.random.SFC64(seed)
    values = mask.numpy().reshape(-1)
    for start in range(0, len(values), _DRAWS_IN_CACHE):
        part = values[start : start + _DRAWS_IN_CACHE]
        np.less(bits.random_raw(-(-len(part) // 2)).view(np.uint32)[: len(part)], round(share * 2**32), out=part)
    return mask.to(like.device)
