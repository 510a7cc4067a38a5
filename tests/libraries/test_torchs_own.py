"""Sparse embeddings, the chunked head, and a model that is already compiled."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxplace
from tests.support.harness import A, B, against_eager, compiled, compiled_plan_of, mlp, random_batches, training

HOSTS = {"devices": ["cpu:0", "cpu:1"], "placement": {"*": "cpu:1", "0": "cpu:0"}, "microbatches": 2}
TABLES = {
    "plain": lambda: nn.Embedding(32, 4, sparse=True),
    "padded": lambda: nn.Embedding(32, 4, padding_idx=3, sparse=True),
    "bag": lambda: nn.EmbeddingBag(32, 4, mode="mean", sparse=True),
}


@pytest.mark.filterwarnings("ignore:fxplace")
@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("table", TABLES)
def test_sparse_embeddings_with_sparse_adam(table, every):
    def build():
        model = nn.Sequential(TABLES[table](), nn.Linear(4, 2))
        sparse, dense = torch.optim.SparseAdam(model[0].parameters(), 0.1), torch.optim.SGD(model[1].parameters(), 0.1)
        world = SimpleNamespace(model=model, sparse=sparse, dense=dense, calls=0)

        def step(ids):
            loss = model(ids).square().mean() + model(ids[:, :1]).mean()
            loss.backward()
            world.calls += 1
            if world.calls % every == 0:
                sparse.step()
                dense.step()
                model.zero_grad()
            return loss

        world.step = step
        return world

    world = against_eager(build, random_batches((32, (4, 3)), count=5), **HOSTS)
    assert world.model[0].weight.grad is None if every == 1 else world.model[0].weight.grad.is_sparse


def test_a_sparse_table_under_a_returned_loss_is_refused():
    table = nn.Embedding(4, 2, sparse=True)
    with pytest.raises(fxplace.CaptureError, match="sparse=False"):
        compiled(lambda ids: table(ids).sum())(torch.tensor([1, 2]))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="it came with torch 2.13")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_linear_cross_entropy_needs_no_join(reduction):
    def loss(model, x, labels):
        options, weights = nn.LinearCrossEntropyOptions(batch_chunk_size=2), torch.linspace(0.5, 1, 8)
        settings = {"weight": weights, "reduction": reduction, "ignore_index": 3, "options": options}
        return F.linear_cross_entropy(model[0](x), model[1].weight, labels, **settings).sum()

    def build():
        return training(nn.Sequential(mlp(4, 4, 6), nn.Linear(6, 8, bias=False)), loss)

    world = against_eager(build, random_batches((8, 4), (8, (8,))), placement={"*": B, "0": A}, microbatches=2)
    assert compiled_plan_of(world.step).joins == []


def test_a_model_that_is_already_compiled():
    def build():
        return training(torch.compile(mlp(4, 4, 4), backend="eager"), lambda model, x: model(x).square().mean())

    against_eager(build, random_batches((8, 4)), placement={"*:forward": A, "*:backward": B}, microbatches=2)
