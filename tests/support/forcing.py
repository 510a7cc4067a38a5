"""Makes the search build plans that a tiny model would never need."""

import contextlib
import dataclasses
import os
import tempfile
from unittest import mock

from fxplace.driver.search import Search


@contextlib.contextmanager
def strategies_with(**changes):
    build = Search._try
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, FXPLACE_CACHE=cache),
        mock.patch.object(Search, "_try", lambda search, each: build(search, dataclasses.replace(each, **changes))),
    ):
        yield
