"""Wide activations that are made a tile of tokens at a time."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxplace.core import ir
from tests.support import strict, varying
from tests.support.forcing import strategies_with
from tests.support.harness import A, B, against_eager, compiled, compiled_plan_of, training
from tests.support.ranks import parity
from tests.support.ranks.launch import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:fxplace")
WIDTH, WORDS, TINY = 8, 67, 600


class Gated(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(width, 8 * width), nn.Linear(4 * width, width), nn.Dropout(dropout)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, -1)
        return x + self.down(self.dropout(F.silu(gate) * up))


def language_model(words=WORDS, depth=1, **settings):
    layers = [Gated(WIDTH, **settings) for _ in range(depth)]
    return nn.Sequential(nn.Embedding(words, WIDTH), *layers, nn.Linear(WIDTH, words))


def text(*shapes, words=WORDS):
    generator = torch.Generator().manual_seed(1)
    tokens = [torch.randint(words, shape, generator=generator) for shape in shapes]
    return [(each, each.masked_fill(each % 3 == 0, -100)) for each in tokens]


def plain(model, tokens, labels):
    return F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())


def shifted(model, tokens, labels):
    return F.cross_entropy(model(tokens)[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.1)


def trimmed(model, tokens, labels):
    logits = model(tokens)
    return F.cross_entropy(logits[:, 2:-1].transpose(1, 2), labels[:, 3:]) + 0.1 * logits.logsumexp(-1).square().mean()


def preference(model, tokens, _):
    """Its gradient depends on whole rows, so backward cannot share the forward's loop."""
    scores = model(tokens)[:, :-1].log_softmax(-1).gather(2, tokens[:, 1:, None]).sum((1, 2))
    return -F.logsigmoid(0.1 * (scores - scores.roll(1))).mean()


def distilled(model, tokens, _):
    with torch.no_grad():
        teacher = (2 * model(tokens.flip(1))).softmax(-1)
    return F.kl_div(model(tokens).log_softmax(-1), teacher, reduction="batchmean")


def neighbours(model, tokens, labels):
    logits = model(tokens)
    return (logits[:, 1:] - logits[:, :-1]).square().mean() + logits.softmax(1).square().mean()


def checkpointed(model, tokens, labels):
    """The square makes torch recompute the whole MLP, and its backward wait for that."""
    hidden = checkpoint(lambda each: model[:2](each).square(), tokens, use_reentrant=False)
    return plain(model[2], hidden, labels)


def with_a_branch(model, tokens, labels):
    loss = plain(model, tokens, labels)
    return loss if loss < 100 else 0.5 * loss


def whole_widths(step):
    """The last dimensions of the activations that exist whole."""
    kernels = (node for node in ir.values(compiled_plan_of(step).graph) if not ir.is_inlined(node))
    whole = (node for node in kernels if node.op == "call_function" and "tile" not in node.meta)
    return {
        each.shape[-1]
        for node in whole
        for each in ir.tensors_of(node)
        if each.dim() > 1 and each.shape[0] > 1 and each.shape[0] != WIDTH
    }


def loops(step):
    return {node.meta["loop"] for node in compiled_plan_of(step).graph.nodes if "loop" in node.meta}


def tiled(loss, batches=None, model=language_model, tile_bytes=TINY, **settings):
    with strategies_with(tile_bytes=tile_bytes):
        build = lambda: training(model(), loss, clip=0.5)  # noqa: E731
        return against_eager(build, batches or text((3, 11), (3, 11)), **{"devices": [A]} | settings).step


@pytest.mark.parametrize("loss", [plain, shifted, trimmed, preference, distilled, checkpointed, with_a_branch])
def test_any_loss_equals_eager_and_its_logits_never_exist(loss):
    assert not whole_widths(tiled(loss)) & {WORDS, 8 * WIDTH}


def test_a_loss_that_mixes_the_tokens_gets_them_whole():
    assert WORDS in whole_widths(tiled(neighbours, text((1, 22))))


def test_the_head_is_not_computed_twice_unless_its_gradient_needs_whole_rows():
    def matmuls(loss, **settings):
        nodes = compiled_plan_of(tiled(loss, **settings)).graph.nodes
        return sum(ir.op_name(node) in ("mm", "addmm") and node.meta["module"] == "2" for node in nodes)

    assert (matmuls(plain), matmuls(preference), matmuls(preference, recompute=False)) == (3, 4, 3)


