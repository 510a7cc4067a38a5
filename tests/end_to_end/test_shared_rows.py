"""One row over several devices: the replicas divide its tokens, and its attention by heads."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxplace.core import ir
from tests.support import zoo
from tests.support.forcing import sharing_short_rows, strategies_with
from tests.support.hardware import DEVICES
from tests.support.harness import A, B, against_eager, compiled_plan_of, training
from tests.support.ranks import parity
from tests.support.ranks.launch import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:fxplace")
WORDS, WIDTH = 67, 8


class Decoder(nn.Module):
    def __init__(self, queries, keys):
        super().__init__()
        self.heads = [queries, keys, keys]
        self.embed, self.qkv = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, sum(self.heads) * WIDTH)
        self.out, self.head = nn.Linear(queries * WIDTH, WIDTH), nn.Linear(WIDTH, WORDS)

    def forward(self, tokens, positions=None):
        x, mask = self.embed(tokens), None
        if positions is not None:  # Each document of a packed row starts at position 0.
            documents = (positions == 0).cumsum(1)
            mask = (documents[:, :, None] == documents[:, None]).tril()[:, None]
        heads = self.qkv(x).unflatten(2, (-1, WIDTH)).transpose(1, 2).split(self.heads, 1)
        mixed = F.scaled_dot_product_attention(*heads, mask, is_causal=mask is None, enable_gqa=True)
        return self.head(x + self.out(mixed.transpose(1, 2).flatten(2)))


def next_token(model, tokens, *positions):
    labels = F.pad(tokens.masked_fill(tokens % 3 == 0, -100)[:, 1:], (0, 1), value=-100)
    return F.cross_entropy(model(tokens, *positions).flatten(0, 1), labels.flatten())


def decoder(queries=4, keys=4):
    return lambda: training(Decoder(queries, keys), next_token, clip=0.5)


def rows(*shapes, is_packed=False):
    generator = torch.Generator().manual_seed(1)
    tokens = [torch.randint(WORDS, shape, generator=generator) for shape in shapes]
    return [(each, (torch.arange(each.shape[1]) % 5).expand_as(each)) if is_packed else (each,) for each in tokens]


def assert_shared(step, count):
    plan = compiled_plan_of(step)
    places = {node.meta["device"] for node in ir.values(plan.graph) if "part" in node.meta and ir.is_aten(node)}
    assert (plan.strategy.microbatches, len(places)) == (count, count)
    assert not [join for join in plan.joins if join.stalls]


@pytest.mark.parametrize(
    ("queries", "keys", "count"),
    [(4, 4, 2), (6, 3, 2), (4, 2, 4), (5, 1, 3)],
    ids=["plain", "uneven", "grouped", "one-key"],
)
def test_any_heads_equal_eager(queries, keys, count):
    with sharing_short_rows():
        assert_shared(
            against_eager(decoder(queries, keys), rows((1, 13), (1, 13)), devices=DEVICES[:count]).step, count
        )


@pytest.mark.parametrize("settings", [{}, {"recompute": True}, {"offload": True}], ids=str)
def test_packed_rows_with_a_mask_for_their_documents(settings):
    with sharing_short_rows():
        step = against_eager(decoder(), rows((2, 14), is_packed=True), devices=DEVICES[:3], **settings).step
    assert_shared(step, 3)


@pytest.mark.slow
def test_lengths_that_vary_with_tiles_in_each_replica():
    with sharing_short_rows(), strategies_with(tile_bytes=600):
        step = against_eager(decoder(4, 2), rows((1, 12), (1, 15), (1, 9), (1, 2)), devices=[A, B]).step
    assert_shared(step, 2)
    assert "tiles" in str(step.plans[-1])


@pytest.mark.slow
@on_ranks(2)
def test_on_ranks():
    with sharing_short_rows():
        placed = parity.against_eager(decoder(4, 2), rows((1, 11), (1, 14), is_packed=True), microbatches="auto")
    assert_shared(placed.step, 2)


def test_transformers_llama():
    def build():
        model = zoo.causal("llama", num_hidden_layers=1, num_key_value_heads=1, use_cache=True)[0]
        return training(model.train(), lambda model, tokens: model(tokens, labels=tokens).loss, clip=0.5)

    with sharing_short_rows():
        assert_shared(against_eager(build, [(zoo.tokens(7, 1),)], devices=[A, B]).step, 2)
