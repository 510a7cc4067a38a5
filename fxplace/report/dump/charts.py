"""The timeline and the memory curves, as SVG. Their size is bounded by their pixels, however long the schedule."""

import math
from collections import defaultdict
from collections.abc import Iterator
from html import escape

from fxplace.config.units import format_bytes, format_seconds
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.planning.memory.ledger import Span
from fxplace.report.dump.palette import device_colours
from fxplace.report.summary import peak_against_budget
from fxplace.report.usage import Lane, device_lanes, link_lanes, span_kind, span_name
from fxplace.report.wording import percent, printable

_WIDTH = 1040
_RIGHT_MARGIN = 44
_AXIS_HEIGHT = 22
_DEVICE_HEIGHT = 24
_LINK_HEIGHT = 13
_MOST_LINKS, _QUIET = 16, 0.05
_LETTER_WIDTH = 6.6
_NARROWEST_BOX = 4
"""Pixels. Narrower spans are too small to point at, and are drawn together without a tooltip."""
_CURVE_WIDTH, _CURVE_HEIGHT = 240, 84
_FAR_BUDGET = 8
"""A budget this many times the peak is left off the scale, or it would flatten the curve."""


def timeline(plan: CompiledPlan) -> str:
    devices = [lane for lane in device_lanes(plan) if lane.busy or lane.name in plan.options.devices]
    links = _with_quiet_links_folded(link_lanes(plan))
    left = round(_LETTER_WIDTH * max(len(lane.name) for lane in devices + links)) + 12
    step_time = plan.simulation.step_time or 1.0
    scale = (_WIDTH - left - _RIGHT_MARGIN) / step_time
    parts, top = [], _AXIS_HEIGHT
    for lanes, height in ((devices, _DEVICE_HEIGHT), (links, _LINK_HEIGHT)):
        for lane in lanes:
            middle = height // 2 + 3
            parts.append(
                f'<g class="fx-lane" transform="translate({left} {top})">'
                f'<text x="-8" y="{middle}" text-anchor="end">{escape(lane.name)}</text>'
                f'<rect class="fx-idle" width="{scale * step_time:.0f}" height="{height - 3}"/>'
                f"{''.join(_spans(lane, plan, scale, height - 3))}"
                f'<text x="{_WIDTH - left - 2}" y="{middle}" text-anchor="end">{escape(percent(lane.busy))}</text></g>'
            )
            top += height
        top += 6
    axis = "".join(
        f'<path class="fx-tick" d="M{left + seconds * scale:.1f} 15V{top - 6}"/>'
        f'<text x="{left + seconds * scale:.1f}" y="11" text-anchor="middle">{label}</text>'
        for seconds, label in _ticks(step_time)
    )
    busy = f'<text x="{_WIDTH - 2}" y="11" text-anchor="end">busy</text>'
    return (
        f'<svg class="fx-timeline" viewBox="0 0 {_WIDTH} {top}" role="img" aria-label="Timeline of one step">'
        f"{axis}{busy}{''.join(parts)}</svg>"
    )


def _with_quiet_links_folded(links: list[Lane]) -> list[Lane]:
    """Where there are many links, those that one device hardly uses share a lane."""
    groups: dict[str, list[Lane]] = defaultdict(list)
    for link in links:
        is_folded = len(links) > _MOST_LINKS and link.busy < _QUIET
        groups[link.name.partition(" > ")[0] if is_folded else link.name].append(link)
    return [
        Lane(
            group[0].name if len(group) == 1 else f"{source} > {len(group)} others",
            sorted((span for link in group for span in link.spans), key=lambda span: span.start),
            max(link.busy for link in group),
        )
        for source, group in groups.items()
    ]


def _spans(lane: Lane, plan: CompiledPlan, scale: float, height: int) -> Iterator[str]:
    slivers: dict[str, list[list[float]]] = defaultdict(list)
    for span in lane.spans:
        start, end, kind = span.start * scale, span.end * scale, _style(span, plan)
        if end - start >= _NARROWEST_BOX:
            yield _box(span, plan, start, end - start, height)
        elif end > start or kind.startswith("copy"):
            stretches = slivers[kind]
            if stretches and start <= stretches[-1][1] + 0.2:
                stretches[-1][1] = max(stretches[-1][1], end)
            else:
                stretches.append([start, max(end, start + 0.7)])
    for kind, stretches in slivers.items():
        outline = "".join(f"M{start:.1f} 0H{end:.1f}V{height}H{start:.1f}" for start, end in stretches)
        yield f'<path class="fx-{kind}" d="{outline}"/>'


