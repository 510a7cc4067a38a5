"""The cost model: how fast each device computes, how much it holds, and how fast each link copies."""

import json
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fxplace.config.devices import Device, DeviceLike, device_of, shares_memory
from fxplace.config.files import read_document, replace_text
from fxplace.errors import FxplaceError, suggestion

COST_MODEL_VERSION = 2
MARGIN = 1.1
"""Predictions are off by about a tenth. This is the search's one allowance for that."""
NO_LIMIT = 1e18
"""The rate of work that takes no time of its own."""
_HOP_SHARE = 0.25
"""Of a message's latency, what is left for a hop within a running kernel, by NCCL's own tuning tables."""
Work = NDArray[np.float64]
"""Amounts of each kind of work in `KINDS`. Row 0 is paid in full by every run, row 1 by share of the batch."""


@dataclass(frozen=True)
class DeviceRates:
    """Units a second, and the device's size. An op takes the sum of its kinds' times."""

    ops: float
    """A model's ops, apart from the work that grows with their size."""
    calls: float
    """Tiny ops, called from Python. The runtime's own work and the optimizer's are counted in these."""
    bytes: float
    cached_bytes: float
    """Those of ops that are small enough to stay in cache."""
    matmul_bytes: float
    """Those of matmuls, which rearrange their operands first. More threads hardly speed that up."""
    matmul: float
    half_matmul: float
    convolution: float
    attention: float
    attention_rows: float
    """Queries. Each has its softmax, however few the keys."""
    transcendentals: float
    draws: float
    memory: float


KINDS = tuple(field.name for field in fields(DeviceRates))[:-1]


def no_work() -> Work:
    return np.zeros((2, len(KINDS)))


@dataclass(frozen=True)
class Link:
    latency: float
    bandwidth: float


class Route(NamedTuple):
    link: Link
    ports: tuple[str, ...] = ()
    """What a copy occupies while it runs. Each serves one copy at a time."""


