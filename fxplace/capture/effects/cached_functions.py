"""The user's `functools.cache` functions, which must neither keep a fake tensor nor forget what they hold."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from fxplace.capture.python.authorship import Author, author_of_module
from fxplace.capture.python.patches import Patches
from fxplace.capture.python.state_tracker import StateTracker
from fxplace.capture.stand_ins import scalars, unread
from fxplace.core import torch_compat
from fxplace.core.sizes import SYMBOLIC


class _Miss(BaseException):
    pass


class CachedFunctions:
    def __init__(self, tracker: StateTracker, patches: Patches) -> None:
        self.missed: list[Callable[[], Any]] = []
        """Calls to make for real, after which a new trace finds their results."""
        self._tracker = tracker
        self._patches = patches

    def stand_in(self, value: Any) -> Any:
        if not hasattr(type(value), "cache_info") or author_of_module(value.__module__) is not Author.USER:
            return None
        shown = self._patches.redirected(value, self._call)
        vars(shown).update(cache_info=value.cache_info, cache_clear=value.cache_clear)
        return shown

    def _call(self, cached: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder, call = self._tracker.recorder, functools.partial(cached, *args, **kwargs)
        if not any(map(_is_stand_in, torch_compat.tree_leaves((args, kwargs)))):
            with self._patches.paused():
                if _is_held(call, cached.__wrapped__):
                    return self._tracker.watch_value(f"{cached.__name__}()", call)
            self.missed.append(torch.set_grad_enabled(torch.is_grad_enabled())(lambda: call()))
        draws = recorder.draws
        result = cached.__wrapped__(*args, **kwargs)
        if recorder.draws != draws:
            recorder.refuse(
                f"the cached function `{cached.__name__}` draws random numbers", "Call it once before the step."
            )
        return result


def _is_stand_in(value: object) -> bool:
    is_traced = isinstance(value, (torch.Tensor, *SYMBOLIC)) or scalars.is_symbolic(value)
    return is_traced or unread.index_of(value) is not None


def _is_held(call: Callable[[], Any], wrapped: Any) -> bool:
    """A cache cannot be asked. So it is called, and stopped as soon as it turns to its function."""

    def stop(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code is getattr(wrapped, "__code__", None):
            raise _Miss

    sys.setprofile(stop)
    try:
        call()
    except _Miss:
        return False
    finally:
        sys.setprofile(None)
    return True