def _is_next(span: Span) -> bool:
    return span.instance is not None and span.instance.is_ahead


def _style(span: Span, plan: CompiledPlan) -> str:
    return span_kind(span, plan) + " fx-next" * _is_next(span)


def _box(span: Span, plan: CompiledPlan, start: float, width: float, height: int) -> str:
    microbatch = "" if span.instance is None or span.instance.microbatch is None else str(span.instance.microbatch)
    details = [printable(span_name(span, plan)), microbatch and f"micro-batch {microbatch}"]
    details += ["of the next batch"] * _is_next(span)
    tooltip = ", ".join(filter(None, [*details, format_seconds(span.end - span.start)]))
    box = (
        f'<rect class="fx-{_style(span, plan)}" x="{start:.1f}" width="{width - 0.6:.1f}" height="{height}">'
        f"<title>{escape(tooltip)}</title></rect>"
    )
    if microbatch and height > _LINK_HEIGHT and width > _LETTER_WIDTH * len(microbatch) + 1:
        box += f'<text class="fx-number" x="{start + width / 2 - 0.3:.1f}" y="{height // 2 + 4}">{microbatch}</text>'
    return box


def _ticks(step_time: float) -> list[tuple[float, str]]:
    power = 10.0 ** math.floor(math.log10(step_time / 8))
    gap = next(power * factor for factor in (1, 2, 5, 10) if step_time <= 8 * power * factor * 1.001)
    unit, size = ("s", 1.0) if step_time >= 1 else ("ms", 1e-3) if step_time >= 1e-3 else ("us", 1e-6)
    # The last stretch stays bare, to keep clear of the heading of the busy column.
    return [(gap * index, f"{gap * index / size:g} {unit}") for index in range(int(0.98 * step_time / gap) + 1)]


def memory_curves(plan: CompiledPlan) -> str:
    colours = device_colours(plan)
    peaks = plan.simulation.peak_memory
    # A host that holds little more than the inputs would only add an empty picture.
    names = [
        lane.name
        for lane in device_lanes(plan)
        if lane.name in plan.options.devices or peaks.get(lane.name, 0) > max(peaks.values(), default=0) / 20
    ]
    return "".join(_memory_curve(plan, name, colours[name]) for name in names)


def _memory_curve(plan: CompiledPlan, device: str, colour: str) -> str:
    peak, budget = plan.simulation.peak_memory.get(device, 0), plan.budgets.get(device, 0)
    shows_budget = 0 < budget <= _FAR_BUDGET * peak
    ceiling = max(peak, budget if shows_budget else 0, 1)

    def height_of(nbytes: float) -> int:
        return round(_CURVE_HEIGHT - (_CURVE_HEIGHT - 15) * nbytes / ceiling)

    outline, last = "", None
    for column, level in enumerate(map(height_of, _column_peaks(plan, device))):
        if level != last:
            outline, last = f"{outline}H{column}V{level}", level
    mark = f"budget {format_bytes(budget)}" if shows_budget else f"peak {format_bytes(peak)}"
    remark = ", far below the budget" if budget and not shows_budget else ""
    return (
        f"<figure><figcaption><b>{escape(device)}</b> {peak_against_budget(plan, device)}</figcaption>"
        f'<svg viewBox="0 0 {_CURVE_WIDTH} {_CURVE_HEIGHT}" role="img" aria-label="Memory on {escape(device)}">'
        f'<path fill="{colour}" d="M0 {_CURVE_HEIGHT}{outline}H{_CURVE_WIDTH}V{_CURVE_HEIGHT}"/>'
        f'<path class="{"fx-budget" if shows_budget else "fx-tick"}" d="M0 15H{_CURVE_WIDTH}"/>'
        f'<text x="3" y="11">{mark}{remark}</text></svg></figure>'
    )


def _column_peaks(plan: CompiledPlan, device: str) -> list[float]:
    """The most bytes held within each pixel's stretch of time. A point gives what was held since the one before."""
    simulation = plan.simulation
    curve = simulation.memory_curve.get(device) or [(0.0, simulation.peak_memory.get(device, 0))]
    peaks, since = [0.0] * _CURVE_WIDTH, 0
    for seconds, nbytes in [*curve, (simulation.step_time, curve[-1][1])]:
        until = min(int(_CURVE_WIDTH * seconds / (simulation.step_time or math.inf)), _CURVE_WIDTH - 1)
        for column in range(since, until + 1):
            peaks[column] = max(peaks[column], nbytes)
        since = until
    return peaks
