"""A step's gloo and NCCL connections, which it can cut without touching the user's process group."""

import contextlib
import os
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from fxplace.config.devices import Devices
from fxplace.core import torch_compat
from fxplace.distributed.communicators import Communicator, abort_together

GroupKind = Literal["gloo", "barriers"]
"""Barriers use a separate gloo group, so they never queue behind tensors."""


class ProcessGroups:
    def __init__(self, store: Any, rank: int, patience: float) -> None:
        self.communicators: dict[Devices, Communicator] = {}
        """By their GPUs. Other steps may use them too."""
        self._store = store
        self._rank = rank
        self._patience = timedelta(seconds=patience)
        self._open: dict[tuple[GroupKind, tuple[int, ...]], Any] = {}
        self._is_severed = False
        self._aborting = threading.Lock()
        """The watchdog severs too, and `sever` must not return while NCCL may still write to a buffer."""

    def among(self, kind: GroupKind, ranks: Sequence[int]) -> Any:
        """The first call for a set of ranks waits for all of them."""
        self._require_connected()
        if (key := (kind, tuple(ranks))) not in self._open:
            store = torch_compat.prefixed(self._store, str(key))
            with _yielding_threads():
                self._open[key] = dist.ProcessGroupGloo(store, ranks.index(self._rank), len(ranks), self._patience)
        return self._open[key]

    def _require_connected(self) -> None:
        if self._is_severed:
            raise RuntimeError("the step's connections are closed")

    def new_communicator(self, purpose: Hashable, name: str, ranks: Sequence[int]) -> Communicator:
        self._require_connected()
        return Communicator(purpose, name, self._store, ranks.index(self._rank), len(ranks), self._patience)

    def require_sound(self, used: Iterable[Communicator]) -> None:
        """An aborted NCCL kernel ends as if it had succeeded, and leaves rubbish in its buffer."""
        errors = {each.backend.get_error().name if each.is_open else "ABORTED" for each in used}
        if errors - {"SUCCESS"}:
            raise RuntimeError(f"NCCL reports {sorted(errors)}")

    def sever(self) -> None:
        """Close the connections, which wakes whoever waits on them, here and on the other ranks."""
        self._is_severed = True
        # gloo goes first, so that no barrier can follow an aborted NCCL kernel.
        for (_, ranks), backend in self._open.copy().items():
            for peer in set(range(len(ranks))) - {ranks.index(self._rank)}:
                # gloo has no abort, but closes its connections when a wait runs out. Nothing is sent under tag 1.
                with contextlib.suppress(RuntimeError):
                    backend.recv([torch.empty(1, device="cpu")], peer, 1).wait(timedelta(milliseconds=1))
        with self._aborting:
            abort_together(list(self.communicators.values()))

    def close(self) -> None:
        """gloo's threads must end before the interpreter does, since they may still hold tensors."""
        self._open.clear()
        self.communicators.clear()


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
