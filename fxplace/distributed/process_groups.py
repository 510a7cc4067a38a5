"""A step's own gloo and NCCL connections, which it can cut without touching the user's process group."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from fxplace.core import torch_compat

Kind = Literal["gloo", "barriers", "nccl"]
"""Barriers use a separate gloo group, so they never queue behind tensors."""
_NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # By default the watchdog ends the process, leaving nobody to raise.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "50",  # It sleeps four times this long, by default a minute, to abort.
}
"""A group reads these once, when it is made."""
_LONGEST_ENQUEUE = 1.0


class ProcessGroups:
    def __init__(self, store: Any, rank: int, patience: float) -> None:
        self.enqueuing = threading.Lock()
        """Held while NCCL is called, since aborting a communicator under a running call may crash."""
        self._store = store
        self._rank = rank
        self._patience = timedelta(seconds=patience)
        self._open: dict[tuple[Kind, tuple[int, ...], str], Any] = {}
        self._is_severed = False

    def among(self, kind: Kind, ranks: Sequence[int], gpus: str = "") -> Any:
        """The first call for a set of ranks waits for all of them. An NCCL group serves one set of `gpus`."""
        if self._is_severed:
            raise RuntimeError("the step's connections are closed")
        key = (kind, tuple(ranks), gpus)
        if key not in self._open:
            arguments = (
                torch_compat.prefixed(self._store, str(key)),
                ranks.index(self._rank),
                len(ranks),
                self._patience,
            )
            if kind != "nccl":
                with _yielding_threads():
                    self._open[key] = dist.ProcessGroupGloo(*arguments)
            else:
                # Only with this does NCCL promise that several communicators on one GPU cannot deadlock.
                os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
                with _environment(_NCCL_SETTINGS):
                    self._open[key] = torch_compat.nccl_backend(*arguments)
        return self._open[key]

    def require_sound(self) -> None:
        """An aborted NCCL kernel ends as if it had succeeded, and leaves rubbish in its buffer."""
        errors = {backend.get_error().name for (kind, *_), backend in list(self._open.items()) if kind == "nccl"}
        if errors - {"SUCCESS"}:
            raise RuntimeError(f"NCCL reports {sorted(errors)}")

    def sever(self) -> None:
        """Close the connections, which wakes whoever waits on them, here and on the other ranks."""
        self._is_severed = True
        # gloo goes first, so that no barrier can follow an aborted NCCL kernel.
        for (kind, ranks, _), backend in self._open.copy().items():
            for peer in () if kind == "nccl" else set(range(len(ranks))) - {ranks.index(self._rank)}:
                # gloo has no abort, but closes its connections when a wait runs out. Nothing is sent under tag 1.
                with contextlib.suppress(RuntimeError):
                    backend.recv([torch.empty(1, device="cpu")], peer, 1).wait(timedelta(milliseconds=1))
        self._abort_nccl()

    def close(self) -> None:
        """gloo's threads must end before the interpreter does, since they may still hold tensors."""
        if not self._is_severed:
            self._abort_nccl()  # `shutdown` waits for the other ranks, whose finalizers run at other times.
        self._open.clear()

    def _abort_nccl(self) -> None:
        # A call that is stuck behind a full launch queue ends only through the abort.
        is_quiet = self.enqueuing.acquire(timeout=_LONGEST_ENQUEUE)
        for (kind, *_), backend in self._open.copy().items():
            if kind == "nccl":
                with contextlib.suppress(RuntimeError):
                    backend.abort()
        if is_quiet:
            self.enqueuing.release()


def give_way() -> None:
    """Let the threads that wait for this core run, before the caller takes it for a long stretch.

    A socket thread is often woken on the core of the sender. Until it runs, the rank that it serves stands idle.
    """
    if hasattr(os, "sched_yield"):
        os.sched_yield()


@contextlib.contextmanager
def _yielding_threads() -> Iterator[None]:
    """On Linux, threads started in here wait for a core when they wake, and push no other thread off its own.

    gloo's socket thread spins while a sender holds the connection's lock. If it has just taken that sender's core,
    it spins for a whole time slice.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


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
