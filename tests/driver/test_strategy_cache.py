"""A strategy that was found once is not searched for again, and no entry on disk can do harm."""

import json

import pytest
import torch

import fxplace
from tests.support.harness import A, B, against_eager, mlp, random_batches, regression, training

pytestmark = pytest.mark.usefixtures("empty_cache")
BATCHES = random_batches((8, 4), (8, 4), count=1)


def run(width=8, loss=regression, batches=BATCHES, **settings):
    return against_eager(lambda: training(mlp(4, width, 4), loss), batches, **{"devices": [A, B]} | settings).step


def test_a_second_run_skips_the_search_and_gets_the_same_plan(searches):
    assert str(run(microbatches=2).plans[0]) == str(run(microbatches=2).plans[0])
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


def with_another_count(text):
    entry = json.loads(text)
    return json.dumps(entry | {"text": entry["text"].replace('"microbatches": 1', '"microbatches": 3')})


@pytest.mark.parametrize("damage", [lambda text: text[:40], lambda _: "[]", lambda _: "", with_another_count])
def test_a_damaged_entry_is_ignored(searches, empty_cache, damage):
    run(devices=[A])
    (path,) = (each for each in empty_cache.rglob("*.json") if "checksum" in each.read_text())
    path.write_text(damage(path.read_text()))
    assert run(devices=[A]).plans[0].microbatches == 1
    assert len(searches) == 2


def test_a_new_path_through_a_branch_skips_the_search(searches, captures):
    def loss(model, x, y):
        return regression(model, x, y) if x.sum() > 0 else model(x).abs().mean()

    run(loss=loss, batches=[(sign * torch.ones(8, 4), torch.ones(8, 4)) for sign in (1, -1)])
    assert (len(captures), len(searches)) == (2, 1)
