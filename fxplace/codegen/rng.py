"""Random ops whose results do not depend on the placement or on thread timing.

Each call takes one seed from torch's generator, and each (op, micro-batch) derives its own from that.
"""

import threading
from collections import defaultdict
from typing import Any

import torch

from fxplace.core import torch_compat

_MASK = 2**64 - 1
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
        self._has_own_generator = "generator" in names and device.type in ("cpu", "cuda")

    def __call__(self, seed: int, /, *args: Any, **kwargs: Any) -> Any:
        seed = derive(seed, self._ordinal)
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
