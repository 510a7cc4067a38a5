"""The profile hook, through which a capture sees each function that the step calls."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from fxplace.capture.effects.purity import Purity
from fxplace.capture.python.authorship import Author, author_of_frame, line_of
from fxplace.capture.python.bytecode import catches_errors
from fxplace.capture.python.discovery import Discovery
from fxplace.capture.python.patches import Patches
from fxplace.capture.python.state_tracker import StateTracker
from fxplace.capture.trace_errors import explain, is_trace_only

_CHANGE_A_CONTAINER = {
    *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault", "sort", "reverse"),
    *("rotate", "move_to_end", "clear", "pop", "popleft", "popitem", "remove", "discard"),
}


class Listener:
    def __init__(self, tracker: StateTracker, patches: Patches, discovery: Discovery) -> None:
        self.purity = Purity(tracker)
        self._tracker = tracker
        self._patches = patches
        self._discovery = discovery
        handlers = map(signal.getsignal, signal.valid_signals())
        self._handlers = {id(each.__code__) for each in handlers if hasattr(each, "__code__")}  # type: ignore[union-attr]
        self._handling: FrameType | None = None
        self._catching: FrameType | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        try:
            with self._patches.listening(self._profile):
                yield
        finally:
            if self._catching is not None:
                sys.settrace(None)
            self._catching = self._handling = None

    def _profile(self, frame: FrameType, event: str, function: Any) -> None:
        if self._tracker.found:
            with self._patches.paused():
                self._discovery.adopt_found()
        if event == "call" and self._handling is None:
            self._on_call(frame)
        elif event == "c_call" and self._handling is None and author_of_frame(frame) is not Author.TORCH:
            if function.__name__ in _CHANGE_A_CONTAINER:
                self._tracker.writers.methods.setdefault(id(function.__self__), {})[function.__name__] = line_of(frame)
            with self._patches.paused():
                self.purity.check_builtin(frame, function)
        elif event == "return" and frame is self._handling:
            self._handling, self._patches.is_paused = None, False
        elif event == "return" and frame is self._catching:
            self._catching = None
            sys.settrace(None)

    def _on_call(self, frame: FrameType) -> None:
        author = author_of_frame(frame)
        if id(frame.f_code) in self._handlers:
            self._handling = frame
            self._patches.is_paused = self._tracker.writers.has_seen_signal = True
        elif author in (Author.USER, Author.LIBRARY):
            with self._patches.paused():
                self._discovery.on_code(frame)
            if author is Author.USER and catches_errors(frame.f_code):
                self._watch_errors(frame)
        else:
            self.purity.check_code(frame)

    def _watch_errors(self, frame: FrameType) -> None:
        """Only a trace function sees exceptions. It is slow, so it is on only here, and it gives way to a debugger."""
        if self._catching is None and sys.gettrace() is None:
            self._catching = frame
            sys.settrace(lambda *_: None)
        if self._catching is not None:
            frame.f_trace, frame.f_trace_lines = self._trace, False

    def _trace(self, frame: FrameType, event: str, raised: Any) -> Any:
        recorder = self._tracker.recorder
        if event == "exception" and recorder.refusal is None:
            error = raised[1].with_traceback(raised[2])
            if is_trace_only(error) or (isinstance(error, TypeError) and bool(self._tracker.unread.hidden)):
                with self._patches.paused():
                    recorder.refusal = explain(error, line_of(frame))
        return self._trace
