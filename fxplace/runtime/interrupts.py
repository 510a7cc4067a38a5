"""Puts off a Ctrl-C until a point at which it does no harm."""

import contextlib
import signal
import threading

from fxplace.core.machine.signals import users_handler


class HeldInterrupts:
    def __init__(self) -> None:
        self._is_pending = False
        self._restore = contextlib.ExitStack()

    def hold(self) -> None:
        """If another one holds them already, that is enough."""
        handler = users_handler(signal.SIGINT)
        is_held = isinstance(getattr(handler, "__self__", None), HeldInterrupts)
        if threading.current_thread() is threading.main_thread() and callable(handler) and not is_held:
            signal.signal(signal.SIGINT, self._note)
            self._restore.callback(signal.signal, signal.SIGINT, handler)

    def _note(self, *_: object) -> None:
        """The second one does not wait."""
        if self._is_pending:
            self.stop_holding()
            self.deliver()
        else:
            self._is_pending = True

    def stop_holding(self) -> None:
        self._restore.close()

    def deliver(self) -> None:
        if self._is_pending:
            self._is_pending = False
            signal.raise_signal(signal.SIGINT)
