"""`fxplace.effect`: have a step call a function for real."""

import contextvars
from collections.abc import Callable
from typing import Any

effect_listener: contextvars.ContextVar[Callable[..., None] | None] = contextvars.ContextVar(
    "fxplace_effects", default=None
)
"""Set while a step runs."""


def effect(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """Call `fn(*args, **kwargs)` now, with real and detached copies of the tensors that the step has yet to compute.

    Its result is dropped. `step.plan` leaves it out.
    """
    if (record := effect_listener.get()) is None:
        fn(*args, **kwargs)
    else:
        record(fn, *args, **kwargs)