@pytest.mark.parametrize(
    "settings",
    [
        {"devices": [A, B], "placement": {"*": B, "0-1": A}, "microbatches": 2},
        {"devices": [A, B], "placement": {"*": B, "0": A}, "microbatches": 3, "schedule": "zero-bubble"},
        {"devices": [A, B], "placement": {"*": [A, B]}, "microbatches": 2, "recompute": True},
        {"devices": [A, B], "placement": {"*:forward": A, "*:backward": B}},
        {"offload": True, "microbatches": 2},
        {"devices": ["cpu"]},
    ],
    ids=["stages", "zero-bubble", "replicas", "backward-elsewhere", "offload", "host"],
)
def test_tiles_run_within_any_placement(settings):
    assert not whole_widths(tiled(shifted, **settings)) & {WORDS, 8 * WIDTH}


def test_one_plan_serves_sizes_that_vary_down_to_fewer_tokens_than_tiles():
    step = tiled(shifted, text((3, 12), (4, 14), (5, 3), (2, 13)), tile_bytes=200, microbatches=2)
    assert len(step.plans) == 2
    assert {loop.tiles for loop in loops(step)} == {14}


def test_logits_that_the_user_keeps_are_whole_and_right():
    def build():
        model = language_model()

        def step(tokens, labels):
            logits = model(tokens)
            F.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
            return logits.detach(), logits.argmax(-1)

        return type(training(model, plain))(step=step, model=model)

    with strategies_with(tile_bytes=TINY):
        assert loops(against_eager(build, text((3, 11)), devices=[A]).step)


@pytest.mark.parametrize("device", [A, "cpu"])
def test_tiles_in_half_precision_sum_a_weights_gradient_in_single_precision(device):
    weight = nn.Parameter(torch.ones(WIDTH, WORDS, dtype=torch.bfloat16))

    def train(x):
        ((x @ weight).square() / (2 * WIDTH)).float().sum().backward()

    step = compiled(train, devices=[device])
    with strategies_with(tile_bytes=2 * WORDS):
        step(torch.ones(512, WIDTH, dtype=torch.bfloat16))
    assert {loop.tiles for loop in loops(step)} == {512}
    assert weight.grad.unique().tolist() == [512], "in bfloat16 the sum would stall at 256"


def test_dropout_draws_what_eager_draws():
    assert loops(tiled(plain, model=lambda: language_model(depth=2, dropout=0.3), eager_on=A))


@pytest.mark.slow
def test_transformers_llama():
    with strategies_with(tile_bytes=TINY):
        batches = varying.batches("llama", [(3, 9)])
        assert loops(against_eager(lambda: varying.world("llama"), batches, devices=[A, B], microbatches=2).step)


@pytest.mark.slow
def test_inductor_compiles_a_loops_body():
    assert loops(tiled(shifted, model=lambda: language_model(depth=0), devices=["cpu"], backend="inductor"))


@pytest.mark.slow
@on_ranks(2)
def test_replicas_on_ranks():
    with strategies_with(tile_bytes=TINY):
        build = lambda: training(language_model(), shifted, clip=0.5)  # noqa: E731
        placed = parity.against_eager(build, text((4, 11), (3, 9)), placement={"*": parity.RANKS[:2]})
    assert loops(placed.step)


@pytest.mark.simulated
def test_one_row_trains_under_a_budget_that_is_smaller_than_its_logits():
    words, lengths = 1024, (400, 512, 470)
    budget = lengths[0] * words * 4 // 2
    build = lambda: training(language_model(words), shifted, clip=0.5)  # noqa: E731
    batches = text(*((1, length) for length in lengths), words=words)
    step = against_eager(build, batches, devices=[A], memory=budget).step
    assert strict.peak(A) <= max(plan.peak_memory[A] for plan in step.plans) <= budget
    assert "tiles" in str(step.plans[-1])


def test_a_plan_with_room_has_no_tiles():
    step = compiled(training(language_model(), plain).step, devices=[A])
    assert "tiles" not in str(step.plan(*text((1, 64))[0]))
