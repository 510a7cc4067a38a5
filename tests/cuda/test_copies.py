"""Copies and offload give eager's values, however late or early their streams run."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from tests.cuda.steps import GPU, OTHER, compiled, trained
from tests.support.delayed import against_delayed
from tests.support.harness import assert_same, mlp, on_host, random_batches, regression, training

pytestmark = [pytest.mark.copies, pytest.mark.filterwarnings("ignore:fxplace")]
WITH_HOST = [GPU, "cpu"]
PLANS = {
    "pipeline": {"devices": [GPU, OTHER], "placement": {"*": OTHER, "0-3": GPU}},
    "replicas": {"devices": [GPU, OTHER], "placement": {"*": [GPU, OTHER]}},
    "backward apart": {"devices": [GPU, OTHER], "placement": {"*:forward": GPU, "*:backward": OTHER}},
    "offload": {"offload": True},
    "a stage on the host": {"devices": WITH_HOST, "placement": {"*": GPU, "2-5": "cpu"}},
    "backward on the host": {"devices": WITH_HOST, "placement": {"*:forward": GPU, "*:backward": "cpu"}},
    "update on the host": {"devices": WITH_HOST, "placement": {"*": GPU, "*:update": "cpu"}},
}
# Large enough for the pinned pools, and the last batch is longer.
BATCHES = [*random_batches((512, 160), (512, 160)), *random_batches((700, 160), (700, 160), count=2)]


def build():
    torch.manual_seed(0)
    return training(mlp(*[160] * 6), regression, lambda parameters: torch.optim.SGD(parameters, lr=0.5))


def refilled(batches):
    """From pinned buffers, which are written again as soon as a call has returned."""
    buffers = [torch.empty(700, 160).pin_memory() for _ in range(2)]
    for batch in batches:
        yield [buffer[: len(each)].copy_(each) for buffer, each in zip(buffers, batch, strict=True)]


@pytest.mark.parametrize("microbatches", [1, 4])
@pytest.mark.parametrize("plan", PLANS)
def test_a_plan_equals_eager(plan, microbatches):
    placed = trained(build(), refilled(BATCHES), **PLANS[plan], microbatches=microbatches)
    assert_same(placed, trained(build(), BATCHES))


def test_fetched_weights_equal_eager():
    def wide():
        torch.manual_seed(0)
        return training(mlp(*[160] * 25), regression, torch.optim.Adam)

    world, batches = wide(), random_batches((8, 160), (8, 160))
    step = world.step = compiled(
        world.step, WITH_HOST, memory={GPU: "2MiB"}, placement={"*:forward": GPU, "*:backward": GPU}
    )
    assert_same(trained(world, batches), trained(wide(), batches), atol=1e-4, rtol=1e-4)
    assert step.plans[0]._compiled_plan.strategy.weights.are_fetched


def test_gradients_on_the_host_accumulate_and_may_be_kept():
    kept = []
    for settings in (PLANS["update on the host"], None):
        model = build().model

        def step(x, y, model=model):
            regression(model, x, y).backward()

        run = compiled(step, **settings) if settings else step
        kept.append([])
        for number, batch in enumerate(BATCHES):
            run(*batch)
            if number % 2:
                kept[-1].append([each.grad for each in model.parameters()])
                model.zero_grad()
    torch.testing.assert_close(*kept)


@pytest.mark.parametrize("plan", ["pipeline", "offload", "update on the host"])
def test_a_stream_equals_the_delayed_update(plan):
    settings = {"devices": [GPU], **PLANS[plan]}
    against_delayed(build, BATCHES, **settings | {"devices": list(dict.fromkeys(settings["devices"]))}, microbatches=2)


@pytest.mark.parametrize("plan", ["pipeline", "replicas", "offload", "update on the host"])
def test_images_on_the_callers_own_streams(plan):
    def convolutional():
        torch.manual_seed(0)
        layers = [nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8).eval(), nn.Tanh(), nn.Identity(), nn.Conv2d(8, 4, 1)]
        return training(nn.Sequential(*layers).to(memory_format=torch.channels_last), regression)

    batches = random_batches((8, 4, 32, 32), (8, 4, 32, 32))
    with torch.cuda.Stream(OTHER if OTHER != "cpu" else GPU), torch.cuda.Stream(GPU):
        placed = trained(convolutional(), batches, **PLANS[plan], microbatches=2)
    assert_same(placed, trained(convolutional(), batches))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_waits_for_every_gpu(tmp_path):
    world = training(mlp(8, 8, 8), regression)
    step = compiled(world.step, devices=[GPU, OTHER], placement={"0": GPU, "2": OTHER})
    step(*random_batches((8, 8), (8, 8))[0])
    dcp.save(world.model.state_dict(), checkpoint_id=tmp_path)
    dcp.load(loaded := mlp(8, 8, 8).state_dict(), checkpoint_id=tmp_path)
    assert_same(on_host(dict(loaded)), on_host(dict(world.model.state_dict())))
