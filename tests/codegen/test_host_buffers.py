"""Writing over dead inputs changes no result."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxplace.codegen.host import buffers
from tests.support import zoo
from tests.support.harness import against_eager, compiled, random_batches, training

HOSTS = ["cpu:0", "cpu:1"]


@pytest.fixture
def overwritten(monkeypatch):
    """The ops that were allowed to write over an input."""
    found, decide = set(), buffers.may_overwrite_first

    def watched(node):
        if is_allowed := decide(node):
            found.add(node.target)
        return is_allowed

    monkeypatch.setattr(buffers, "may_overwrite_first", watched)
    return found


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_overwriting_op_equals_eager(overwritten, dim, dtype):
    def loss(model, x, y):
        for layer, activation in zip(model, (F.gelu, F.silu, torch.tanh, torch.sigmoid, torch.relu), strict=True):
            x = activation(layer(x))
        return (((x.sin() + y) * y - 1) / 3).log_softmax(dim).sin().mean()

    def build():
        return training(nn.ModuleList(nn.Linear(37, 37) for _ in range(5)).to(dtype), loss)

    against_eager(build, random_batches((5, 3, 37), (5, 3, 37), dtype=dtype), devices=["cpu"])
    assert overwritten == {*buffers.IN_PLACE, *buffers.OVER_FIRST}


UNFIT_TO_OVERWRITE = {
    "an argument": lambda x: x + 1,
    "read twice": lambda x: (y := x.exp()) + y.t(),
    "read later": lambda x: ((y := x.exp()) + 1).sin() * y,
    "returned": lambda x: ((y := x.exp()) + 1, y[0]),
    "broadcast": lambda x: x[0].exp() + x,
    "expanded": lambda x: x[0].exp().expand(4, 4) + x,
    "promoted": lambda x: x.exp() + x.double(),
    "half precision": lambda x: (x.exp().bfloat16() * 0.1).float(),
    "one of several pieces": lambda x: ((y := x.exp()).unsafe_chunk(2)[0] + 1, y),
}


@pytest.mark.parametrize("name", UNFIT_TO_OVERWRITE)
def test_what_is_unfit_is_left_alone(name):
    x = torch.randn(4, 4)
    given = x.clone()
    torch.testing.assert_close(compiled(UNFIT_TO_OVERWRITE[name], devices=["cpu"])(given), UNFIT_TO_OVERWRITE[name](x))
    assert given.equal(x)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "microbatches"), [("gpt2", 1), ("llama", 4), ("gru", 2), ("unet", 2)])
def test_real_models(overwritten, name, microbatches):
    make = (zoo.NEVER_JOIN | zoo.OTHERS)[name]

    def build():
        model, loss, _ = make()
        return training(zoo.without_dropout(model.train()), loss)

    against_eager(build, [make()[2]] * 2, devices=HOSTS, microbatches=microbatches)
    assert overwritten
