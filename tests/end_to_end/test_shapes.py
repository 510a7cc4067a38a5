"""Sizes that change between calls become variables of the plan."""

import random
import warnings
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxplace
from fxplace.core import ir, torch_compat
from tests.support import strict, varying, zoo
from tests.support.calls import record_calls
from tests.support.harness import (
    SCHEDULES,
    A,
    B,
    C,
    against_eager,
    assert_same,
    compiled,
    mlp,
    on_host,
    regression,
    training,
)

pytestmark = pytest.mark.filterwarnings("ignore:fxplace.*needs the whole batch")


def rows_of(*counts, width=4):
    return [(torch.randn(count, width), torch.randn(count, width)) for count in counts]


def small():
    return training(mlp(4, 8, 8, 4), regression)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(each, marks=[pytest.mark.long] * (each in ("t5", "gpt2", "llama"))) for each in varying.MODELS],
)
def test_fifty_shapes_take_three_captures_for_a_path(captures, searches, name):
    batches = varying.batches(name, varying.shapes(50))
    placement = {"*:forward": A, "*:backward": [B, C]}
    against_eager(lambda: varying.world(name), batches, placement=placement, microbatches=2)
    assert max(Counter(request.tape.path for request, *_ in captures).values()) <= 3
    assert len(captures) <= 5, "transformers takes other paths for a batch with no padding, and for one token"
    assert len(searches) <= len(captures)


PLANS = {
    "one device": {"devices": [A]},
    "the planner's": {},
    "pipeline": {"placement": {"*": B, "0-1": A}, "microbatches": 4},
    "replicas": {"placement": {"*": [A, B, C]}, "microbatches": 3},
    "offload": {"devices": [A], "offload": True, "microbatches": 2},
    "recompute": {"devices": [A], "recompute": True},
    "host workers": {"devices": ["cpu:0", "cpu:1"], "microbatches": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANS)
def test_every_kind_of_plan(captures, name):
    batches = [tuple(torch.randn(2, *shape, 4)) for shape in varying.shapes(14)]
    against_eager(small, batches, **PLANS[name])
    assert len(captures) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_new_size_costs_no_inductor_compile(monkeypatch, microbatches):
    compiles, counts = record_calls(monkeypatch, torch_compat, "inductor_compile"), {}
    against_eager(
        lambda: training(nn.Sequential(mlp(4, 8, 4), nn.LayerNorm(4)), regression),
        [tuple(torch.randn(2, *shape, 4)) for shape in [(4, 3), (6, 5), (5, 9), (2, 2), (7, 1), (1, 4), (9, 40)]],
        between=lambda _, call: counts.setdefault(call, len(compiles)),
        devices=["cpu"],
        backend="inductor",
        microbatches=microbatches,
    )
    assert len(compiles) == counts[2] > counts[1] > 0


LAYERS = [
    lambda: nn.Linear(4, 4),
    lambda: nn.LayerNorm(4),
    lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)),
    lambda: nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True),
    lambda: nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0),
]
MIXERS = [
    lambda x, skip: x + skip,
    lambda x, skip: x / x.shape[1] + skip / len(skip) ** 0.5,
    lambda x, skip: x - skip.mean(0) * skip.mean(1, keepdim=True),
    lambda x, skip: (x @ skip.transpose(1, 2)).tril().softmax(-1) @ skip,
    lambda x, skip: x.flatten(0, 1).roll(1, 0).view_as(x) + skip[:, :1],
    lambda x, skip: x.reshape(-1, 2).softmax(1).view(x.shape) * skip,
    lambda x, skip: F.pad(x, (0, 0, 1, 0))[:, :-1] + skip[-1],
    lambda x, skip: torch.cat([x[:, x.shape[1] // 2 :], skip[:, : x.shape[1] // 2]], 1),
    lambda x, skip: x * torch.arange(x.size(1), device=x.device)[:, None].cos() + skip,
    lambda x, skip: x + skip if x.shape[0] % 2 else x - skip,
    lambda x, skip: x + skip.transpose(0, 1) if x.shape[0] == x.shape[1] else x * 2,
    lambda x, skip: x + skip.squeeze().sum(0).sum() / 9,
    lambda x, skip: x + sum(skip[:, step] for step in range(skip.shape[1]))[:, None],
    lambda x, skip: x.transpose(0, 1).contiguous().view(-1, 4).cumsum(1).view_as(x) + skip,
    lambda x, skip: x.repeat(2, 1, 1).chunk(2)[1] * skip.flip(1),
]


@pytest.mark.filterwarnings("ignore:fxplace")
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=[pytest.mark.slow] * (seed != 2) + [pytest.mark.long] * (seed > 4))
        for seed in range(10)
    ],
)
def test_random_models_over_random_shapes(seed):
    def build():
        chance = random.Random(seed)
        model = nn.ModuleList(chance.choice(LAYERS)() for _ in range(2))
        wiring = [(chance.randrange(2), chance.choice(MIXERS), chance.randrange(step + 1)) for step in range(3)]

        def loss(model, x, y):
            values = [x]
            for layer, mix, skip in wiring:
                values.append(mix(model[layer](values[-1]), values[skip]))
            return F.mse_loss(values[-1], y)

        return training(model.double(), loss, clip=1.0)

    chance = random.Random(seed)
    shapes = [(chance.randint(1, 5), chance.randint(1, 5), 4) for _ in range(10)]
    against_eager(
        build,
        [(torch.randn(shape).double(), torch.randn(shape).double()) for shape in shapes],
        placement=chance.choice([{"*": [A, B]}, {"*:forward": A, "*:backward": B}, {"*": A, "1": [B, C]}]),
        microbatches=chance.choice([1, 2, 3]),
        schedule=chance.choice(SCHEDULES),
    )


