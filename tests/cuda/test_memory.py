"""A budget bounds what the caching allocators reserve, however far the host runs ahead."""

import gc
import itertools
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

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


@pytest.mark.parametrize("way", ["checkpoint", "recompute"])
def test_with_dropout_recomputing_takes_no_more_than_eagers_checkpoints(way):
    layers = nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, 0.1, batch_first=True) for _ in range(12)))
    x = torch.zeros(64, 512, 256, device=GPU)

    def step(x, is_checkpointed=True):
        layers.zero_grad()
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=False) if is_checkpointed else layer(x)
        x.sum().backward()

    def peak(run):
        run()
        torch.cuda.reset_peak_memory_stats(GPU)
        run()
        return torch.cuda.max_memory_allocated(GPU)

    layers.to(GPU)
    placed = compiled(step, microbatches=1, recompute=way == "recompute")
    assert peak(lambda: placed(x, way == "checkpoint")) <= 1.1 * peak(lambda: step(x))


@pytest.mark.null_gpu
@pytest.mark.parametrize("staleness", [0, 1])
def test_weights_and_gradients_on_the_host_are_pinned_at_their_size(staleness):
    before = null_gpu.counter("pinned_bytes").value
    step = compiled(deep([2900, 2900, 1100] * 2).step, [GPU, "cpu"], placement={"*": GPU, "*:update": "cpu"})
    for _ in step.stream([[torch.zeros(8, 2900, dtype=torch.bfloat16, device=GPU)]] * 5, staleness=staleness):
        pinned = null_gpu.counter("pinned_bytes").value - before
    assert 0.5 < pinned / step.plans[-1].peak_memory["cpu"] <= 1.05


def flags_of_mapping(address):
    for entry in re.finditer(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S):
        if int(entry[1], 16) <= address < int(entry[2], 16):
            return set(entry[3].split())


def test_a_fork_copies_no_pinned_page_and_can_still_read_the_model():
    world = deep([1024] * 3)
    step = compiled(world.step, [GPU, "cpu"], placement={"*": GPU, "*:update": "cpu"}, offload=True, microbatches=1)
    step(torch.zeros(512, 1024, dtype=torch.bfloat16))
    weight, offloaded = world.model[0][0].weight, step._dispatcher.session.pinned_pools.activations._blocks
    assert weight.is_pinned() and weight.grad.is_pinned() and offloaded
    shared, not_forked = "sh", "dc"
    assert all(flags_of_mapping(each.data_ptr()) & {shared, not_forked} == {shared} for each in (weight, weight.grad))
    assert all(not_forked in flags_of_mapping(address) for address in offloaded)


@pytest.mark.parametrize("budget", [2**27, 2**28, GIB])
def test_measuring_keeps_to_the_budget_and_gives_its_memory_back(budget, empty_cache):
    before = torch.cuda.memory_reserved(GPU)
    plan = compiled(deep([64] * 3).step, cost_model=None, memory=budget).plan(torch.zeros(8, 64, dtype=torch.bfloat16))
    assert torch.cuda.max_memory_reserved(GPU) - before <= budget
    assert torch.cuda.memory_reserved(GPU) - before <= 2**26 + 2**21, "cuBLAS keeps its workspaces"
    assert plan._compiled_plan.costs.rates(GPU).convolution > 1e7, "the rate of work that a device cannot do is 1e6"
