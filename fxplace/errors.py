"""The errors fxplace raises. Each message says what, where, and the way out."""

import difflib
from collections.abc import Iterable


class FxplaceError(Exception):
    """Base of every error that fxplace raises; raised itself for a bad setting or file."""


class CaptureError(FxplaceError):
    """The step does something that a graph cannot repeat faithfully."""


class PlacementError(FxplaceError):
    """A device or a placement rule cannot be honoured."""


class MemoryBudgetError(FxplaceError):
    """No plan fits the memory budget."""


class PeerError(FxplaceError):
    """Another process failed, fell silent, or disagrees with this one."""


class MismatchError(FxplaceError):
    """The compiled step and the eager step gave different results."""


class MissingKernelError(PlacementError):
    """An op cannot run on its device. A trace with portable ops may still work."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the valid spelling nearest to `word`, or nothing."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""
