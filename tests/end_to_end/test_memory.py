"""Budgets hold, predictions are close, and evicting changes no result."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxplace
from tests.support import strict, zoo
from tests.support.forcing import on_one_thread
from tests.support.hardware import DEVICES
from tests.support.harness import (
    A,
    B,
    C,
    against_eager,
    assert_same,
    compiled,
    mlp,
    on_host,
    random_batches,
    regression,
    training,
)

pytestmark = pytest.mark.simulated

BATCHES = random_batches((256, 32), (256, 32), count=2)


def deep(optimizer=None):
    return training(mlp(*[32] * 13), regression, optimizer, clip=1.0)


def assert_peak_predicted(step, batch):
    """A worker that fetches early frees its source early. The reference interpreter makes sure of the worst case."""
    for _ in range(2):
        step(*batch)
    with on_one_thread():
        step(*batch)
    for device in DEVICES:
        assert strict.peak(device) <= step.plans[0].peak_memory.get(device, 0) <= 1.1 * strict.peak(device), device


PLANS = {
    "one device": {"devices": [A]},
    "pipeline": {"placement": {"*": B, "0-11": A}, "microbatches": 8, "schedule": "1f1b"},
    "gpipe": {"placement": {"*": B, "0-11": A}, "microbatches": 4, "schedule": "gpipe"},
    "zero bubble": {"placement": {"*": B, "0-11": A}, "microbatches": 8, "schedule": "zero-bubble"},
    "parted": {"placement": {"*:forward": A, "*:backward": [B, C]}, "microbatches": 8},
    "data parallel": {"placement": {"*": [A, B]}, "microbatches": 4},
    "offload": {"devices": [A], "offload": True, "microbatches": 2},
    "recompute": {"devices": [A], "recompute": True},
}


@pytest.mark.parametrize("optimizer", [None, torch.optim.AdamW], ids=["sgd", "adamw"])
@pytest.mark.parametrize("name", PLANS)
def test_the_predicted_peak_is_within_a_tenth(name, optimizer):
    step = compiled(deep(optimizer).step, **PLANS[name])
    assert_peak_predicted(step, BATCHES[0])


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"devices": [A]}, {"devices": [A, B], "microbatches": 3}], ids=["one", "two"])
@pytest.mark.parametrize("name", ["llama", "resnet-groupnorm"])
def test_the_predicted_peak_of_real_models(name, settings):
    model, loss, batch = zoo.NEVER_JOIN[name]()
    step = compiled(training(model, loss, torch.optim.AdamW).step, **settings)
    assert_peak_predicted(step, batch)


@pytest.mark.slow
@pytest.mark.parametrize("kib", [500, 400, 330])
@pytest.mark.parametrize(
    "settings",
    [{"microbatches": 1}, {"microbatches": 1, "offload": False}, {"microbatches": 1, "recompute": False}, {}],
    ids=["either", "recompute", "offload", "microbatches"],
)
def test_a_budget_is_met_or_refused_with_one_that_is(settings, kib):
    def run(budget):
        strict.cap(0, budget)
        return against_eager(deep, BATCHES, devices=[A], memory=budget, **settings)

    try:
        world = run(kib * 1024)
    except fxplace.MemoryBudgetError as error:
        assert kib < 500
        assert strict.used(0) == 0, "nothing has moved"
        world = run(int(re.search(r"memory=(\d+)", str(error))[1]))
    assert len(world.step.plans) == 1


def test_an_impossible_budget_names_the_device_and_the_largest_tensors():
    world = training(mlp(32, 512, 32), regression)
    with pytest.raises(
        fxplace.MemoryBudgetError, match=r'"sim:0".*budget is 10\.0 KiB.*0\.weight \(64\.0 KiB\).*memory=\d+'
    ):
        compiled(world.step, devices=[A], memory="10KiB")(*BATCHES[0])
    assert world.model[0].weight.device.type == "cpu"


def test_a_model_too_large_for_one_device_is_spread():
    batches = random_batches((4, 64), (4, 64), count=2)
    for index in range(3):
        strict.cap(index, 300_000)
    against_eager(lambda: training(mlp(*[64] * 10), regression), batches, devices=[A, B, C], cost_model=None)


@pytest.mark.slow
def test_offload_copies_each_activation_once_and_no_weight():
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(256, 256), nn.ReLU())))

    def step(batches):
        model.zero_grad()
        sum(model(batch).square().mean() for batch in batches).backward()

    placed = compiled(step, devices=[A], offload=True, recompute=False)
    placed(list(torch.randn(16, 64, 256).clone().split(1)))
    to_host = [nbytes for _, target, nbytes in strict.copies() if target == "cpu"]
    assert 7 * 16 * 64 * 256 * 4 <= sum(to_host) <= 10e6
    assert 256 * 256 * 4 not in to_host


@pytest.mark.filterwarnings("ignore:fxplace.*needs the whole batch")
def test_a_coupled_loss_over_a_data_set_on_the_host():
    def build():
        return training(mlp(64, 64, 64, 64, 2), lambda model, x: torch.cov(model(x).t()).logdet())

    data = torch.randn(2048, 64, requires_grad=True)
    against_eager(build, [(data,)], devices=[A], microbatches=32, offload=True)
    state = 4 * sum(each.numel() * 4 for each in build().model.parameters())
    one_microbatch = 64 * 64 * 4 * 8
    assert strict.peak(A) < state + 2 * one_microbatch


@pytest.mark.filterwarnings("ignore:fxplace.*needs the whole batch")
@pytest.mark.parametrize("how", ["recompute", "checkpoint", "offload"])
def test_recomputation_keeps_the_mask_and_counts_statistics_once(how):
    def build():
        blocks = (nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.GELU()) for _ in range(4))
        forward = (
            (lambda model, x: checkpoint(model, x, use_reentrant=False)) if how == "checkpoint" else nn.Module.__call__
        )
        return training(nn.Sequential(*blocks), lambda model, x, y: F.mse_loss(forward(model, x), y))

    world = against_eager(build, BATCHES, devices=[A], **({} if how == "checkpoint" else {how: True}))
    # Eager's own checkpointing runs the layer, and so counts, twice.
    assert world.model[0][1].num_batches_tracked.item() == len(BATCHES) * (2 if how == "checkpoint" else 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "unet"])
@pytest.mark.parametrize("how", [{"recompute": True}, {"offload": True}, {"recompute": True, "offload": True}], ids=str)
def test_evicting_changes_no_result(name, how):
    def outcome(**settings):
        torch.manual_seed(0)
        model, loss, batch = zoo.NEVER_JOIN[name]()
        step = compiled(training(model, loss).step, devices=[A, B], placement={"*": [A, B]}, microbatches=3, **settings)
        return on_host([step(*batch), model]), step.plans[0].peak_memory[B]

    (evicted, lower), (kept, higher) = outcome(**how), outcome()
    assert_same(evicted, kept)
    assert lower < higher


@pytest.mark.parametrize("after", ["unscale_", "step"])
def test_a_branch_after_a_commit_takes_no_copy_of_the_state(after):
    model, scaler = mlp(128, 128, 128), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(x):
        optimizer.zero_grad()
        scaler.scale(model(x).square().mean()).backward()
        scaler.unscale_(optimizer)
        if after == "step" or nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            scaler.step(optimizer)
        scaler.update()
        return model(x).sum().detach() > 0 and after if after == "step" else None

    placed, weights = compiled(step, devices=[A]), sum(each.nbytes for each in model.parameters())
    for _ in range(2):
        placed(torch.ones(2, 128))
    assert strict.peak(A) <= max(plan.peak_memory[A] for plan in placed.plans) < 4.1 * weights


@pytest.mark.parametrize("devices", [[A], [A, B]], ids=["one", "two"])
@pytest.mark.parametrize("asked", ["activation", "loss", "norm"])
def test_the_budget_holds_for_a_first_call_with_a_branch_and_a_longer_batch_after_gather(asked, devices):
    model, budget = mlp(*[16] * 4), 100 * 1024
    optimizer = torch.optim.AdamW(model.parameters())

    def ask(name, value):
        assert name != asked or value.isfinite().all()
        return value

    def train(x):
        optimizer.zero_grad()
        ask("loss", F.mse_loss(model[2:](ask("activation", model[:2](x))), x)).backward()
        ask("norm", nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()

    step = compiled(train, devices=devices, memory=budget)
    for rows in (256, 256, 320):
        step(torch.randn(rows, 16))
        assert budget / 2 < max(map(strict.peak, devices)) <= budget
        step.gather()
