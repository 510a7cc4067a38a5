"""Finds out which rank broke a step, through the process group's key-value store.

A rank that raises posts its error. One that only finds a connection broken calls the roll: a thread on every live
rank answers, so a rank that stays silent has died or frozen. Only that thread uses the store, because the store
hangs when its host freezes.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

_POLL_SECONDS = 0.01


class Watchdog:
    def __init__(self, store: Any, rank: int, size: int, grace: float, on_alarm: Callable[[], None]) -> None:
        """A rank has `grace` seconds to answer the roll call. A verdict takes at most twice that."""
        self.waits: list[None] = []
        """One item for each thread that waits for another rank, or did when its connection broke."""
        self._all_arrived = False
        self._store = store
        self._rank = rank
        self._ranks = range(size)
        self._grace = grace
        self._on_alarm = on_alarm
        self._error: str | None = None
        self._verdict: str | None = None
        self._is_closed = False
        self._woken = threading.Event()
        self._arrival_known = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="fxplace watchdog", daemon=True)
        self._thread.start()

    def wait_for_all(self, seconds: float) -> None:
        """Unlike the store's own wait, this ends as soon as some rank raises the alarm."""
        self._arrival_known.wait(seconds)
        if not self._all_arrived:
            raise TimeoutError

    def raise_alarm(self, error: str | None) -> None:
        """`error` is this rank's own, or None if it has only lost touch."""
        self._error = self._error or error
        self._woken.set()

    def verdict(self, suspect: str) -> str:
        """Call after `raise_alarm`. Returns once the other ranks know the verdict too."""
        self._thread.join(1.7 * self._grace)
        return self._verdict or (
            "the process group's store stopped answering, so its host, normally rank 0, died, froze or was cut off. "
            f"This rank was waiting for {suspect}."
        )

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()
        if self._thread is not threading.current_thread():
            self._thread.join(timeout=1.0)

    def _watch(self) -> None:
        with contextlib.suppress(RuntimeError):  # Without the store there is nothing to watch.
            self._store.set(f"arrived/{self._rank}", "")
            while not (self._woken.is_set() or self._store.check(["alarm"])):
                if not self._all_arrived and self._store.check(_keys("arrived", self._ranks)):
                    self._all_arrived = True
                    self._arrival_known.set()
                self._woken.wait(self._grace / 4 if self._all_arrived else _POLL_SECONDS)
            if not self._is_closed:
                self._settle_blame()
        self._arrival_known.set()

    def _settle_blame(self) -> None:
        store = self._store
        store.set(f"present/{self._rank}", "waiting" if self.waits else "elsewhere")
        store.set("alarm", "")
        self._on_alarm()

        def has_verdict() -> bool:
            if self._error is not None:
                store.compare_set("verdict", "", self._error)
            return bool(store.check(["verdict"]))

        live: Iterable[int] = self._ranks
        if not _poll(has_verdict, self._grace):
            live = [rank for rank in self._ranks if store.check([f"present/{rank}"])]
            store.compare_set("verdict", "", self._blame(live))
        self._verdict = f"{store.get('verdict').decode().rstrip('.')}."
        store.set(f"informed/{self._rank}", "")
        # This process may host the store, or its exit may make the launcher end the others.
        _poll(lambda: store.check(_keys("informed", live)), self._grace / 2)

    def _blame(self, live: list[int]) -> str:
        if silent := [rank for rank in self._ranks if rank not in live]:
            return f"{_named(silent)} died, froze, was cut off or never called the step"
        if busy := [rank for rank in live if self._store.get(f"present/{rank}") == b"elsewhere"]:
            return f"{_named(busy)} is running, but did not answer within the timeout"
        return "every rank is running and waits for another: a link is down, or they called different steps"


def _keys(topic: str, ranks: Iterable[int]) -> list[str]:
    return [f"{topic}/{rank}" for rank in ranks]


def _named(ranks: list[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks)


def _poll(is_done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
