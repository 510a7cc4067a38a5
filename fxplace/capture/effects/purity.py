"""Refuses what would happen only once: each call into Python's own C code that is not known to be pure."""

import contextvars
import functools
import inspect
import io
import random
import sys
from types import FrameType
from typing import Any

import torch

from fxplace.capture.guards import Held
from fxplace.capture.python.authorship import Author, asker, author_of_frame, step_frames
from fxplace.capture.python.bytecode import first_mention
from fxplace.capture.python.state_tracker import StateTracker, content_of
from fxplace.capture.stand_ins import texts

_WAY_OUT = "Move it outside the step, or into a function that the step gives to `fxplace.effect`."
_PURE_MODULES = {
    *("builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "heapq", "bisect", "array"),
    *("re", "sre", "struct", "json", "pickle", "string", "unicodedata", "codecs", "binascii", "zlib", "decimal"),
    *(
        "hashlib",
        "blake2",
        "md5",
        "sha1",
        "sha2",
        "sha256",
        "statistics",
        "datetime",
        "abc",
        "weakref",
        "typing",
        "types",
    ),
    *("thread", "contextvars", "sys", "gc", "warnings", "signal", "ast", "opcode", "stat", "locale", "imp"),
}
_IMPURE_IN_THOSE = {"input", "breakpoint", "now", "utcnow", "today", "start_new_thread", "start_joinable_thread"}
_PURE_IN_OTHERS = {"fspath", "getpid", "cpu_count", "_path_normpath", "_path_splitroot_ex"}
_SEEDS: tuple[Any, ...] = (torch.manual_seed, torch.seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all)
_IMPURE_CODE = {
    id(torch.save.__code__): "saves a file",
    **{id(inspect.unwrap(function).__code__): "seeds the random generator" for function in _SEEDS},
}


class Purity:
    def __init__(self, tracker: StateTracker) -> None:
        self._tracker = tracker
        self._refuse = tracker.recorder.refuse

    def check_code(self, frame: FrameType) -> None:
        """A function of torch's or Python's is about to run."""
        if id(frame.f_code) in _IMPURE_CODE and asker(frame.f_back) is Author.USER:
            self._refuse(f"the step {_IMPURE_CODE[id(frame.f_code)]}, which would happen only once", _WAY_OUT)

    def check_builtin(self, frame: FrameType, function: Any) -> None:
        name, owner = function.__name__, function.__self__
        if isinstance(owner, random.Random):
            if asker(frame) is not Author.TORCH:
                way_out = "Draw it outside the step and pass it in. Only single numbers and `choice` are repeated."
                self._refuse("the step uses Python's `random` in a way that would happen only once", way_out)
        elif isinstance(owner, str):
            if (
                name not in texts.KEEP_MARKS
                and self._tracker.recorder.texts.are_in(owner)
                and author_of_frame(frame) is Author.USER
            ):
                self._refuse(f"the step calls `{name}` on text that holds a tensor's value", texts.WAY_OUT)
        elif isinstance(owner, contextvars.ContextVar):
            if name == "get" and asker(frame) is Author.USER:
                self._tracker.guards.keys.append((owner.name, lambda: Held(owner.get(None))))
                self._tracker.watch_value(owner.name, functools.partial(_same, owner.get(None)))
        elif not _is_pure(function) and asker(frame) is Author.USER and not _shows_a_warning(frame):
            self._refuse(f"the step calls `{name}`, which would happen only once", _WAY_OUT)

    def check_baked(self) -> None:
        """Once the step has run: it must have left alone the arrays and sets that the graph took as constants."""
        tracker = self._tracker
        for value, before, name in tracker.baked:
            if content_of(value) != content_of(before):
                lines = tracker.writers.methods.get(id(value), {}).values()
                line = next(iter(lines), None) or first_mention(tracker.executed, name)
                self._refuse(f"the step changes `{name}`, which would happen only once", _WAY_OUT, line)


def _shows_a_warning(frame: FrameType) -> bool:
    """One that torch raises from C++ has no frame of torch's to tell it from the step's own output."""
    return any(each.f_code.co_name == "_showwarnmsg" for each in step_frames(frame))


def _is_pure(function: Any) -> bool:
    """Another package's C code is out of sight."""
    owner = function.__self__
    kind = owner if isinstance(owner, type) else type(owner)
    definer = next((base for base in kind.__mro__ if function.__name__ in vars(base)), kind)
    module = function.__module__ or definer.__module__
    if module.partition(".")[0] not in sys.stdlib_module_names or isinstance(owner, io.StringIO | io.BytesIO):
        return True  # A buffer that outlives the call has a stand-in, so this one is the step's own.
    if module.lstrip("_") in _PURE_MODULES:
        return function.__name__ not in _IMPURE_IN_THOSE
    return function.__name__ in _PURE_IN_OTHERS


def _same(value: Any) -> Any:
    return value
