"""Random ops whose results do not depend on the placement or on thread timing.

Each call takes one seed from torch's generator, and each (op, micro-batch) derives its own from that.
"""

import threading
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxplace.core import torch_compat

_MASK = 2**64 - 1
_DRAWS_IN_CACHE = 2**15
_locks: dict[object, threading.Lock] = defaultdict(threading.Lock)


def new_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def derive(seed: int, part: int) -> int:
    """SplitMix64's finaliser, which makes neighbouring parts give unrelated seeds."""
    mixed = (seed + (part + 1) * 0x9E3779B97F4A7C15) & _MASK
    mixed = ((mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    mixed = ((mixed ^ (mixed >> 27)) * 0x94D049BB133111EB) & _MASK
    return mixed ^ (mixed >> 31)


class SeededOp:
    def __init__(self, op: Any, ordinal: int, device: torch.device) -> None:
        self.__name__ = "seeded"
        self._op = op
        self._ordinal = ordinal
        self._device = device
        self._generator = torch_compat.default_generator(device)
        names = [argument.name for argument in torch_compat.schema_of(op).arguments]
        self._draws_masks_on_host = op is torch.ops.aten.bernoulli.p and self._generator is torch.default_generator
        self._has_own_generator = "generator" in names and device.type in ("cpu", "cuda")

    def __call__(self, seed: int, /, *args: Any, **kwargs: Any) -> Any:
        seed = derive(seed, self._ordinal)
        if self._draws_masks_on_host and args[0].dtype is torch.float32:
            return dropout_mask(seed, *args)
        if self._has_own_generator:
            return self._op(*args, **kwargs | {"generator": torch.Generator(self._device).manual_seed(seed)})
        # The op can use only its device's default generator, which other workers may share.
        with _locks[self._generator]:
            state = self._generator.get_state()
            self._generator.manual_seed(seed)
            try:
                return self._op(*args, **kwargs)
            finally:
                self._generator.set_state(state)


def dropout_mask(seed: int, like: Tensor, share: float) -> Tensor:
    """`bernoulli`, from 32 bits an element. torch's CPU kernel is serial, and takes a quarter of a BERT's step."""
    mask, bits = torch.empty(like.shape, dtype=torch.float32, device="cpu"), np.random.SFC64(seed)
    values = mask.numpy().reshape(-1)
    for start in range(0, len(values), _DRAWS_IN_CACHE):
        part = values[start : start + _DRAWS_IN_CACHE]
        np.less(bits.random_raw(-(-len(part) // 2)).view(np.uint32)[: len(part)], round(share * 2**32), out=part)
    return mask.to(like.device)
