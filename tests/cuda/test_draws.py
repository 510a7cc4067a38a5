"""Dropout on CUDA: inside fused kernels, recomputed from its seed, and drawn as eager draws it."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from fxplace.core import ir
from tests.cuda.steps import GPU, OTHER, compiled, in_precision, trained
from tests.support import null_gpu
from tests.support.harness import against_eager, assert_same, mlp, random_batches, regression, training

pytestmark = pytest.mark.filterwarnings("ignore:fxplace")
ATTENTION = {
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, torch.float32),
    "flash": (SDPBackend.FLASH_ATTENTION, torch.bfloat16),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, torch.bfloat16),
}
ON_ONE_GPU = {"plain": {}, "offload": {"offload": True}, "recompute": {"recompute": True}}
ON_TWO = {
    "pipeline": {"*": GPU, "1": OTHER},
    "replicas": {"*": [GPU, OTHER]},
    "backward apart": {"*:forward": GPU, "*:backward": OTHER},
}
TOKENS = random_batches((4, 9, 16), (4, 9, 16), count=2)


def encoder(attention="efficient", is_checkpointed=False):
    kernel, dtype = ATTENTION[attention]

    def loss(model, x, y):
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False) if is_checkpointed else layer(x)
        return nn.functional.mse_loss(x, y)

    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(16, 2, 16, 0.25, batch_first=True) for _ in range(2))
    world = training(nn.Sequential(*layers), in_precision(loss, dtype))
    world.step = sdpa_kernel(kernel)(world.step)
    return world


@pytest.mark.parametrize("is_checkpointed", [False, True], ids=["plain", "checkpointed"])
@pytest.mark.parametrize("name", ON_ONE_GPU)
def test_one_gpu_and_one_micro_batch_draw_what_eager_draws(name, is_checkpointed):
    settings = {"devices": [GPU], "microbatches": 1, **ON_ONE_GPU[name]}
    step = against_eager(lambda: encoder(is_checkpointed=is_checkpointed), TOKENS, eager_on=GPU, **settings).step
    assert bool(ir.repeated_draws(step.plans[0].graph_module.graph)) == (is_checkpointed or name == "recompute")


@pytest.mark.parametrize("attention", ATTENTION)
def test_recomputing_changes_no_draw(attention):
    expected = trained(encoder(attention), TOKENS, microbatches=2)
    assert_same(trained(encoder(attention), TOKENS, microbatches=2, recompute=True), expected)
    assert_same(trained(encoder(attention, is_checkpointed=True), TOKENS, microbatches=2, offload=True), expected)


@pytest.mark.skipif(OTHER == "cpu", reason="needs two GPUs")
@pytest.mark.parametrize("placement", ON_TWO)
def test_no_placement_changes_a_draw(placement):
    settings = {"devices": [GPU, OTHER], "placement": ON_TWO[placement], "microbatches": 2}
    expected = trained(encoder(), TOKENS, microbatches=2)
    assert_same(trained(encoder(is_checkpointed=True), TOKENS, **settings), expected)
    assert_same(trained(encoder(), TOKENS, **settings, recompute=True), expected)


def with_layer_drop():
    def loss(model, x, y):
        for layer in model:
            x = x if torch.rand([]) < 0.4 else nn.functional.dropout(layer(x))
        return regression(nn.Identity(), x.requires_grad_(), y)

    return training(nn.Sequential(mlp(16, 16), mlp(16, 16)), loss)


def test_layer_drop_draws_on_the_host_as_eager_does():
    step = against_eager(with_layer_drop, TOKENS * 3, eager_on=GPU, devices=[GPU], microbatches=1).step
    assert len(step.plans) > 1


@pytest.mark.null_gpu
@pytest.mark.parametrize("build", [with_layer_drop, encoder])
def test_a_draw_or_its_seed_never_waits_for_the_gpu(build):
    step, batch = compiled(build().step, offload=True, microbatches=1), [each.to(GPU) for each in TOKENS[0]]

    def seeded_call():
        torch.manual_seed(0)
        step(*batch)

    seeded_call()
    assert null_gpu.counted("stream_syncs", seeded_call) == 0
