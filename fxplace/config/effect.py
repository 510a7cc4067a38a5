"""`fxplace.effect`: have a step call a function for real."""

import contextvars
from collections.abc import Callable
from typing import Any

listener: contextvars.ContextVar[Callable[..., None] | None] = contextvars.ContextVar("fxplace_effects", default=None)
"""Set while a step is captured."""


def effect(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """Call `fn(*args, **kwargs)` on every call of the step, at the next commit, with real values.

    Outside a compiled step it is called at once. Its result is dropped.
    """
    if (record := listener.get()) is None:
        fn(*args, **kwargs)
    else:
        record(fn, *args, **kwargs)
