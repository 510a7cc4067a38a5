"""CUDA streams and events. Python's calls happen at once, and the ops that they are meant to order only later."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxplace.core import torch_compat


class Streams:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seen: set[Any] | None = set() if device.type == "cuda" else None
        self._repeats: list[Callable[[], object]] = []

    def note(self) -> None:
        """An op is recorded."""
        if self._seen is not None:
            self._seen.add(torch_compat.current_stream_key())

    def after_flush(self, call: Callable[[], object]) -> None:
        self._repeats.append(call)

    def repeat(self) -> None:
        """An event that is recorded again marks the end of the ops that came before it in the step."""
        while self._repeats:
            self._repeats.pop(0)()

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        """A plan starts after the work of each stream that enclosed one of its ops, and they go on after it."""
        keys = (self._seen - {torch_compat.current_stream_key()}) if self._seen else ()
        others = list(map(torch_compat.stream_with_key, keys))
        for stream in others:
            torch.cuda.current_stream().wait_stream(stream)
        yield
        for stream in others:
            stream.wait_stream(torch.cuda.current_stream())
        if self._seen:
            self._seen.clear()
