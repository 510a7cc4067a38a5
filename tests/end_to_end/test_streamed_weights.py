"""Weights that are fetched for each layer and freed after it."""

import pytest
import torch
from torch import nn

import fxplace
from tests.support import harness, strict
from tests.support.harness import A, B, against_eager, compiled_plan_of, mlp, random_batches, regression, training

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore:fxplace")]
WIDTH, DEPTH = 128, 32
WEIGHT_BYTES = DEPTH * (WIDTH + 1) * WIDTH * 4
BUDGET = WEIGHT_BYTES // 4


def deep():
    return training(mlp(*[WIDTH] * (DEPTH + 1)), regression, lambda each: torch.optim.AdamW(each, lr=1e-4), clip=1.0)


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (4, {}),
        (4, {"placement": {"*": A, "*:update": "cpu"}}),
        (64, {"microbatches": 4}),
        (16, {"microbatches": 2, "recompute": True}),
    ],
    ids=["free", "by-rule", "micro-batches", "recomputed"],
)
def test_one_device_trains_weights_four_times_its_budget(rows, settings):
    settings = {"devices": [A, "cpu"], "memory": {A: BUDGET}, "placement": {"*:forward": A, "*:backward": A}} | settings
    placed = against_eager(deep, random_batches((rows, WIDTH), (rows, WIDTH), count=2), **settings)
    plan = placed.step.plans[0]
    assert strict.peak(A) <= BUDGET
    assert all(each.is_cpu for each in placed.model.parameters())
    fetched = sum(each.nbytes for each in plan.transfers if each.target == A and each.microbatch is None)
    assert 1.9 * WEIGHT_BYTES < fetched < 2.1 * WEIGHT_BYTES, "once for forward and once for backward"
    assert "weights are fetched" in str(plan)


def test_weights_stay_where_there_is_room():
    world = deep()
    step = harness.compiled(world.step, devices=[A, "cpu"], placement={"*": A, "*:update": "cpu"})
    assert not step.plan(*random_batches((4, WIDTH), (4, WIDTH))[0])._compiled_plan.strategy.streams_weights


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body, self.head = nn.Embedding(32, WIDTH), mlp(*[WIDTH] * 25), nn.Linear(WIDTH, 32, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)))


def test_two_replicas_stream_tied_weights():
    def build():
        return training(Tied(), lambda model, tokens: nn.functional.cross_entropy(model(tokens), tokens))

    settings = {"devices": [A, B, "cpu"], "memory": {A: BUDGET * 2, B: BUDGET * 2}, "microbatches": 4}
    placed = against_eager(
        build, random_batches((32, (8,)), count=2), placement={"*": [A, B], "*:update": "cpu"}, **settings
    )
    assert compiled_plan_of(placed.step).strategy.streams_weights
    assert max(map(strict.peak, (A, B))) <= BUDGET * 2


def test_autocasts_copies_of_the_weights_are_not_kept_for_backward():
    def loss(model, x, y):
        with torch.autocast(torch.device(A).type, torch.bfloat16):
            return regression(model, x, y)

    world = training(mlp(*[WIDTH] * (DEPTH + 1)), loss)
    step = harness.compiled(world.step, devices=[A, "cpu"], memory={A: BUDGET}, placement={"*": A, "*:update": "cpu"})
    step(*(batch := random_batches((4, WIDTH), (4, WIDTH))[0]))
    assert strict.peak(A) <= BUDGET
    fxplace.check(step, batch)


def test_a_failure_leaves_the_weights_and_their_gradients_as_they_were():
    world = training(Tied(), lambda model, tokens, labels: nn.functional.cross_entropy(model(tokens), labels))
    step = harness.compiled(world.step, devices=[A, "cpu"], memory={A: BUDGET}, placement={"*": A, "*:update": "cpu"})
    step(tokens := torch.arange(4), tokens + 1)
    before = harness.on_host(world.model)
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        step(tokens, tokens + 99)
    harness.assert_same(harness.on_host(world.model), before)


@pytest.mark.parametrize("placement", [{"*:forward": A, "*:backward": A}, {"*": A, "*:update": "cpu"}])
def test_the_batch_may_be_too_large_to_pass_one_layer_at_a_time(placement):
    rows = 512  # One layer's input and output would fill the budget.
    batches = random_batches((rows, WIDTH), (rows, WIDTH), count=2)
    placed = against_eager(deep, batches, devices=[A, "cpu"], memory={A: BUDGET}, placement=placement)
    assert strict.peak(A) <= BUDGET
    assert "fetched for each micro-batch" in str(placed.step.plans[0])
