"""Whose code a Python frame runs, and which of the user's lines led to it."""

import enum
import functools
import importlib.machinery
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

from fxplace.core import torch_compat

_OURS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen")
_KNOWN_LIBRARIES = (
    *("transformers", "peft", "accelerate", "huggingface_hub", "kernels", "tokenizers", "safetensors", "einops"),
    *("numpy", "packaging", "typing_extensions", "tqdm"),
)


class Author(enum.Enum):
    TORCH = enum.auto()
    """torch, the sympy that it reasons about sizes with, or fxplace."""
    PYTHON = enum.auto()
    LIBRARY = enum.auto()
    """One of the few whose caches, registries and one-time messages are known to be no part of a step."""
    USER = enum.auto()
    """All other code, wherever it is installed."""


@functools.cache
def author_of_file(path: str) -> Author:
    if path.startswith(_OURS) or f"{os.sep}sympy{os.sep}" in path:
        return Author.TORCH
    if path.startswith(_library_paths()):
        return Author.LIBRARY
    return Author.PYTHON if path.startswith(_PYTHON) and not _is_installed(path) else Author.USER


def author_of_frame(frame: FrameType) -> Author:
    path = frame.f_code.co_filename
    is_generated = path == "<string>"  # As a dataclass's methods are.
    return author_of_module(frame.f_globals.get("__name__")) if is_generated else author_of_file(path)


@functools.cache
def _library_paths() -> tuple[str, ...]:
    specs = (importlib.machinery.PathFinder.find_spec(name) for name in _KNOWN_LIBRARIES)
    return tuple(spec.origin.removesuffix("__init__.py") for spec in specs if spec and spec.origin)


def _is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


def author_of_module(name: str | None) -> Author:
    if name and name.partition(".")[0] in sys.builtin_module_names:
        return Author.PYTHON
    if name and name.partition(".")[0] == "torch":
        return Author.TORCH
    module = sys.modules.get(name or "")
    return author_of_file(vars(module).get("__file__") or "" if module else "")


def call_step(function: object, /, *args: object, **kwargs: object) -> object:
    """Marks the bottom of the stack: frames below this one are the caller's, not the step's."""
    return function(*args, **kwargs)  # type: ignore[operator]


def step_frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The frames of the running step, innermost first."""
    frame = frame or sys._getframe(1)
    while frame is not None and frame.f_code is not call_step.__code__:
        yield frame
        frame = frame.f_back


def asking_frame(frame: FrameType | None = None) -> FrameType | None:
    """The innermost frame that is neither fxplace's nor Python's own: who asked for what is now running."""
    for each in step_frames(frame or sys._getframe(1)):
        name = each.f_globals.get("__name__", "")
        is_wrapper = name.startswith("fxplace.") or name in torch_compat.DYNAMO_WRAPPERS
        if not is_wrapper and author_of_frame(each) is not Author.PYTHON:
            return each
    return None


def asker(frame: FrameType | None = None) -> Author:
    """With no frame of the step's in between, the step is itself the function that was called."""
    found = asking_frame(frame or sys._getframe(1))
    return Author.USER if found is None else author_of_frame(found)


def line_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def blame(lines: list[tuple[str, int]]) -> str:
    """The innermost of these (file, line) pairs that the user wrote, and the library line below it, if any."""
    foreign = [(path, number) for path, number in lines if author_of_file(path) in (Author.USER, Author.LIBRARY)]
    own = [line for line in foreign if author_of_file(line[0]) is Author.USER]
    chosen = next(
        (line for line in own if not _is_installed(line[0]) and line[0] != "<string>"), next(iter(own or foreign), None)
    )
    if chosen is None:
        return ""
    return "{}:{}".format(*chosen) + ("" if chosen == foreign[0] else " (in {}:{})".format(*foreign[0]))


def current_line() -> str:
    """Empty once the step has returned."""
    frames = list(step_frames())
    is_inside = frames[-1].f_back is not None
    return blame([(frame.f_code.co_filename, frame.f_lineno) for frame in frames]) if is_inside else ""
