"""A strategy that was found once is not searched for again."""

import pytest
import torch

import fxplace
from tests.support.harness import A, B, against_eager, mlp, random_batches, regression, training

pytestmark = pytest.mark.usefixtures("empty_cache")
BATCHES = random_batches((8, 4), (8, 4), count=1)


def run(width=8, loss=regression, batches=BATCHES, **settings):
    return against_eager(lambda: training(mlp(4, width, 4), loss), batches, **{"devices": [A, B]} | settings).step


def test_the_same_graph_from_other_code_skips_the_search(searches):
    first, second = run(microbatches=2), run(loss=lambda *given: regression(*given), microbatches=2)
    assert first.plans[0].step_time == second.plans[0].step_time
    assert len(searches) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"width": 9},
        {"microbatches": 2},
        {"placement": {"0": B}},
        {"memory": "1MiB"},
        {"cost_model": fxplace.CostModel.preset("t4-pcie")},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_graph_or_setting_is_searched(searches, change):
    run()
    run(**change)
    assert len(searches) == 2


def test_a_new_path_through_a_branch_skips_the_search(searches, captures):
    def loss(model, x, y):
        return regression(model, x, y) if x.sum() > 0 else model(x).abs().mean()

    run(loss=loss, batches=[(sign * torch.ones(8, 4), torch.ones(8, 4)) for sign in (1, -1)])
    assert (len(captures), len(searches)) == (2, 1)
