"""Ranks on torch's real `ProcessGroupNCCL`, over the null GPU."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxplace
from fxplace.distributed.buckets import Bucket
from fxplace.distributed.communicators import Communicator
from fxplace.distributed.messages import Messenger
from tests.cuda.steps import Attention, compiled, from_zoo, mean_square
from tests.support import null_gpu
from tests.support.harness import mlp, training
from tests.support.ranks.launch import launch, on_ranks

pytestmark = pytest.mark.null_gpu
A, B = "rank:0/cuda:0", "rank:1/cuda:1"


def two_stages(model=None, devices=(A, B), **settings):
    model = model or nn.Sequential(mlp(8, 8), mlp(8, 8))
    settings = {"placement": dict(zip("01", devices, strict=False)), "microbatches": 4, **settings}
    return compiled(training(model, mean_square).step, devices, **settings)


def own_gpu():
    return f"cuda:{dist.get_rank()}"


@on_ranks(2)
def test_each_rank_brings_the_batch_on_its_own_gpu_and_opens_no_other():
    torch.cuda.set_device(own_gpu())
    step = two_stages()
    for device in (own_gpu(), own_gpu(), "cpu", own_gpu()):
        loss, _ = step(torch.zeros(8, 8, device=device))
        assert loss.device == torch.device(device)
    assert null_gpu.contexts() == [dist.get_rank()]
    assert null_gpu.counter("messages").value > 0


@on_ranks(2)
def test_measuring_opens_no_other_gpu_either():
    two_stages(cost_model=None)(torch.zeros(8, 8))
    assert null_gpu.contexts() == [dist.get_rank()]


@pytest.mark.parametrize("name", ["encoder-batch-first", "llama"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@on_ranks(2)
def test_the_seed_and_the_mask_of_attention_cross_between_ranks(name, dtype):
    world, batch = from_zoo(name, dtype)
    compiled(world.step, [A, B], placement={"*:forward": A, "*:backward": B}, microbatches=2)(*batch)
    assert null_gpu.counter("messages").value > 0


@on_ranks(3)
def test_three_replicas_sum_with_a_collective():
    gpus = [f"rank:{rank}/cuda:{rank}" for rank in range(3)]
    world, batch = from_zoo("encoder-batch-first")
    compiled(world.step, gpus, placement={"*": gpus})(*batch)
    assert null_gpu.counter("collectives").value > 1


@on_ranks(2)
def test_two_ranks_on_one_gpu_use_gloo():
    two_stages(devices=[A, "rank:1/cuda:0"])(torch.zeros(8, 8))
    assert null_gpu.counter("communicators").value == 0


@on_ranks(2)
def test_a_ranks_second_gpu_talks_to_other_ranks_itself():
    step = two_stages(devices=["rank:0/cuda:2", B, A])
    step(torch.zeros(8, 8))
    assert null_gpu.counter("messages").value > 0
    assert torch.cuda.max_memory_allocated(0) < 1024


@pytest.mark.parametrize("difference", ["no GPU", "an older GPU"])
@on_ranks(2)
def test_ranks_with_different_hardware_trace_the_same_ops(difference):
    if dist.get_rank() == 1:
        os.environ["NULL_GPU_GENERATION"] = "7"
    model = nn.Sequential(Attention(), Attention()).half()
    step = two_stages(model, [A, "rank:1/cpu" if difference == "no GPU" else B])
    assert step(torch.zeros(8, 16, 64).half())[0].shape == ()


@on_ranks(2)
def test_a_step_does_not_drain_the_gpu():
    step = two_stages()
    step(x := torch.zeros(8, 8, device=own_gpu()))
    assert null_gpu.counted("stream_syncs", lambda: step(x)) == 0


def fail_before_the_first_message():
    def fail(*_):
        time.sleep(0.5)
        raise torch.OutOfMemoryError("planted")

    if dist.get_rank() == 1:
        Bucket.blank = fail
    with pytest.raises((fxplace.PeerError, torch.OutOfMemoryError)[dist.get_rank()], match="planted"):
        two_stages(timeout=30)(torch.zeros(8, 8))


def test_a_rank_that_fails_before_its_first_message_ends_the_other():
    launch(2, fail_before_the_first_message)


def freeze_in_a_step():
    step = two_stages(timeout=8)
    step(x := torch.zeros(8, 8, device=own_gpu()))
    if dist.get_rank() == 1:
        Messenger.receive = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
    start = time.monotonic()
    with pytest.raises(fxplace.PeerError, match="rank 1 died, froze"):
        step(x)
    return time.monotonic() - start


def test_a_frozen_rank_is_named_without_nccls_minute_of_sleep():
    waited, _ = launch(2, freeze_in_a_step, lost=[1])
    assert waited < 20


def fail_on_the_last_of_three():
    gpus = [f"rank:{rank}/cuda:{rank}" for rank in range(3)]
    model = nn.Sequential(*(mlp(8, 8) for _ in gpus))
    step = two_stages(model, gpus, placement=dict(zip("012", gpus, strict=True)), timeout=60)
    step(x := torch.zeros(8, 8, device=own_gpu()))
    if dist.get_rank() == 2:
        Bucket.blank = lambda *_: (time.sleep(1), 1 / 0)
    with pytest.raises((fxplace.PeerError, ZeroDivisionError), match="division"):
        step(x)
    return null_gpu.counter("communicators").value


def test_a_rank_that_waits_on_two_communicators_aborts_both():
    """Aborted in turn, the first would wait for NCCL's own timeout, which is beyond the deadline."""
    assert launch(3, fail_on_the_last_of_three, deadline=30) == [0, 0, 0]


