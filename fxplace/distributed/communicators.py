"""NCCL's communicators. Each takes about half a gigabyte on its GPUs, so the steps of a process share them."""

import contextlib
import os
import threading
import weakref
from collections.abc import Collection, Hashable, Iterator, Mapping
from datetime import timedelta
from typing import Any

from fxplace.core import torch_compat
from fxplace.errors import PlacementError

_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # By default the watchdog ends the process, leaving nobody to raise.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # Its thread polls the store, and would hold it for ever once its host freezes.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "50",  # It sleeps four times this long, by default a minute, to abort.
    "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",  # That messages keep their order, as they must.
}
"""A group reads these once, when it is made."""
_LONGEST_ENQUEUE = 1.0
_shared: "weakref.WeakValueDictionary[Hashable, Communicator]" = weakref.WeakValueDictionary()


class Communicator:
    """It is closed with the last step that uses it."""

    def __init__(self, purpose: Hashable, name: str, store: Any, rank: int, size: int, patience: timedelta) -> None:
        """`name` is the same on all of its ranks, and no other communicator has it."""
        self.name = name
        self.enqueuing = threading.Lock()
        """Held while NCCL is called, since aborting a communicator under a running call may crash."""
        self._in_use = threading.RLock()
        # Only with this does NCCL promise that several communicators on one GPU cannot deadlock.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
        with _environment(_SETTINGS):
            self.backend = torch_compat.nccl_backend(torch_compat.prefixed(store, name), rank, size, patience)
        # `shutdown` would wait for the other ranks, whose finalizers run at other times.
        self.abort = weakref.finalize(self, _abort, self.backend, self.enqueuing)
        _shared[purpose] = self

    @property
    def is_open(self) -> bool:
        return self.abort.alive

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """NCCL matches messages by their order alone, so those of two calls must never interleave."""
        if not self._in_use.acquire(blocking=False):
            raise PlacementError(
                "another thread is running a step between the same GPUs. Call such steps one after the other, in the "
                "same order on every rank, or give each a `group` of its own."
            )
        try:
            yield
        finally:
            self._in_use.release()


def open_for(purpose: Hashable) -> Communicator | None:
    found = _shared.get(purpose)
    return found if found and found.is_open else None


def abort_together(communicators: Collection[Communicator]) -> None:
    """An abort waits for its GPU, and so for a receive that spins on another communicator."""
    threads = [threading.Thread(target=each.abort, daemon=True) for each in communicators]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _abort(backend: Any, enqueuing: threading.Lock) -> None:
    # A call that is stuck behind a full launch queue ends only through the abort.
    is_quiet = enqueuing.acquire(timeout=_LONGEST_ENQUEUE)
    with contextlib.suppress(RuntimeError):
        backend.abort()
    if is_quiet:
        enqueuing.release()


@contextlib.contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(previous)
