import contextlib
import os
import signal
import tempfile

import pytest
import torch

from fxplace.core.machine import disk_cache
from fxplace.driver import compile as driver
from fxplace.driver.search import Search
from tests.support import null_gpu, strict
from tests.support.calls import record_calls
from tests.support.hardware import REAL_DEVICES

if not REAL_DEVICES:
    strict.install()
collect_ignore = [] if REAL_DEVICES and torch.cuda.is_available() else ["cuda"]
# TF32 would round far more than the host, against which results are compared.
torch.backends.cudnn.allow_tf32 = False
# The models are tiny, and a pool of threads that spins on a busy machine makes them many times slower.
torch.set_num_threads(1)
# Tests neither read nor write the developer's own measurements.
_cache = tempfile.TemporaryDirectory(prefix="fxplace-tests-")
os.environ["FXPLACE_CACHE"] = _cache.name


def pytest_generate_tests(metafunc):
    """No one order of the streams shows every missing wait."""
    if null_gpu.HAS_VALUES and metafunc.definition.get_closest_marker("copies"):
        metafunc.parametrize("order_of_streams", ["late", "early"], indirect=True)


def pytest_runtest_setup(item):
    if REAL_DEVICES and item.get_closest_marker("simulated"):
        pytest.skip("needs the simulated devices")
    if not null_gpu.IS_LOADED and item.get_closest_marker("null_gpu"):
        pytest.skip("needs the null GPU")


@pytest.fixture(autouse=True)
def interruptible():
    """A shell starts a background job with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(autouse=True)
def order_of_streams(request):
    with null_gpu.in_order(getattr(request, "param", None)):
        yield


@pytest.fixture(autouse=True)
def no_races(request, order_of_streams):
    strict.disown_storages()
    strict.reset()
    torch.manual_seed(0)
    with null_gpu.without_values() if request.node.get_closest_marker("no_values") else contextlib.nullcontext():
        yield
        for device in null_gpu.contexts():  # Work that nothing has waited for may yet race, or fault.
            torch.cuda.synchronize(device)
    assert (strict.races(), null_gpu.take_races()) == ([], 0)


@pytest.fixture(autouse=True)
def own_plans(request, monkeypatch):
    """A test may patch the compiler, so none takes another's plans from the disk."""
    monkeypatch.setattr(disk_cache, "own_source", lambda: request.node.nodeid)


@pytest.fixture
def captures(monkeypatch):
    return record_calls(monkeypatch, driver, "load_or_capture")


@pytest.fixture
def searches(monkeypatch):
    return record_calls(monkeypatch, Search, "best")


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FXPLACE_CACHE", str(folder := tmp_path / "cache"))
    return folder
