"""Ranks on torch's real `ProcessGroupNCCL`, over the null GPU."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxplace
from fxplace.distributed.buckets import Bucket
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