USES_OF_A_SIZE = {
    "branch": lambda x: x * 2 if x.shape[0] > 5 else x,
    "isinstance": lambda x: x * 2 if isinstance(x.shape[0], int) else x,
    "table": lambda x: x * {3: 2.0, 6: 3.0}.get(x.shape[0], 1.0),
    "text": lambda x: x * len(f"{x.shape[0] * 2} {x.shape}") / 20,
    "float": lambda x: x / float(x.shape[0]) / x.numel() ** 0.5,
    "max": lambda x: x[: max(1, len(x) // 2)].sum(0) + x,
    "loop": lambda x: torch.stack([row * number for number, row in enumerate(x)]),
    "tensor": lambda x: x * torch.tensor(x.shape[0]) + torch.full((4,), x.shape[0]),
    "squeeze": lambda x: x * x.squeeze().dim(),
    "size": lambda x: x * (x.shape == torch.Size([6, 4])),
}


@pytest.mark.filterwarnings("ignore:fxplace")
@pytest.mark.parametrize("name", USES_OF_A_SIZE)
def test_python_that_uses_a_size_stays_exact(name):
    def build():
        return training(mlp(4, 4), lambda model, x, y: F.mse_loss(USES_OF_A_SIZE[name](model(x)), y))

    against_eager(build, rows_of(4, 3, 6, 1, 7, 2, 6, 3), devices=[A], microbatches=2)


def test_sizes_that_are_returned_or_kept(captures):
    def build():
        world = SimpleNamespace(seen=0)

        def step(x, y):
            world.seen += len(x)
            return x.shape, x.size(0), x.numel() / 2, (x * y).sum(1)

        world.step = step
        return world

    against_eager(build, rows_of(4, 3, 6, 7, 2, 9), devices=[A])
    assert len(captures) <= 3


def test_sizes_that_were_equal_may_part(captures):
    def build():
        return training(mlp(4, 4), lambda model, x, y: model(x).square().mean() + model(y).mean())

    pairs = [(4, 4), (5, 5), (6, 6), (6, 3), (2, 7), (8, 8)]
    against_eager(build, [(torch.randn(one, 4), torch.randn(other, 4)) for one, other in pairs], devices=[A])
    assert len(captures) == 3


@pytest.mark.slow
def test_slices_of_a_batch(captures):
    world, twin = (training(mlp(4, 4), regression) for _ in range(2))
    twin.model.load_state_dict(world.model.state_dict())
    step = compiled(world.step, devices=[A, B], microbatches=2)
    for rows, length in [(4, 5), (6, 7), (3, 9), (5, 3), (2, 4)]:
        whole = torch.randn(rows, length, 4)
        assert_same(*(on_host(each(whole[:, :-1], whole[:, 1:])) for each in (step, twin.step)))
    assert len(captures) == 2


def test_a_graph_with_a_changing_count_of_nodes(captures):
    def loss(model, x, edges):
        hidden = model[0](x)
        return model[2](torch.zeros_like(hidden).index_add(0, edges[1], hidden[edges[0]])).square().mean()

    sizes = [(5, 9), (7, 12), (4, 4), (9, 3), (3, 20), (12, 31)]
    batches = [(torch.randn(nodes, 4), torch.randint(nodes, (2, count))) for nodes, count in sizes]
    against_eager(lambda: training(mlp(4, 8, 4), loss), batches, placement={"*": A, "2": B})
    assert len(captures) == 2


def test_a_size_that_eager_refuses_is_refused():
    step = compiled(small().step, devices=[A])
    for batch in rows_of(4, 5):
        step(*batch)
    with pytest.raises((RuntimeError, fxplace.CaptureError), match=r"size|broadcast"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        step(torch.randn(6, 4), torch.randn(7, 4))


def test_the_plan_shows_which_sizes_vary():
    step = against_eager(small, rows_of(4, 6), devices=[A]).step
    assert "vary" not in str(step.plans[0])
    assert "x.shape[0] = 6" in str(step.plans[1]).replace("batch[0]", "x")


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize("settings", [{}, {"microbatches": 1}], ids=["any", "whole"])
def test_a_larger_batch_is_planned_again_or_refused_before_anything_moves(settings):
    budget = 400 * 1024
    strict.cap(0, budget)
    world = against_eager(
        lambda: training(mlp(*[32] * 13), regression),
        rows_of(8, 16, 32, 200, 64, 190, width=32),
        devices=[A],
        memory=budget,
        **settings,
    )
    before = on_host(world.model)
    with pytest.raises(fxplace.MemoryBudgetError):
        compiled(world.step.__wrapped__, devices=[A], memory=budget, microbatches=1)(*rows_of(9000, width=32)[0])
    assert_same(on_host(world.model), before)
    assert max(plan.peak_memory[A] for plan in world.step.plans) <= budget


def test_three_captures_in_a_row_name_the_line():
    model = mlp(4, 4)

    def step(x, mode):
        getattr(model(x), mode)().sum().backward()

    placed = compiled(step, devices=[A])
    with pytest.warns(
        UserWarning, match=rf"test_shapes.py:{step.__code__.co_firstlineno + 1}: 3 calls in a row.*another path"
    ):
        for mode in ("sin", "cos", "exp", "tanh"):
            placed(torch.randn(2, 4), mode)


@pytest.mark.slow
@pytest.mark.parametrize("use_cache", [False, True])
def test_causal_attention_keeps_eagers_kernel(use_cache):
    def build():
        model, loss, _ = zoo.causal("llama", masked=False, use_cache=use_cache)
        return training(model.train(), loss)

    batches = [({"input_ids": ids, "labels": ids},) for ids in (zoo.tokens(5), zoo.tokens(7, 3), zoo.tokens(9))]
    for plan in against_eager(build, batches, devices=["cpu"]).step.plans:
        nodes = ir.values(plan.graph_module.graph)
        kernels = [ir.arguments(node) for node in nodes if ir.op_name(node).startswith("_scaled_dot")]
        assert kernels
        assert all(each["is_causal"] and each["attn_mask"] is None for each in kernels)
