"""Real models, unpatched, against eager."""

import pytest
import torch

from tests.support import zoo
from tests.support.harness import A, B, against_eager, compiled, compiled_plan_of, devices_used, training

ALL = zoo.NEVER_JOIN | zoo.OTHERS
QUICK = ("mlp", "resnet-groupnorm", "encoder-batch-first", "llama", "lstm")


def batch_dim(name):
    return 1 if "sequence-first" in name else 0


@pytest.mark.filterwarnings("ignore:fxplace.*needs the whole batch")
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in ALL]
)
def test_model_trains_as_in_eager(name):
    def build():
        model, loss, _ = ALL[name]()
        return training(zoo.without_dropout(model.train()), loss, clip=1.0)

    batch = ALL[name]()[2]
    world = against_eager(build, [batch, batch], devices=[A, B], microbatches=2, batch_dim=batch_dim(name))
    assert world.step.plans[-1].microbatches == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama", "lstm", "resnet-batchnorm"])
def test_backward_on_another_device(name):
    def build():
        model, loss, _ = ALL[name]()
        return training(zoo.without_dropout(model.train()), loss)

    batch = ALL[name]()[2]
    world = against_eager(build, [batch, batch], placement={"*:forward": A, "*:backward": B}, microbatches=1)
    assert devices_used(world.step, "forward") == {A}
    assert devices_used(world.step, "input_grad") == devices_used(world.step, "weight_grad") == {B}


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.NEVER_JOIN)
def test_model_splits_without_a_join_with_dropout_on(name):
    model, loss, batch = ALL[name]()
    step = compiled(training(model.train(), loss).step, devices=["cpu"], microbatches=4, batch_dim=batch_dim(name))
    assert torch.isfinite(step(*batch)[0])
    assert compiled_plan_of(step).joins == []
    assert compiled_plan_of(step).split_share > 0.8
