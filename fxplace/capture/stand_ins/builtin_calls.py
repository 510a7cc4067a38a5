"""Sends the step's calls of a few builtins to versions that know about fake tensors and symbolic numbers.

`float` and its kin cannot be patched, and shadowing them would change them for other threads, and where they are used
as types. So for the length of a capture, a function runs a copy of its code in which only the calls have other names.
"""

import builtins
import contextvars
import functools
import operator
import sys
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType
from typing import Any

from fxplace.capture.python.bytecode import instructions

NAMES = frozenset(("float", "int", "len", "type", "id", "getattr", "hasattr", "vars"))
PREFIX = "fxplace "
versions: contextvars.ContextVar[Mapping[str, Callable[..., Any]] | None] = contextvars.ContextVar(
    "calls", default=None
)


def redirected_code(function: FunctionType) -> CodeType:
    code = function.__code__
    has_builtins = getattr(function, "__builtins__", None) is vars(builtins)
    return _redirected(code, id(code), NAMES.intersection(function.__globals__)) if has_builtins else code


@functools.lru_cache(maxsize=4096)
def _redirected(code: CodeType, _: int, shadowed: frozenset[str]) -> CodeType:
    """`code` itself if it calls none of them. Its `id` is given because code in two files may compare equal."""
    raw, names = bytearray(code.co_code), list(code.co_names)
    for use in instructions(code) if not NAMES.isdisjoint(names) else ():
        # The argument is twice the name's index, and one more for a call.
        if use.opname == "LOAD_GLOBAL" and use.argval in NAMES - shadowed and (use.arg or 0) % 2:
            names += [name] if (name := PREFIX + use.argval) not in names else []
            if max(argument := 2 * names.index(name) + 1, use.arg or 0) < 256:
                raw[use.offset + 1] = argument
    constants = tuple(
        _redirected(each, id(each), shadowed) if isinstance(each, CodeType) else each for each in code.co_consts
    )
    if raw == code.co_code and all(map(operator.is_, constants, code.co_consts)):
        return code
    return code.replace(co_code=bytes(raw), co_names=tuple(names), co_consts=constants)


def _call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    if name == "vars" and not args:
        return sys._getframe(1).f_locals
    own = versions.get()
    return (own[name] if own else getattr(builtins, name))(*args, **kwargs)


# They stay, since another thread or a closure may still be running such a copy when the capture ends.
vars(builtins).update({PREFIX + name: functools.partial(_call, name) for name in NAMES})
