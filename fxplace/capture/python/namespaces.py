"""Watches globals, closure variables, and the members of modules, classes and functions.

Reads of those cannot be intercepted, so any name in code that runs counts as one.
"""

import enum
import functools
import gc
import sys
import types
from collections.abc import Iterable
from typing import Any

from fxplace.capture.guards import NUMBERS, is_traceable
from fxplace.capture.python import cells
from fxplace.capture.python.authorship import Author, author_of_file, author_of_frame, author_of_module
from fxplace.capture.python.bytecode import instructions
from fxplace.capture.python.state_tracker import StateTracker
from fxplace.capture.stand_ins import builtin_calls

_METHODS = (types.FunctionType, staticmethod, classmethod, property, functools.cached_property)


class Namespaces:
    def __init__(self, tracker: StateTracker) -> None:
        self._tracker = tracker
        self._namespaces: dict[int, tuple[Any, bool]] = {}
        """By `id`, each with whether it is the user's."""
        self._names: dict[str, None] = {}
        self._functions: dict[int, list[tuple[types.FunctionType, types.CodeType]]] = {}
        """By the `id` of the code that they now run, each with its own code."""
        self._has_run: dict[tuple[int, int], types.CodeType] = {}
        self._inner_code: set[int] = set()
        """Of functions that the step may make itself."""

    def adopt(self, owner: Any) -> None:
        if isinstance(owner, types.FunctionType):
            self._adopt_function(owner)
        elif isinstance(owner, type):
            self._adopt_class(owner)
        elif (author := author_of_module(owner.__name__)) in (Author.USER, Author.LIBRARY):
            self._add(owner, is_users=author is Author.USER)

    def _adopt_function(self, function: types.FunctionType) -> None:
        tracker, code = self._tracker, function.__code__
        if author_of_file(code.co_filename) is not Author.USER:  # A decorator may wrap the user's code.
            held = (cells.closure_cell("", cell).get() for cell in function.__closure__ or ())
            tracker.found.extend((each, function.__name__) for each in held if callable(each))
            return
        if (redirected := builtin_calls.redirected_code(function)) is not code:
            tracker.undo.callback(setattr, function, "__code__", code)
            function.__code__ = redirected
        self._functions.setdefault(id(redirected), []).append((function, code))
        for attribute in ("__defaults__", "__kwdefaults__"):
            if getattr(function, attribute):
                tracker.watch(cells.attribute_cell(f"{function.__name__}.{attribute}", function, attribute))
        self._add(function, is_users=True)
        if (id(redirected), id(function.__globals__)) in self._has_run:
            self._watch_function(function, code)

    def _adopt_class(self, kind: type) -> None:
        self._tracker.found.extend((base, base.__name__) for base in kind.__bases__)
        if author_of_module(kind.__module__) is Author.USER and not issubclass(kind, enum.Enum):
            members = vars(kind)
            self._tracker.found.extend((each, kind.__name__) for each in members.values() if isinstance(each, _METHODS))
            self._tracker.guards.keys.append((f"the class {kind.__name__}", functools.partial(cells.names_in, members)))
            self._add(kind, is_users=True)

    def _add(self, owner: Any, is_users: bool) -> None:
        self._namespaces[id(owner)] = owner, is_users
        if is_users:
            self._tracker.watch_table(owner.__name__, vars(owner), functools.partial(_cell, owner), may_grow=True)
        self._watch_members(owner, is_users, self._names)

    def on_code(self, frame: types.FrameType) -> None:
        tracker, code, scope = self._tracker, frame.f_code, frame.f_globals
        if (key := (id(code), id(scope))) in self._has_run:
            return
        self._has_run[key] = code
        is_users = author_of_frame(frame) is Author.USER
        tracker.unread.note_code(code, is_users)
        tracker.writers.note_code(code, is_users)
        strings = [constant for constant in code.co_consts if isinstance(constant, str)]
        names = [use.argval for use in instructions(code) if use.opname.endswith(("_GLOBAL", "LOAD_NAME"))]
        for name in [*names, *(filter(scope.__contains__, strings) if "globals" in names else ())]:
            if (is_users and not name.startswith(builtin_calls.PREFIX)) or _is_setting(scope.get(name)):
                tracker.watch(cells.item_cell(name, scope, name))
        if not is_users:
            return
        tracker.executed.append(code)
        self._inner_code.update(id(each) for each in code.co_consts if isinstance(each, types.CodeType))
        if id(code) not in self._functions and id(code) not in self._inner_code:
            self._find_functions(code)
        for function, own_code in self._functions.get(id(code), ()):
            self._watch_function(function, own_code)
        new_names = [name for name in (*code.co_names, *strings) if name not in self._names]
        self._names |= dict.fromkeys(new_names)
        for owner, is_users in list(self._namespaces.values()):
            self._watch_members(owner, is_users, new_names)

    def on_names(self, owner: Any, names: Iterable[str] | None) -> None:
        """The step looks these up on `owner`, whether or not they exist. None stands for all."""
        kind = owner if isinstance(owner, type) else type(owner)
        for each in (owner, *kind.__mro__):
            if self._namespaces.get(id(each), (None, False))[1] and (each is owner or names is not None):
                if names is None:
                    self._tracker.guards.keys.append((each.__name__, functools.partial(cells.names_in, vars(each))))
                for name in cells.names_in(vars(each) if names is None else filter(str.__instancecheck__, names)):
                    self._tracker.watch(_cell(each, name))

    def _find_functions(self, code: types.CodeType) -> None:
        """It was reached in a way that cannot be followed, and a frame does not tell its function."""
        if not code.co_freevars and builtin_calls.NAMES.isdisjoint(code.co_names):
            return
        functions = [each for each in gc.get_referrers(code) if isinstance(each, types.FunctionType)]
        known = self._tracker.unread.history.functions
        if any(builtin_calls.redirected_code(each) is not code and each not in known for each in functions):
            known += functions
            self._tracker.unread.restart()
        self._tracker.found.extend((each, each.__name__) for each in functions)

    def _watch_function(self, function: types.FunctionType, code: types.CodeType) -> None:
        self._tracker.guards.fixed.append(
            (cells.attribute_cell(f"the code of {function.__name__}", function, "__code__"), code)
        )
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._tracker.watch(cells.closure_cell(name, cell))

    def _watch_members(self, owner: Any, is_users: bool, names: Iterable[str]) -> None:
        members = vars(owner)
        for name in [name for name in names if name in members] if members else ():
            is_itself = members[name] is sys.modules.get(owner.__name__)
            if not name.startswith("__") and not is_itself and (is_users or _is_setting(members[name])):
                self._tracker.watch(_cell(owner, name))


def _cell(owner: Any, name: str) -> cells.Cell:
    if isinstance(owner, type):
        return cells.class_cell(owner, name)
    return cells.item_cell(f"{owner.__name__}.{name}", vars(owner), name)


def _is_setting(value: object) -> bool:
    """Of a known library's globals, only these are guarded."""
    return type(value) in (*NUMBERS, bool) or is_traceable(value)
