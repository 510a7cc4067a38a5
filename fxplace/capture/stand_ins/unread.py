"""Leaves out of the guards what the step never reads, such as the raw text in a batch.

Reads of a dict cannot be watched. So a value that looks unread is replaced by a tripwire, and if the step does anything
with that but pass it on or ask its class, the trace starts again with the value itself.
"""

import collections
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn

import numpy as np

from fxplace.capture.python.bytecode import instructions
from fxplace.capture.stand_ins.builtin_calls import PREFIX
from fxplace.core import containers

_SCALARS = (str, bytes, int, float)
_COLLECTIONS = (list, tuple, dict, collections.deque, set, np.ndarray)
_FEW = 8
_MOST_RESTARTS = 3
APPENDS = ("append", "appendleft", "extend")
_OVER_ITEMS, _OVER_FIELDS = {"items", "values", "keys"}, {"vars", "__dict__", "fields", "dir"}
_OWN_METHODS = {"__new__", "__init__", "__getattribute__", "__class__", "__init_subclass__", "__subclasshook__"}


class TraceRestarted(BaseException):
    """The step has read a value that was hidden from it."""


@dataclass
class ReadHistory:
    """What the captures of one step have learnt about the keys of its dicts and the fields of its records."""

    read: set[str] = field(default_factory=set)
    changing: set[str] = field(default_factory=set)
    """Those under which something has changed between calls."""
    restarts: int = 0
    hides_nothing: bool = False
    only_appended: dict[int, Any] = field(default_factory=dict)
    """By `id`, lists that the step is taken to do nothing with but add to."""
    read_lists: dict[int, Any] = field(default_factory=dict)
    functions: list[Any] = field(default_factory=list)
    """Those that the step reaches in a way that cannot be followed."""


class Recording(functools.partial):  # type: ignore[type-arg]
    """A stand-in for a method, whose calls become effects."""


class Tripwire:
    """Its class has the special methods of the value's class, and each one trips it."""

    def __init__(self, value: Any, index: int, trip: Callable[[], None], methods: dict[str, Any]) -> None:
        object.__setattr__(self, "state", (value, index, trip, methods))

    def __getattribute__(self, name: str) -> Any:
        value, _, trip, methods = object.__getattribute__(self, "state")
        if name in methods and hasattr(value, name):
            return methods[name]
        if name != "__class__" and hasattr(value, name):
            trip()
        return getattr(value, name)


def index_of(value: object) -> int | None:
    """For a tripwire, the position of its value in `Bindings.unread`."""
    return object.__getattribute__(value, "state")[1] if issubclass(type(value), Tripwire) else None


@functools.cache
def _tripwire_class(kind: type) -> type[Tripwire]:
    def tripping(name: str) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: getattr(self, name)(*args, **kwargs)

    names = {name for name in dir(kind) if name.startswith("__") and callable(getattr(kind, name))} - _OWN_METHODS
    methods = {name: tripping(name) for name in names - {"__class_getitem__"}}
    if "__add__" in names and "__radd__" not in names:  # `other + value` asks a builtin `other`, which checks types.
        methods["__radd__"] = lambda self, other: other + self[:]
    return type(kind.__name__, (Tripwire,), methods)


