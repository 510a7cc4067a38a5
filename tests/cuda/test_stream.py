"""Streams on CUDA. The second version of the weights is made and freed while side streams are still busy."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.cuda.steps import GPU, compiled, empty_gpus, mean_square
from tests.support import null_gpu
from tests.support.harness import mlp, training
from tests.support.ranks.launch import on_ranks

pytestmark = [pytest.mark.null_gpu, pytest.mark.filterwarnings("error:fxplace")]
GPUS = [GPU, "cuda:1"]


def two_stages(devices, width=8, rules=(), **settings):
    world = training(nn.Sequential(mlp(*[width] * 5), mlp(*[width] * 5)), mean_square, clip=1.0)
    placement = dict(zip("01", devices, strict=False)) | dict(rules)
    return compiled(world.step, devices, placement=placement, microbatches=4, **settings)


@pytest.mark.parametrize("rules", [{}, {"*:update": "cpu"}], ids=["update on the GPUs", "update on the host"])
def test_a_steady_stream_launches_as_much_as_a_step_and_one_copy_of_each_weight(rules):
    step, x = two_stages([*GPUS, "cpu"], rules=rules), torch.ones(8, 8, device=GPU)
    step(x)
    flushed = null_gpu.counted("launches", lambda: step(x))
    results = step.stream(itertools.repeat([x]), staleness=1)
    for _ in range(3):
        next(results)
    assert 0 < null_gpu.counted("launches", lambda: next(results)) <= flushed + 16


def test_a_steady_stream_never_waits_for_the_gpu():
    results = two_stages(GPUS).stream(itertools.repeat([torch.ones(8, 8, device=GPU)]), staleness=1)
    for _ in range(3):
        next(results)
    assert [null_gpu.counted(name, lambda: next(results)) for name in ("stream_syncs", "event_syncs")] == [0, 0]


@pytest.mark.no_values
@pytest.mark.parametrize("budget", [9 * 2**28, 3 * 2**30], ids=["the least", "roomy"])
def test_both_versions_and_both_batches_stay_within_the_budget(budget):
    empty_gpus()
    step = two_stages(GPUS, width=4096, memory=budget)
    assert len(list(step.stream([[torch.zeros(16384, 4096)]] * 5, staleness=1))) == 5
    assert max(map(torch.cuda.max_memory_reserved, GPUS)) <= budget


@on_ranks(2)
def test_a_stream_between_ranks_sends_over_nccl_and_does_not_drain_the_gpu():
    x = torch.zeros(8, 8, device=f"cuda:{dist.get_rank()}")
    results = two_stages(["rank:0/cuda:0", "rank:1/cuda:1"]).stream([[x]] * 6, staleness=1)
    for _ in range(3):
        next(results)
    sent = null_gpu.counter("messages").value
    assert null_gpu.counted("stream_syncs", lambda: next(results)) == 0
    assert null_gpu.counter("messages").value > sent
    assert len(list(results)) == 2
