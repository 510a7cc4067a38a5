"""The planner's choices where backward runs on other devices than forward. Each plan also runs, and equals eager."""

import dataclasses

import pytest
import torch
from torch import nn

import fxplace
from fxplace.planning.costs import Link
from fxplace.planning.placement.planner import Planner
from tests.support.harness import (
    COSTS,
    A,
    B,
    C,
    D,
    against_eager,
    compiled_plan_of,
    devices_used,
    mlp,
    random_batches,
    regression,
    training,
)

pytestmark = pytest.mark.simulated
BATCHES = random_batches((512, 32), (512, 32), count=2)
PARTED = {"*:forward": A, "*:backward": [B, C]}


def costs(bandwidth, slow=()):
    """Arithmetic and the link decide, as they do for a large model."""
    fast = dataclasses.replace(COSTS.rates(A), matmul=1e7)
    devices = COSTS.devices | {"accelerator": fast} | dict.fromkeys(slow, dataclasses.replace(fast, matmul=4e6))
    return fxplace.CostModel("the test's", devices, COSTS.links | {"peer": Link(1e-6, bandwidth)})


def build():
    return training(mlp(*[32] * 13), regression, torch.optim.Adam)


def with_dropout():
    return training(nn.Sequential(*mlp(*[32] * 7), nn.Dropout(), *mlp(*[32] * 7)), regression)


def activations_sent(step):
    return sum(each.nbytes for each in step.plans[-1].transfers if each.microbatch is not None and each.source == A)


def is_recomputed(step):
    return any(node.meta.get("is_recomputed") for node in compiled_plan_of(step).graph.nodes)


@pytest.mark.slow
def test_activations_are_sent_over_a_fast_link_and_computed_again_behind_a_slow_one():
    def run(bandwidth, **settings):
        settings |= {"placement": PARTED, "microbatches": 8, "cost_model": costs(bandwidth)}
        return against_eager(build, BATCHES, tolerance={"atol": 1e-4, "rtol": 1e-4}, **settings).step

    fast, slow, forbidden = run(1e9), run(1e5), run(1e5, recompute=False)
    assert (is_recomputed(fast), is_recomputed(slow), is_recomputed(forbidden)) == (False, True, False)
    assert activations_sent(slow) < 0.6 * activations_sent(fast)
    assert slow.plans[-1].step_time < 0.8 * forbidden.plans[-1].step_time
    assert "To send less between devices" in str(slow.plans[-1])


@pytest.mark.slow
def test_what_is_computed_again_keeps_its_dropout_mask():
    def gradients(**settings):
        torch.manual_seed(0)
        world = with_dropout()
        step = fxplace.compile(world.step, devices=[A, B, C], placement=PARTED, microbatches=8, **settings)
        step(*BATCHES[0])
        return is_recomputed(step), [each.grad.cpu() for each in world.model.parameters()]

    (was_recomputed, recomputed), (_, sent) = gradients(cost_model=costs(1e5)), gradients(cost_model=costs(1e9))
    assert was_recomputed
    torch.testing.assert_close(recomputed, sent)


@pytest.mark.slow
@pytest.mark.parametrize(("phase", "bandwidth"), [("forward", 1e9), ("forward", 6e4), ("weight_grad", 1e9)])
def test_slow_devices_take_one_phase_for_fast_replicas(monkeypatch, empty_cache, phase, bandwidth):
    propose = Planner.proposals
    monkeypatch.setattr(
        Planner, "proposals", lambda self: [each for each in propose(self) if each.family.startswith(f"{phase} aside")]
    )
    settings = {"cost_model": costs(bandwidth, slow=(A, C)), "tolerance": {"atol": 1e-4, "rtol": 1e-4}}
    placed = against_eager(build, BATCHES, microbatches=16, **settings)

    def used(phase):
        found = devices_used(placed.step, phase)
        return {name for each in found for name in ([each] if isinstance(each, str) else each)}

    assert used(phase) >= {A, C}
    assert used("input_grad") == {B, D}
    assert {str(each.device) for each in placed.model.parameters()} <= {B, D}
    assert is_recomputed(placed.step) == (bandwidth < 1e9)
