"""The hooks through which a capture sees the step run, and refuses effects that a graph would not repeat."""

import builtins
import contextlib
import copy
import inspect
import io
import logging
import random
import sys
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fxplace.capture.python import scalars
from fxplace.capture.python.authorship import Author, author_of_file, line_of, step_frames
from fxplace.capture.python.bytecode import first_mention
from fxplace.capture.python.cells import MISSING, class_cell
from fxplace.capture.python.state_tracker import StateTracker, WatchedCell
from fxplace.core import torch_compat

_OUTSIDE = "Move it outside the step, and pass in or return the values it needs."
_FORBIDDEN_BUILTINS = {id(open), id(input), *map(id, (time.time, time.perf_counter, time.monotonic, time.sleep))}
_FORBIDDEN_CODE = {
    logging.Logger.handle.__code__: "writes to a log",
    torch.save.__code__: "saves a file",
    **{
        inspect.unwrap(function).__code__: "seeds the random generator"
        for function in (torch.manual_seed, torch.seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all)
    },
}
_SHRINKING = ("clear", "pop", "popleft")
_MUTATING = ("append", "appendleft", "extend", "insert", "add", "update", *_SHRINKING)
_CONVERSIONS = {"float": scalars.deferring(float), "int": scalars.deferring(int), "len": scalars.length}


