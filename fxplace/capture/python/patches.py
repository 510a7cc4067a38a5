"""Replaces functions and methods for the capturing thread, until the capture ends."""

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from fxplace.capture.python.cells import class_cell


class Patches:
    def __init__(self, undo: contextlib.ExitStack) -> None:
        self.rules: list[Callable[[Any], Any]] = []
        """Each gives a stand-in for an object that the step is about to see, or None."""
        self.is_paused = True
        self._undo = undo
        self._thread = threading.get_ident()
        self._patched: dict[int, Any] = {}
        self._methods: dict[int, Any] = {}

    @property
    def is_listening(self) -> bool:
        """Whether the running code is the step's own doing."""
        return not self.is_paused and threading.get_ident() == self._thread

    @contextlib.contextmanager
    def listening(self, hook: Callable[..., None] | None) -> Iterator[None]:
        was_paused, profiler = self.is_paused, sys.getprofile()
        sys.setprofile(hook)
        self.is_paused = hook is None
        try:
            yield
        finally:
            self.is_paused = was_paused
            sys.setprofile(profiler if callable(profiler) else None)
            if not callable(profiler) and hasattr(profiler, "enable"):  # cProfile's hook is written in C.
                profiler.enable()  # type: ignore[attr-defined]

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """For fxplace's own work, which must not count as something the step did."""
        return self.listening(None)

    def redirected(self, original: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
        """For the step it calls `replacement(original, ...)`. Other threads see no change."""
        # A module that is first imported during the capture may keep the result for good, but must not keep the model.
        while_capturing = [(self, replacement)]
        self._undo.callback(while_capturing.clear)

        def patched(*args: Any, **kwargs: Any) -> Any:
            for patches, replace in while_capturing:
                if patches.is_listening:
                    return replace(original, *args, **kwargs)
            return original(*args, **kwargs)

        vars(patched)["__wrapped__"] = original
        return patched

    def patch(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        patched: Any = self.redirected(original, replacement)
        if isinstance(owner, type):
            cell = class_cell(owner, name)
            before = cell.get()
            cell.put(staticmethod(patched) if hasattr(original, "__self__") else patched)
            self._undo.callback(cell.put, before)
            self._methods[id(original)] = patched
        else:
            # Unlike a function, it does not become a method if some class keeps it.
            patched = self._patched[id(original)] = staticmethod(patched)
            self._undo.callback(setattr, owner, name, original)
            setattr(owner, name, patched)

    def is_patch(self, value: object) -> bool:
        return type(value) is types.FunctionType and any(value is each for each in self._methods.values())

    def stand_in(self, value: Any) -> Any:
        """What the step sees in place of an object, such as a patched function that was imported by name."""
        found = (each for rule in (self._patched_form, *self.rules) if (each := rule(value)) is not None)
        return next(found, value)

    def _patched_form(self, value: object) -> Any:
        if isinstance(value, types.MethodType) and id(value.__func__) in self._methods:
            return types.MethodType(self._methods[id(value.__func__)], value.__self__)
        return self._patched.get(id(value))
