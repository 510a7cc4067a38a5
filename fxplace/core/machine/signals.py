"""Lets signal handlers, and so Ctrl-C, run only where torch is in a state that they can use and unwind."""

import contextlib
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_NAMES = "INT TERM HUP QUIT USR1 USR2 ALRM VTALRM PROF XCPU"
_NUMBERS = [getattr(signal, f"SIG{name}") for name in _NAMES.split() if hasattr(signal, f"SIG{name}")]
Outside = Callable[[], contextlib.AbstractContextManager[Any]]


class _Holding(threading.local):
    def __init__(self) -> None:
        self.is_on = False
        self.waiting: list[tuple[int, Callable[[], None]]] = []


_holding = _Holding()


class _Guarded:
    def __init__(self, handler: Any, outside: Outside) -> None:
        self.handler, self._outside = handler, outside

    def __call__(self, number: int, frame: FrameType | None) -> None:
        def run() -> None:
            with self._outside():
                self.handler(number, frame)

        is_insistent = number == signal.SIGINT and any(each == number for each, _ in _holding.waiting)
        _holding.waiting.append((number, run)) if _holding.is_on and not is_insistent else run()


def users_handler(number: int) -> Any:
    handler: Any = signal.getsignal(number)
    return handler.handler if isinstance(handler, _Guarded) else handler


class guarded:
    """In here Python's handlers can be held back, and they run within `outside()`."""

    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self._installed: dict[int, _Guarded] = {}

    def __enter__(self) -> None:
        for number in _NUMBERS if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := users_handler(number)):
                self._installed[number] = _Guarded(handler, self._outside)
                signal.signal(number, self._installed[number])

    def __exit__(self, *_: object) -> None:
        for number, ours in self._installed.items():
            if signal.getsignal(number) is ours:
                signal.signal(number, users_handler(number))


class held:
    """An exception between two lines of torch's tracers can leave their modes on for good."""

    _is_on = True

    def __enter__(self) -> None:
        self._was_on = _holding.is_on
        if not self._is_on:
            deliver()
        _holding.is_on = self._is_on

    def __exit__(self, *_: object) -> None:
        _holding.is_on = self._was_on
        if not self._was_on:
            deliver()


class released(held):
    """For the user's Python, and for a plan's run."""

    _is_on = False


def deliver() -> None:
    """Run what has been held back. Long work calls it wherever an exception would do no harm."""
    while _holding.waiting:
        _holding.waiting.pop(0)[1]()
