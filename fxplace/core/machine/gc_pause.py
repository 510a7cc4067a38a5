"""Holding off Python's cycle collector."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_thread = threading.local()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    gc.disable()
    _thread.has_paused = True
    try:
        yield
    finally:
        _thread.has_paused = False
        gc.enable()


@contextlib.contextmanager
def resumed() -> Iterator[None]:
    """For long work that leaves much garbage. A collector that the user has turned off stays off."""
    if not getattr(_thread, "has_paused", False):
        yield
        return
    gc.enable()
    try:
        yield
    finally:
        gc.disable()
