import os
import tempfile

import pytest
import torch

from tests.support import strict
from tests.support.hardware import REAL_DEVICES

if not REAL_DEVICES:
    strict.install()
# TF32 would round far more than the host, against which results are compared.
torch.backends.cudnn.allow_tf32 = False
# The models are tiny, and a pool of threads that spins on a busy machine makes them many times slower.
torch.set_num_threads(1)
# Tests neither read nor write the developer's own measurements.
_cache = tempfile.TemporaryDirectory(prefix="fxplace-tests-")
os.environ["FXPLACE_CACHE"] = _cache.name


def pytest_runtest_setup(item):
    if REAL_DEVICES and item.get_closest_marker("simulated"):
        pytest.skip("needs the simulated devices")


@pytest.fixture(autouse=True)
def no_races():
    strict.reset()
    torch.manual_seed(0)
    yield
    assert strict.races() == []
