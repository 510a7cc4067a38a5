"""No change to the search may make a plan slower. Lower a figure here when the search finds a better plan."""

import pytest

from tests.planning.problems import PROBLEMS

BEST_KNOWN = {
    "tiny step": 0.0004781,
    "high latency": 0.0004996,
    "replicas": 0.01026,
    "replicas on ranks": 0.02678,
    "replicas on two servers": 0.008177,
    "three devices": 0.04148,
    "wide layers, fast link": 0.07735,
    "wide layers, slow link": 0.1473,
    "pipeline for memory": 0.07447,
    "copies as long as stages": 0.04248,
    "one micro-batch": 0.06632,
    "given count": 0.3677,
    "given schedule": 0.2773,
    "given stages": 0.128,
    "one fast GPU": 0.06642,
    "two slow GPUs": 0.02871,
    "backward elsewhere": 0.03458,
    "backward behind a slow link": 0.3393,
    "micro-batches for memory": 0.08931,
    "recomputation": 0.09756,
    "offload": 0.7304,
    "weights on the host": 0.09498,
    "weights and batch on the host": 0.3283,
    "optimizer on the host": 0.253,
    "two towers": 0.01187,
    "a join": 0.06076,
    "decoder": 0.01282,
    "decoder over PCIe": 0.03274,
    "decoder short of memory": 1.548,
    "one long row": 0.6231,
    "host workers": 0.01743,
    "host ranks": 0.05767,
    "sharded weights": 0.126,
    "a batch larger than the GPUs": 0.3057,
    "a large batch on ranks": 0.3179,
}
"""Simulated seconds a step."""


@pytest.mark.filterwarnings("ignore:fxplace")
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_plan_is_within_2_percent_of_the_best_known(name, empty_cache):
    assert PROBLEMS[name].plan().step_time <= 1.02 * BEST_KNOWN[name]
