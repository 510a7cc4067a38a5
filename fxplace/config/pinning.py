"""`fxplace.on`: pin part of a step to a device from inside the step."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence

from fxplace.config.devices import DeviceLike

PinListener = Callable[[object], contextlib.AbstractContextManager[None]]
pin_listener: contextvars.ContextVar[PinListener | None] = contextvars.ContextVar("fxplace_pin_listener", default=None)
"""Set while a step runs."""


@contextlib.contextmanager
def on(device: DeviceLike | Sequence[DeviceLike]) -> Iterator[None]:
    """Pin the enclosed forward ops to `device`, and their backward too unless a rule names that phase.

    The innermost `on` wins. Outside a compiled step it does nothing.
    """
    pinned = pin_listener.get()
    with contextlib.nullcontext() if pinned is None else pinned(device):
        yield
