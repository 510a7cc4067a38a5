"""Measures the devices of every rank, and the links between ranks."""

import itertools
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from fxplace.calibration.machine import measure_machine
from fxplace.config.devices import Device, device_of
from fxplace.config.options import Options
from fxplace.core.machine.streams import synchronize
from fxplace.distributed.peers import Peers, Wire
from fxplace.planning.costs import Costs, DeviceRates, Link

_PROBE_BYTES = (2**14, 2**17, 2**20, 2**23)
_LONG_ENOUGH = 0.02
"""A probe grows until it takes this many seconds more than an empty message, so a slow link is not flooded."""


def measure_cluster(peers: Peers, options: Options, progress: Callable[[str], None]) -> Costs:
    devices = options.devices
    local = {
        each.name: Device(each.type, each.index).name for each in map(device_of, devices) if each.rank == peers.rank
    }
    budgets = {local[name]: nbytes for name, nbytes in options.memory.items() if name in local}
    found = measure_machine(list(local.values()), progress, budgets)
    own: dict[str, Any] = {
        "devices": {f"rank:{peers.rank}/{name}": asdict(rates) for name, rates in found.devices.items()},
        "links": {_with_rank(name, peers.rank): asdict(link) for name, link in found.links.items()},
        "bfloat16": found.has_bfloat16,
    }
    progress("timing the links between ranks")
    first_devices = {device_of(name).rank: name for name in reversed(devices)}
    # Neighbours, and rank 0 with every other. The remaining pairs count as the slowest of these.
    pairs = [(low, high) for low, high in itertools.combinations(range(peers.size), 2) if low == 0 or high == low + 1]
    for low, high in pairs:
        if peers.rank in (low, high):
            peers.connect_gpus(ends := tuple(sorted((first_devices[low], first_devices[high]))))
            link = _ping_pong(peers, peers.wire(ends, is_direct=True), low, high)
            peers.disconnect_gpus(ends)  # The plan may have no use for the communicator, and would for its memory.
            own["links"] |= {f"rank:{low}>rank:{high}": asdict(link), f"rank:{high}>rank:{low}": asdict(link)}
    rates: dict[str, DeviceRates] = {}
    links: dict[str, Link] = {}
    for table in reversed(tables := peers.all_gather(own)):
        rates |= {name: DeviceRates(**values) for name, values in table["devices"].items()}
        links |= {name: Link(**values) for name, values in table["links"].items()}
    between = [links[f"rank:{low}>rank:{high}"] for low, high in pairs]
    if between:
        links["network"] = min(between, key=lambda link: link.bandwidth)
    return Costs("measured", dict(sorted(rates.items())), links, has_bfloat16=all(each["bfloat16"] for each in tables))


def _with_rank(link: str, rank: int) -> str:
    return ">".join(f"rank:{rank}/{end}" for end in link.split(">")) if ">" in link else link


def _ping_pong(peers: Peers, wire: Wire, low: int, high: int) -> Link:
    is_first = peers.rank == low
    peer = high if is_first else low

    def one_way_seconds(nbytes: int, repeats: int) -> float:
        data, times = torch.zeros(nbytes, dtype=torch.uint8, device=wire.device), []
        with peers.talking_to(peer):
            for _ in range(repeats + 1):
                start = time.perf_counter()
                for operation in (wire.group.send, wire.group.recv) if is_first else (wire.group.recv, wire.group.send):
                    operation([data], wire.ranks.index(peer), 0).wait()
                synchronize(wire.device)
                times.append((time.perf_counter() - start) / 2)
        return min(times[1:])

    latency = one_way_seconds(1, repeats=9)
    for nbytes in _PROBE_BYTES:
        seconds = one_way_seconds(nbytes, repeats=3)
        # The first rank's clock decides for both, or one would wait for a probe that never comes.
        if peers.share(seconds - latency > _LONG_ENOUGH, low, [high]):
            break
    return Link(latency, nbytes / max(seconds - latency, seconds / 2))
