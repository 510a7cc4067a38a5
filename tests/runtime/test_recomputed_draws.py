"""A recomputation draws its forward's numbers again, and where it cannot, it is given them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxplace.codegen.rng import Draws, RandomOp
from fxplace.core import ir
from tests.support.harness import A, B, assert_same, compiled, mlp, on_host, random_batches, regression, training

pytestmark = pytest.mark.filterwarnings("ignore:fxplace")
BATCHES = random_batches((8, 6), (8, 6), count=2)


class Noisy(nn.Linear):
    def forward(self, x):
        noise = torch.rand(x.shape[1]) * torch.randn_like(x)
        return F.rrelu(F.dropout(super().forward(x).t()).t() * noise, training=True).tanh()


def trained(is_checkpointed=False, **settings):
    def loss(model, x, y):
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False) if is_checkpointed else layer(x)
        return F.mse_loss(x, y)

    torch.manual_seed(0)
    world = training(nn.Sequential(*(Noisy(6, 6) for _ in range(4))), loss)
    step = compiled(world.step, **{"devices": [A, B], "microbatches": 2, **settings})
    outcome = on_host([[step(*batch) for batch in BATCHES], world.model])
    repeats = ir.repeated_draws(step.plans[0].graph_module.graph)
    return outcome, {device for node in repeats if ir.runs_per_microbatch(node) for device in ir.devices_of(node)}


@pytest.mark.parametrize("way", [{"is_checkpointed": True}, {"recompute": True}], ids=["checkpoint", "recompute"])
@pytest.mark.parametrize(
    ("placement", "drawing_again"),
    [({"*": A}, {A}), ({"*": [A, B]}, {A, B}), ({"*:forward": A, "*:backward": B}, set())],
    ids=["one device", "replicas", "backward apart"],
)
def test_recomputing_changes_no_result(placement, drawing_again, way):
    (outcome, repeats), (expected, none) = trained(placement=placement, **way), trained(placement={"*": A})
    assert_same(outcome, expected)
    assert (repeats, none) == (drawing_again, set())


def test_a_draw_that_is_whole_in_forward_and_split_in_backward_is_shared():
    def step(x):
        output, noise = checkpoint(lambda x: (x * (noise := torch.rand(3, 8)).t(), noise), x, use_reentrant=False)
        output.sum().backward()
        return noise.flip(1)

    x = torch.ones(8, 3, requires_grad=True)
    assert_same(compiled(step, placement={"*": A}, microbatches=4)(x).flip(1).t().contiguous(), x.grad)


@pytest.mark.parametrize("seed", [0, 7])
def test_an_input_that_comes_back_in_another_layout_gets_the_same_mask(seed):
    op = RandomOp(torch.ops.aten.native_dropout.default, 0, torch.device("cpu"), is_repeated=True)
    x, draws = torch.ones(16, 16), Draws(seed, {})
    first, state = op(draws, x, 0.5, True)[1], torch.get_rng_state()
    assert op(draws, x.t(), 0.5, True)[1].equal(first)
    assert torch.get_rng_state().equal(state)


def test_with_dropout_a_checkpoint_still_saves_its_memory():
    def peak(dropout):
        model = nn.Sequential(*(nn.Sequential(mlp(16, 256, 256), nn.Dropout(dropout), mlp(256, 16)) for _ in range(12)))

        def checkpointed(x):
            for block in model:
                x = checkpoint(block, x, use_reentrant=False)
            return x

        step = compiled(lambda x: regression(checkpointed, x, x).backward(), devices=[A], microbatches=1)
        return step.plan(torch.empty(8192, 16)).peak_memory[A]

    assert peak(0.1) < 1.5 * peak(0.0)
