"""The simulated timeline in the Trace Event format, which Perfetto opens."""

import json
from collections.abc import Iterator
from typing import Any

from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.planning.schedule.pricing import instance_bytes
from fxplace.report.usage import device_lanes, is_link, link_lanes, span_kind, span_name
from fxplace.report.wording import printable

_DEVICES, _LINKS, _MEMORY = 1, 2, 3


def as_trace(plan: CompiledPlan) -> str:
    events = ",\n".join(json.dumps(event, separators=(",", ":")) for event in _events(plan))
    return f'{{"displayTimeUnit":"ms","traceEvents":[\n{events}\n]}}\n'


def _events(plan: CompiledPlan) -> Iterator[dict[str, Any]]:
    for pid, name in ((_DEVICES, "devices"), (_LINKS, "links"), (_MEMORY, "memory")):
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
    devices = device_lanes(plan)
    lanes = [(_DEVICES, lane) for lane in devices] + [(_LINKS, lane) for lane in link_lanes(plan)]
    # A thread with a process's id would be taken for that process's main thread.
    for tid, (pid, lane) in enumerate(lanes, start=_MEMORY + 1):
        track = {"pid": pid, "tid": tid}
        yield {"ph": "M", "name": "thread_name", **track, "args": {"name": lane.name}}
        for span in lane.spans:
            details = {}
            if span.instance and span.instance.microbatch is not None:
                details["microbatch"] = span.instance.microbatch
            if span.instance and is_link(span):
                details["bytes"] = round(instance_bytes(span.instance, plan.tasks))
            # Round the ends and not the length, or neighbours could overlap, which Perfetto rejects.
            start, end = _microseconds(span.start), _microseconds(span.end)
            name, kind = printable(span_name(span, plan)), span_kind(span, plan)
            yield {
                "ph": "X",
                "name": name,
                "cat": kind,
                **track,
                "ts": start,
                "dur": round(end - start, 3),
                "args": details,
            }
    for lane in devices:
        # Each point of the curve gives the bytes held since the point before it.
        since, last = 0.0, None
        for seconds, nbytes in plan.simulation.memory_curve.get(lane.name, ()):
            if round(nbytes) != last:
                last = round(nbytes)
                yield {
                    "ph": "C",
                    "name": lane.name,
                    "pid": _MEMORY,
                    "ts": _microseconds(since),
                    "args": {"bytes": last},
                }
            since = seconds


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)
