"""Finds the state that a step depends on, by watching it run.

An attribute is guarded when the step first reads or writes it, a global or closure variable when code that names
it first runs. So state that the step never touches, such as a trainer's history, can change freely.
"""

import array
import enum
import functools
import inspect
import io
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fxplace.capture.guards import is_label
from fxplace.capture.python import cells
from fxplace.capture.python.authorship import Author, asker, author_of_module
from fxplace.capture.python.namespaces import Namespaces
from fxplace.capture.python.patches import Patches
from fxplace.capture.python.state_tracker import StateTracker, Tracked
from fxplace.capture.stand_ins.optimizer_proxies import OptimizerProxies
from fxplace.core import containers, torch_compat

_ALWAYS_WATCHED = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler)
_MODULE_OWN = {*torch_compat.MODULE_TABLES, *torch_compat.MODULE_HOOKS, torch_compat.MODULE_CALL}
_HEAP_TYPE = 1 << 9
_MACHINERY = (
    *("abc", "builtins", "decimal", "fractions", "inspect", "logging", "os", "pathlib", "random", "re", "threading"),
    *(
        "_thread",
        "typing",
        "uuid",
        "functools",
        "numpy",
        "sympy",
        "fxplace",
        "torch.amp",
        "torch.autograd",
        "torch.backends",
    ),
    *(
        "torch.cuda",
        "torch.distributed",
        "torch.fx",
        "torch.jit",
        "torch.library",
        "torch.nn.attention",
        "torch.profiler",
    ),
)
"""Objects of these modules are immutable, or their state is no input of a step, or is followed elsewhere."""


