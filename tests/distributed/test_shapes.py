"""Sizes that vary, across ranks."""

import pytest

from fxplace.driver import compile as driver
from tests.support import varying
from tests.support.ranks.launch import on_ranks
from tests.support.ranks.parity import R0, R1, against_eager
from tests.support.spies import record_calls


def run_llama(count, **settings):
    with pytest.MonkeyPatch.context() as monkeypatch:
        captures = record_calls(monkeypatch, driver, "capture")
        against_eager(lambda: varying.world("llama"), varying.batches("llama", varying.shapes(count)), **settings)
    assert len(captures) <= 3


@on_ranks(2)
def test_fifty_shapes_through_a_pipeline():
    run_llama(50, placement={"*": R1, "model.embed_tokens": R0, "model.layers.0": R0})


@on_ranks(2)
def test_replicas_with_varying_shapes():
    run_llama(14, placement={"*": [R0, R1]})
