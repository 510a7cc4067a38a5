"""Where in the user's program an op comes from, and what the user calls its modules and tensors.

The stack is looked at only when a call leaves the paths that the step has taken before.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import os
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxplace.core import containers, torch_compat
from fxplace.core.wrappers import parts_of

_NOT_THE_STEPS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}", "<frozen")
_DEPTH, _BREADTH = 3, 256
"""Of the search for modules and tensors in a variable."""


class Site(NamedTuple):
    modules: tuple[nn.Module, ...] = ()
    """Those that are running, the innermost first."""
    source: str = ""
    """The innermost line outside torch."""
    line: str = ""
    """The user's own line, for errors."""


class Variable(NamedTuple):
    name: str
    owner: nn.Module | None = None
    """The module of which it is a parameter or a buffer."""
    key: str = ""


def call_step(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Marks the bottom of the stack: frames below this one are the caller's."""
    return function(*args, **kwargs)


def call_in_backward(function: Callable[..., Any], /, *args: Any) -> Any:
    """The modules below this frame have called `backward()`, and do not enclose what it runs."""
    return function(*args)


@functools.cache
def is_steps_code(path: str) -> bool:
    is_python = path.startswith(sysconfig.get_path("stdlib") + os.sep) and not _is_installed(path)
    return not (is_python or path.startswith(_NOT_THE_STEPS))


def _is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path or path == "<string>"


def _frames() -> list[types.FrameType]:
    """Innermost first. Empty once the step has returned."""
    frame: types.FrameType | None
    frames, frame = [], sys._getframe(1)  # This frame would form a cycle with its own list.
    while frame is not None and frame.f_code is not call_step.__code__:
        frames.append(frame)
        frame = frame.f_back
    return frames if frame else []


def is_called_by_torch() -> bool:
    own = str(Path(__file__).parents[2])
    caller = next((each for each in _frames() if not each.f_code.co_filename.startswith(own)), None)
    return caller is not None and not is_steps_code(caller.f_code.co_filename)


def is_under_compile(function: str) -> bool:
    """Whether eager would have run the innermost function of that name through `torch.compile`."""
    callers = itertools.dropwhile(lambda each: each.f_code.co_name != function, _frames())
    return any(each.f_code.co_name == torch_compat.COMPILED_CALL for each in callers)


def _locals_of(frame: types.FrameType) -> dict[str, Any]:
    """Before Python 3.13 a frame keeps the copy that it hands out, which would keep dropped values alive."""
    found = dict(table := frame.f_locals)
    if type(table) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_trace is None:
        table.clear()
    return found


def present_site() -> Site:
    modules: list[nn.Module] = []
    lines, is_in_backward = [], False
    for frame in _frames():
        code = frame.f_code
        is_in_backward = is_in_backward or code is call_in_backward.__code__
        if is_steps_code(code.co_filename):
            lines.append(f"{code.co_filename}:{frame.f_lineno}")
        if not is_in_backward and code.co_argcount and code.co_varnames[0] == "self":
            owner: Any = _locals_of(frame).get("self")
            if issubclass(type(owner), nn.Module) and not (modules and modules[-1] is owner):
                modules.append(owner)
    if not lines:
        return Site(tuple(modules))
    own = next((each for each in lines if not _is_installed(each.rpartition(":")[0])), lines[0])
    return Site(tuple(modules), lines[0], own if own == lines[0] else f"{own} (in {lines[0]})")


class KnownModules:
    def __init__(self) -> None:
        self._roots: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        """By `id`, since the hash of a metric changes with its state."""
        self.start_call({})

    @property
    def modules(self) -> dict[nn.Module, str]:
        """Each outermost module that has been met, with the variable that led to it."""
        self._roots = {key: each for key, each in self._roots.items() if each[0]() is not None}
        return {module: name for reference, name in self._roots.values() if (module := reference()) is not None}

    def start_call(self, variables: Mapping[str, Any]) -> None:
        """`variables` are those that no frame shows, such as the step itself."""
        self._given = variables
        self._inner: set[int] = set()
        self._tensors: dict[int, tuple[Tensor, Variable]] = {}
        self._searched_at: object = None

    def note(self, site: Site) -> None:
        for module in reversed(site.modules):
            if id(module) not in self._inner:
                self._search()
                self._add_module(module, type(module).__name__)

    def variable_of(self, tensor: Tensor) -> Variable | None:
        if id(tensor) not in self._tensors:
            self._search()
        return self._tensors[id(tensor)][1] if id(tensor) in self._tensors else None

    def _search(self) -> None:
        frames = [each for each in reversed(_frames()) if is_steps_code(each.f_code.co_filename)]
        if (place := [(id(each), each.f_lasti) for each in frames]) == self._searched_at:
            return
        self._searched_at = place
        variables = list(self._given.items())
        for frame in frames:
            variables += [(name, frame.f_globals[name]) for name in frame.f_code.co_names if name in frame.f_globals]
            variables += _locals_of(frame).items()
        pending, seen = collections.deque((name, value, 0) for name, value in variables), set()
        while pending:
            name, value, depth = pending.popleft()
            if type(value) in weakref.ProxyTypes or id(value) in seen or id(value) in self._inner:
                continue
            seen.add(id(value))
            if issubclass(type(value), nn.Module):
                self._add_module(value, name)
            elif type(value) in (Tensor, nn.Parameter):
                self._tensors.setdefault(id(value), (value, Variable(name)))
            elif depth < _DEPTH and not isinstance(value, Tensor):
                pending += ((inner, child, depth + 1) for inner, child in _parts(name, value))

    def _add_module(self, root: nn.Module, name: str) -> None:
        if id(root) in self._inner:
            return
        if id(root) not in self._roots or self._roots[id(root)][0]() is not root:
            self._roots[id(root)] = weakref.ref(root), name
        for path, module in root.named_modules(prefix=self._roots[id(root)][1]):
            self._inner.add(id(module))
            for key, tensor in vars(module).items():
                if type(tensor) is Tensor:
                    self._tensors.setdefault(id(tensor), (tensor, Variable(f"{path}.{key}")))
            for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                for name, part in parts_of(tensor, key).items():
                    self._tensors[id(part)] = part, Variable(f"{path}.{name}", module, name)


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.MethodType):
        yield name, value.__self__
    elif isinstance(value, types.FunctionType):
        for inner, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is not yet assigned.
                yield inner, cell.cell_contents
    elif isinstance(value, tuple | list | dict | functools.partial) or containers.has_attributes(value):
        is_long = isinstance(value, tuple | list | dict) and len(value) > _BREADTH
        for key, child in () if is_long else itertools.islice(containers.children(value), _BREADTH):
            yield containers.child_path(name, key), child
