"""torch's process-wide switches that choose a kernel or its precision."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from fxplace.core import torch_compat

Flags = tuple[Any, ...]
_lock = threading.RLock()


def present() -> Flags:
    return tuple([read() for read, _ in torch_compat.KERNEL_FLAGS])


@contextlib.contextmanager
def applied(flags: Flags) -> Iterator[None]:
    with _lock, contextlib.ExitStack() as undo:
        changes = [
            (put, old, new)
            for (_, put), old, new in zip(torch_compat.KERNEL_FLAGS, present(), flags, strict=True)
            if old != new
        ]
        for put, old, _ in changes:
            undo.callback(put, old)
        if changes:
            undo.enter_context(torch_compat.older_tf32_flags_as(flags))
        for put, _, new in changes:
            put(new)
        yield


class UnderFlags:
    """An op of a step that changes the flags. Such ops take turns, since all workers share the flags."""

    def __init__(self, op: Callable[..., Any], flags: Flags) -> None:
        self.__name__ = "under_flags"
        self._op, self._flags = op, flags

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with applied(self._flags):
            return self._op(*args, **kwargs)
