"""With `cuda_graphs=True`, results are those without, and nothing that the user holds is overwritten."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxplace
from fxplace.runtime.graphs import graph_set
from tests.cuda.steps import GPU, OTHER, Attention, compiled, empty_gpus, mean_square, trained
from tests.cuda.test_copies import PLANS
from tests.support.calls import record_calls
from tests.support.harness import assert_same, compiled_plan_of, mlp, on_host, random_batches, regression, training
from tests.support.ranks.launch import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:fxplace")
PIPELINE = PLANS["pipeline"]
BATCHES = random_batches((8, 16), (8, 16), count=4)


@pytest.fixture
def replays(monkeypatch):
    return record_calls(monkeypatch, torch.cuda.CUDAGraph, "replay")


def build(loss=regression):
    torch.manual_seed(0)
    return training(mlp(*[16] * 6), loss, clip=0.1)


def with_graphs(world, **settings):
    world.step = compiled(world.step, cuda_graphs=True, **settings)
    return world


def obstacles(world):
    return list(compiled_plan_of(world.step).simulation.replays.obstacles)


@pytest.mark.copies
@pytest.mark.parametrize("plan", PLANS)
def test_a_plan_equals_eager(plan, replays):
    world = with_graphs(build(), **PLANS[plan], microbatches=4)
    assert_same(trained(world, BATCHES), trained(build(), BATCHES))
    assert obstacles(world) == []
    is_whole = plan in ("pipeline", "replicas", "backward apart") and OTHER != "cpu"
    assert len(replays) == 3 if is_whole else len(replays) >= 3 * 4


@pytest.mark.parametrize("activation", [nn.GELU, nn.SiLU, nn.ELU])
def test_an_activation_is_no_obstacle(activation, replays):
    def with_activation():
        return build(lambda model, x, y: (activation()(model(x)) - y).square().mean())

    world = with_graphs(with_activation(), **PIPELINE, microbatches=2)
    assert_same(trained(world, BATCHES), trained(with_activation(), BATCHES))
    assert obstacles(world) == []
    assert replays


def with_dropout(is_checkpointed):
    def loss(model, x):
        hidden = checkpoint(model[:2], x, use_reentrant=False) if is_checkpointed else model[:2](x)
        return mean_square(model[2:], hidden + 0.1 * torch.randn_like(hidden))

    torch.manual_seed(0)
    return training(nn.Sequential(Attention(0.25), nn.Dropout(), Attention(0.25), nn.Dropout()), loss)


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"microbatches": 1},
        {"microbatches": 2},
        {"devices": [GPU, OTHER], "placement": {"*": OTHER, "0-1": GPU}, "microbatches": 2},
    ],
    ids=["as eager draws", "seeded", "pipeline"],
)
def test_dropout_draws_what_it_does_op_by_op(settings, is_checkpointed, replays):
    batches, world = random_batches((4, 8, 64), count=4), with_graphs(with_dropout(is_checkpointed), **settings)
    assert_same(trained(world, batches), trained(with_dropout(is_checkpointed), batches, **settings))
    if is_checkpointed and settings["microbatches"] == 1:
        assert "needs the generator's state" in str(world.step.plans[0])
    else:
        assert replays and obstacles(world) == []


@pytest.mark.parametrize("plan", ["pipeline", "offload"])
def test_changing_numbers_accumulation_and_what_the_user_keeps(plan, replays):
    def run(**settings):
        model, kept = build().model.to(GPU), []

        def step(x, y, weight):
            output = model(x)
            (weight * (output - y).square().mean()).backward()
            return output

        step = compiled(step, **settings) if settings else step
        for number, (x, y) in enumerate(BATCHES * 2):
            kept.append(step(x.to(GPU), y.to(GPU), 1.5 + number))
            if number % 2:
                kept.append([each.grad for each in model.parameters()])
                model.zero_grad()
        return on_host(kept)

    assert_same(run(**PLANS[plan], microbatches=2, cuda_graphs=True), run())
    assert replays


def test_a_weight_that_is_replaced_is_read_where_it_now_lies(replays):
    def run(world):
        results = []
        for number, batch in enumerate(BATCHES * 3):
            if number == 3:
                world.old = world.model[0].weight.data
                world.model[0].weight.data = 2 * world.old
            results.append(world.step(*batch))
            counts.append(len(replays))
        return on_host([results, world.model])

    counts = []
    assert_same(run(with_graphs(build(), microbatches=2)), run(build()))
    assert counts[3] == counts[2] and counts[11] > counts[10]


def test_only_sizes_that_recur_get_graphs_and_only_so_many(monkeypatch):
    monkeypatch.setattr(graph_set, "MOST_SIZES", 2)
    captures = record_calls(monkeypatch, torch.cuda.CUDAGraph, "capture_end")
    batches = [random_batches((rows, 16), (rows, 16))[0] for rows in (8, 12, 6, 10, 6, 12, 10, 6, 10, 12)]
    assert_same(trained(with_graphs(build(), **PIPELINE, microbatches=2), batches), trained(build(), batches))
    assert len(captures) == 2 or OTHER == "cpu"


def test_a_branch_on_the_loss_and_a_returned_loss(replays):
    def run(**settings):
        model, signs = build().model, []

        def step(x, y):
            loss = regression(model, x, y)
            signs.append(bool(loss > 2))
            return loss * 2 if signs[-1] else loss

        step = compiled(step, **settings) if settings else step
        for number, (x, y) in enumerate(BATCHES * 3):
            (step(x, y * (3 if number in (5, 9) else 1)) * 0.5).backward()
        return on_host([signs, model])

    assert_same(run(**PIPELINE, microbatches=2, cuda_graphs=True), run())
    assert replays


factors = []


@torch.library.custom_op("graph_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * factors.pop()


scaled.register_fake(torch.empty_like)


def test_a_custom_op_runs_its_python_on_every_call(replays):
    def run(world):
        factors[:] = range(1, 5)
        return trained(world, BATCHES)

    def loss(model, x, y):
        return regression(model, x, scaled(y))

    world = with_graphs(build(loss), **PIPELINE, microbatches=2)
    assert_same(run(world), run(build(loss)))
    assert "because `graph_tests::scaled` runs Python, which a replay would skip" in str(world.step.plans[0])
    assert replays


def test_a_wrong_replay_is_not_trusted(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: None)
    world = with_graphs(build(), **PIPELINE, microbatches=2)
    assert_same(trained(world, BATCHES), trained(build(), BATCHES))
    assert "its replay gave other values than its ops" in str(world.step.plans[0])


@on_ranks(1)
def test_a_capture_that_fails_leaves_torch_usable():
    def loss(model, x, y):
        return regression(model, nn.functional.dropout(x), y) + x.histc(4).max() * 0

    fxplace.driver.replay_choice.obstacle_to_capture = lambda _: None
    world = with_graphs(build(loss), microbatches=2)
    assert_same(trained(world, BATCHES), trained(build(loss), BATCHES, microbatches=2))
    assert "a capture failed" in str(world.step.plans[0])
    assert torch.rand(2, device=GPU).isfinite().all()


@pytest.mark.no_values
@pytest.mark.parametrize(("mebibytes", "has_room"), [(2048, True), (1024, False)])
def test_the_pools_count_in_the_budget(mebibytes, has_room, replays):
    empty_gpus()
    world, x = training(mlp(*[1024] * 9), mean_square), torch.zeros(12288, 1024, device=GPU)
    step = compiled(world.step, cuda_graphs=True, memory=mebibytes * 2**20, microbatches=1)
    for rows in (12288, 12288, 12288, 12000, 12000, 11000, 11000, 12288):
        step(x[:rows])
    assert torch.cuda.max_memory_reserved(GPU) <= mebibytes * 2**20
    assert ("would not fit the budget" in str(step.plans[0])) != has_room == bool(replays)


@on_ranks(2)
def test_on_ranks():
    devices = [f"rank:{rank}/cuda:{rank % torch.cuda.device_count()}" for rank in range(2)]
    for placement in ({"*": devices[1], "0-3": devices[0]}, {"*": devices}):
        world = with_graphs(build(), devices=devices, placement=placement, microbatches=4)
        with pytest.MonkeyPatch.context() as monkeypatch:
            replays = record_calls(monkeypatch, torch.cuda.CUDAGraph, "replay")
            assert_same(trained(world, BATCHES), trained(build(), BATCHES))
        assert len(replays) >= 6 and obstacles(world) == []
