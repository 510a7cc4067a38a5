"""Measures this machine's devices and links for the cost model."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from fxplace import internals
from fxplace.devices import device_of, host_threads
from fxplace.planning.costs import DeviceRates, Link
from fxplace.runtime import kernels
from fxplace.runtime.cache import remembered
from fxplace.runtime.timing import seconds_for, using_threads
from fxplace.runtime.workers import Workers

_UNKNOWN_MEMORY = 2**50
_LONG_ENOUGH = 2e-3
"""A probe grows until it takes this many seconds, or reaches its largest size."""


def measure_machine(
    names: Sequence[str], progress: Callable[[str], None]
) -> tuple[dict[str, DeviceRates], dict[str, Link]]:
    """Like devices are measured once, so that noise cannot make them seem to differ."""
    cores = torch.get_num_threads()
    rates, links = {}, {}
    with _undisturbed():
        for name in dict.fromkeys(("cpu", *names)):
            progress(f"timing ops on {name}")
            device, threads = device_of(name).torch, host_threads(name, names, cores)
            found = remembered(
                f"rates {_hardware(device)} {threads}",
                lambda device=device, threads=threads: asdict(_rates(device, threads)),  # type: ignore[misc]
                lambda document: _checked(DeviceRates, document),
            )
            rates[name] = replace(found, memory=memory_info(device)[1])
        links["shared"] = remembered(
            "hand-over", lambda: asdict(_hand_over()), lambda document: _checked(Link, document)
        )
        places = dict.fromkeys(device_of(name).torch for name in ("cpu", *names))
        for source, target in itertools.permutations(places, 2):
            progress(f"timing the link from {source} to {target}")
            numbering = os.environ.get("CUDA_VISIBLE_DEVICES")
            link = remembered(
                f"link {source} {_hardware(source)} {target} {_hardware(target)} {numbering}",
                lambda source=source, target=target: asdict(_link(source, target)),  # type: ignore[misc]
                lambda document: _checked(Link, document),
            )
            links[f"{source}>{target}"] = link
            links.setdefault("host" if "cpu" in (source.type, target.type) else "peer", link)
    return rates, links


def memory_info(device: torch.device) -> tuple[int, int]:
    """Free and total bytes. What torch has cached but does not use counts as free."""
    if device.type == "cpu":
        return _host_memory()
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return _UNKNOWN_MEMORY, _UNKNOWN_MEMORY
    free, total = module.mem_get_info(device)
    cached = (
        module.memory_reserved(device) - module.memory_allocated(device) if hasattr(module, "memory_reserved") else 0
    )
    return int(free + cached), int(total)


def _host_memory() -> tuple[int, int]:
    try:
        fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
        available, total = (int(fields[name].split()[0]) * 1024 for name in ("MemAvailable", "MemTotal"))
    except (OSError, KeyError, ValueError):
        return _UNKNOWN_MEMORY, _UNKNOWN_MEMORY
    return available, total


def _hardware(device: torch.device) -> str:
    module = torch.get_device_module(device)
    return f"{device.type} {module.get_device_name(device)}" if hasattr(module, "get_device_name") else device.type


def _checked(kind: Any, document: Any) -> Any:
    if not all(0 < value < math.inf for value in document.values()):
        raise ValueError("damaged measurement")
    return kind(**document)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), internals.without_autocast(), torch.device("cpu"):
        yield


def _rate(
    device: torch.device, probe: Callable[[int], tuple[Callable[[], object], float]], sizes: Sequence[int]
) -> float:
    """Units a second. `probe(size)` returns some work and its amount."""
    rate = 1e6
    for size in sizes:
        try:
            work, amount = probe(size)
            seconds = seconds_for(work, device)
        except (torch.OutOfMemoryError, NotImplementedError):
            break
        rate = amount / seconds
        if seconds > _LONG_ENOUGH:
            break
    return rate


def _rates(device: torch.device, threads: int) -> DeviceRates:
    def ones(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.full(shape, 0.5, dtype=dtype, device=device)

    def ops(count: int) -> tuple[Callable[[], object], float]:
        tiny = ones(4, 4)
        return lambda: [torch.ops.aten.mm.default(tiny, tiny) for _ in range(count)], count

    def streaming(size: int) -> tuple[Callable[[], object], float]:
        tensors = [ones(size) for _ in range(8)]
        return lambda: [torch.add(one, other) for one, other in itertools.pairwise(tensors)], 7 * 3 * 4 * size

    def matmul(size: int, dtype: torch.dtype = torch.float32) -> tuple[Callable[[], object], float]:
        matrix = ones(size, size, dtype=dtype)
        is_onednn = (
            device.type == "cpu" and dtype is torch.float32 and kernels.prefers_onednn(size, size, size, False, threads)
        )
        return lambda: (kernels.onednn_matmul if is_onednn else torch.mm)(matrix, matrix), 2 * size**3

    def convolution(batch: int) -> tuple[Callable[[], object], float]:
        images, filters = ones(batch, 32, 32, 32), ones(32, 32, 3, 3)
        return lambda: F.conv2d(images, filters, padding=1), 2 * images.numel() * 32 * 9

    def attention(batch: int) -> tuple[Callable[[], object], float]:
        heads = ones(batch, 4, 128, 64)
        return lambda: F.scaled_dot_product_attention(heads, heads, heads), 4 * heads.numel() * 128

    def transcendental(size: int) -> tuple[Callable[[], object], float]:
        values = ones(size)
        return lambda: F.gelu(values), size

    def draws(size: int) -> tuple[Callable[[], object], float]:
        values, generator = ones(size), torch.Generator()
        return lambda: values.bernoulli_(0.5, generator=generator), size

    vectors, matrices, batches = [2**12, 2**16, 2**20, 2**23, 2**26], [32, 128, 512, 1024, 4096], [1, 8, 64, 512]
    with using_threads(threads):
        bandwidth = _rate(device, streaming, vectors)
        return DeviceRates(
            ops=_rate(device, ops, [20, 200]),
            bytes=bandwidth,
            matmul=_rate(device, matmul, matrices),
            half_matmul=_rate(device, lambda size: matmul(size, torch.bfloat16), matrices),
            convolution=_rate(device, convolution, batches),
            attention=_rate(device, attention, batches),
            transcendentals=_rate(device, transcendental, vectors),
            # Drawing on an accelerator would move the user's generator on.
            draws=_rate(device, draws, vectors) if device.type == "cpu" else bandwidth / 4,
            memory=_UNKNOWN_MEMORY,
        )


def _link(source: torch.device, target: torch.device) -> Link:
    def copy(size: int) -> tuple[Callable[[], object], float]:
        # The runtime parks activations in pinned memory.
        data = torch.zeros(
            size, dtype=torch.uint8, device=source, pin_memory=(source.type, target.type) == ("cpu", "cuda")
        )
        return lambda: data.to(target, non_blocking=True), size

    waited_on = source if target.type == "cpu" else target
    return Link(1 / _rate(waited_on, copy, [1]), _rate(waited_on, copy, [2**12, 2**16, 2**20, 2**23, 2**26]))


def _hand_over() -> Link:
    """How long one worker takes to wake another."""
    workers = Workers()
    try:
        return Link(
            seconds_for(lambda: workers.run({"cpu": lambda: None}, {}, lambda: None), repeats=21), _UNKNOWN_MEMORY
        )
    finally:
        workers.close()
