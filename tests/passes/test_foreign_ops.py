"""Someone else's op is never taken for the ATen op of the same name."""

import pytest
import torch

from tests.support.harness import compiled

pytestmark = pytest.mark.filterwarnings("ignore:fxplace")


@pytest.mark.parametrize("name", ["mean", "sum", "zeros_like", "clone", "relu", "sparsemax", "as_strided"])
def test_an_op_with_a_familiar_name(name):
    @torch.library.custom_op(f"foreign::{name}", mutates_args=())
    def trimmed_mean(x: torch.Tensor) -> torch.Tensor:
        return x.flatten().sort().values[1:-1].mean()

    trimmed_mean.register_fake(lambda x: x.new_empty(()))
    step = compiled(lambda x: trimmed_mean(x + 1), devices=["cpu"], microbatches=2)
    assert step(torch.tensor([[1.0], [2.0], [3.0], [100.0]])) == 3.5
