"""Once a call's sizes keep changing, formulas give its results' shapes."""

import pytest
import torch
import torch.nn.functional as F

import fxplace
from fxplace.capture.calls import inference
from tests.support.calls import record_calls
from tests.support.harness import COSTS

CALLS = {
    "add": lambda a, b: a + b,
    "cat": lambda a, b: torch.cat([a, b], -1),
    "view": lambda a, b: a.view(2, b.shape[1], -1, 2).transpose(1, 2),
    "cross_entropy": lambda a, b: F.cross_entropy(a.flatten(0, 1), b.flatten(0, 1), reduction="none"),
}


def warm_step(call):
    layouts = []

    @fxplace.compile(devices=["cpu"], cost_model=COSTS, microbatches=1)
    def step(a, b):
        result = call(a, b)
        layouts.append((result.shape, result.stride()))
        return result

    for length in range(11, 25):
        step(*torch.randn(2, 2, length, 4).unbind())
    return step, layouts


@pytest.mark.parametrize("name", CALLS)
def test_sizes_that_must_agree_need_no_fake_tensors(name, monkeypatch):
    step, layouts = warm_step(CALLS[name])
    observed = record_calls(monkeypatch, inference, "observe")
    operands = torch.randn(2, 2, 57, 4).unbind()
    expected = CALLS[name](*operands)
    torch.testing.assert_close(step(*operands), expected)
    assert layouts[-1] == (expected.shape, expected.stride())
    assert not observed


def test_sizes_that_do_not_agree_raise_as_in_eager():
    step, _ = warm_step(CALLS["add"])
    with pytest.raises(RuntimeError, match="must match the size"):
        step(torch.randn(2, 57, 4), torch.randn(2, 58, 4))
