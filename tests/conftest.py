import os
import tempfile

import pytest
import torch

from tests import strict

strict.install()
# The models are tiny, and a pool of threads that spins on a busy machine makes them many times slower.
torch.set_num_threads(1)
# Tests neither read nor write the developer's own measurements.
_cache = tempfile.TemporaryDirectory(prefix="fxplace-tests-")
os.environ["FXPLACE_CACHE"] = _cache.name


@pytest.fixture(autouse=True)
def no_races():
    strict.reset()
    torch.manual_seed(0)
    yield
    assert strict.races() == []
