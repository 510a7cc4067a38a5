"""Tiny models of transformers' families, trained against eager with shapes that change."""

import pytest
import torch

from tests.support import families
from tests.support.harness import against_eager, training

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("name", families.NAMES)
def test_a_family_equals_eager(name):
    def build():
        model = families.model(name)
        return training(model, lambda model, batch: model(**batch).loss, lambda each: torch.optim.SGD(each, lr=0.01))

    torch.manual_seed(1)
    batches = [(families.batch(name, *shape),) for shape in ((2, 6), (3, 9))]
    against_eager(
        build, batches, families.seed, {"rtol": 1e-3, "atol": 1e-4}, devices=["cpu:0", "cpu:1"], microbatches=2
    )
