"""Finds out which rank broke a step, through the process group's key-value store.

A rank that raises posts its error. One that only finds a connection broken calls the roll: a thread on every live
rank answers, so a rank that stays silent has died or frozen.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
_POLL_SECONDS = 0.02


class Watchdog:
    def __init__(self, store: Any, rank: int, size: int, grace: float, on_alarm: Callable[[], None]) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._grace = grace
        self._waiting: list[None] = []
        """One item for each thread that is waiting for another rank."""
        stop = threading.Event()
        thread = threading.Thread(
            target=_watch,
            args=(store, rank, self._waiting, on_alarm, stop, grace / 4),
            name="fxplace watchdog",
            daemon=True,
        )
        thread.start()
        weakref.finalize(self, _stop, stop, thread)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self._waiting.append(None)
        yield
        self._waiting.pop()  # Not after a failure: this rank was waiting, and must say so at the roll call.

    def wait_for_all(self, seconds: float) -> None:
        """Unlike the store's own wait, this ends as soon as some rank reports an error."""
        self._store.set(f"arrived/{self._rank}", "")
        deadline = time.monotonic() + seconds
        while not self._store.check([f"arrived/{rank}" for rank in range(self._size)]):
            if time.monotonic() > deadline or self._store.check(["alarm"]):
                raise TimeoutError
            time.sleep(_POLL_SECONDS)

    def report(self, error: str) -> None:
        def post() -> None:
            self._store.compare_set("error", "", error)
            self._store.set("alarm", "")

        _within(self._grace, post)

    def diagnose(self, suspect: str) -> str:
        verdict = _within(1.5 * self._grace, lambda: self._call_roll(suspect))
        return (
            verdict
            or f"{suspect} stopped answering, and so did the process group's store, which rank 0 or its launcher hosts."
        )

    def _call_roll(self, suspect: str) -> str:
        store = self._store
        store.set("alarm", "")
        others = [rank for rank in range(self._size) if rank != self._rank]
        deadline = time.monotonic() + self._grace
        while time.monotonic() < deadline and not store.check(["error"]):
            time.sleep(_POLL_SECONDS)
        if not store.check(["error"]):
            silent = [rank for rank in others if not store.check([f"present/{rank}"])]
            absent = [rank for rank in others if rank not in silent and store.get(f"present/{rank}") == b"elsewhere"]
            if silent:
                verdict = f"{_ranks(silent)} died, froze, was cut off or never called the step"
            else:
                verdict = f"{_ranks(absent) if absent else suspect} is running, but did not answer within the timeout"
            store.compare_set("error", "", verdict)
        return f"{store.get('error').decode().rstrip('.')}."


def _ranks(ranks: list[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks)


def _watch(
    store: Any, rank: int, waiting: list[None], on_alarm: Callable[[], None], stop: threading.Event, period: float
) -> None:
    with contextlib.suppress(RuntimeError):  # Without the store there is nothing to watch.
        while not stop.wait(period):
            if store.check(["alarm"]):
                store.set(f"present/{rank}", "waiting" if waiting else "elsewhere")
                on_alarm()
                return


def _stop(stop: threading.Event, thread: threading.Thread) -> None:
    stop.set()
    if thread is not threading.current_thread():
        thread.join(timeout=1.0)


def _within(seconds: float, function: Callable[[], T]) -> T | None:
    """The store hangs if the process that hosts it is frozen."""
    results: list[T] = []

    def attempt() -> None:
        with contextlib.suppress(RuntimeError):
            results.append(function())

    thread = threading.Thread(target=attempt, name="fxplace roll call", daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else None
