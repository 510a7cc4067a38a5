"""Whichever type of device the user's autocast names, it is meant for the model, wherever that now lies."""

import contextlib
from collections.abc import Callable, Collection, Iterator

import torch


def _dtype_on(kind: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


@contextlib.contextmanager
def on_every_type(device_types: Collection[str]) -> Iterator[Callable[[], None]]:
    """Yields a function that spreads whatever has changed since, as the model enters and leaves blocks of its own."""
    kinds = list(filter(torch.amp.is_autocast_available, device_types))
    shared = next(filter(None, map(_dtype_on, kinds)), None)

    def impose() -> None:
        for kind in kinds:
            torch.set_autocast_enabled(kind, shared is not None)
            torch.set_autocast_dtype(kind, shared or torch.get_autocast_dtype(kind))

    def spread() -> None:
        nonlocal shared
        if changed := [dtype for dtype in map(_dtype_on, kinds) if dtype != shared]:
            shared = changed[0]
            impose()

    with contextlib.ExitStack() as stack:
        for kind in kinds:  # Each puts its state back at the end, and the outermost drops the weights' casts.
            stack.enter_context(torch.autocast(kind, enabled=False))
        impose()
        yield spread
