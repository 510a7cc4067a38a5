"""`python -m fxplace`."""

import pytest

from fxplace.compare import self_test
from fxplace.runtime import program
from tests.support.harness import A, B


@pytest.mark.slow
@pytest.mark.simulated
def test_it_lists_devices_and_links_and_passes(capsys):
    assert self_test.main([A, B]) == 0
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("GFLOP/s", f"{A} > {B}", f"cpu > {A}"))
    assert shown.count("  ok  ") == 6


@pytest.mark.slow
@pytest.mark.long
def test_a_mismatch_gives_a_failing_status(capsys, monkeypatch):
    monkeypatch.setattr(program, "_add", lambda inputs, _: inputs[:1])  # One replica's gradients are lost.
    monkeypatch.setattr(self_test, "_trials", lambda devices: {"replicas": {"placement": {"*": devices}}})
    assert self_test.main([]) == 1
    assert "FAILED  replicas: MismatchError" in capsys.readouterr().out


@pytest.mark.simulated
def test_an_absent_device_is_named(capsys):
    assert self_test.main(["sim:9"]) == 2
    assert '"sim:9" is not on this machine' in capsys.readouterr().err
