"""Weights that are fetched for each layer and freed after it."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fxplace
from fxplace.planning.placement.planner import Planner, Proposal
from fxplace.planning.placement.strategy import Strategy, Weights
from tests.support import harness, strict, zoo
from tests.support.forcing import strategies_with
from tests.support.harness import A, B, against_eager, compiled_plan_of, mlp, random_batches, regression, training

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore:fxplace")]
WIDTH, DEPTH = 128, 32
WEIGHT_BYTES = DEPTH * (WIDTH + 1) * WIDTH * 4
BUDGET = WEIGHT_BYTES // 4
ON_A = {"*:forward": A, "*:backward": A}


def deep():
    return training(mlp(*[WIDTH] * (DEPTH + 1)), regression, lambda each: torch.optim.AdamW(each, lr=1e-4), clip=1.0)


@pytest.mark.slow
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
    settings = {"devices": [A, "cpu"], "memory": {A: BUDGET}, "placement": ON_A} | settings
    placed = against_eager(deep, random_batches((rows, WIDTH), (rows, WIDTH), count=2), **settings)
    plan = placed.step.plans[0]
    assert strict.peak(A) <= BUDGET
    assert all(each.is_cpu for each in placed.model.parameters())
    fetched = sum(each.nbytes for each in plan.transfers if each.target == A and each.microbatch is None)
    assert 1.9 * WEIGHT_BYTES < fetched < 2.1 * WEIGHT_BYTES, "once for forward and once for backward"
    assert "weights are fetched" in str(plan)


@pytest.mark.parametrize(
    ("order", "microbatches"), [("in turn", 1), ("forwards first", 1), ("one backward", 1), ("in turn", 2)]
)
def test_two_passes_through_the_model_keep_nothing_of_the_first_on_the_device(order, microbatches):
    def build():
        world = training(mlp(*[WIDTH] * 13), regression)

        def step(x, y):
            losses = (world.model(each).square().mean() for each in (x, y))
            for loss in losses if order == "in turn" else list(losses) if order == "forwards first" else [sum(losses)]:
                loss.backward()
            world.optimizer.step()
            world.optimizer.zero_grad()

        return SimpleNamespace(**vars(world) | {"step": step})

    budget = 7 * WIDTH * WIDTH * 4
    settings = {"devices": [A, "cpu"], "memory": {A: budget}, "placement": ON_A, "microbatches": microbatches}
    against_eager(build, random_batches((4, WIDTH), (4, WIDTH), count=2), **settings)
    assert strict.peak(A) <= budget


@pytest.mark.slow
def test_weights_stay_where_there_is_room():
    world = deep()
    step = harness.compiled(world.step, devices=[A, "cpu"], placement={"*": A, "*:update": "cpu"})
    assert not step.plan(*random_batches((4, WIDTH), (4, WIDTH))[0])._compiled_plan.strategy.weights.are_fetched


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body, self.head = nn.Embedding(32, WIDTH), mlp(*[WIDTH] * 25), nn.Linear(WIDTH, 32, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)))


@pytest.mark.slow
def test_two_replicas_stream_tied_weights():
    def build():
        return training(Tied(), lambda model, tokens: nn.functional.cross_entropy(model(tokens), tokens))

    settings = {"devices": [A, B, "cpu"], "memory": {A: BUDGET * 2, B: BUDGET * 2}, "microbatches": 4}
    placed = against_eager(
        build, random_batches((32, (8,)), count=2), placement={"*": [A, B], "*:update": "cpu"}, **settings
    )
    assert compiled_plan_of(placed.step).strategy.weights.are_fetched
    assert max(map(strict.peak, (A, B))) <= BUDGET * 2


@pytest.mark.slow
def test_autocasts_copies_of_the_weights_are_not_kept_for_backward():
    def loss(model, x, y):
        with torch.autocast(torch.device(A).type, torch.bfloat16):
            return regression(model, x, y)

    world = training(mlp(*[WIDTH] * (DEPTH + 1)), loss)
    step = harness.compiled(world.step, devices=[A, "cpu"], memory={A: BUDGET}, placement={"*": A, "*:update": "cpu"})
    step(*(batch := random_batches((4, WIDTH), (4, WIDTH))[0]))
    assert strict.peak(A) <= BUDGET
    fxplace.check(step, batch)


@pytest.mark.slow
def test_a_failure_leaves_the_weights_and_their_gradients_as_they_were():
    world = training(Tied(), lambda model, tokens, labels: nn.functional.cross_entropy(model(tokens), labels))
    step = harness.compiled(world.step, devices=[A, "cpu"], memory={A: BUDGET}, placement={"*": A, "*:update": "cpu"})
    step(tokens := torch.arange(4), tokens + 1)
    before = harness.on_host(world.model)
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        step(tokens, tokens + 99)
    harness.assert_same(harness.on_host(world.model), before)


@pytest.mark.slow
def test_the_batch_may_be_too_large_to_pass_one_layer_at_a_time():
    rows = 512  # One layer's input and output would fill the budget.
    batches = random_batches((rows, WIDTH), (rows, WIDTH), count=2)
    placed = against_eager(deep, batches, devices=[A, "cpu"], memory={A: BUDGET}, placement=ON_A)
    assert strict.peak(A) <= BUDGET
    assert "fetched for each micro-batch" in str(placed.step.plans[0])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mlp", {"placement": {"*": [A, B], "*:update": "cpu"}}),
        ("resnet-batchnorm", {}),
        pytest.param("gpt2", {"recompute": True}, marks=pytest.mark.slow),
        pytest.param("lstm", {"offload": True}, marks=pytest.mark.slow),
        pytest.param("vit", {}, marks=pytest.mark.slow),
    ],
)
def test_a_fetch_for_each_microbatch_equals_eager(monkeypatch, empty_cache, name, settings):
    def only_that(planner):
        strategy = Strategy(planner._following(), 3, Weights.FROM_HOST_BY_MICROBATCH)
        return [Proposal(1.0, "the test's", strategy)]

    def build():
        model, loss, _ = builder()
        return training(zoo.without_dropout(model.train()), loss, clip=1.0)

    monkeypatch.setattr(Planner, "proposals", only_that)
    builder = (zoo.NEVER_JOIN | zoo.OTHERS)[name]
    placed = against_eager(build, [builder()[2]] * 2, **{"devices": [A, B, "cpu"], "placement": ON_A} | settings)
    assert compiled_plan_of(placed.step).strategy.weights is Weights.FROM_HOST_BY_MICROBATCH


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.gate, self.down = (nn.Linear(width, width, bias=False) for _ in range(3))

    def forward(self, x):
        return x + self.down(self.up(x) * self.gate(x).sigmoid())


@pytest.mark.slow
def test_a_backward_that_recomputes_does_not_fetch_all_weights_at_once():
    with torch.device("meta"):
        model = nn.Sequential(*(Gated(4096) for _ in range(24)))
    gpus, weight_bytes = [f"rank:{rank}/cuda:{rank}" for rank in range(8)], 24 * 3 * 4096**2 * 4
    world = training(model, lambda model, x: model(x).sum(), lambda each: torch.optim.SGD(each, lr=0.1))
    settings = {"placement": {"*": gpus}, "microbatches": 8, "recompute": True, "offload": False}
    costs = fxplace.CostModel.preset("a100-nvlink")
    step = fxplace.compile(world.step, devices=gpus, cost_model=costs, memory=weight_bytes, **settings)
    assert max(step.plan(torch.zeros(8 * 1024, 4096, device="meta")).peak_memory.values()) < 0.8 * weight_bytes


@pytest.mark.slow
def test_a_plan_for_absent_gpus_takes_the_hosts_memory_from_the_cost_model_too():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(16384, 16384, bias=False) for _ in range(48)))
    world = training(model, lambda model, x: model(x).sum(), torch.optim.Adam)
    settings = {"placement": {"*": "cuda:7", "*:update": "cpu"}, "cost_model": fxplace.CostModel.preset("rtx4090-pcie")}
    plan = fxplace.compile(world.step, devices=["cuda:7", "cpu"], **settings).plan(torch.zeros(1, 16384))
    assert plan.peak_memory["cuda:7"] < 23 * 2**30 < 4 * 48 * 2**30 <= plan.peak_memory["cpu"]


def test_no_window_ends_while_a_microbatch_holds_what_it_has_recomputed():
    with strategies_with(weights=Weights.FROM_HOST):
        settings = {"devices": [A, "cpu"], "placement": ON_A, "microbatches": 4, "recompute": True}
        step = against_eager(deep, random_batches((64, WIDTH), (64, WIDTH), count=1), **settings).step
    graph = compiled_plan_of(step).tasks
    windows = {
        (graph.tasks[bundle.producer].window, task.window)
        for task in graph.tasks
        for bundle in map(graph.bundles.__getitem__, task.inputs)
        if any(value.meta.get("is_recomputed") for value in bundle.values)
    }
    assert len(windows) > 2
    assert all(made == read for made, read in windows)