class Costs:
    """Rates are looked up by a device's name, then by its type, then under `accelerator`.

    Links are looked up under `source>target`, then by kind: `shared` between host workers, `host` to or from
    host memory, `peer` between accelerators in one server of `domain`, and `network` between other processes.
    `server` is what all the network cards of a server carry together. Without it, a server has one card.
    """

    def __init__(
        self,
        name: str,
        devices: Mapping[str, DeviceRates],
        links: Mapping[str, Link],
        domain: int | None = None,
        has_bfloat16: bool = True,
    ) -> None:
        self.name = name
        self.devices = dict(devices)
        self.links = dict(links)
        self.domain = domain
        self.has_bfloat16 = has_bfloat16
        """Without it, a matmul in bf16 runs at the rate of fp32."""
        self._unit_seconds: dict[str, Work] = {}
        self._routes: dict[tuple[str, str], Route] = {}
        self._rings: dict[frozenset[str], Route] = {}

    def __repr__(self) -> str:
        return f"<CostModel {self.name}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Costs) and self.to_json() == other.to_json()

    def rates(self, name: DeviceLike) -> DeviceRates:
        device = device_of(str(name))
        local = Device(device.type, device.index).name
        for key in (device.name, local, device.host if device.is_host else "accelerator", device.type):
            if key in self.devices:
                return self.devices[key]
        raise FxplaceError(
            f'the cost model "{self.name}" knows {sorted(self.devices)}, and not "{name}". Measure these devices.'
        )

    def seconds(self, work: Work, device: str, share: float = 1.0) -> float:
        # A dot product would round differently on other processors, and every rank must build the same schedule.
        return math.fsum(((work[0] + share * work[1]) * self.unit_seconds(device)).tolist())

    def python_seconds(self, calls: float, device: str) -> float:
        """The time for Python work as long as `calls` calls on the host of `device`, if the model knows that."""
        host = self.devices.get(device_of(device).host) or self.devices.get("cpu")
        return calls / host.calls if host else 0.0

    def unit_seconds(self, device: str) -> Work:
        if device not in self._unit_seconds:
            rates = self.rates(device)
            self._unit_seconds[device] = np.array([1 / getattr(rates, kind) for kind in KINDS])
        return self._unit_seconds[device]

    def link(self, source: str, target: str) -> Link:
        return self.route(source, target).link

    def route(self, source: str, target: str) -> Route:
        if (source, target) not in self._routes:
            self._routes[source, target] = self._find_route(source, target)
        return self._routes[source, target]

    def ring(self, members: Sequence[str]) -> Route:
        """For a collective. It takes every member's ports, and uses a card for each member that a server has."""
        if (key := frozenset(members)) not in self._rings:
            ordered = sorted(key, key=lambda name: device_of(name).rank or 0)
            routes = [self.route(*ends) for ends in zip(ordered, [*ordered[1:], ordered[0]], strict=True)]
            by_server = Counter(self._server(device_of(name)) for name in ordered)
            cards = min(self._cards, *by_server.values())
            bandwidth = min(
                each.link.bandwidth * (cards if each.link is self.links.get("network") else 1) for each in routes
            )
            # NCCL reduces and broadcasts along a ring. Only the first hop pays for the launch.
            *others, slowest = sorted(each.link.latency for each in routes)[1:]
            latency = slowest + _HOP_SHARE * sum(others)
            ports = dict.fromkeys(port for each in routes for port in each.ports)
            self._rings[key] = Route(Link(latency, bandwidth), tuple(ports))
        return self._rings[key]

    @property
    def _cards(self) -> int:
        has_both = {"server", "network"} <= self.links.keys()
        return max(1, round(self.links["server"].bandwidth / self.links["network"].bandwidth)) if has_both else 1

    def _position(self, device: Device) -> int:
        """Ranks fill one server after another, and so do the GPUs of a plan for one process."""
        return (device.index or 0) if device.rank is None else device.rank

    def _server(self, device: Device) -> int:
        return self._position(device) // self.domain if self.domain else device.rank or 0

    def _find_route(self, source: str, target: str) -> Route:
        one, other = device_of(source), device_of(target)
        if source == target:
            return Route(Link(0.0, math.inf))
        if shares_memory(source, target):
            return Route(Link(self.links["shared"].latency if "shared" in self.links else 0.0, math.inf))
        has_host, is_near = one.is_host or other.is_host, self._server(one) == self._server(other)
        if one.rank != other.rank:
            # Two ranks that name the same GPU must be on different servers.
            is_peer = is_near and not has_host and one.index != other.index
            kinds = [f"rank:{one.rank}>rank:{other.rank}", *(["peer"] if is_peer else []), "network"]
        else:
            kinds = ["host"] if has_host else ["peer" if is_near else "network", "host"]
        link = next((self.links[key] for key in (f"{source}>{target}", *kinds) if key in self.links), None)
        if link is None:
            raise FxplaceError(
                f'the cost model "{self.name}" has no link from {source} to {target}. Measure both devices.'
            )
        ends = {"out": one, "in": other}
        if kinds == ["host"]:  # Each GPU has a bus of its own to the host.
            return Route(link, tuple(f"{end.name} bus {way}" for way, end in ends.items() if not end.is_host))
        if is_near:
            return Route(link, tuple(f"{end.name} {way}" for way, end in ends.items()))
        cards = {way: (self._server(end), self._position(end) % self._cards) for way, end in ends.items()}
        return Route(link, tuple(f"card {card} {way}" for way, card in cards.items()))

    def copy_seconds(self, source: str, target: str, nbytes: float) -> float:
        link = self.link(source, target)
        return link.latency + nbytes / link.bandwidth

    def to_json(self) -> dict[str, Any]:
        return {
            "version": COST_MODEL_VERSION,
            "name": self.name,
            "domain": self.domain,
            **({} if self.has_bfloat16 else {"bfloat16": False}),
            "devices": {name: asdict(rates) for name, rates in self.devices.items()},
            "links": {name: asdict(link) for name, link in self.links.items()},
        }

    @classmethod
    def from_json(cls, document: Any, origin: str) -> Self:
        if not isinstance(document, dict) or document.get("version") not in (1, COST_MODEL_VERSION):
            found = document.get("version") if isinstance(document, dict) else None
            raise FxplaceError(
                f"{origin}: is not a cost model of version 1 to {COST_MODEL_VERSION} (its version is {found!r}). "
                "Upgrade fxplace, or measure again."
            )
        if document["version"] == 1:
            document = _from_version_1(document)
        domain = document.get("domain")
        if domain is not None and (not isinstance(domain, int) or domain < 1):
            raise FxplaceError(f'{origin}: "domain" is {domain!r}. Give a positive whole number, or null.')
        if not isinstance(has_bfloat16 := document.get("bfloat16", True), bool):
            raise FxplaceError(f'{origin}: "bfloat16" is {has_bfloat16!r}. Give true or false.')
        return cls(
            str(document.get("name", origin)),
            _read_table(document, "devices", DeviceRates, origin),
            _read_table(document, "links", Link, origin),
            domain,
            has_bfloat16,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as versioned JSON. An existing file is replaced only once the new one is whole."""
        try:
            replace_text(Path(os.path.expanduser(path)), json.dumps(self.to_json(), indent=2) + "\n")
        except OSError as error:
            raise FxplaceError(f"{path}: cannot be written ({error.strerror}). Choose another path.") from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote."""
        return cls.from_json(read_document(path, FxplaceError), str(path))


def _from_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """It had four kinds of work fewer. Three take the rate of the kind that covered them, and one is free."""

    def completed(rates: Any) -> Any:
        if not isinstance(rates, dict):
            return rates
        alike = {"calls": rates.get("ops"), "cached_bytes": rates.get("bytes"), "matmul_bytes": rates.get("bytes")}
        return {**rates, **alike, "attention_rows": NO_LIMIT}

    devices = document.get("devices")
    if not isinstance(devices, dict):
        return document
    return {**document, "devices": {name: completed(rates) for name, rates in devices.items()}}


def _read_table(document: dict[str, Any], section: str, row: Any, origin: str) -> dict[str, Any]:
    table = document.get(section)
    if not isinstance(table, dict):
        raise FxplaceError(f'{origin}: "{section}" must be a table. Measure again, and save.')
    names: Sequence[str] = [field.name for field in fields(row)]
    for key, entry in table.items():
        place = f'{origin}, {section} "{key}"'
        if not isinstance(entry, dict):
            raise FxplaceError(f"{place}: must be a table of {', '.join(names)}.")
        for name in entry.keys() - names:
            raise FxplaceError(f'{place}: unknown key "{name}".{suggestion(name, names)}')
        for name in names:
            value: Any = entry.get(name)
            if type(value) not in (int, float) or not (0 < value < math.inf or (name == "latency" and value == 0)):
                raise FxplaceError(f'{place}: "{name}" is {value!r}. Give a positive number.')
    return {key: row(**entry) for key, entry in table.items()}
