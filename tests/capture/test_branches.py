"""Branches and loops on a tensor's value follow eager's path on every call."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxplace
from fxplace.config import limits
from tests.support.harness import (
    A,
    B,
    against_eager,
    assert_same,
    compiled,
    mlp,
    on_host,
    random_batches,
    regression,
    training,
)

BATCHES = random_batches((6, 4), (6, 4), count=6)


@pytest.fixture(params=[1, 3], ids=["whole", "split"])
def run(request):
    def run(build, batches=BATCHES):
        return against_eager(build, batches, placement={"0": A, "2": B}, microbatches=request.param)

    return run


@pytest.mark.filterwarnings("ignore:fxplace")
@pytest.mark.parametrize("is_finite", [torch.isfinite, lambda loss: math.isfinite(loss.item())])
def test_skipping_a_loss_that_is_not_finite(run, captures, is_finite):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def step(x, y):
            optimizer.zero_grad()
            loss = regression(model, x, y)
            if not is_finite(loss):
                return "skipped"
            loss.backward()
            optimizer.step()
            return loss

        return SimpleNamespace(step=step, model=model, optimizer=optimizer)

    run(build, [(x, y * (math.inf if call % 2 else 1)) for call, (x, y) in enumerate(BATCHES)])
    assert len(captures) == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fxplace")
def test_a_loop_that_ends_when_all_rows_are_done(run, captures):
    def loss(model, x, lengths):
        done, total, count = lengths <= 0, 0, 0
        while not done.all():
            x = model(x)
            total = total + (x.square().sum(1) * ~done).sum()
            count += 1
            done = done | (lengths <= count)
        return total / lengths.sum()

    batches = [(x, torch.arange(6).clamp(1, most)) for (x, _), most in zip(BATCHES, (3, 1, 5, 3, 5, 1), strict=True)]
    run(lambda: training(mlp(4, 4, 4), loss), batches)
    assert len(captures) == 3


@pytest.mark.filterwarnings("ignore:fxplace")
def test_a_count_that_comes_from_a_tensor(run):
    def loss(model, x, times):
        for _ in range(times.max().item()):
            x = model(x)
        return x[:, : int(times[0])].sum() / x.abs().max().item()

    run(
        lambda: training(mlp(4, 4, 4), loss),
        [(x, torch.tensor([1 + call % 2, 2])) for call, (x, _) in enumerate(BATCHES)],
    )


def test_a_branch_on_the_updated_model_steps_each_optimizer_once(run):
    def build():
        model = mlp(4, 4, 4)
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        tally = torch.zeros(())

        def step(x, y):
            optimizer.zero_grad()
            before = model(x)
            F.mse_loss(before, y).backward()
            tally.add_(1)
            optimizer.step()
            scheduler.step()
            after = model(x)
            if (after * y).sum() > 0:
                return None
            # Only this path needs a value from before the update.
            F.mse_loss(after, before.detach() + 1).backward()
            optimizer.step()
            return before

        return SimpleNamespace(step=step, model=model, optimizer=optimizer, scheduler=scheduler, tally=tally)

    assert len(run(build, BATCHES * 2).step.plans) == 2


@pytest.mark.slow
def test_training_until_the_loss_is_low(run):
    def build():
        world = training(mlp(4, 4, 4), regression)
        inner = world.step

        def step(x, y):
            first = last = inner(x, y)[0]
            while last > 0.9 * first:
                last = inner(x, y)[0]
            return last

        return SimpleNamespace(**vars(world) | {"step": step})

    run(build, BATCHES[:2])


def test_a_branch_protects_the_ops_behind_it():
    table = nn.Embedding(4, 2)

    @compiled
    @torch.no_grad()
    def step(ids):
        return table(ids).sum() if ids.max() < 4 else "out of range"

    assert isinstance(step(torch.tensor([1, 2])), torch.Tensor)
    assert step(torch.tensor([1, 9])) == "out of range"


def test_the_steps_own_error_reaches_the_caller_with_its_values():
    world = training(mlp(4, 4), regression)

    @compiled
    def step(x, y):
        if y.max() > 100:
            raise ValueError(f"a label of {y.max().item():.0f}")
        return world.step(x, y)

    x, y = BATCHES[0]
    step(x, y)
    before = on_host(vars(world))
    with pytest.raises(ValueError, match="a label of 200"):
        step(x, torch.full_like(y, 200))
    assert_same(on_host(vars(world)), before)
    step(x, y)


def test_a_random_branch_draws_as_eager_does_on_one_device():
    def loss(model, x, y):
        return regression(model, F.dropout(x) if torch.rand(()) < 0.5 else x, y)

    placed = against_eager(lambda: training(mlp(4, 4), loss), BATCHES, eager_on=A, devices=[A], microbatches=1)
    assert len(placed.step.plans) == 2


@pytest.mark.parametrize("goes_on", [lambda x: x.sum() > 0, lambda x: True])
def test_a_loop_that_never_ends_is_refused(monkeypatch, goes_on):
    monkeypatch.setattr(limits, "MAX_GRAPH_NODES", 50)

    @compiled
    def step(x):
        while goes_on(x):
            x = x + 1

    with pytest.raises(fxplace.CaptureError, match=r"test_branches\.py.*50.*loop ever end"):
        step(torch.ones(2))


@pytest.mark.parametrize("is_true", [bool, torch.is_nonzero])
def test_the_truth_of_a_float_is_one_of_two_paths(captures, is_true):
    step = compiled(lambda x: x + 1 if is_true(x.sum()) else x - 1)
    for value, expected in ((2.0, 3.0), (0.0, -1.0), (0.5, 1.5), (-3.0, -2.0)):
        assert step(torch.tensor([value])).item() == expected
    assert len(captures) == 2
