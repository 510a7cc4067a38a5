"""torch trains `flex_attention` only on a GPU."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask, flex_attention

import fxplace
from tests.cuda.steps import GPU, OTHER, compiled
from tests.support.harness import against_eager, compiled_plan_of, training

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
LENGTH = 24


def causal(sample, head, query, key):
    return query >= key


def sliding(documents):
    return {"mask": and_masks(causal, lambda sample, head, query, key: query - key < 5)}


def by_document(documents):
    return {
        "mask": lambda sample, head, query, key: (query >= key) & (documents[sample, query] == documents[sample][key])
    }


def with_a_score_function(documents):
    slopes = torch.tensor([0.5, 0.25], device=documents.device)
    return by_document(documents) | {
        "score": lambda score, _, head, query, key: score.tanh() + slopes[head] * (key - query)
    }


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 64)

    def forward(self, x, mask, score=None):
        query, key, value = (
            each.unflatten(-1, (-1, 16)).transpose(1, 2) for each in self.qkv(x).split([32, 16, 16], -1)
        )
        mixed, more = flex_attention(query, key, value, score, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return x + (mixed * more.lse.sigmoid()[..., None] if score else mixed).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("kind", [sliding, by_document, with_a_score_function])
def test_it_equals_eager_under_microbatches(kind):
    def loss(model, x, documents):
        functions = kind(documents)
        mask = create_block_mask(functions["mask"], len(x), None, LENGTH, LENGTH, x.device)
        for layer in model:
            x = layer(x, mask, functions.get("score"))
        return x.square().mean()

    batches = [(torch.randn(4, LENGTH, 32), torch.randint(3, (4, LENGTH)).sort().values) for _ in range(2)]
    settings = {"devices": [GPU, OTHER], "placement": {"*": OTHER, "0": GPU}, "microbatches": 2}
    world = against_eager(lambda: training(nn.ModuleList([Layer(), Layer()]), loss), batches, eager_on=GPU, **settings)
    (plan,) = world.step.plans
    assert not any(join.stalls for join in compiled_plan_of(world.step).joins)
    has_scores = any(node.target is torch.ops.aten.bmm.default for node in plan.graph_module.graph.nodes)
    assert has_scores == (kind is with_a_score_function)


@pytest.mark.parametrize("is_fused", [False, True])
def test_blocks_that_are_made_by_hand_count_as_they_do_in_eager(is_fused):
    """torch's fused kernel goes by them, and its unfused one ignores them."""
    x, attend = torch.randn(2, 1, 32, 16, device=GPU), torch.compile(flex_attention) if is_fused else flex_attention
    counts, columns = torch.ones(1, 1, 2).int().to(GPU), torch.tensor([[[[0, 1], [1, 0]]]]).int().to(GPU)
    mask = BlockMask.from_kv_blocks(counts, columns, BLOCK_SIZE=16)
    parts = x.unflatten(2, (2, 16)).squeeze(1) if is_fused else x
    expected = nn.functional.scaled_dot_product_attention(parts, parts, parts).reshape(x.shape)
    torch.testing.assert_close(compiled(lambda x: attend(x, x, x, block_mask=mask))(x), expected)


def test_a_function_that_is_not_elementwise_is_refused():
    x = torch.randn(2, 1, 8, 16, device=GPU)
    with pytest.raises(fxplace.CaptureError, match="`sum`, which is not elementwise"):
        compiled(lambda x: flex_attention(x, x, x, lambda score, *_: score.sum()))(x)
