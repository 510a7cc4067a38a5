"""How busy and how full the simulation leaves each device and link."""

from collections import defaultdict
from dataclasses import dataclass

from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.planning.memory.ledger import Span


@dataclass
class Lane:
    """A device or a link, with what it does in one step."""

    name: str
    spans: list[Span]
    busy: float
    """Its share of the step's time."""


def device_lanes(plan: CompiledPlan) -> list[Lane]:
    """The listed devices, then any other that works or holds memory, such as the host of the inputs."""
    spans = [span for span in plan.simulation.spans if not is_link(span)]
    others = {span.resource for span in spans if span.end > span.start}
    others.update(name for name, peak in plan.simulation.peak_memory.items() if peak)
    return _lanes(plan, list(dict.fromkeys([*plan.options.devices, *sorted(others)])), spans)


def link_lanes(plan: CompiledPlan) -> list[Lane]:
    order = {lane.name: position for position, lane in enumerate(device_lanes(plan))}
    spans = [span for span in plan.simulation.spans if is_link(span) and not _stays(span)]

    def by_ends(name: str) -> tuple[list[int], str]:
        return [order.get(end, len(order)) for end in name.split(" > ")], name

    return _lanes(plan, sorted({span.resource for span in spans}, key=by_ends), spans)


def is_link(span: Span) -> bool:
    return span.instance is not None and span.resource != span.instance.device


def _stays(span: Span) -> bool:
    """A broadcast to replicas includes the device that has the value already."""
    return span.instance is not None and span.instance.is_copy and span.instance.source == span.instance.device


def span_kind(span: Span, plan: CompiledPlan) -> str:
    """A phase, `backward` where its halves run as one, or `copy`."""
    if span.instance is None:
        return "update"
    if is_link(span):
        return "copy"
    task = plan.tasks.tasks[span.instance.task]
    is_fused = task.role == "input_grad" and plan.strategy.schedule != "zero-bubble"
    if is_fused and not task.name.startswith(("input_grad", "weight_grad")):
        return "backward"
    return "weight_grad" if task.name.startswith("weight_grad") else task.role


def span_name(span: Span, plan: CompiledPlan) -> str:
    return "optimizer" if span.instance is None else plan.tasks.tasks[span.instance.task].name


def _lanes(plan: CompiledPlan, names: list[str], spans: list[Span]) -> list[Lane]:
    by_name: dict[str, list[Span]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span.start, span.end)):
        by_name[span.resource].append(span)
    step_time = plan.simulation.step_time or 1.0
    return [
        Lane(name, by_name[name], sum(span.end - span.start for span in by_name[name]) / step_time) for name in names
    ]
