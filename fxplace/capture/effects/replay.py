"""Turns the step's output into effects, which every call makes for real, in order, at the next commit."""

import collections
import csv
import functools
import io
import itertools
import logging
import queue
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from fxplace.capture.python.authorship import Author, asker, asking_frame, author_of_frame, step_frames
from fxplace.capture.python.bytecode import drops_result
from fxplace.capture.python.patches import Patches
from fxplace.capture.python.state_tracker import StateTracker
from fxplace.capture.python.writes import Committer
from fxplace.capture.recorder import Keeping
from fxplace.capture.stand_ins import scalars, unread
from fxplace.core import torch_compat
from fxplace.core.script import Constant, call_of

_SINKS = (io.IOBase, type(csv.writer(io.StringIO())), queue.SimpleQueue)
_SINK_METHODS = ("write", "writelines", "flush", "writerow", "writerows", "put", "put_nowait")


class Effects:
    """Most methods replace a function, and get the original first."""

    def __init__(self, tracker: StateTracker, committer: Committer, patches: Patches) -> None:
        self._tracker = tracker
        self._recorder = tracker.recorder
        self._committer = committer
        self._patches = patches
        self._filters = warnings.filters
        self._appended: list[Any] = []

    def effect(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """`fxplace.effect`."""
        if isinstance(function, unread.Recording) or not self._patches.is_listening:
            function(*args, **kwargs)
            return
        with self._patches.paused():
            if _adds_to_a_list(function):
                self._tracker.unread.try_as_only_appended(function.__self__)  # type: ignore[attr-defined]
            called = self._committer.express(function)
        self._committer.record(called, *args, **kwargs)

    def print(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        is_own_buffer = type(kwargs.get("file")) is io.StringIO and id(kwargs["file"]) not in self._tracker.originals
        if asker() is Author.TORCH or is_own_buffer:
            original(*args, **kwargs)
        else:
            self._committer.record(_print, *args, **kwargs)

    def is_enabled_for(self, original: Any, logger: logging.Logger, level: int) -> bool:
        """A logger's own test is put off, with the message."""
        if asker() is Author.USER:
            caller = next(each for each in step_frames() if not each.f_globals["__name__"].startswith("fxplace."))
            if caller.f_globals["__name__"] == "logging":
                return True
            self._tracker.guards.keys.append((f"the level of {logger.name}", lambda: logger.isEnabledFor(level)))
        with self._patches.paused():
            return bool(original(logger, level))

    def log(
        self, original: Any, logger: logging.Logger, level: int, message: object, args: Any, **options: Any
    ) -> None:
        if (frame := asking_frame()) and author_of_frame(frame) is not Author.USER:
            with self._patches.paused():
                options["stacklevel"] = options.get("stacklevel", 1) + 2
                return original(logger, level, message, args, **options)  # type: ignore[no-any-return]
        site = (frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else ("", 0, "")
        raised = sys.exc_info() if options.get("exc_info") and sys.exc_info()[0] else None
        self._committer.record(
            functools.partial(_log, logger, level, site, raised), message, args, options.get("extra")
        )

    def warn(
        self, original: Any, message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any
    ) -> None:
        frames = [each for each in step_frames() if not each.f_globals["__name__"].startswith("fxplace.")]
        # Inside the step's own `catch_warnings`, it is meant to be caught now.
        if not frames or author_of_frame(frames[0]) is not Author.USER or warnings.filters is not self._filters:
            with self._patches.paused():
                return original(message, category, stacklevel + 2, *args, **kwargs)  # type: ignore[no-any-return]
        frame = frames[min(max(stacklevel, 1), len(frames)) - 1]
        category = type(message) if isinstance(message, Warning) else category or UserWarning
        site = (frame.f_code.co_filename, frame.f_lineno, frame.f_globals)
        self._committer.record(functools.partial(_warn, category, *site), str(message))

    def on_old_object(self, original: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A method of a queue or a progress bar. One that the step has made is the step's own affair."""
        if id(owner) not in self._tracker.tracked:
            return original(owner, *args, **kwargs)
        return self._committer.record(types.MethodType(original, owner), *args, **kwargs)

    def always(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        self._committer.record(original, *args, **kwargs)

    def dumps(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`json.dumps`, whose C code takes only real numbers."""
        leaves = torch_compat.tree_leaves(args)
        if not any(
            scalars.is_symbolic(each) or (type(each) is str and self._recorder.texts.are_in(each)) for each in leaves
        ):
            return original(*args, **kwargs)
        with self._patches.paused():
            return self._recorder.texts.defer(
                call_of(Constant(original), self._committer.express((args, kwargs), now=True))
            )

    def environment_variable(self, original: Any, environment: Any, name: str) -> Any:
        if asker() is Author.USER:
            self._tracker.guards.keys.append((f"the variable {name}", functools.partial(environment.get, name)))
        return original(environment, name)

    def stand_in(self, value: Any) -> Any:
        """For a file, or for a method such as `history.append` that is kept in a variable or as a hook."""
        if isinstance(value, _SINKS):
            return _Sink(
                value, {name: self.stand_in(getattr(value, name)) for name in _SINK_METHODS if hasattr(value, name)}
            )
        is_method = isinstance(value, types.BuiltinMethodType | types.MethodType)
        if is_method and isinstance(value.__self__, _SINKS) and value.__name__ in _SINK_METHODS:
            return unread.Recording(self._patches.redirected(value, self._write))
        return unread.Recording(self._patches.redirected(value, self._append)) if _adds_to_a_list(value) else None

    def _write(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        callers = itertools.dropwhile(lambda each: each.f_globals["__name__"].startswith("fxplace."), step_frames())
        if method.__name__ == "writerow" and not drops_result(callers):
            self._recorder.refuse("the step uses what `writerow` returns", "Call it as a statement.")
        given = [list(each) if isinstance(each, Iterator) else each for each in args]
        self._committer.record(method, *given, **kwargs)
        return len(given[0]) if method.__name__ == "write" and not self._recorder.texts.are_in(str(given[0])) else None

    def _append(self, method: Any, /, item: Any) -> None:
        self._appended.append(method.__self__)
        # A gradient that a hook is given may be added to later.
        kept = item.clone() if isinstance(item, Tensor) and self._recorder.fakes.find(item) is None else item
        self._recorder.pieces[-1].effects.append(Keeping(Constant(method.__self__), method.__name__, (kept,), {}))

    def check_appended(self) -> None:
        if any(id(each) in self._tracker.inventory.index for each in self._appended):
            self._recorder.refuse("the step uses a list that one of its hooks appends to", "Read it outside the step.")


class _Sink:
    def __init__(self, real: Any, methods: dict[str, Any]) -> None:
        vars(self).update(methods, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _adds_to_a_list(value: object) -> bool:
    is_method = isinstance(value, types.BuiltinMethodType) and value.__name__ in unread.APPENDS
    return is_method and type(value.__self__) in (list, collections.deque)  # type: ignore[attr-defined]


def _print(*args: Any, **kwargs: Any) -> None:
    """Looks `print` up anew, since a program may replace it, as many do on all ranks but the first."""
    print(*args, **kwargs)


def _log(
    logger: logging.Logger, level: int, site: tuple[str, int, str], raised: Any, message: object, args: Any, extra: Any
) -> None:
    if logger.isEnabledFor(level):
        path, line, function = site
        logger.handle(logger.makeRecord(logger.name, level, path, line, message, args, raised, function, extra))


def _warn(category: type[Warning], path: str, line: int, scope: dict[str, Any], message: str) -> None:
    warnings.warn_explicit(
        message, category, path, line, scope["__name__"], scope.setdefault("__warningregistry__", {})
    )
