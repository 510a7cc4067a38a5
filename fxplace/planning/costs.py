"""The cost model: how fast each device computes, how much it holds, and how fast each link copies."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fxplace.config.devices import Device, DeviceLike, device_of, shares_memory
from fxplace.config.files import read_document, replace_text
from fxplace.errors import FxplaceError, suggestion

VERSION = 2
NO_LIMIT = 1e18
"""The rate of work that takes no time of its own."""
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


class Costs:
    """Rates are looked up by a device's name, then by its type, then under `accelerator`.

    Links are looked up under `source>target`, then by kind: `shared` between host workers, `host` to or from
    host memory, `peer` between accelerators in one server of `domain`, and `network` between other processes.
    """

    def __init__(
        self, name: str, devices: Mapping[str, DeviceRates], links: Mapping[str, Link], domain: int | None = None
    ) -> None:
        self.name = name
        self.devices = dict(devices)
        self.links = dict(links)
        self.domain = domain
        self._unit_seconds: dict[str, Work] = {}
        self._found_links: dict[tuple[str, str], Link] = {}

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
        return float((work[0] + share * work[1]) @ self.unit_seconds(device))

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
        if (source, target) not in self._found_links:
            self._found_links[source, target] = self._find_link(source, target)
        return self._found_links[source, target]

    def _find_link(self, source: str, target: str) -> Link:
        one, other = device_of(source), device_of(target)
        if source == target:
            return Link(0.0, math.inf)
        if shares_memory(source, target):
            return Link(self.links["shared"].latency if "shared" in self.links else 0.0, math.inf)
        keys = [f"{source}>{target}"]
        if one.rank != other.rank:
            # Ranks fill one server after another. Two that name the same GPU must be on different ones.
            is_near = self.domain and (one.rank or 0) // self.domain == (other.rank or 0) // self.domain
            is_peer = is_near and not (one.is_host or other.is_host) and one.index != other.index
            keys += [f"rank:{one.rank}>rank:{other.rank}", *(["peer"] if is_peer else []), "network"]
        elif one.is_host or other.is_host:
            keys.append("host")
        else:
            is_apart = self.domain and (one.index or 0) // self.domain != (other.index or 0) // self.domain
            keys += ["network" if is_apart else "peer", "host"]
        for key in keys:
            if key in self.links:
                return self.links[key]
        raise FxplaceError(f'the cost model "{self.name}" has no link from {source} to {target}. Measure both devices.')

    def copy_seconds(self, source: str, target: str, nbytes: float) -> float:
        link = self.link(source, target)
        return link.latency + nbytes / link.bandwidth

    def to_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "name": self.name,
            "domain": self.domain,
            "devices": {name: asdict(rates) for name, rates in self.devices.items()},
            "links": {name: asdict(link) for name, link in self.links.items()},
        }

    @classmethod
    def from_json(cls, document: Any, origin: str) -> Self:
        if not isinstance(document, dict) or document.get("version") not in (1, VERSION):
            found = document.get("version") if isinstance(document, dict) else None
            raise FxplaceError(
                f"{origin}: is not a cost model of version 1 to {VERSION} (its version is {found!r}). "
                "Upgrade fxplace, or measure again."
            )
        if document["version"] == 1:
            document = _from_version_1(document)
        domain = document.get("domain")
        if domain is not None and (not isinstance(domain, int) or domain < 1):
            raise FxplaceError(f'{origin}: "domain" is {domain!r}. Give a positive whole number, or null.')
        return cls(
            str(document.get("name", origin)),
            _read_table(document, "devices", DeviceRates, origin),
            _read_table(document, "links", Link, origin),
            domain,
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
