"""The random numbers and clock readings of the call in progress."""

from collections.abc import Callable, Hashable
from typing import Any


class Readings:
    """A call may try several plans, and capture, before one runs. They all get the same values."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._all_gather: Callable[[Any], list[Any]] = lambda value: [value]

    def start_call(self, all_gather: Callable[[Any], list[Any]]) -> None:
        self._values, self._all_gather = {}, all_gather

    def take(self, key: Hashable, read: Callable[[], Any]) -> Any:
        """Every rank reads, and all use what rank 0 got."""
        if key not in self._values:
            value = read()
            self._values[key] = type(value)(self._all_gather(getattr(value, "item", lambda: value)())[0])
        return self._values[key]
