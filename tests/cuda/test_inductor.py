"""`backend="inductor"` on CUDA. On the null GPU, its kernels run in Triton's interpreter."""

import pytest
import torch
from torch import nn

from tests.cuda.steps import GPU, OTHER, compiled, trained
from tests.support.harness import assert_same, mlp, random_batches, regression, training

pytestmark = pytest.mark.filterwarnings("ignore")
MODELS = {
    "mlp": lambda: mlp(8, 8, 8),
    "norm": lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 8), nn.Softmax(-1)),
    "dropout": lambda: nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8, 0.25, batch_first=True)),
}
BATCHES = random_batches((6, 3, 8), (6, 3, 8), count=2)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mlp", {"devices": [GPU, OTHER], "placement": {"*": OTHER, "0": GPU}}),
        ("norm", {"offload": True}),
        ("dropout", {"recompute": True}),
    ],
    ids=["pipeline", "offload", "recompute"],
)
def test_it_equals_atens_kernels(name, settings):
    def build():
        torch.manual_seed(0)
        return training(MODELS[name](), regression)

    expected = trained(build(), BATCHES, microbatches=2) if name == "dropout" else trained(build(), BATCHES)
    assert_same(trained(build(), BATCHES, **settings, microbatches=2, backend="inductor"), expected)


@pytest.mark.null_gpu
def test_its_kernels_are_tritons(monkeypatch):
    from triton.runtime.interpreter import GridExecutor

    from tests.support.calls import record_calls

    launches = record_calls(monkeypatch, GridExecutor, "__call__")
    x = torch.randn(4, 8)
    torch.testing.assert_close(compiled(lambda x: (x.sin() * 2).sum(1), backend="inductor")(x), (x.sin() * 2).sum(1))
    assert launches