class Patches:
    ALWAYS_WATCHED = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler)

    def __init__(self, tracker: StateTracker) -> None:
        self.on_attribute: Callable[[Any, str], Any] = lambda owner, name: None
        self.on_code: Callable[[types.CodeType, dict[str, Any]], None] = lambda code, scope: None
        self.mutations: dict[int, str] = {}
        """By `id`: the last line that called a mutating method of a container."""
        self.shrunk: set[int] = set()
        self.draws = 0
        self._tracker = tracker
        self._refuse = tracker.recorder.refuse
        self._thread = threading.get_ident()
        self._is_paused = True
        self._patched: set[type] = set()
        self._contents: list[tuple[Any, Any, str]] = []
        self._unshadowed: set[Any] = set()
        self._numpy_state = copy.deepcopy(np.random.get_state())

    @property
    def is_listening(self) -> bool:
        return not self._is_paused and threading.get_ident() == self._thread

    @contextlib.contextmanager
    def _listening(self, is_on: bool) -> Iterator[None]:
        was_paused, profile = self._is_paused, sys.getprofile()
        sys.setprofile(self._profile if is_on else None)
        self._is_paused = not is_on
        try:
            yield
        finally:
            self._is_paused = was_paused
            # A native profiler's object cannot be installed again from Python.
            sys.setprofile(profile if callable(profile) else None)

    def listening(self) -> contextlib.AbstractContextManager[None]:
        for kind in self.ALWAYS_WATCHED:
            self.watch_class(kind)
        self._tracker.undo.callback(np.random.set_state, self._numpy_state)
        return self._listening(True)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """For fxplace's own work, which must not count as something the step did."""
        return self._listening(False)

    def patch(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """Until the capture ends, the step calls `replacement(original, ...)`. Other threads see no change."""
        original = getattr(owner, name)

        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs) if self.is_listening else original(*args, **kwargs)

        if isinstance(owner, type):
            cell = class_cell(owner, name)
            self._tracker.undo.callback(cell.put, cell.get())
        else:
            self._tracker.undo.callback(setattr, owner, name, original)
        vars(patched)["__wrapped__"] = original
        setattr(owner, name, patched)

    def watch_class(self, kind: type) -> None:
        if kind in self._patched or (issubclass(kind, self.ALWAYS_WATCHED) and kind not in self.ALWAYS_WATCHED):
            return
        self._patched.add(kind)
        with contextlib.suppress(TypeError):  # Extension types cannot be patched, and hold no Python state.
            self.patch(kind, "__getattribute__", self._read)
            self.patch(kind, "__setattr__", self._write)
            self.patch(kind, "__delattr__", self._write)

    def _read(self, original: Any, owner: Any, name: str) -> Any:
        with self.paused():
            proxy = self.on_attribute(owner, name)
        return original(owner, name) if proxy is None else proxy

    def _write(self, original: Any, owner: Any, name: str, *value: Any) -> None:
        with self.paused():
            if self.on_attribute(owner, name) is not None:
                self._refuse(f"the step replaces `{name}` of a {type(owner).__name__}", _OUTSIDE)
        original(owner, name, *value)

    def is_module_lookup(self) -> bool:
        """Whether `__dict__` is being read by torch itself, on the way to a module's tables."""
        frame = next(frame for frame in step_frames() if not frame.f_globals["__name__"].startswith("fxplace"))
        return author_of_file(frame.f_code.co_filename) is Author.TORCH

    def on_construction(self, owner: object) -> None:
        if not isinstance(owner, nn.Module):
            self._refuse(f"the step creates a {type(owner).__name__}", "Create it once, outside the step.")

    def refuse_real_step(self) -> None:
        if self.is_listening:
            self._refuse("an optimizer is stepped in a way that fxplace cannot follow", "Write `optimizer.step()`.")

    def _profile(self, frame: types.FrameType, event: str, function: Any) -> None:
        if event == "call":
            code = frame.f_code
            if author_of_file(code.co_filename) in (Author.USER, Author.LIBRARY):
                with self.paused():
                    self.on_code(code, frame.f_globals)
            elif code in _FORBIDDEN_CODE and _caller(frame.f_back) is Author.USER:
                self._refuse(f"the step {_FORBIDDEN_CODE[code]}, which would happen only once", _OUTSIDE)
        elif event == "c_call":
            owner = getattr(function, "__self__", None)
            if isinstance(owner, random.Random) and _caller(frame) is not Author.TORCH:
                self._refuse("the step draws from Python's `random`, which would happen only once", _OUTSIDE)
            if author_of_file(frame.f_code.co_filename) is Author.USER:
                self._on_builtin(frame, function, owner)

    def _on_builtin(self, frame: types.FrameType, function: Any, owner: object) -> None:
        name = function.__name__
        if id(function) in _FORBIDDEN_BUILTINS or (name == "write" and isinstance(owner, io.IOBase)):
            self._refuse(f"the step calls `{name}`, which would happen only once", _OUTSIDE)
        if name in _MUTATING:
            self.mutations[id(owner)] = line_of(frame)
        if name in _SHRINKING:
            self.shrunk.add(id(owner))

    def shadow_conversion(self, watched: WatchedCell, is_call: bool) -> None:
        """Let `float(loss)` give a symbolic number, unless the module also uses the name as a type."""
        cell, deferring = watched.cell, _CONVERSIONS[watched.cell.name]
        if not is_call and cell.name != "len":
            self._unshadowed.add(cell.identity)
        if watched.committed is MISSING or watched.committed is deferring:
            watched.committed = MISSING if cell.identity in self._unshadowed else deferring
            cell.put(watched.committed)

    def uncached(self, cached: Any) -> Callable[..., Any]:
        """A proxy for a `functools.cache` function, which would otherwise keep fake tensors."""

        def call(*args: Any, **kwargs: Any) -> Any:
            draws = self.draws
            result = cached.__wrapped__(*args, **kwargs)
            if self.draws != draws:
                self._refuse(f"the cached function `{cached.__name__}` draws random numbers", _OUTSIDE)
            return result

        return call

    def guard_content(self, value: Any, name: str) -> None:
        """For arrays and sets, whose content is baked into the graph."""
        before = value.copy()
        self._tracker.guards.equal.append((name, lambda: _content(value), _content(before)))
        self._contents.append((value, before, name))
        self._tracker.undo.callback(_put_back, value, before)

    def refuse_late_effects(self, executed: Iterable[types.CodeType]) -> None:
        """Refuse the effects that show only once the step has run."""
        for value, before, name in self._contents:
            if _content(value) != _content(before):
                line = self.mutations.get(id(value)) or first_mention(executed, name)
                self._refuse(f"the step changes `{name}`, which would happen only once", _OUTSIDE, line)
        if not all(map(np.array_equal, np.random.get_state(), self._numpy_state)):
            line = first_mention(executed, "random")
            self._refuse("the step draws from `numpy.random`, which would happen only once", _OUTSIDE, line)

    def defer_prints(self, record: Callable[[tuple[Any, ...], dict[str, Any]], None]) -> None:
        def deferred(original: Any, *values: Any, **options: Any) -> None:
            frame = next(frame for frame in step_frames() if frame.f_globals["__name__"] != __name__)
            if author_of_file(frame.f_code.co_filename) is Author.USER:
                record(values, options)
            else:
                original(*values, **options)

        self.patch(builtins, "print", deferred)


def _caller(frame: types.FrameType | None) -> Author:
    """Who asked Python's own library for this. Imports do all sorts of things, once."""
    for each in step_frames(frame):
        author = author_of_file(each.f_code.co_filename)
        if author is not Author.PYTHON and each.f_globals.get("__name__") not in torch_compat.DYNAMO_WRAPPERS:
            return Author.TORCH if each.f_code.co_name == "<module>" else author
    return Author.TORCH


def _content(value: Any) -> Any:
    return (value.shape, value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else value


def _put_back(value: Any, before: Any) -> None:
    if _content(value) == _content(before):
        return
    if isinstance(value, set):
        value.clear()
        value.update(before)
    else:
        value[... if isinstance(value, np.ndarray) else slice(None)] = before
