"""Measures this machine's devices and links for the cost model."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from types import MappingProxyType
from typing import Any, TypeVar

import psutil
import torch

from fxplace.calibration.probes import DeviceProbes, has_bfloat16
from fxplace.calibration.rates import Probe, long_enough, rates_of
from fxplace.config.devices import device_of, host_threads
from fxplace.core import torch_compat
from fxplace.core.machine.allocator import reserving_at_most
from fxplace.core.machine.disk_cache import remembered
from fxplace.core.machine.timing import seconds_for, using_threads
from fxplace.planning.costs import NO_LIMIT, Costs, DeviceRates, Link

Measured = TypeVar("Measured", DeviceRates, Link)
_UNKNOWN_MEMORY = 2**50
_LEAST_ROOM, _AMPLE_ROOM = 2**27, 2**30
"""Bytes. Below the first, cuBLAS's workspace leaves the probes no room. Above the second, none has to shrink."""


def measure_machine(
    names: Sequence[str], progress: Callable[[str], None], budgets: Mapping[str, int] = MappingProxyType({})
) -> Costs:
    """Like devices are measured once, so that noise cannot make them seem to differ."""
    cores = torch.get_num_threads()
    rates, links = {}, {}
    with _undisturbed(), contextlib.ExitStack() as stack:
        rooms = {name: stack.enter_context(_within(device_of(name).torch, budgets.get(name))) for name in names}
        for name in dict.fromkeys(("cpu", *names)):
            progress(f"timing ops on {name}")
            device, threads = device_of(name).torch, host_threads(name, names, cores)
            workers = max(1, cores // threads)
            subject = f"rates {_hardware(device)} {workers} x {threads} {_precision(device)} {rooms.get(name)}"
            found = _measured(DeviceRates, subject, functools.partial(_rates, device, threads, workers))
            rates[name] = replace(found, memory=memory_info(device)[1])
        links["shared"] = _measured(Link, "hand-over", _hand_over)
        places = dict.fromkeys(device_of(name).torch for name in ("cpu", *names))
        for source, target in itertools.permutations(places, 2):
            progress(f"timing the link from {source} to {target}")
            numbering = os.environ.get("CUDA_VISIBLE_DEVICES")
            subject = f"link {source} {_hardware(source)} {target} {_hardware(target)} {numbering}"
            link = _measured(Link, subject, functools.partial(_link, source, target))
            links[f"{source}>{target}"] = link
            links.setdefault("host" if "cpu" in (source.type, target.type) else "peer", link)
    return Costs("measured", rates, links, has_bfloat16=all(map(has_bfloat16, places)))


@contextlib.contextmanager
def _within(device: torch.device, budget: int | None) -> Iterator[int | None]:
    """Holds a GPU's probes to what its budget leaves, and gives their memory back. Yields that room if it is tight."""
    if device.type != "cuda":
        yield None
        return
    held = torch.cuda.memory_allocated(device)
    room = max(min(memory_info(device)[0], math.inf if budget is None else budget - held), _LEAST_ROOM)
    tight = 2 ** (int(room).bit_length() - 1) if room < _AMPLE_ROOM else None
    try:
        with reserving_at_most(device, held + (tight or room)):
            yield tight
    finally:
        torch.cuda.empty_cache()
        torch_compat.empty_pinned_cache()


def memory_info(device: torch.device) -> tuple[int, int]:
    """Free and total bytes. What torch has cached but does not use counts as free."""
    if device.type == "cpu":
        host = psutil.virtual_memory()
        return host.available, host.total
    module = torch.get_device_module(device)
    if device.type == "mps":
        return module.recommended_max_memory() - module.current_allocated_memory(), module.recommended_max_memory()
    if not hasattr(module, "mem_get_info"):
        return _UNKNOWN_MEMORY, _UNKNOWN_MEMORY
    free, total = module.mem_get_info(device)
    cached = (
        module.memory_reserved(device) - module.memory_allocated(device) if hasattr(module, "memory_reserved") else 0
    )
    return int(free + cached), int(total)


def _hardware(device: torch.device) -> str:
    module = torch.get_device_module(device)
    return f"{device.type} {module.get_device_name(device)}" if hasattr(module, "get_device_name") else device.type


def _precision(device: torch.device) -> list[str]:
    """TF32 makes fp32 matmuls and convolutions several times faster."""
    libraries: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    return [each.fp32_precision for each in libraries] if device.type == "cuda" else []


def _measured(kind: type[Measured], subject: str, measure: Callable[[], Measured]) -> Measured:
    def parse(document: Any) -> Measured:
        if not all(0 < value < math.inf for value in document.values()):
            raise ValueError("damaged measurement")
        return kind(**document)

    return remembered(subject, lambda: asdict(measure()), parse)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch_compat.without_autocast(),
    ):
        yield


def _rates(device: torch.device, threads: int, workers: int) -> DeviceRates:
    """Host workers share caches, memory and often a core, so each is timed while the others do the same."""
    with using_threads(threads):
        recipes = DeviceProbes(device, threads).by_kind()
        with ThreadPoolExecutor(workers, initializer=torch.get_num_threads) as pool:
            at_once = {
                kind: each and functools.partial(_at_once, each, pool, workers) for kind, each in recipes.items()
            }
            rates = rates_of(at_once, device)
    unprobed = {"draws": rates["bytes"] / 4, "cached_bytes": rates["bytes"], "attention_rows": NO_LIMIT}
    return DeviceRates(**unprobed | rates, memory=_UNKNOWN_MEMORY)


def _at_once(recipe: Callable[[], Probe], pool: ThreadPoolExecutor, workers: int) -> Probe:
    probe = recipe()

    def twice() -> None:
        probe.work()
        probe.work()

    def work() -> None:
        others = [pool.submit(twice) for _ in range(workers - 1)]
        twice()
        for other in others:
            other.result()

    return Probe(work, {kind: 2 * amount for kind, amount in probe.amounts.items()})


def _link(source: torch.device, target: torch.device) -> Link:
    def copy(size: int, kind: str = "bytes") -> Probe:
        is_pinned = (source.type, target.type) == ("cpu", "cuda")  # As the runtime offloads activations.
        data = torch.zeros(size, dtype=torch.uint8, device=source, pin_memory=is_pinned)
        return Probe(lambda: data.to(target, non_blocking=True), {kind: size})

    waited_on = source if target.type == "cpu" else target
    sizes = [2**12, 2**16, 2**20, 2**23, 2**26]
    rates = rates_of({"copies": lambda: copy(1, "copies"), "bytes": long_enough(waited_on, copy, sizes)}, waited_on)
    return Link(1 / rates["copies"], rates["bytes"])


def _hand_over() -> Link:
    """How long one worker takes to wake another."""
    with ThreadPoolExecutor(1) as worker:
        return Link(seconds_for(lambda: worker.submit(int).result(), repeats=21), _UNKNOWN_MEMORY)
