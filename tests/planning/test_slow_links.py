"""A pipeline whose copies take about as long as its stages."""

import dataclasses

import pytest

import fxplace
from fxplace.planning.costs import Link
from tests.support.harness import COSTS, A, B, against_eager, compiled, mlp, random_batches, regression, training

pytestmark = pytest.mark.simulated
ROWS, WIDTH, DEPTH, FLOPS = 256, 128, 4, 1e8
BATCHES = random_batches((ROWS, WIDTH), (ROWS, WIDTH), count=2)
STAGE_SECONDS = 6 * ROWS * WIDTH**2 * DEPTH / 2 / FLOPS
STAGES = {"placement": {"*": B, "0-3": A}, "microbatches": 16}


def build():
    return training(mlp(*[WIDTH] * (DEPTH + 1)), regression)


def linked(copy_seconds):
    """The activations at the cut take this long, and so do their gradients."""
    devices = COSTS.devices | {"accelerator": dataclasses.replace(COSTS.rates(A), matmul=FLOPS)}
    links = COSTS.links | {"peer": Link(1e-6, 4 * ROWS * WIDTH / copy_seconds)}
    return {"devices": [A, B], "cost_model": fxplace.CostModel("the test's", devices, links)}


def plan_for(copy_seconds, **settings):
    return compiled(build().step, **linked(copy_seconds), **settings).plan(*BATCHES[0])


def test_more_microbatches_in_flight_hide_the_copies():
    plan = against_eager(build, BATCHES, **linked(0.9 * STAGE_SECONDS), **STAGES).step.plans[0]
    textbook = plan_for(0.9 * STAGE_SECONDS, schedule="1f1b", **STAGES)
    assert plan.step_time < 1.3 * STAGE_SECONDS < 1.7 * STAGE_SECONDS < textbook.step_time
    assert "in flight" in str(plan)
    assert "in flight" not in str(textbook)


def test_a_fast_link_gets_no_more_in_flight():
    assert "in flight" not in str(plan_for(0.01 * STAGE_SECONDS, **STAGES))


def test_a_budget_holds_them_back():
    roomy = plan_for(0.9 * STAGE_SECONDS, **STAGES).peak_memory[A]
    budget = (roomy + plan_for(0.9 * STAGE_SECONDS, schedule="1f1b", **STAGES).peak_memory[A]) // 2
    assert plan_for(0.9 * STAGE_SECONDS, memory={A: budget}, **STAGES).peak_memory[A] <= budget < roomy


def test_the_planner_takes_such_a_pipeline_over_one_device():
    assert plan_for(0.9 * STAGE_SECONDS).step_time < 0.75 * 2 * STAGE_SECONDS
