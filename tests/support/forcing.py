"""Makes the search build plans that a tiny model would never need."""

import contextlib
import dataclasses
import os
import tempfile
from unittest import mock

from fxplace.core import torch_compat
from fxplace.driver import search
from fxplace.driver.search import Search
from fxplace.planning.placement.planner import Planner


@contextlib.contextmanager
def strategies_with(**changes):
    build = Search._try
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, FXPLACE_CACHE=cache),
        mock.patch.object(
            Search, "_try", lambda self, each, **how: build(self, dataclasses.replace(each, **changes), **how)
        ),
    ):
        yield


@contextlib.contextmanager
def sharing_short_rows():
    """Rows are cut along their tokens wherever they are too few, however short they are."""
    with (
        strategies_with(),
        mock.patch.object(search, "_FEWEST_TOKENS", 1),
        mock.patch.object(Planner, "finalists", lambda *_: []),
    ):
        yield


def on_one_thread(is_on=True):
    """One thread follows the schedule's global order, as under a profiler that sees no others."""
    return mock.patch.object(torch_compat, "is_profiling_one_thread", lambda: is_on)
