"""What a rank sends and holds, counted against DDP and FSDP2."""

import ctypes
import gc
import platform
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.support import harness
from tests.support.harness import compiled_plan_of, mlp, random_batches, regression, training
from tests.support.ranks.launch import launch, on_ranks
from tests.support.ranks.parity import HOSTS, against_eager, compiled
from tests.support.ranks.taps import tap_groups

pytestmark = pytest.mark.filterwarnings("ignore:fxplace")
_MMAP_THRESHOLD = -3


@pytest.mark.slow
def test_the_busiest_of_four_replicas_sends_what_ddp_does():
    for sent, planned in launch(4, _model_sizes_sent):
        assert sent <= 1.1 * 2 * 3 / 4, "a ring all-reduce sends 2 (n - 1) / n"
        assert planned == pytest.approx(sent, rel=0.001)


def _model_sizes_sent():
    sizes, world = [], training(mlp(*[256] * 9), regression)
    tap_groups(lambda verb, tensors, *_: sizes.extend(each.nbytes for each in tensors if verb == "send"))
    step = compiled(world.step, devices=HOSTS, placement={"*": HOSTS}, microbatches=4, batch="per_rank")
    whole = sum(each.nbytes for each in world.model.parameters())
    for batch in random_batches((64, 256), (64, 256), count=3):
        sizes.clear()
        step(*batch)
    planned = sum(each.nbytes for each in step.plans[-1].transfers if each.source == HOSTS[dist.get_rank()])
    return sum(sizes) / whole, planned / whole


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_that_cannot_hold_the_model_fetch_it_layer_by_layer(size):
    launch(size, _train_sharded)


def _train_sharded():
    size, whole = dist.get_world_size(), 24 * 129 * 128 * 4
    placed = against_eager(
        lambda: training(mlp(*[128] * 25), regression, lambda each: torch.optim.AdamW(each, lr=1e-4), clip=0.1),
        random_batches((12, 128), (12, 128), count=2),
        devices=HOSTS[:size],
        placement={"*": HOSTS[:size]},
        microbatches=size,
        memory=int(whole * (5 / size + 0.5)),
    )
    assert compiled_plan_of(placed.step).strategy.weights.are_fetched


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads the resident size that glibc leaves")
@on_ranks(4)
@pytest.mark.long
def test_a_sharded_ranks_peak_is_near_that_of_fsdp():
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 16)  # A freed tensor goes back to the system at once.

    def with_fsdp(model):
        mesh = init_device_mesh("cpu", (4,))
        for module in (*(each for each in model if isinstance(each, torch.nn.Linear)), model):
            fully_shard(module, mesh=mesh)
        return _step_of(model)

    def with_fxplace(model, memory=None):
        return compiled(
            _step_of(model), devices=HOSTS, placement={"*": HOSTS}, microbatches=4, batch="per_rank", memory=memory
        )

    for wrap in (with_fsdp, with_fxplace):
        _peak(wrap, width=8)  # Loads the code.
    theirs = torch.tensor(_peak(with_fsdp))
    dist.all_reduce(theirs, dist.ReduceOp.MAX)
    ours = _peak(lambda model: with_fxplace(model, memory=int(1.2 * theirs)))
    assert ours <= 1.2 * theirs


def _step_of(model):
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        harness.regression(model, x, x).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _peak(wrap, width=1536):
    """The most that the process holds in the third step, beyond what it held before there was a model."""

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    before, x = resident("VmRSS"), torch.randn(8, width)
    step = wrap(mlp(*[width] * 17))
    for _ in range(3):
        Path("/proc/self/clear_refs").write_text("5")
        step(x)
    return resident("VmHWM") - before
