"""Times probes, and works out the rates that explain their times."""

import functools
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from fxplace.core.machine.timing import seconds_for

_LONG_ENOUGH = 4e-3
"""A probe grows until it takes this many seconds, or reaches its largest size."""
_LEAST_SHARE = 0.1
"""Of a probe's time, what its own kind keeps. Noise, or an accelerator that overlaps the kinds, could leave none."""


class Probe(NamedTuple):
    work: Callable[[], object]
    amounts: Mapping[str, float]
    """By kind: the one that it probes, and whatever else it cannot help doing."""


Recipe = Callable[[], Probe] | None
"""Makes a probe when its turn comes, so that only one holds memory. None if the device cannot do such work."""


def long_enough(device: torch.device, make: Callable[[int], Probe], sizes: Sequence[int]) -> Recipe:
    recipe = None
    for size in sizes:
        try:
            seconds = seconds_for(make(size).work, device, repeats=2)
        except (torch.OutOfMemoryError, NotImplementedError):
            break
        recipe = functools.partial(make, size)
        if seconds > _LONG_ENOUGH:
            break
    return recipe


def rates_of(recipes: Mapping[str, Recipe], device: torch.device, passes: int = 5) -> dict[str, float]:
    """Units a second. The probes take turns, so that a hiccup spoils one pass and not one kind."""
    times: dict[str, list[float]] = {kind: [] for kind in recipes}
    amounts: dict[str, Mapping[str, float]] = {}
    for _, (kind, recipe) in itertools.product(range(passes), recipes.items()):
        work, amounts[kind] = recipe() if recipe else (None, {kind: 1.0})
        times[kind].append(seconds_for(work, device, repeats=1) if work else 1e-6)
        del work
    return solve_rates({kind: statistics.median(seconds) for kind, seconds in times.items()}, amounts)


def solve_rates(seconds: Mapping[str, float], amounts: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """The rates that explain each probe's time. A probe is mostly its own kind, so a few rounds settle them."""
    unit = dict.fromkeys(seconds, 0.0)
    for _, kind in itertools.product(range(20), seconds):
        others = sum(amount * unit[other] for other, amount in amounts[kind].items() if other != kind)
        unit[kind] = max(seconds[kind] - others, _LEAST_SHARE * seconds[kind]) / amounts[kind][kind]
    return {kind: 1 / each for kind, each in unit.items()}
