"""A budget bounds what the caching allocators reserve, however far the host runs ahead."""

import gc
import itertools

import pytest
import torch
from torch import nn

import fxplace
from tests.cuda.steps import GPU, compiled, empty_gpus
from tests.support import null_gpu
from tests.support.harness import training

GIB = 2**30
pytestmark = [pytest.mark.no_values, pytest.mark.filterwarnings("error:fxplace")]


@pytest.fixture(autouse=True)
def starting_empty():
    empty_gpus()


def deep(widths):
    layers = (nn.Sequential(nn.Linear(*pair), nn.Tanh()) for pair in itertools.pairwise(widths))
    return training(nn.Sequential(*layers).bfloat16(), lambda model, x: model(x).sum())


def three_steps(widths, rows, **settings):
    step = compiled(deep(widths).step, **settings)
    x = torch.zeros(rows, widths[0], dtype=torch.bfloat16, device=GPU)
    for _ in range(3):
        step(x)
    torch.cuda.synchronize()
    return step


@pytest.mark.parametrize("widths", [[1024] * 25, [1024, 700, 1500, 300] * 6], ids=["even", "uneven"])
@pytest.mark.parametrize("way", [{"recompute": False}, {"offload": False}], ids=["offload", "recompute"])
@pytest.mark.parametrize("microbatches", [1, "auto"])
def test_reserved_memory_stays_within_the_budget(widths, way, microbatches):
    three_steps(widths, 50_000, memory=2 * GIB, microbatches=microbatches, **way)
    assert torch.cuda.max_memory_reserved(GPU) <= 2 * GIB


@pytest.mark.null_gpu
def test_pinned_memory_stays_near_the_plan():
    before = null_gpu.counter("pinned_bytes").value
    step = three_steps([1024] * 25, 70_000, offload=True, microbatches=1)
    assert GIB < null_gpu.counter("pinned_bytes").value - before <= 1.25 * step.plans[0].peak_memory["cpu"]
    del step
    gc.collect()
    assert null_gpu.counter("pinned_bytes").value - before < GIB / 16


@pytest.mark.null_gpu
def test_both_gpus_keep_their_budget_with_backward_apart():
    gpus, placement = [GPU, "cuda:1"], {"*:forward": GPU, "*:backward": "cuda:1"}
    three_steps([1024] * 25, 50_000, devices=gpus, placement=placement, microbatches=16, memory=GIB)
    assert max(map(torch.cuda.max_memory_reserved, gpus)) <= GIB


@pytest.mark.null_gpu
def test_the_default_budget_leaves_headroom_on_a_full_gpu(monkeypatch):
    monkeypatch.setenv("NULL_GPU_GIB", "3")
    retries = torch.cuda.memory_stats(GPU)["num_alloc_retries"]
    three_steps([1024] * 25, 70_000, microbatches=1, recompute=False)
    assert torch.cuda.memory_stats(GPU)["num_alloc_retries"] == retries


def test_the_budget_that_an_error_suggests_does():
    world, x = deep([1024] * 5), torch.zeros(70_000, 1024, dtype=torch.bfloat16, device=GPU)
    with pytest.raises(fxplace.MemoryBudgetError, match="A budget of memory=") as refusal:
        compiled(world.step, memory="64MiB", microbatches=1)(x)
    enough = int(str(refusal.value).partition("memory=")[2].split()[0])
    compiled(world.step, memory=enough, microbatches=1)(x)
    assert torch.cuda.max_memory_reserved(GPU) <= enough


def test_a_budget_below_the_kernels_own_workspaces_warns_and_runs():
    with pytest.warns(UserWarning, match="will reserve more on cuda:0"):
        three_steps([64] * 3, 8, memory="1MiB")
    assert torch.cuda.get_per_process_memory_fraction(GPU) == 1


def test_benchmark_reports_reserved_memory():
    step = compiled(deep([64] * 3).step)
    result = fxplace.benchmark(step, (torch.zeros(8, 64, dtype=torch.bfloat16),), repeats=1)
    assert result.memory[GPU] > 0
    assert result.memory[GPU] % 2**21 == 0  # The allocator reserves in segments of 2 MiB.
