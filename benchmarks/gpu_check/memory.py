"""Reserved memory against the plan, and races, while one stream lags far behind the others."""

import functools

import torch
from torch import nn

import fxplace
from benchmarks.gpu_check.parity import host_beside
from fxplace.runtime.copies import StreamRoute
from tests.support import null_gpu
from tests.support.harness import COSTS, assert_same, on_host, training

_LAG_CYCLES = 5_000_000


def delay(streams):
    """Put a few idle milliseconds before each copy, on the side streams or on the compute stream."""
    fetch = StreamRoute.fetch

    def late_fetch(route, *arguments):
        for device, side in route._streams.items():
            with side if streams == "side" else torch.cuda.current_stream(device):
                torch.cuda._sleep(_LAG_CYCLES)
        return fetch(route, *arguments)

    StreamRoute.fetch = late_fetch


def trained(device, rows, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(24)))
    world, x = training(model, lambda model, x: model(x).square().sum(1).mean()), torch.randn(rows, 512).to(device)
    step = fxplace.compile(world.step, cost_model=COSTS, microbatches=1, **settings) if settings else world.step
    if not settings:
        model.to(device)
    for _ in range(3):
        step(x)
    return on_host(model), step


def under_a_budget(way, lagging, device):
    is_gpu = device.startswith("cuda")
    rows, budget = (65_536, 2 * 2**30) if is_gpu else (2048, 128 * 2**20)
    settings = {"devices": [device], "recompute": "auto" if not is_gpu else False}
    if way == "update on the host":
        settings |= {"devices": [device, host := host_beside(device)], "placement": {"*": device, "*:update": host}}
    if not null_gpu.IS_LOADED:  # Its streams lag as it is.
        delay(lagging)
    state, step = trained(device, rows, memory={device: budget}, **settings)
    figures = {"budget": budget, "planned": step.plans[0].peak_memory[device]}
    if is_gpu:
        figures |= {
            "allocated": torch.cuda.max_memory_allocated(device),
            "reserved": torch.cuda.max_memory_reserved(device),
            "allocator retries": torch.cuda.memory_stats(device)["num_alloc_retries"],
        }
        assert figures["reserved"] <= budget, figures
    assert_same(state, trained(device, rows)[0], rtol=1e-3, atol=1e-5)
    return figures


CASES = {
    f"{way}, {lagging} stream lagging": functools.partial(under_a_budget, way, lagging)
    for way in ("offload", "update on the host")
    for lagging in ("side", "compute")
}
