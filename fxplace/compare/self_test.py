"""Lists this machine's devices and links, and checks a few placements on them against eager."""

import argparse
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxplace.compare.check import check
from fxplace.config.devices import Devices, device_of, resolve_devices, shares_memory
from fxplace.config.units import format_bytes, format_seconds
from fxplace.cost_model import CostModel
from fxplace.errors import FxplaceError
from fxplace.step import compile

_LAYERS = 8


def main(argv: Sequence[str]) -> int:
    """Returns 1 if a placement fails, and 2 for devices that cannot be used."""
    parser = argparse.ArgumentParser(prog="python -m fxplace", description=__doc__)
    parser.add_argument("devices", nargs="*", help="default: every accelerator, with the host if there are under two")
    named = parser.parse_args(argv).devices
    try:
        devices = resolve_devices(named) if named else _default_devices()
        costs = CostModel.measure(devices)
    except FxplaceError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 2
    _describe(devices, costs)
    print("\nPlacements, against eager")
    passed = [_try(name, devices, costs, settings) for name, settings in _trials(devices).items()]
    return 0 if all(passed) else 1


def _default_devices() -> Devices:
    found = resolve_devices("auto")
    return ("cpu:0", "cpu:1") if found == ("cpu",) else found if len(found) > 1 else (*found, "cpu")


def _describe(devices: Devices, costs: CostModel) -> None:
    print(f"Devices, with torch {torch.__version__}")
    for name in devices:
        rates = costs.rates(name)
        speeds = f"{rates.matmul / 1e9:,.0f} GFLOP/s in fp32, {format_bytes(rates.bytes)}/s"
        print(f"  {name:10}{format_bytes(rates.memory)}, {speeds}")
    print("\nLinks")
    ends = devices if any(device_of(name).is_host for name in devices) else (*devices, "cpu")
    for source, target in itertools.permutations(ends, 2):
        link = costs.link(source, target)
        speed = "shared memory" if shares_memory(source, target) else f"{format_bytes(link.bandwidth)}/s"
        print(f"  {f'{source} > {target}':20}{speed}, latency {format_seconds(link.latency)}")


def _trials(devices: Devices) -> dict[str, dict[str, Any]]:
    first, others = devices[0], devices[1:] or devices
    stages = {str(layer): devices[layer * len(devices) // _LAYERS] for layer in range(_LAYERS)}
    return {
        "the planner's choice": {"microbatches": "auto"},
        "a pipeline": {"placement": stages, "schedule": "1f1b"},
        "backward apart from forward": {"placement": {"*:forward": first, "*:backward": others}},
        "weight gradients apart": {"placement": {"*": first, "*:weight_grad": others[-1]}, "schedule": "zero-bubble"},
        "data parallel": {"placement": {"*": devices}},
        "offload and recomputation": {"placement": stages, "offload": True, "recompute": True},
    }


def _training_step() -> Callable[[Tensor, Tensor], Tensor]:
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(_LAYERS)))
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return step


def _try(name: str, devices: Devices, costs: CostModel, settings: dict[str, Any]) -> bool:
    torch.manual_seed(0)
    batch = torch.randn(67, 64), torch.randint(64, (67,))
    try:
        step = compile(_training_step(), devices=devices, cost_model=costs, **{"microbatches": 8, **settings})
        step(*batch)
        check(step, batch)
    except Exception as error:
        print(f"  FAILED  {name}: {type(error).__name__}: {error}")
        return False
    print(f"  ok      {name}")
    return True
