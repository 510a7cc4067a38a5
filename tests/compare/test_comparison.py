"""`fxplace.check` and `fxplace.benchmark`."""

import math

import pytest
import torch
from torch import nn

import fxplace
from fxplace.codegen import specialize
from tests.support import strict, zoo
from tests.support.harness import A, B, assert_same, compiled, mlp, on_host, random_batches, regression, training

BATCH = random_batches((6, 4), (6, 4))[0]


def eventful():
    """A step that changes every kind of state."""
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
    world = training(model, lambda model, x, y: regression(model, x.mul_(2), y), torch.optim.Adam)
    world.scheduler = torch.optim.lr_scheduler.StepLR(world.optimizer, 1, 0.5)
    world.totals = {"loss": torch.zeros(())}
    inner, model.calls = world.step, 0

    def step(x, y):
        loss, _ = inner(x, y)
        world.scheduler.step()
        model.calls += 1
        world.totals["loss"] += loss.detach()
        return {"loss": loss.item()}

    world.step = compiled(step, devices=[A, B], placement={"0-1": A, "2-3": B}, microbatches=1)
    return world


def everything(world):
    devices = [str(each.device) for each in world.model.state_dict().values()]
    return on_host([vars(world), world.model.calls, BATCH, torch.get_rng_state(), devices])


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("compare", [fxplace.check, lambda *given: fxplace.benchmark(*given, repeats=2)])
def test_the_state_is_restored(compare, has_run):
    world = eventful()
    if has_run:
        world.step(*(each.clone() for each in BATCH))
    before = everything(world)
    compare(world.step, BATCH)
    assert_same(everything(world), before, rtol=0, atol=0)
    assert math.isfinite(world.step(*(each.clone() for each in BATCH))["loss"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "encoder-batch-first"])
def test_check_passes_real_models_with_dropout_and_adam(name):
    model, loss, batch = zoo.NEVER_JOIN[name]()
    step = compiled(training(model.train(), loss, torch.optim.AdamW, clip=1.0).step, devices=[A, B], microbatches=3)
    assert fxplace.check(step, batch, device="cpu") is None


def test_check_catches_a_planted_wrong_gradient(monkeypatch):
    accumulate = specialize.Specialization._accumulate

    def off_by_a_hundredth(self, node):
        total = accumulate(self, node)
        is_planted = node.meta["module"] == "0" and node.meta["val"].shape == (4, 4)
        return self.call(node, torch.ops.aten.mul.Tensor, total, 1.01) if is_planted else total

    monkeypatch.setattr(specialize.Specialization, "_accumulate", off_by_a_hundredth)
    world = training(mlp(4, 4, 4), regression, torch.optim.Adam)
    step, before = compiled(world.step, microbatches=2), on_host(vars(world))
    with pytest.raises(fxplace.MismatchError, match=r"^0\.weight\.grad differs"):
        fxplace.check(step, BATCH)
    assert_same(on_host(vars(world)), before)
    fxplace.check(step, BATCH, rtol=0.1, atol=0.1)


def test_check_refuses_noise_that_it_cannot_turn_off():
    step = compiled(training(mlp(4, 4), lambda model, x, y: regression(model, x + torch.randn_like(x), y)).step)
    with pytest.raises(fxplace.FxplaceError, match=r"test_comparison\.py:\d+.*not dropout"):
        fxplace.check(step, BATCH)


@pytest.mark.simulated
def test_benchmark_reports_both_sides():
    step = compiled(training(mlp(4, 4, 4), regression).step, devices=[A, B], placement={"0": A, "2": B})
    result = fxplace.benchmark(step, kwargs={}, args=BATCH, repeats=3)
    assert len(result.eager_times) == len(result.compiled_times) == 3
    assert 0 < result.speedup < math.inf
    assert all(0 < share < 1 for share in result.busy.values())
    assert all(word in str(result) for word in ("eager on sim:0", "sim:1", "predicted", "Speedup"))


@pytest.mark.slow
@pytest.mark.simulated
def test_benchmark_says_when_eager_does_not_fit():
    world = training(mlp(*[32] * 9), regression)
    batch = random_batches((1024, 32), (1024, 32))[0]
    strict.cap(0, 500_000)
    result = fxplace.benchmark(compiled(world.step, devices=[A]), batch, repeats=2)
    assert result.speedup == math.inf
    assert "does not fit" in str(result)


def test_only_compiled_steps_can_be_compared():
    with pytest.raises(fxplace.FxplaceError, match="not a compiled step"):
        fxplace.check(print)
