"""Finds the state that a step depends on, by watching it run.

An attribute is guarded when the step first reads or writes it, a global or closure variable when code that names
it first runs. So state that the step never touches, such as a trainer's history, can change freely.
"""

import argparse
import dis
import enum
import functools
import inspect
import random
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from fxplace.capture.guards import NUMBERS, is_traceable
from fxplace.capture.python import cells, scalars
from fxplace.capture.python.authorship import Author, author_of_file, author_of_module
from fxplace.capture.python.patches import Patches
from fxplace.capture.python.state_tracker import StateTracker
from fxplace.core import containers, torch_compat

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_MODULE_OWN = {*torch_compat.MODULE_TABLES, *torch_compat.MODULE_HOOKS, torch_compat.MODULE_CALL}
_HEAP_TYPE = 1 << 9


@dataclass
class Tracked:
    owner: Any
    name: str
    keys: set[str]
    """The attributes that it had when it was found."""
    touched: set[str] = field(default_factory=set)
    has_own_lookup: bool = False


@dataclass
class _Namespace:
    owner: Any
    is_users: bool


class Discovery:
    def __init__(self, tracker: StateTracker, patches: Patches, step_package: str) -> None:
        self.modules: dict[nn.Module, str] = {}
        self.tracked: dict[int, Tracked] = {}
        self.executed: list[types.CodeType] = []
        """The user's code that has run."""
        self.proxy: Callable[[Any, str], Any] = lambda owner, name: None
        """What the step gets in place of an attribute of an optimizer, scheduler or scaler, or None."""
        self._tracker = tracker
        self._patches = patches
        self._step_package = step_package
        self._adopted: dict[int, Any] = {}
        self._functions: dict[types.CodeType, list[types.FunctionType]] = {}
        self._has_run: set[tuple[types.CodeType, int]] = set()
        self._namespaces: list[_Namespace] = []
        self._names: dict[str, None] = {}
        tracker.on_object = self.adopt

    def adopt(self, value: Any, name: str) -> Any:
        """Start to watch an object. Returns what the step should see in its place."""
        if id(value) in scalars.PROXIES:
            return scalars.PROXIES[id(value)]
        if isinstance(value, types.MethodType):
            self.adopt(value.__self__, name)
            self.adopt(value.__func__, name)
            return self.proxy(value.__self__, value.__name__) or value
        if isinstance(value, functools.partial):
            parts = self._tracker.watch_value(name, lambda: (value.func, value.args, value.keywords))
            return value if parts[1] is value.args else functools.partial(parts[0], *parts[1], **parts[2])
        if id(value) not in self._adopted:
            self._adopted[id(value)] = value
            self._adopt_new(value, name)
        if hasattr(type(value), "cache_info") and self._is_users(value.__module__):
            return self._patches.uncached(value)
        return value

    def _adopt_new(self, value: Any, name: str) -> None:
        if isinstance(value, types.FunctionType):
            self._adopt_function(value)
        elif isinstance(value, staticmethod | classmethod | property):
            self.adopt(value.fget if isinstance(value, property) else value.__func__, name)
        elif isinstance(value, type):
            self._adopt_class(value)
        elif isinstance(value, types.ModuleType):
            if author_of_module(value.__name__) in (Author.USER, Author.LIBRARY):
                self._add_namespace(_Namespace(value, self._is_users(value.__name__)))
        elif isinstance(value, np.ndarray | set | bytearray):
            self._patches.guard_content(value, name)
        elif isinstance(value, _GENERATORS):
            self._tracker.recorder.refuse(f"the step uses the random generator `{name}`", _DRAW_OUTSIDE)
        elif isinstance(value, Iterator) and not hasattr(value, "write"):
            way_out = "Take the next item outside the step, and pass it as an argument."
            self._tracker.recorder.refuse(f"the step uses the iterator `{name}`", way_out)
        elif self._is_trackable(value):
            self._track(value, name)
        elif hasattr(type(value), "__call__") and hasattr(value, "__wrapped__"):  # noqa: B004
            self.adopt(value.__wrapped__, name)

    def _is_users(self, module: str | None) -> bool:
        return author_of_module(module) is Author.USER or (module or "").partition(".")[0] == self._step_package

    def _is_trackable(self, value: object) -> bool:
        kind = type(value)
        if isinstance(value, (*Patches.ALWAYS_WATCHED, argparse.Namespace)):
            return True
        if isinstance(value, enum.Enum | torch.Tensor) or not kind.__flags__ & _HEAP_TYPE or value is cells.MISSING:
            return False
        return author_of_module(kind.__module__) in (Author.USER, Author.LIBRARY)

    def _adopt_function(self, function: types.FunctionType) -> None:
        if not self._is_users(function.__module__) or author_of_file(function.__code__.co_filename) is Author.TORCH:
            # A library's decorator may wrap the user's code.
            for cell in function.__closure__ or ():
                if callable(wrapped := cells.closure_cell("", cell).get()):
                    self.adopt(wrapped, function.__name__)
            return
        self._functions.setdefault(function.__code__, []).append(function)
        for attribute in ("__defaults__", "__kwdefaults__"):
            if getattr(function, attribute):
                self._tracker.watch(cells.attribute_cell(f"{function.__name__}.{attribute}", function, attribute))
        if vars(function):
            self._add_namespace(_Namespace(function, is_users=True))
        if function.__code__ in self.executed:
            self._watch_closure(function)

    def _adopt_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base is not kind:
                self.adopt(base, base.__name__)
            elif self._is_users(kind.__module__) and not issubclass(kind, enum.Enum):
                for member in list(vars(kind).values()):
                    if isinstance(member, types.FunctionType | staticmethod | classmethod | property):
                        self.adopt(member, kind.__name__)
                self._add_namespace(_Namespace(kind, is_users=True))

    def _track(self, owner: Any, name: str) -> Tracked:
        attributes = getattr(owner, "__dict__", {})
        tracked = self.tracked[id(owner)] = Tracked(owner, name, set(attributes))
        self._patches.watch_class(type(owner))
        self.adopt(type(owner), name)
        if isinstance(owner, nn.Module):
            self._track_module(owner, name)
        elif not isinstance(owner, Patches.ALWAYS_WATCHED) and (lookup := containers.own_lookup(type(owner))):
            if self._is_users(lookup.__module__):
                self._touch_all(tracked)
            tracked.has_own_lookup = True
        return tracked

    def _track_module(self, module: nn.Module, name: str) -> None:
        self.modules[module] = name
        self._tracker.guards.modules.append((name, vars(module)))
        for table_name in (*torch_compat.MODULE_TABLES, *torch_compat.MODULE_HOOKS):
            table = vars(module)[table_name]
            self._tracker.watch_table(f"{name}.{table_name}", table, may_change=table_name == "_buffers")
            for key in list(table):
                self._tracker.watch(cells.item_cell(f"{name}.{key}", table, key))

    def on_attribute(self, owner: Any, attribute: str) -> Any:
        """The step is about to read or write `owner.attribute`. Returns a proxy for it, or None."""
        tracked = self.tracked.get(id(owner))
        if tracked is None:
            if id(owner) in self._adopted or not isinstance(owner, Patches.ALWAYS_WATCHED):
                return None
            self._adopted[id(owner)] = owner
            if not vars(owner):  # Still being constructed, so it belongs to this call.
                return self._patches.on_construction(owner)
            tracked = self._track(owner, type(owner).__name__)
        proxy = self.proxy(owner, attribute)
        if proxy is None and attribute not in tracked.touched:
            self._touch(tracked, attribute)
            if tracked.has_own_lookup:
                self._touch_aliases(tracked, attribute)
        return proxy

    def _touch_aliases(self, tracked: Tracked, attribute: str) -> None:
        """Its class may serve `attribute` from under another name, as a Hugging Face config does."""
        owner, attributes = tracked.owner, getattr(tracked.owner, "__dict__", {})
        expected = attributes.get(attribute, inspect.getattr_static(owner, attribute, cells.MISSING))
        if hasattr(type(expected), "__get__") or (value := getattr(owner, attribute, cells.MISSING)) is expected:
            return
        aliases = [name for name, each in attributes.items() if each is value]
        for alias in aliases:
            self._touch(tracked, alias)
        if not aliases:
            self._touch_all(tracked)

    def _touch(self, tracked: Tracked, attribute: str) -> None:
        owner, name = tracked.owner, f"{tracked.name}.{attribute}"
        if attribute == "__dict__":
            if not self._patches.is_module_lookup():
                self._touch_all(tracked)
            return
        tracked.touched.add(attribute)
        if attribute.startswith("__") or (isinstance(owner, nn.Module) and attribute in _MODULE_OWN):
            return
        definer = next((base for base in type(owner).__mro__ if attribute in vars(base)), None)
        if definer and isinstance(vars(definer)[attribute], types.MemberDescriptorType):
            self._tracker.watch(cells.attribute_cell(name, owner, attribute))
            return
        if hasattr(owner, "__dict__"):
            is_new = attribute not in tracked.keys and attribute in vars(owner)
            self._tracker.watch(cells.item_cell(name, vars(owner), attribute), is_new=is_new)
        if definer and self._is_users(definer.__module__):
            self._tracker.watch(cells.class_cell(definer, attribute))

    def _touch_all(self, tracked: Tracked) -> None:
        attributes = vars(tracked.owner)
        tracked.touched.add("__dict__")
        self._tracker.watch_table(tracked.name, attributes, may_change=True)
        for attribute in list(attributes):
            if attribute not in tracked.touched and self.proxy(tracked.owner, attribute) is None:
                self._touch(tracked, attribute)

    def on_code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        """Some code that is neither torch's nor Python's own is about to run."""
        if (code, id(scope)) in self._has_run or code.co_name == "<module>":
            return
        self._has_run.add((code, id(scope)))
        is_users = author_of_file(code.co_filename) is Author.USER or self._is_users(scope.get("__name__"))
        self._tracker.unread.note_code(code, is_users)
        uses = [use for use in dis.get_instructions(code) if use.opname.endswith("_GLOBAL")]
        for use in uses:
            if is_users:
                self._watch_global(use, scope)
            elif _is_setting(scope.get(use.argval)):
                self._tracker.watch(cells.item_cell(use.argval, scope, use.argval))
        if not is_users:
            return
        self.executed.append(code)
        for function in list(self._functions.get(code, ())):
            self._watch_closure(function)
        strings = [constant for constant in code.co_consts if isinstance(constant, str)]
        new_names = [name for name in (*code.co_names, *strings) if name not in self._names]
        self._names |= dict.fromkeys(new_names)
        for namespace in list(self._namespaces):
            self._watch_names(namespace, new_names)

    def _watch_global(self, use: dis.Instruction, scope: dict[str, Any]) -> None:
        cell = cells.item_cell(use.argval, scope, use.argval)
        self._tracker.watch(cell)
        if use.argval in ("float", "int", "len"):
            self._patches.shadow_conversion(self._tracker.cells[cell.identity], is_call=bool((use.arg or 0) & 1))

    def _watch_closure(self, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._tracker.watch(cells.closure_cell(name, cell))

    def _add_namespace(self, namespace: _Namespace) -> None:
        self._namespaces.append(namespace)
        self._watch_names(namespace, list(self._names))

    def _watch_names(self, namespace: _Namespace, names: list[str]) -> None:
        """Reads of a class or a Python module cannot be intercepted, so any name in the code counts as one."""
        owner = namespace.owner
        members = vars(owner)
        for name in names:
            if name in members and not name.startswith("__") and (namespace.is_users or _is_setting(members[name])):
                if isinstance(owner, type):
                    self._tracker.watch(cells.class_cell(owner, name))
                elif members[name] is not sys.modules.get(owner.__name__):
                    self._tracker.watch(cells.item_cell(f"{owner.__name__}.{name}", members, name))


_DRAW_OUTSIDE = "Draw outside the step and pass the result in, or use torch's default generator."


def _is_setting(value: object) -> bool:
    """Of a library's globals, only these are guarded."""
    return type(value) in (*NUMBERS, bool) or is_traceable(value)