def communicators_of(placement):
    gpus = [f"rank:{rank}/cuda:{rank}" for rank in range(4)]
    rules = {"*": gpus} if placement == "replicas" else dict(zip("0123", gpus, strict=True))
    world, x = training(nn.Sequential(*(mlp(8, 8) for _ in gpus)), mean_square, clip=1.0), torch.zeros(8, 8)
    with null_gpu.without_values():
        costs = {"cost_model": None} if placement == "measured pipeline" else {}
        steps = [compiled(each, gpus, placement=rules, microbatches=4, **costs) for each in (world.step, world.step)]
        for step in steps:
            step(x)
    return null_gpu.counter("communicators").value


@pytest.mark.parametrize(
    ("placement", "counts"), [("pipeline", [1, 2, 2, 1]), ("measured pipeline", [1, 2, 2, 1]), ("replicas", [1] * 4)]
)
def test_steps_share_a_few_communicators(placement, counts):
    assert launch(4, communicators_of, placement) == counts


@on_ranks(2)
def test_a_step_connects_again_after_another_has_failed_on_its_communicator():
    steps, x = [two_stages(), two_stages()], torch.randn(8, 8)
    for step in steps:
        step(x)
    with pytest.raises(fxplace.PeerError):
        steps[0](x + dist.get_rank())
    fxplace.check(steps[1], (x,))
    assert null_gpu.counter("communicators").value == 1


@on_ranks(2)
def test_a_communicator_is_closed_with_its_last_step():
    steps = [two_stages(), two_stages()]
    for count in (1, 0):
        steps[-1](torch.zeros(8, 8))
        steps[0](torch.zeros(8, 8))
        dist.barrier()
        steps.pop()
        gc.collect()
        assert null_gpu.counter("communicators").value == count


def test_two_threads_cannot_interleave_their_messages():
    communicator = Communicator.__new__(Communicator)
    communicator._in_use = threading.RLock()
    with communicator.claimed(), ThreadPoolExecutor(1) as other, pytest.raises(fxplace.PlacementError, match="thread"):
        other.submit(communicator.claimed().__enter__).result()


def reserved_with_the_host_far_ahead(placement, budget):
    null_gpu.counter("slowdown").value = 5
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()) for _ in range(8)))
    step = two_stages(model, placement=placement, microbatches=16, memory=budget, offload=False, recompute=False)
    x = torch.empty(2**17, 1024, device=own_gpu())
    for _ in range(3):
        step(x)
    return torch.cuda.max_memory_reserved(own_gpu()) + null_gpu.counter("communicators").value * 2**29


@pytest.mark.no_values
@pytest.mark.parametrize(
    "placement",
    [{"*:forward": A, "*:backward": B}, {"*": B, "0-3": A}, {"*": [A, B]}],
    ids=["backward apart", "stages", "replicas"],
)
def test_the_budget_holds_the_tensors_and_the_communicators(placement):
    assert max(launch(2, reserved_with_the_host_far_ahead, placement, budget := 9 * 2**28)) <= budget
