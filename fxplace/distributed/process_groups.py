"""A step's own gloo and NCCL connections, which it can cut without touching the user's process group."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from fxplace.core import torch_compat

Kind = Literal["gloo", "barriers", "nccl"]
"""Barriers use gloo too, on connections where no other message can take the place of theirs."""
_NCCL_ERROR_SETTING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_ABORT_WITHOUT_EXIT = "2"


class ProcessGroups:
    def __init__(self, store: Any, rank: int, patience: float) -> None:
        self._store = store
        self._rank = rank
        self._patience = timedelta(seconds=patience)
        self._open: dict[tuple[Kind, tuple[int, ...]], Any] = {}
        self._is_severed = False

    def among(self, kind: Kind, ranks: Sequence[int]) -> Any:
        """The first call for a set of ranks waits for all of them."""
        if self._is_severed:
            raise RuntimeError("the step's connections are closed")
        key = (kind, tuple(ranks))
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
                with _surviving_nccl_errors():
                    self._open[key] = torch_compat.nccl_backend(*arguments)
        return self._open[key]

    def require_sound(self) -> None:
        """An aborted NCCL kernel ends as if it had succeeded, and leaves rubbish in its buffer."""
        errors = {backend.get_error().name for (kind, _), backend in list(self._open.items()) if kind == "nccl"}
        if errors - {"SUCCESS"}:
            raise RuntimeError(f"NCCL reports {sorted(errors)}")

    def sever(self) -> None:
        """Close the connections, which wakes whoever waits on them, here and on the other ranks."""
        self._is_severed = True
        # gloo goes first, so that no barrier can follow an aborted NCCL kernel.
        for (kind, ranks), backend in sorted(self._open.copy().items()):
            if kind == "nccl":
                with contextlib.suppress(RuntimeError):
                    backend.abort()
                continue
            for peer in set(range(len(ranks))) - {ranks.index(self._rank)}:
                # gloo has no abort, but closes its connections when a wait runs out. Nothing is sent under tag 1.
                with contextlib.suppress(RuntimeError):
                    backend.recv([torch.empty(1, device="cpu")], peer, 1).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        """gloo's threads must end before the interpreter does, since they may still hold tensors."""
        for (kind, _), backend in self._open.items():
            if kind == "nccl" and not self._is_severed:
                backend.shutdown()
        self._open.clear()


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
def _surviving_nccl_errors() -> Iterator[None]:
    """By default NCCL's watchdog ends the process, leaving nobody to raise. A backend reads this once, when made."""
    previous = os.environ.get(_NCCL_ERROR_SETTING)
    os.environ[_NCCL_ERROR_SETTING] = _ABORT_WITHOUT_EXIT
    try:
        yield
    finally:
        if previous is None:
            del os.environ[_NCCL_ERROR_SETTING]
        else:
            os.environ[_NCCL_ERROR_SETTING] = previous
