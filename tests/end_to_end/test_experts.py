"""Experts that sort their tokens split into micro-batches as a dense layer does."""

import pytest
import torch
from torch import nn

from tests.support import varying, zoo
from tests.support.experts import SortedExperts
from tests.support.harness import A, B, against_eager, compiled, compiled_plan_of, random_batches, regression, training
from tests.support.ranks import parity
from tests.support.ranks.launch import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:fxplace")
WIDTH = 8
BATCHES = random_batches((5, 3, WIDTH), (5, 3, WIDTH), count=2)
STAGES = {"devices": [A, B], "placement": {"*": B, "0": A}, "microbatches": 3}


def mixture(**form):
    return lambda: training(nn.Sequential(nn.Linear(WIDTH, WIDTH), SortedExperts(WIDTH, **form)), regression, clip=0.5)


def joins(step):
    return {join.op for join in compiled_plan_of(step).joins if join.stalls}


@pytest.mark.parametrize(
    "form",
    [{}, {"unsort": "add"}, {"unsort": "argsort"}, {"unsort": "inverse"}, {"chunk": 4}, {"chunk": 7}],
    ids=str,
)
def test_each_way_to_undo_the_sort_has_no_join(form):
    assert not joins(against_eager(mixture(**form), BATCHES, **STAGES).step)


@pytest.mark.parametrize(
    "on_sorted",
    [
        lambda rows, _: rows * (torch.arange(len(rows), device=rows.device) < 20)[:, None],
        lambda rows, order: rows * order[:, None] / 30,
        lambda rows, _: rows.view(5, 6, WIDTH).softmax(1).view_as(rows),
    ],
    ids=["capacity", "indices-as-numbers", "viewed-as-samples"],
)
def test_rows_that_depend_on_their_place_in_the_sort_are_joined(on_sorted):
    assert "sort" in joins(against_eager(mixture(on_sorted=on_sorted), BATCHES, **STAGES).step)


def test_experts_whose_numbers_may_be_negative_are_joined():
    """An uncounted row would push all later ones out of their groups."""
    step = compiled(mixture(shift=-1)().step, **STAGES)
    assert "join: sort" in str(step.plan(*BATCHES[0]))


@pytest.mark.parametrize(
    "settings",
    [
        {"placement": {"*": [A, B]}, "recompute": True},
        {"placement": {"*:forward": A, "*:backward": B}, "offload": True},
    ],
    ids=["replicas", "backward-elsewhere"],
)
def test_experts_run_within_any_placement(settings):
    assert not joins(against_eager(mixture(), BATCHES, **STAGES | settings).step)


@pytest.mark.slow
@on_ranks(2)
def test_experts_on_ranks_with_sizes_that_vary():
    batches = [random_batches(shape, shape, count=1)[0] for shape in ((4, 3, WIDTH), (5, 2, WIDTH), (3, 6, WIDTH))]
    assert not joins(parity.against_eager(mixture(), batches, placement={"*": parity.RANKS[:2]}).step)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_transformers_experts_with_their_balancing_loss(name):
    def build():
        settings = {"num_key_value_heads": 1, "num_hidden_layers": 1, "num_local_experts": 4, "num_experts_per_tok": 2}
        model, loss, _ = zoo.causal(name, output_router_logits=True, router_aux_loss_coef=1.0, **settings)
        return training(model.train(), loss, clip=0.5)

    step = against_eager(build, varying.batches("llama", [(4, 6)]), devices=[A, B], microbatches=3).step
    assert not joins(step)