class Discovery:
    def __init__(self, tracker: StateTracker, patches: Patches, proxies: OptimizerProxies) -> None:
        self.modules: dict[nn.Module, str] = {}
        self._tracker = tracker
        self._refuse = tracker.recorder.refuse
        self._patches = patches
        self._proxies = proxies
        self._namespaces = Namespaces(tracker)
        self._adopted: dict[int, Any] = {}
        self._patched: set[type] = set()
        for kind in _ALWAYS_WATCHED:
            self._watch_class(kind)

    def adopt_found(self) -> None:
        """Start to watch each object that the tracker has come upon, and so on for what those hold."""
        while self._tracker.found:
            value, name = self._tracker.found.popleft()
            if id(value) not in self._adopted:
                self._adopted[id(value)] = value
                self._adopt(value, name)

    def on_code(self, frame: types.FrameType) -> None:
        """Some code that is neither torch's nor Python's own is about to run."""
        self.adopt_found()
        self._namespaces.on_code(frame)
        self.adopt_found()

    def asking_by_name(self, original: Callable[..., Any], owner: Any, /, *args: Any) -> Any:
        """For `getattr`, `hasattr` and `vars`, whose names need not be in the code."""
        with self._patches.paused():
            self._namespaces.on_names(owner, args[:1] or None)
            self.adopt_found()
        return original(owner, *args)

    def importing(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What a module does on its first import is no part of the step. What the step then reads from it is."""
        is_users = asker() is Author.USER
        with self._patches.paused(), torch_compat.outside_trace():
            module = original(*args, **kwargs)
            shown = self._tracker.show(module, module.__name__) if is_users else module
            self.adopt_found()
        return shown

    def _adopt(self, value: Any, name: str) -> None:
        tracker, found = self._tracker, self._tracker.found
        if isinstance(value, types.FunctionType | type | types.ModuleType):
            self._namespaces.adopt(value)
        elif isinstance(value, types.MethodType):
            found.extend([(value.__self__, name), (value.__func__, name)])
        elif isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            if containers.is_container(owner := value.__self__) and self._patches.stand_in(value) is value:
                tracker.watch_value(name, lambda: owner)
            elif isinstance(owner, set | np.ndarray):
                found.append((owner, name))
        elif isinstance(value, staticmethod | classmethod | property | functools.cached_property):
            found.extend((getattr(value, part, None), name) for part in ("__func__", "fget", "fset", "func"))
        elif isinstance(value, torch.Tensor):
            self._watch_tensor_attributes(value, name)
        elif isinstance(value, weakref.ref):
            if not isinstance(value(), torch.Tensor):  # The step would get the real one, and be refused on using it.
                tracker.watch_value(name, value)
        elif isinstance(value, np.ndarray | set | bytearray | array.array):
            tracker.watch_content(value, name)
        elif isinstance(value, types.MappingProxyType | type({}.keys()) | type({}.values()) | type({}.items())):
            tracker.watch_value(name, lambda: tuple(value.items() if hasattr(value, "items") else value))
        elif isinstance(value, torch.Generator):
            way_out = "Draw outside the step and pass the result in, or use torch's default generator."
            self._refuse(f"the step uses the random generator `{name}`", way_out)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase) and not hasattr(value, "write"):
            way_out = "Take the next item outside the step, and pass it as an argument."
            self._refuse(f"the step uses the iterator `{name}`", way_out)
        elif isinstance(value, weakref.WeakKeyDictionary | weakref.WeakSet | torch_compat.WeakIdKeyDictionary) and any(
            isinstance(key, torch.Tensor) for key in value
        ):
            self._refuse(f"`{name}` refers weakly to tensors, which fxplace cannot follow", "Use a plain dict or set.")
        elif _is_trackable(value):
            self._track(value, name)
        elif callable(value) and hasattr(value, "__wrapped__"):
            found.append((value.__wrapped__, name))

    def _watch_tensor_attributes(self, real: torch.Tensor, name: str) -> None:
        recorder, slot = self._tracker.recorder, self._tracker.inventory.index[id(real)]
        fake_input = recorder.fakes.all[slot]
        self._tracker.guards.attribute_tables[slot] = vars(real)
        for key in [key for key, value in fake_input.attributes.items() if not is_label(value)]:
            shown = self._tracker.watch_value(f"{name}.{key}", functools.partial(vars(real).get, key))
            vars(fake_input.fake)[key] = fake_input.attributes[key] = shown

    def _track(self, owner: Any, name: str) -> Tracked:
        tracked = self._tracker.tracked[id(owner)] = Tracked(owner, name, set(getattr(owner, "__dict__", ())))
        can_see_reads = self._watch_class(type(owner))
        self._tracker.found.append((type(owner), name))
        if isinstance(owner, nn.Module):
            self._track_module(owner, name)
        elif not isinstance(owner, _ALWAYS_WATCHED):
            lookup = containers.own_lookup(type(owner))
            tracked.has_own_lookup = lookup is not None
            is_opaque = not can_see_reads or (lookup and author_of_module(lookup.__module__) is Author.USER)
            if type(owner).__module__ == "contextlib":  # As a decorator, it makes a new generator for each call.
                tracked.touched.add("gen")
            if is_opaque and hasattr(owner, "__dict__"):
                self._touch_all(tracked)
        return tracked

    def _track_module(self, module: nn.Module, name: str) -> None:
        self.modules[module] = name
        self._tracker.guards.modules.append((name, vars(module)))
        for table_name in (*torch_compat.MODULE_TABLES, *torch_compat.MODULE_HOOKS):
            table = vars(module)[table_name]
            if not isinstance(table, dict):
                self._refuse(f"`{name}` is a TorchScript module", "Use the module as it was before `torch.jit`.")
            cell_for = cells.cells_in(name, table)
            self._tracker.watch_table(f"{name}.{table_name}", table, cell_for, may_grow=table_name == "_buffers")
            for key in list(table):
                self._tracker.watch(cell_for(key))

    def _watch_class(self, kind: type) -> bool:
        """False for a class of Python's or of an extension that cannot be patched."""
        if issubclass(kind, threading.local) or kind.__module__ == "contextlib":  # The patches use contextlib too.
            return False
        if kind not in self._patched and (kind in _ALWAYS_WATCHED or not issubclass(kind, _ALWAYS_WATCHED)):
            try:
                self._patches.patch(kind, "__getattribute__", self._read)
            except TypeError:
                return False
            self._patches.patch(kind, "__setattr__", self._write)
            self._patches.patch(kind, "__delattr__", self._write)
            self._patched.add(kind)
        return True

    def _read(self, original: Any, owner: Any, name: str) -> Any:
        proxy = self._on_attribute(owner, name)
        return original(owner, name) if proxy is None else proxy

    def _write(self, original: Any, owner: Any, name: str, *value: Any) -> None:
        if self._on_attribute(owner, name) is not None:
            self._refuse(f"the step replaces `{name}` of a {type(owner).__name__}", "Do that outside the step.")
        self._tracker.writers.stored.add(name)
        original(owner, name, *value)

    def _on_attribute(self, owner: Any, attribute: str) -> Any:
        """The step is about to read or write `owner.attribute`. Returns a proxy for it, or None."""
        with self._patches.paused():
            tracked = self._tracker.tracked.get(id(owner)) or self._track_if_old(owner)
            proxy = tracked and self._proxies.lookup(owner, attribute)
            if tracked and proxy is None and attribute not in tracked.touched:
                self._touch(tracked, attribute)
                if tracked.has_own_lookup:
                    self._touch_aliases(tracked, attribute)
            self.adopt_found()
        return proxy

    def _track_if_old(self, owner: Any) -> Tracked | None:
        """A module or an optimizer is watched however the step has reached it, unless the step is making it."""
        if id(owner) in self._adopted or not isinstance(owner, _ALWAYS_WATCHED):
            return None
        self._adopted[id(owner)] = owner
        if vars(owner):
            return self._track(owner, type(owner).__name__)
        if not isinstance(owner, nn.Module):
            self._refuse(f"the step creates a {type(owner).__name__}", "Create it once, outside the step.")
        return None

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
            # torch reads it on the way to a module's tables.
            if not isinstance(owner, _ALWAYS_WATCHED) or asker() is not Author.TORCH:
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
        if definer and author_of_module(definer.__module__) is Author.USER:
            self._tracker.watch(cells.class_cell(definer, attribute))

    def _touch_all(self, tracked: Tracked) -> None:
        attributes = vars(tracked.owner)
        tracked.touched.add("__dict__")
        self._tracker.watch_table(tracked.name, attributes, cells.cells_in(tracked.name, attributes), may_grow=True)
        self._tracker.guards.keys.append(
            (f"the attributes of {tracked.name}", functools.partial(cells.names_in, attributes))
        )
        for attribute in list(attributes):
            if attribute not in tracked.touched and self._proxies.lookup(tracked.owner, attribute) is None:
                self._touch(tracked, attribute)


def _is_trackable(value: object) -> bool:
    kind = type(value)
    if isinstance(value, (*_ALWAYS_WATCHED, threading.Event, threading.local)):
        return True
    if isinstance(value, enum.Enum) or not kind.__flags__ & _HEAP_TYPE or value is cells.MISSING:
        return False
    module = f"{kind.__module__}."
    return not module.startswith((*(f"{each}." for each in _MACHINERY), "torch._", "torch.utils._"))
