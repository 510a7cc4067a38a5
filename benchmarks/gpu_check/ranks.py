"""Several ranks that share the one GPU: over gloo, and over NCCL, which is told that they are separate machines."""

import functools
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxplace
from fxplace.distributed.messages import Messenger
from tests.support.harness import COSTS, mlp, regression, training
from tests.support.ranks.launch import launch


def compiled_on_ranks(device, transport, replicated, **settings):
    if transport == "NCCL":
        os.environ.update(NCCL_HOSTID=f"host-{dist.get_rank()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    names = [f"rank:{rank}/{device}" for rank in range(dist.get_world_size())]
    placement = {"*": names} if replicated else {str(stage): name for stage, name in enumerate(names)}
    world = training(nn.Sequential(*(mlp(256, 512, 256) for _ in names)), regression, clip=1.0)
    step = fxplace.compile(world.step, devices=names, placement=placement, microbatches=6, cost_model=COSTS, **settings)
    return step, tuple(torch.randn(2, 96, 256).to(device))


def train_and_check(device, transport, replicated):
    step, batch = compiled_on_ranks(device, transport, replicated)
    for _ in range(3):
        step(*batch)
    fxplace.check(step, batch)
    uses_nccl = bool(step._dispatcher.session.cluster._peers._groups.communicators)
    assert uses_nccl == (transport == "NCCL" and device.startswith("cuda"))
    dist.barrier()


def equal_eager(size, transport, replicated, device):
    launch(size, train_and_check, device, transport, replicated)
    return {}


def freeze(device):
    step, batch = compiled_on_ranks(device, "NCCL", replicated=False, timeout=25)
    step(*batch)
    if dist.get_rank() == 1:
        Messenger.receive = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
    start = time.monotonic()
    with pytest.raises(fxplace.PeerError, match="rank 1"):
        step(*batch)
    return time.monotonic() - start


def frozen_rank(device):
    return {"timeout": 25, "seconds to the error": launch(2, freeze, device, lost=[1])[0]}


CASES = {
    "a frozen rank": frozen_rank,
    "a pipeline of 2 over gloo": functools.partial(equal_eager, 2, "gloo", False),
    "a pipeline of 2 over NCCL": functools.partial(equal_eager, 2, "NCCL", False),
    "3 replicas over NCCL": functools.partial(equal_eager, 3, "NCCL", True),
}
