"""Sizes that vary, across ranks."""

import pytest
import torch

from fxplace.driver import compile as driver
from tests.support import varying
from tests.support.calls import record_calls
from tests.support.ranks.launch import on_ranks
from tests.support.ranks.parity import R0, R1, against_eager, small


@pytest.mark.slow
@on_ranks(2)
def test_many_shapes_through_a_pipeline():
    shapes = [each for each in varying.shapes(30) if min(each) > 2]
    placement = {"*": R1, "model.embed_tokens": R0, "model.layers.0": R0}
    with pytest.MonkeyPatch.context() as monkeypatch:
        captures = record_calls(monkeypatch, driver, "load_or_capture")
        against_eager(lambda: varying.world("llama"), varying.batches("llama", shapes), placement=placement)
    assert len(captures) <= 3


@pytest.mark.slow
@on_ranks(2)
def test_replicas_with_varying_shapes():
    batches = [
        tuple(torch.ones(*shape, width).cumsum(0).cumsum(1).sin() for width in (6, 3)) for shape in varying.shapes(14)
    ]
    against_eager(small, batches, placement={"*": [R0, R1]})
