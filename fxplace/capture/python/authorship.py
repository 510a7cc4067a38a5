"""Whose code a Python frame runs, and which of the user's lines led to it."""

import enum
import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

_OURS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen")


class Author(enum.Enum):
    TORCH = enum.auto()
    """torch, the sympy that it reasons about sizes with, or fxplace."""
    PYTHON = enum.auto()
    LIBRARY = enum.auto()
    USER = enum.auto()


@functools.cache
def author_of_file(path: str) -> Author:
    if path.startswith(_OURS) or f"{os.sep}sympy{os.sep}" in path:
        return Author.TORCH
    if "site-packages" in path or "dist-packages" in path:
        return Author.LIBRARY
    return Author.PYTHON if path.startswith(_PYTHON) else Author.USER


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


def line_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def blame(lines: list[tuple[str, int]]) -> str:
    """The innermost of these (file, line) pairs that the user wrote, and the library line below it, if any."""
    library = ""
    for path, number in lines:
        author = author_of_file(path)
        if author is Author.USER:
            return f"{path}:{number}" + (f" (in {library})" if library else "")
        if author is Author.LIBRARY and not library:
            library = f"{path}:{number}"
    return library


def current_line() -> str:
    """Empty once the step has returned."""
    frames = list(step_frames())
    is_inside = frames[-1].f_back is not None
    return blame([(frame.f_code.co_filename, frame.f_lineno) for frame in frames]) if is_inside else ""