class UnreadValues:
    """Decides what one trace hides."""

    def __init__(self, history: ReadHistory) -> None:
        self.hidden: set[Any] = set()
        """The keys."""
        self._sees_through = False
        self.must_restart = False
        self.history = history
        self._named_by_user: set[str] = set()
        self._named: set[str] = set()
        self._count = itertools.count()
        self._thread = threading.get_ident()

    def may_hide(self, key: object, value: object, *, is_argument: bool) -> bool:
        name, history, kind = name_of(key), self.history, type(value)
        if self.is_only_appended(value):
            return True
        if name is None or kind not in (*_SCALARS, *_COLLECTIONS) or history.hides_nothing:
            return False
        if name in history.read or self._is_within_reach(key):
            return False
        if name in history.changing:
            return True
        if name in self._named or not _looks_plain(value):
            return False
        # A setting is likely to be read by code that has not run yet, and a restart costs more than its guard.
        is_setting = kind in _SCALARS or (kind is tuple and len(value) <= _FEW)  # type: ignore[arg-type]
        is_long = kind not in _SCALARS and getattr(value, "ndim", 1) and len(value) > _FEW  # type: ignore[arg-type]
        return bool(is_long) or (history.restarts < _MOST_RESTARTS and (is_argument or not is_setting))

    def is_named(self, key: object) -> bool:
        return name_of(key) is None or name_of(key) in self._named_by_user or name_of(key) in self._named

    def is_only_appended(self, value: object) -> bool:
        return id(value) in self.history.only_appended

    def try_as_only_appended(self, sequence: object) -> None:
        """Start again with a tripwire in its place, unless that has been tried."""
        history = self.history
        is_tried = id(sequence) in history.only_appended or id(sequence) in history.read_lists
        if not is_tried and type(sequence) in (list, collections.deque):
            history.only_appended[id(sequence)] = sequence
            self.restart()

    def hide(self, key: object, value: Any, keep: Callable[..., None]) -> Tripwire:
        """`keep(index, method, *args)` records a call that adds to a list."""
        kind: type = type(value)
        index = next(self._count)
        if not self.is_only_appended(value):
            self.hidden.add(key)
            return _tripwire_class(kind)(value, index, functools.partial(self._trip, name_of(key) or ""), {})

        def add(method: str, *args: Any) -> None:
            if threading.get_ident() == self._thread:
                keep(index, method, *(map(list, args) if method == "extend" else args))
            else:
                getattr(value, method)(*args)

        def add_in_place(items: Any) -> Tripwire:
            add("extend", items)
            return tripwire

        methods = {method: Recording(add, method) for method in APPENDS} | {"__iadd__": add_in_place}
        tripwire = _tripwire_class(kind)(value, index, functools.partial(self._trip_list, value), methods)
        return tripwire

    def note_arguments_read_by(self, code: CodeType | None, names: list[str]) -> None:
        """`code` is the step's own, if it is a plain function."""
        loaded = repr([use.argval for use in instructions(code) if "FAST" in use.opname]) if code else ""
        self._named_by_user.update(
            name for name in names if not code or repr(name) in loaded or name in code.co_cellvars
        )
        if code:
            self._named_by_user.update(_names_in(code))

    def note_code(self, code: CodeType, is_users: bool) -> None:
        """Code is about to run."""
        names = set(_names_in(code))
        (self._named_by_user if is_users else self._named).update(names)
        if is_users:
            self._sees_through = self._sees_through or _looks_past_tripwires(code)
            if read := {name_of(key) or "" for key in self.hidden if self._is_within_reach(key)}:
                self._restart_with(read)

    def _is_within_reach(self, key: object) -> bool:
        """Whether the user's code names it, or may come upon it in a loop and tell a tripwire from it."""
        loops = _OVER_FIELDS if isinstance(key, containers.Attribute) else _OVER_ITEMS
        return name_of(key) in self._named_by_user or (self._sees_through and not loops.isdisjoint(self._named_by_user))

    def _trip(self, name: str) -> None:
        if threading.get_ident() == self._thread:  # Another thread just gets the value.
            self._restart_with({name})

    def _trip_list(self, sequence: object) -> None:
        if threading.get_ident() == self._thread:
            self.history.read_lists[id(sequence)] = self.history.only_appended.pop(id(sequence), sequence)
            self.restart()

    def _restart_with(self, read: set[str]) -> NoReturn:
        self.history.read |= read
        self.history.restarts += 1
        self.restart()

    def restart(self) -> NoReturn:
        self.must_restart = True  # The step's own `except` must not be able to swallow it.
        raise TraceRestarted


def name_of(key: object) -> str | None:
    return key.name if isinstance(key, containers.Attribute) else key if isinstance(key, str) else None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in (constants := list(code.co_consts)):
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, tuple | frozenset):
            constants += constant


def _looks_plain(value: Any, depth: int = 3) -> bool:
    """Whether its first few members are just data. A tensor or a module among them is likely to be used."""
    if type(value) not in _COLLECTIONS or type(value) is np.ndarray or not depth:
        return not (callable(value) or hasattr(value, "requires_grad"))
    members = value.values() if type(value) is dict else value
    return all(_looks_plain(each, depth - 1) for each in itertools.islice(members, _FEW))


def _looks_past_tripwires(code: CodeType) -> bool:
    """Whether it may tell one from its value: by `id`, `is` or `match`."""
    return any(
        (use.opname == "LOAD_GLOBAL" and use.argval.removeprefix(PREFIX) == "id")
        or (use.opname == "IS_OP" and before.opname != "LOAD_CONST")
        or use.opname.startswith("MATCH_")
        for before, use in itertools.pairwise(instructions(code))
    )
