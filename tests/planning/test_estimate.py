"""The quick estimate counts memory as the ledger does."""

import pytest

import fxplace
from fxplace.planning.costs import no_work
from fxplace.planning.placement.estimate import Estimate
from fxplace.planning.placement.strategy import Strategy, Weights
from fxplace.planning.placement.workload import Block, Weight, Workload

A, B = "cuda:0", "cuda:1"
PHASES = [(0, "forward"), (0, "input_grad"), (0, "weight_grad")]


def one_layer(devices, weights):
    """It has 100 bytes of weights in bf16, and 400 with their gradient and optimizer state."""
    blocks = [Block(each, None, True, weights={0}, saved=80 * (each[1] == "forward")) for each in PHASES]
    blocks[-1].weights = set()
    weight = Weight(100, 2, 400, PHASES[0], None, True, no_work(), False)
    strategy = Strategy(dict(zip(PHASES, devices, strict=True)), weights=weights)
    return Estimate(Workload(blocks, {0: weight}, {"cpu": 7}, 8), strategy, fxplace.CostModel.preset("a100-pcie"), {})


@pytest.mark.parametrize(("count", "borrowed"), [(2, 200), (4, 300)])
def test_a_replica_has_a_copy_and_a_gradient_that_it_sums_in_fp32(count, borrowed):
    estimate = one_layer([(A, B)] * 3, Weights.WITH_FORWARD)
    assert estimate.state_bytes(count) == {A: 400, B: borrowed, "cpu": 7}


def test_a_device_that_runs_only_forward_has_only_a_copy():
    estimate = one_layer([(B,), (A,), (A,)], Weights.WITH_BACKWARD)
    assert estimate.state_bytes(8) == {A: 400, B: 100, "cpu": 7}
    assert estimate.activation_bytes(8)[B] == 20, "two stages, so two micro-batches in flight"
