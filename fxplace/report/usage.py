"""How busy and how full the simulation leaves each device and link."""

from collections import defaultdict
from dataclasses import dataclass

from fxplace.planning.compiled_plan import Blueprint
from fxplace.planning.schedule.simulator import Span


@dataclass
class Lane:
    """A device or a link, with what it does in one step."""

    name: str
    spans: list[Span]
    busy: float
    """Its share of the step's time."""


def device_lanes(blueprint: Blueprint) -> list[Lane]:
    """The listed devices, then any other that works or holds memory, such as the host of the inputs."""
    spans = [span for span in blueprint.simulation.spans if not is_link(span)]
    others = {span.resource for span in spans if span.end > span.start}
    others.update(name for name, peak in blueprint.simulation.peak_memory.items() if peak)
    return _lanes(blueprint, list(dict.fromkeys([*blueprint.options.devices, *sorted(others)])), spans)


def link_lanes(blueprint: Blueprint) -> list[Lane]:
    order = {lane.name: position for position, lane in enumerate(device_lanes(blueprint))}
    spans = [span for span in blueprint.simulation.spans if is_link(span) and not _stays(span)]

    def by_ends(name: str) -> tuple[list[int], str]:
        return [order.get(end, len(order)) for end in name.split(" > ")], name

    return _lanes(blueprint, sorted({span.resource for span in spans}, key=by_ends), spans)


def is_link(span: Span) -> bool:
    return span.run is not None and span.resource != span.run.device


def _stays(span: Span) -> bool:
    """A broadcast to replicas includes the device that has the value already."""
    return span.run is not None and span.run.is_copy and span.run.source == span.run.device


def span_kind(span: Span, blueprint: Blueprint) -> str:
    """A phase, `backward` where its halves run as one, or `copy`."""
    if span.run is None:
        return "update"
    if is_link(span):
        return "copy"
    task = blueprint.tasks.tasks[span.run.task]
    is_fused = task.role == "input_grad" and blueprint.strategy.schedule != "zero-bubble"
    if is_fused and not task.name.startswith(("input_grad", "weight_grad")):
        return "backward"
    return "weight_grad" if task.name.startswith("weight_grad") else task.role


def span_name(span: Span, blueprint: Blueprint) -> str:
    return "optimizer" if span.run is None else blueprint.tasks.tasks[span.run.task].name


def _lanes(blueprint: Blueprint, names: list[str], spans: list[Span]) -> list[Lane]:
    by_name: dict[str, list[Span]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span.start, span.end)):
        by_name[span.resource].append(span)
    step_time = blueprint.simulation.step_time or 1.0
    return [
        Lane(name, by_name[name], sum(span.end - span.start for span in by_name[name]) / step_time) for name in names
    ]
