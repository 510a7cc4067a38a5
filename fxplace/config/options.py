"""The arguments of `fxplace.compile`, checked once and put into canonical form."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from fxplace.config import limits
from fxplace.config.devices import Devices, canonical, device_of, resolve_devices
from fxplace.config.placement_file import read_rules
from fxplace.config.rules import Rule, parse_rule
from fxplace.config.units import parse_bytes
from fxplace.errors import FxplaceError, PlacementError, suggestion

Switch = bool | Literal["auto"]


@dataclass(frozen=True)
class Options:
    devices: Devices
    rules: tuple[Rule, ...]
    models: Mapping[str, nn.Module]
    microbatches: int | None
    """None leaves the count to the planner."""
    batch_dim: int | Mapping[str, int | None]
    schedule: str
    memory: Mapping[str, int]
    offload: Switch
    recompute: Switch
    backend: str
    max_plans: int
    timeout: float
    batch: str
    cuda_graphs: bool
    staleness: int = 0
    """1 for the plans of `step.stream(..., staleness=1)`."""

    @property
    def is_distributed(self) -> bool:
        return device_of(self.devices[0]).rank is not None

    @property
    def ranks(self) -> list[int | None]:
        return list(dict.fromkeys(device_of(name).rank for name in self.devices))

    @property
    def shard_order(self) -> list[int]:
        """The shards of the batch, by rank, in the order in which micro-batches take turns. A whole batch is one."""
        return [rank or 0 for rank in self.ranks] if self.batch == "per_rank" else [0]

    @property
    def shards(self) -> int:
        return len(self.shard_order)

    def batch_dim_of(self, argument: str) -> int | None:
        return self.batch_dim.get(argument, 0) if isinstance(self.batch_dim, Mapping) else self.batch_dim


def parse_options(**given: Any) -> Options:
    devices = resolve_devices(given["devices"])
    count = given["microbatches"]
    return Options(
        devices=devices,
        rules=_rules(given["placement"], devices),
        models=_models(given["models"]),
        microbatches=None if count == "auto" else _count("microbatches", count, limits.MAX_MICROBATCHES),
        batch_dim=_batch_dim(given["batch_dim"]),
        schedule=_choice("schedule", given["schedule"], ("auto", "gpipe", "1f1b", "zero-bubble")),
        memory=_budgets(given["memory"], devices),
        offload=_switch("offload", given["offload"]),
        recompute=_switch("recompute", given["recompute"]),
        backend=_choice("backend", given["backend"], ("aten", "inductor")),
        max_plans=_count("max_plans", given["max_plans"], 2**31),
        timeout=_timeout(given["timeout"]),
        batch=_choice("batch", given["batch"], ("whole", "per_rank")),
        cuda_graphs=_flag("cuda_graphs", given["cuda_graphs"])
        and any(device_of(each).type == "cuda" for each in devices),
    )


def _rules(placement: object, devices: Devices) -> tuple[Rule, ...]:
    if placement is None:
        return ()
    if isinstance(placement, str | os.PathLike):
        return tuple(read_rules(placement, devices))
    if isinstance(placement, Mapping):
        return tuple(parse_rule(selector, target, devices) for selector, target in placement.items())
    raise PlacementError(f'placement={placement!r} is neither a mapping like {{"layers.0": "cuda:0"}} nor a path.')


def _models(models: object) -> dict[str, nn.Module]:
    if models is None:
        return {}
    if isinstance(models, Mapping) and all(
        isinstance(name, str) and name and not set(name) & set(":*") and isinstance(model, nn.Module)
        for name, model in models.items()
    ):
        return dict(models)
    raise FxplaceError('`models` must map plain names to modules, like {"critic": critic}.')


def _is_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _count(name: str, value: Any, most: int) -> int:
    if not _is_int(value) or not 1 <= value <= most:
        raise FxplaceError(f"{name}={value!r} is not valid. Give a whole number from 1 to {most}.")
    return int(value)


def _batch_dim(value: Any) -> int | dict[str, int | None]:
    if _is_int(value):
        return int(value)
    if isinstance(value, Mapping) and all(dim is None or _is_int(dim) for dim in value.values()):
        return dict(value)
    raise FxplaceError(f'batch_dim={value!r} is not valid. Give an int, or a mapping like {{"x": 1, "table": None}}.')


def _choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise FxplaceError(f"{name}={value!r} is unknown.{suggestion(str(value), choices)} Choose from {choices}.")
    return value.lower()


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise FxplaceError(f"{name}={value!r} is not valid. Give True or False.")
    return value


def _switch(name: str, value: object) -> Switch:
    if isinstance(value, bool):
        return value
    if value == "auto":
        return "auto"
    raise FxplaceError(f'{name}={value!r} is not valid. Give True, False or "auto".')


def _timeout(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise FxplaceError(f"timeout={value!r} is not valid. Give a positive number of seconds.")
    return float(value)


def _budgets(memory: object, devices: Devices) -> dict[str, int]:
    if memory is None:
        return {}
    if not isinstance(memory, Mapping):
        return dict.fromkeys(devices, parse_bytes(memory))
    budgets = {canonical(device): parse_bytes(size) for device, size in memory.items()}
    for name in budgets:
        if name not in devices and name not in {device_of(listed).host for listed in devices}:
            raise PlacementError(
                f'`memory` names "{name}", which is not in devices={list(devices)}. Name one of those.'
            )
    return budgets
