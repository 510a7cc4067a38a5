"""`fxplace.check` and `fxplace.benchmark`."""

from collections.abc import Mapping, Sequence
from typing import Any

from fxplace.devices import DeviceLike
from fxplace.errors import FxplaceError
from fxplace.report.benchmark import Benchmark, Rounds
from fxplace.report.check import Check
from fxplace.report.side_by_side import SideBySide
from fxplace.step import Step, subject_of


def check(
    step: Step[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    device: DeviceLike | None = None,
) -> None:
    """Run `step` compiled and eager from one state, with dropout off, and restore the state.

    Compares results, gradients and buffers, then the update from identical gradients. Eager runs on `device`, by
    default the step's first. Raises `MismatchError` naming the first difference.
    """
    Check(_sides(step, args, kwargs, device), rtol, atol).run()


def benchmark(
    step: Step[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    repeats: int = 20,
    device: DeviceLike | None = None,
) -> Benchmark:
    """Time `step` compiled and eager in turns, and restore the state. Print the result, or read its `speedup`."""
    if not isinstance(repeats, int) or repeats < 1:
        raise FxplaceError(f"repeats={repeats!r} is not valid. Give a whole number of at least 1.")
    return Rounds(_sides(step, args, kwargs, device)).run(repeats)


def _sides(
    step: object, args: Sequence[Any], kwargs: Mapping[str, Any] | None, device: DeviceLike | None
) -> SideBySide:
    if not isinstance(step, Step):
        raise FxplaceError(f"{step!r} is not a compiled step. Pass what `fxplace.compile` returned.")
    return SideBySide(subject_of(step), args, kwargs, device)
