"""Speed against eager and `save_on_cpu`, and predicted against measured time."""

import contextlib
import dataclasses
import functools
import statistics

import torch

import fxplace
from benchmarks import workloads
from benchmarks.rounds import interleave, speedup

_ROUNDS = 5
# Depth, width, rows and length.
_SIZES = {"small": (4, 256, 16, 64), "large": (8, 1024, 16, 1024)}
_ON_THE_HOST = (2, 64, 8, 32)


def contender(size, device, wrap):
    torch.manual_seed(0)
    workload = workloads.transformer(*(_SIZES[size] if device.startswith("cuda") else _ON_THE_HOST))
    model = workload.model.to(device, torch.bfloat16 if size == "large" and device.startswith("cuda") else None)
    step = wrap(dataclasses.replace(workload, model=model))
    return functools.partial(step, workload.x.to(device), workload.y.to(device))


@contextlib.contextmanager
def saving_on_cpu():
    with torch.autograd.graph.save_on_cpu(pin_memory=torch.cuda.is_available()):
        yield


def compare(size, device, peers, **variants):
    def placed(settings):
        return lambda workload: fxplace.compile(workload.step(), devices=[device], **settings)

    wraps = peers | {name: placed(settings) for name, settings in variants.items()}
    works = {name: contender(size, device, wrap) for name, wrap in wraps.items()}
    times = interleave(works, _ROUNDS)
    medians = {name: statistics.median(each) for name, each in times.items()}
    return {
        "milliseconds": {name: 1000 * seconds for name, seconds in medians.items()},
        "speedups": {f"{own} / {peer}": speedup(times[own], times[peer]) for own in variants for peer in peers},
        "predicted over measured": {name: works[name].func.plans[-1].step_time / medians[name] for name in variants},
    }


def against_eager(size, device):
    peers = {"eager": lambda workload: workload.step()}
    four = {"microbatches": 4}
    return compare(size, device, peers, aten={}, four_microbatches=four, four_as_graphs=four | {"cuda_graphs": True})


def against_save_on_cpu(device):
    peers = {"save_on_cpu": lambda workload: saving_on_cpu()(workload.step())}
    return compare("large", device, peers, offload={"offload": True, "microbatches": 1})


def rates_against_the_preset(device):
    measured = dataclasses.asdict(fxplace.CostModel.measure([device]).rates(device))
    name = torch.cuda.get_device_name(device).lower() if device.startswith("cuda") else ""
    preset = "h200-nvlink" if "h200" in name else "h100-nvlink"
    assumed = dataclasses.asdict(fxplace.CostModel.preset(preset).rates(device))
    return {"measured": measured, f"over {preset}": {kind: measured[kind] / assumed[kind] for kind in measured}}


CASES = {
    "measured rates": rates_against_the_preset,
    **{f"{size}, against eager": functools.partial(against_eager, size) for size in _SIZES},
    "offload, against save_on_cpu": against_save_on_cpu,
}
