"""Small pieces of work that show how fast a device does each kind of work in the cost model."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fxplace.calibration.rates import Probe, Recipe, long_enough
from fxplace.codegen.backends import aten_fuser
from fxplace.codegen.host import matmul
from fxplace.codegen.rng import dropout_mask
from fxplace.core import ir, torch_compat

aten = torch.ops.aten
_COUNTS = [32]
_VECTORS = [4**power for power in range(6, 14)]
_MATRICES = [2**power for power in range(5, 13)]
_BATCHES = [4**power for power in range(5)]


def has_bfloat16(device: torch.device) -> bool:
    """The tensor cores of a V100 or a T4 take only fp16."""
    return device.type != "cuda" or torch.version.hip is not None or torch.cuda.get_device_capability(device) >= (8, 0)


class DeviceProbes:
    def __init__(self, device: torch.device, threads: int) -> None:
        self._device = device
        self._threads = threads
        self._is_host = device.type == "cpu"
        self._small_traffic = "cached_bytes" if self._is_host else "bytes"

    def by_kind(self) -> dict[str, Recipe]:
        """An accelerator's small kernels take only their launch, so it has no probes for what they would show."""
        vectors = _VECTORS if self._is_host else _VECTORS[:-1]
        half = torch.bfloat16 if has_bfloat16(self._device) else torch.float16
        makers: dict[str, tuple[Callable[[int], Probe], Sequence[int]]] = {
            "calls": (self._calls, [20, 200]),
            "ops": (self._ops, [1, 4]),
            "bytes": (self._memory_traffic, vectors),
            "matmul": (self._matmul, _MATRICES),
            "matmul_bytes": (self._thin_matmuls, _COUNTS if self._is_host else [1, 4, 16]),
            "half_matmul": (lambda size: self._matmul(size, half), _MATRICES),
            "convolution": (self._convolution, _BATCHES),
            "attention": (lambda batch: self._attention(batch, 128, 64), _BATCHES),
            "transcendentals": (self._transcendentals, vectors),
        }
        if self._is_host:
            makers |= {
                "cached_bytes": (self._in_cache, _COUNTS),
                "attention_rows": (lambda batch: self._attention(8 * batch, 8, 16), _BATCHES),
                "draws": (self._draws, _VECTORS),
            }
        return {kind: long_enough(self._device, *maker) for kind, maker in makers.items()}

    def _filled(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if self._device.type != "cuda":
            return torch.full(shape, 0.5, dtype=dtype, device=self._device)
        # A GPU runs about a tenth faster on constant data, which draws less power.
        return torch.rand(shape, dtype=dtype, device=self._device, generator=torch.Generator(self._device))

    def _as_a_task(self, function: Callable[..., Tensor], *inputs: Tensor) -> tuple[Callable[[], object], float]:
        """`function` on `inputs`, called as a task would call it, and the count of its ops."""
        graph = _traced(function, tuple(each.shape for each in inputs))
        calls = [node for node in graph.nodes if node.op == "call_function"]
        count = sum(0.5 if ir.is_view(node) else 1 for node in calls if node.target is not operator.getitem)
        if fuser := aten_fuser(self._device):
            function = functools.partial(fuser.fuse(None, calls, graph.find_nodes(op="placeholder"), calls[-1:]), ())  # type: ignore[assignment, arg-type]
        return functools.partial(function, *inputs), count

    def _calls(self, count: int) -> Probe:
        tiny = self._filled(4, 4)
        return Probe(lambda: [tiny.mul(tiny).shape for _ in range(count)], {"calls": count})

    def _ops(self, count: int) -> Probe:
        work, ops = self._as_a_task(_assorted_ops, self._filled(4, 8), self._filled(8, 8), self._filled(8))
        return Probe(lambda: [work() for _ in range(count)], {"ops": count * ops})

    def _memory_traffic(self, size: int) -> Probe:
        tensors = [self._filled(size) for _ in range(8)]

        def work() -> None:
            for one, other in itertools.pairwise(tensors):
                torch.add(one, other)

        return Probe(work, {"bytes": 7 * 3 * tensors[0].nbytes})

    def _in_cache(self, count: int) -> Probe:
        terms = [self._filled(2**16) for _ in range(count + 1)]
        return Probe(self._as_a_task(_sums, *terms)[0], {"cached_bytes": count * 3 * terms[0].nbytes, "ops": count})

    def _matmul(self, size: int, dtype: torch.dtype = torch.float32) -> Probe:
        matrix = self._filled(size, size, dtype=dtype)
        may_choose = self._is_host and dtype is torch.float32
        is_onednn = may_choose and matmul.prefers_onednn(size, size, size, False, self._threads)
        kind = "matmul" if dtype is torch.float32 else "half_matmul"
        amounts = {kind: 2 * size**3, "matmul_bytes": 3 * matrix.nbytes}
        return Probe(lambda: (matmul.onednn_matmul if is_onednn else torch.mm)(matrix, matrix), amounts)

    def _thin_matmuls(self, count: int) -> Probe:
        """Each has a weight of its own, as in a model: one that the same core has just used is much quicker."""
        if not self._is_host:  # One row and a large weight, so that reading that takes all of the time.
            row, weight = self._filled(1, 4096), self._filled(4096, 512 * count)
            return Probe(lambda: [row @ weight for _ in range(4)], {"matmul_bytes": 4 * weight.nbytes})
        rows, weight = self._filled(48, 192), self._filled(192, 192)
        each = {"matmul_bytes": weight.nbytes + 2 * rows.nbytes, "ops": 1, "matmul": 2 * 192 * rows.numel()}
        work, _ = self._as_a_task(_matmuls, rows, *((weight / 96).t() for _ in range(count)))
        return Probe(work, {kind: count * amount for kind, amount in each.items()})

    def _convolution(self, batch: int) -> Probe:
        channels, side = (64, 32) if self._is_host else (256, 16)  # With fewer, a GPU would wait for its memory.
        images, filters = self._filled(batch, channels, side, side), self._filled(channels, channels, 3, 3)
        ones, zeros = [1, 1], [0, 0]

        def work() -> None:
            made = F.conv2d(images, filters, padding=1)
            aten.convolution_backward(made, images, filters, [channels], ones, ones, ones, False, zeros, 1, [True] * 3)

        return Probe(work, {"convolution": 3 * 2 * images.numel() * channels * 9, "bytes": 5 * images.nbytes})

    def _attention(self, batch: int, length: int, width: int) -> Probe:
        heads = self._filled(batch, 4, length, width)
        rows = {"attention_rows": 4 * batch * length} if self._is_host else {}
        work = functools.partial(F.scaled_dot_product_attention, heads, heads, heads)
        return Probe(work, {"attention": 4 * heads.numel() * length, **rows, self._small_traffic: 4 * heads.nbytes})

    def _transcendentals(self, size: int) -> Probe:
        values = self._filled(size)
        # Into memory that it has had before, or this would mostly time page faults.
        work = functools.partial(aten.gelu.out, values, out=torch.empty_like(values))
        return Probe(work, {"transcendentals": size, self._small_traffic: 2 * values.nbytes})

    def _draws(self, size: int) -> Probe:
        values = self._filled(size)
        return Probe(lambda: dropout_mask(0, values, 0.5), {"draws": size})


def _assorted_ops(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """One simple op over and over would be several times quicker than those of a model."""
    for _ in range(6):  # Or workers would mostly be timed on passing the GIL.
        hidden = F.gelu(F.linear(F.layer_norm(rows, bias.shape, bias, bias), weight, bias))
        left, right = hidden.softmax(-1).chunk(2, -1)
        mixed = torch.cat([left * right, right.sigmoid()], -1)
        rows = (rows + mixed @ weight) / mixed.sum(0)
    return rows


def _sums(*terms: Tensor) -> Tensor:
    return functools.reduce(torch.add, terms)


def _matmuls(*factors: Tensor) -> Tensor:
    return functools.reduce(torch.mm, factors)


@functools.cache
def _traced(function: Callable[..., Tensor], shapes: tuple[torch.Size, ...]) -> fx.Graph:
    examples = [torch.empty(shape, dtype=torch.float32, device="cpu") for shape in shapes]
    graph: fx.Graph = torch_compat.make_fx(function, tracing_mode="fake")(*examples).graph
    return graph
