"""The zoo on a CUDA trace, with dropout and masks, under every kind of placement."""

import pytest
import torch
from torch import nn

from fxplace.core import ir
from tests.cuda.steps import GPU, OTHER, Attention, compiled, from_zoo, in_precision, mean_square, run_and_check
from tests.support import zoo
from tests.support.harness import classification, compiled_plan_of, training

pytestmark = pytest.mark.filterwarnings("ignore:fxplace")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
PLACEMENTS = {
    "offload": {"offload": True, "microbatches": 1},
    "recompute": {"recompute": True, "microbatches": 2},
    "replicas": {"devices": [GPU, OTHER], "placement": {"*": [GPU, OTHER]}, "microbatches": 2},
    "backward apart": {"devices": [GPU, OTHER], "placement": {"*:forward": GPU, "*:backward": OTHER}},
    "weight gradients apart": {
        "devices": [GPU, OTHER],
        "placement": {"*": GPU, "*:weight_grad": OTHER},
        "microbatches": 3,
        "schedule": "zero-bubble",
    },
    "backward on the host": {"devices": [GPU, "cpu"], "placement": {"*:forward": GPU, "*:backward": "cpu"}},
    "update on the host": {"devices": [GPU, "cpu"], "placement": {"*": GPU, "*:update": "cpu"}},
}
ALL = list(zoo.NEVER_JOIN | zoo.OTHERS)
UNDER_EVERY_PLACEMENT = ["encoder-batch-first", "resnet-batchnorm", "lstm"]
CASES = [(name, placement) for name in UNDER_EVERY_PLACEMENT for placement in PLACEMENTS]


def batch_dim(name):
    return 1 if "sequence-first" in name else 0


@DTYPES
@pytest.mark.parametrize(("name", "placement"), CASES)
def test_each_kind_of_fused_op_under_every_placement(name, placement, dtype):
    world, batch = from_zoo(name, dtype)
    run_and_check(compiled(world.step, **PLACEMENTS[placement]), batch)


@pytest.mark.parametrize("name", [name for name in ALL if name not in UNDER_EVERY_PLACEMENT])
def test_the_other_models_take_the_placements_and_precisions_in_turn(name):
    number = ALL.index(name)
    world, batch = from_zoo(name, (torch.bfloat16, torch.float32)[number % 2])
    settings = list(PLACEMENTS.values())[number % len(PLACEMENTS)]
    step = compiled(world.step, batch_dim=batch_dim(name), **settings)
    if name == "swin":  # Its stochastic depth is no dropout that `check` could turn off.
        step(*batch)
        world.model.eval()
    run_and_check(step, batch)


@DTYPES
@pytest.mark.parametrize("name", zoo.NEVER_JOIN)
def test_a_model_splits_without_a_join(name, dtype):
    world, batch = from_zoo(name, dtype)
    step = compiled(world.step, microbatches=4, batch_dim=batch_dim(name))
    step(*batch)
    assert compiled_plan_of(step).joins == []


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTMCell(8, 8), nn.GRUCell(8, 8)

    def forward(self, x):
        return self.gru(*self.lstm(x, self.lstm(x)))


SAVES_SOMETHING_OF_ITS_OWN = {
    "cells": Cells,
    "RMSNorm": lambda: nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8)),
    "LayerNorm": lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).bfloat16(),
    "LogSigmoid": lambda: nn.Sequential(nn.Linear(8, 8), nn.LogSigmoid()),
    "frozen BatchNorm": lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval(),
}


@pytest.mark.parametrize("backward_on", [GPU, "cpu"])
@pytest.mark.parametrize("name", SAVES_SOMETHING_OF_ITS_OWN)
def test_ops_that_save_device_specific_state_split_and_run_backward_anywhere(name, backward_on):
    model = SAVES_SOMETHING_OF_ITS_OWN[name]()
    placement = {"*:forward": GPU, "*:backward": backward_on}
    step = compiled(training(model, mean_square).step, [GPU, backward_on], placement=placement, microbatches=2)
    run_and_check(step, (torch.randn(6, 8, dtype=next(model.parameters()).dtype),))
    assert compiled_plan_of(step).joins == []


@DTYPES
@pytest.mark.parametrize("placement", ["offload", "replicas", "backward apart"])
@pytest.mark.parametrize("mask_shape", [(13, 13), (6, 1, 1, 13)])
def test_a_mask_of_odd_length_and_the_seed_survive_a_transfer(mask_shape, placement, dtype):
    world = training(Attention(), in_precision(mean_square, dtype))
    mask = (torch.rand(mask_shape) < 0.7).index_fill(-1, torch.tensor(0), True)
    run_and_check(compiled(world.step, **PLACEMENTS[placement]), (torch.randn(6, 13, 64), mask))


def test_batch_norm_is_native_in_both_directions():
    world, batch = from_zoo("resnet-batchnorm")
    names = {ir.op_name(node) for node in compiled(world.step).plan(*batch).graph_module.graph.nodes}
    assert "native_batch_norm_backward" in names
    assert "cudnn_batch_norm_backward" not in names


def test_a_returned_loss_under_fp16_and_a_scaler():
    world, batch = from_zoo("mlp")
    loss = in_precision(classification, torch.float16)
    step = compiled(lambda *batch: loss(world.model, *batch), **PLACEMENTS["backward apart"])
    for _ in range(2):
        (1024 * step(*batch)).backward()
    assert all(each.grad.device == each.device and each.is_cuda for each in world.model.parameters())
