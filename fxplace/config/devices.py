"""Device names. A plan knows a device by its canonical name, such as `cuda:1` or `rank:1/cpu`."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from fxplace.errors import PlacementError, suggestion

DeviceLike = str | torch.device
Devices = tuple[str, ...]
"""Where a node runs: one name, or several when it is replicated."""

_NAME = re.compile(r"(?:rank:(\d{1,6})/)?([a-z_][a-z_0-9]*)(?::(\d{1,3}))?")
_HOW_TO_NAME = 'Name a device like "cuda:0", "cpu", "cpu:1" or "rank:1/cuda:0".'


@dataclass(frozen=True)
class Device:
    type: str
    index: int | None = None
    rank: int | None = None

    @property
    def name(self) -> str:
        process = "" if self.rank is None else f"rank:{self.rank}/"
        return process + self.type + ("" if self.index is None else f":{self.index}")

    @property
    def is_host(self) -> bool:
        return self.type == "cpu"

    @property
    def host(self) -> str:
        """The name of the host memory of this device's process."""
        return Device("cpu", None, self.rank).name

    @functools.cached_property
    def torch(self) -> torch.device:
        """Where its tensors live. Host workers share one memory."""
        return torch.device("cpu") if self.is_host else torch.device(self.type, self.index or 0)


@functools.cache
def device_of(name: str) -> Device:
    """Parse a name, whatever its letter case and spacing."""
    match = _NAME.fullmatch(re.sub(r"\s*([:/])\s*", r"\1", name.strip().lower()))
    if match is None:
        raise PlacementError(f"{name!r} is not a device. {_HOW_TO_NAME}")
    rank, kind, index = match.groups()
    try:
        known = torch.device(kind).type != "meta"
    except RuntimeError:
        known = False
    if not known:
        hint = ' Did you mean "cuda"?' if kind == "gpu" else suggestion(kind, ["cpu", "cuda", "xpu", "mps"])
        raise PlacementError(f"{name!r} is not a device that PyTorch can compute on.{hint} {_HOW_TO_NAME}")
    default_index = None if kind == "cpu" else 0
    return Device(kind, default_index if index is None else int(index), None if rank is None else int(rank))


def canonical(device: object) -> str:
    if not isinstance(device, str | torch.device):
        raise PlacementError(f"{device!r} is not a device. {_HOW_TO_NAME}")
    return device_of(str(device)).name


def resolve_devices(devices: object) -> Devices:
    """The canonical names for the `devices` argument."""
    if isinstance(devices, str) and devices.strip().lower() == "auto":
        accelerator = torch.accelerator.current_accelerator()
        count = device_count(accelerator.type) if accelerator else 0
        return tuple(f"{accelerator.type}:{index}" for index in range(count)) if accelerator and count else ("cpu",)
    listed = devices if isinstance(devices, Iterable) and not isinstance(devices, str) else [devices]
    names = tuple(canonical(device) for device in listed)
    if not names:
        raise PlacementError('`devices` is empty. List at least one device, or pass "auto".')
    for position, name in enumerate(names):
        if name in names[:position]:
            raise PlacementError(f'`devices` lists "{name}" twice. List each device once.')
    if len({device_of(name).rank is None for name in names}) > 1:
        raise PlacementError(f'`devices` {list(names)} gives a rank to some devices only. Start each with "rank:N/".')
    return names


def device_count(kind: str) -> int:
    try:
        module = torch.get_device_module(kind)
    except RuntimeError:
        return 0
    return int(module.device_count()) if module.is_available() else 0


def is_present(name: str) -> bool:
    """Whether this machine has the device, leaving its rank aside."""
    device = device_of(name)
    return device.is_host or (device.index or 0) < device_count(device.type)


def require_present(names: Iterable[str]) -> None:
    for name in names:
        if not is_present(name):
            kind = device_of(name).type
            raise PlacementError(
                f'"{name}" is not on this machine, which has {device_count(kind)} {kind} device(s). List devices '
                "that exist, or pass `cost_model=` and call `step.plan(...)` to plan without running."
            )


def shares_memory(first: str, second: str) -> bool:
    """Whether a tensor on one device can be read on the other without a copy."""
    one, other = device_of(first), device_of(second)
    return one == other or (one.is_host and other.is_host and one.rank == other.rank)


def spans_ranks(devices: Sequence[str]) -> bool:
    return len({device_of(name).rank for name in devices}) > 1


def local_names(locations: Sequence[str], devices: Sequence[str], ranks: Sequence[int | None]) -> Devices:
    """The names under which each of `ranks` finds its own copy of a tensor, given its torch device on each."""
    found: list[str] = []
    for rank, location in zip(ranks, locations, strict=True):
        name = replace(device_of("cpu" if location == "meta" else location), rank=rank).name
        found += [listed for listed in devices if shares_memory(listed, name)] or [name]
    return tuple(found)


def host_threads(name: str, devices: Sequence[str], cores: int) -> int:
    """How many of a process's `cores` one of its devices computes with."""
    device = device_of(name)
    if not device.is_host or device.index is None:
        return cores
    return max(1, cores // max(1, sum(shares_memory(name, other) for other in devices)))
