"""Small pieces of work that show how fast a device does each kind of work in the cost model."""

import functools
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fxplace.runtime import kernels
from fxplace.runtime.native import NativeBackend
from fxplace.runtime.timing import seconds_for

aten = torch.ops.aten
_LONG_ENOUGH = 4e-3
"""A probe grows until it takes this many seconds, or reaches its largest size."""
_VECTORS = [4**power for power in range(6, 14)]
_MATRICES = [2**power for power in range(5, 13)]
_BATCHES = [4**power for power in range(5)]


class Probe(NamedTuple):
    work: Callable[[], object]
    amount: float


Recipe = Callable[[], Probe] | None
"""Makes a probe when its turn comes, so that only one holds memory. None if the device cannot do such work."""


def long_enough(device: torch.device, make: Callable[[int], Probe], sizes: Sequence[int]) -> Recipe:
    recipe = None
    for size in sizes:
        try:
            seconds = seconds_for(make(size).work, device, repeats=2)
        except (torch.OutOfMemoryError, NotImplementedError):
            break
        recipe = functools.partial(make, size)
        if seconds > _LONG_ENOUGH:
            break
    return recipe


def rates_of(recipes: Mapping[str, Recipe], device: torch.device, passes: int = 5) -> dict[str, float]:
    """Units a second. The probes take turns, so that a hiccup spoils one pass and not one kind."""

    def unit_seconds(probe: Probe) -> float:
        return seconds_for(probe.work, device, repeats=1) / probe.amount

    times: dict[str, list[float]] = {kind: [] for kind in recipes}
    for _, (kind, recipe) in itertools.product(range(passes), recipes.items()):
        times[kind].append(unit_seconds(recipe()) if recipe else 1e-6)
    return {kind: 1 / statistics.median(seconds) for kind, seconds in times.items()}


class DeviceProbes:
    def __init__(self, device: torch.device, threads: int) -> None:
        self._device = device
        self._threads = threads

    def by_kind(self) -> dict[str, Recipe]:
        """Drawing on an accelerator would move the user's generator on, so there is no probe for that."""
        makers: dict[str, tuple[Callable[[int], Probe], Sequence[int]]] = {
            "ops": (self._ops, [20, 200]),
            "bytes": (self._streaming, _VECTORS),
            "matmul": (self._matmul, _MATRICES),
            "half_matmul": (lambda size: self._matmul(size, torch.bfloat16), _MATRICES),
            "convolution": (self._convolution, _BATCHES),
            "attention": (self._attention, _BATCHES),
            "transcendentals": (self._transcendentals, _VECTORS),
            **({"draws": (self._draws, _VECTORS)} if self._device.type == "cpu" else {}),
        }
        return {kind: long_enough(self._device, *maker) for kind, maker in makers.items()}

    def _filled(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.full(shape, 0.5, dtype=dtype, device=self._device)

    def _ops(self, count: int) -> Probe:
        tiny = self._filled(4, 4)
        if self._device.type != "cpu":
            return Probe(lambda: [aten.mul.Tensor(tiny, tiny) for _ in range(count)], count)
        graph = fx.Graph()
        start = graph.placeholder("tiny")
        chain = [start]
        for op in itertools.islice(itertools.cycle([aten.mm.default, aten.minimum.default]), count):
            chain.append(graph.call_function(op, (chain[-1], start)))
            chain[-1].meta["val"] = tiny
        run = NativeBackend().fuse(chain[1:], [start], chain[-1:])
        return Probe(lambda: run(tiny), count)

    def _streaming(self, size: int) -> Probe:
        tensors = [self._filled(size) for _ in range(8)]

        def work() -> None:
            for one, other in itertools.pairwise(tensors):
                torch.add(one, other)

        return Probe(work, 7 * 3 * tensors[0].nbytes)

    def _matmul(self, size: int, dtype: torch.dtype = torch.float32) -> Probe:
        matrix = self._filled(size, size, dtype=dtype)
        may_choose = self._device.type == "cpu" and dtype is torch.float32
        is_onednn = may_choose and kernels.prefers_onednn(size, size, size, False, self._threads)
        return Probe(lambda: (kernels.onednn_matmul if is_onednn else torch.mm)(matrix, matrix), 2 * size**3)

    def _convolution(self, batch: int) -> Probe:
        images, filters = self._filled(batch, 64, 32, 32), self._filled(64, 64, 3, 3)
        return Probe(lambda: F.conv2d(images, filters, padding=1), 2 * images.numel() * 64 * 9)

    def _attention(self, batch: int) -> Probe:
        heads = self._filled(batch, 4, 128, 64)
        return Probe(lambda: F.scaled_dot_product_attention(heads, heads, heads), 4 * heads.numel() * 128)

    def _transcendentals(self, size: int) -> Probe:
        values = self._filled(size)
        return Probe(lambda: F.gelu(values), size)

    def _draws(self, size: int) -> Probe:
        values, generator = self._filled(size), torch.Generator()
        return Probe(lambda: values.bernoulli_(0.5, generator=generator), size)
