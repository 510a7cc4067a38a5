"""A colour for each device, the same in every picture. All are light enough to carry dark text."""

import colorsys
from collections import defaultdict

from fxplace.planning.compiled_plan import CompiledPlan

_FIRST = ("#8ec1f0", "#f9bb7c", "#93d6a4", "#f2a0b4", "#c3aef0", "#ecdc78", "#82d8d8", "#d3b59c")
_UNLISTED = "#d5d9df"
_GOLDEN_TURN = 0.381966


def device_colours(plan: CompiledPlan) -> dict[str, str]:
    listed = {device: _colour(position) for position, device in enumerate(plan.options.devices)}
    return defaultdict(lambda: _UNLISTED, listed)


def _colour(position: int) -> str:
    if position < len(_FIRST):
        return _FIRST[position]
    channels = colorsys.hls_to_rgb(position * _GOLDEN_TURN % 1, 0.72 + 0.06 * (position % 3), 0.55)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
