"""Why the step takes as long as it does, and what to try."""

from statistics import fmean

from fxplace.config.devices import device_of
from fxplace.core import ir
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.planning.schedule.replays import is_cuda
from fxplace.report.usage import Lane, device_lanes, link_lanes
from fxplace.report.wording import counted, module_phrase, percent, printable

_LARGE_SHARE = 0.4
"""A link or an optimizer that takes this much of the step is worth naming before anything else."""
_MOSTLY = 0.6
_WELL_USED = 0.8
_UNEVEN = 1.25
"""The busiest device's load over the average of the others."""


def bottleneck(plan: CompiledPlan) -> str:
    lanes = device_lanes(plan)
    workers = [lane for lane in lanes if lane.name in plan.busy_devices]
    if not workers:
        return "The step computes nothing, so there is nothing to speed up."
    busiest = max(workers, key=lambda lane: lane.busy)
    on_devices = (
        _slow_link(plan, busiest)
        or _slow_optimizer(plan, lanes)
        or _one_device(plan, workers)
        or _no_overlap(plan, busiest)
        or _uneven_load(plan, workers, busiest)
        or _bubble(plan, busiest)
    )
    # A slow host does not hide what would set the pace next, such as a join.
    return " ".join(filter(None, (_slow_host(plan), on_devices))) or (
        f"Compute sets the pace, with the devices busy {percent(fmean(lane.busy for lane in workers))} of the "
        f"step; {_for_less_compute(plan)}."
    )


def remedy_for_join(op: str) -> str | None:
    """For someone else's op, which may well treat its rows apart."""
    namespace, _, name = op.rpartition("::")
    rule = "inputs=[0, ...], outputs=[0, ...])`"
    if namespace == "triton_kernel":
        return f"Launch it in a `torch.library.custom_op`, and add `fxplace.split_rule(op, {rule}."
    if namespace in ("", "fxplace"):
        return None
    return f"If it treats each sample on its own, add `fxplace.split_rule(torch.ops.{namespace}.{name}, {rule}."


def _slow_host(plan: CompiledPlan) -> str | None:
    share = min(1.0, plan.simulation.host_seconds / (plan.simulation.step_time or 1.0))
    if (
        plan.options.cuda_graphs
        or plan.options.staleness
        or share < _MOSTLY
        or not any(map(is_cuda, plan.busy_devices))
    ):
        return None
    return f"The host takes {percent(share)} of the step to launch the GPUs' kernels; try `cuda_graphs=True`."


def _slow_link(plan: CompiledPlan, busiest: Lane) -> str | None:
    link = max(link_lanes(plan), key=lambda lane: lane.busy, default=None)
    if link is None or link.busy < max(busiest.busy, _LARGE_SHARE):
        return None
    if plan.graph.find_nodes(op="call_function", target=ir.offload):
        advice = "try `offload=False` or a larger `memory`, so that fewer activations travel to the host"
    elif link.name.partition(" > ")[0] not in plan.options.devices:
        advice = "try passing inputs that are already on the device that reads them"
    else:
        advice = "try keeping each module's forward, backward and update together, and cutting where tensors are small"
    return f"The link {link.name} is busy {percent(link.busy)} of the step, more than any device; {advice}."


def _slow_optimizer(plan: CompiledPlan, lanes: list[Lane]) -> str | None:
    seconds = {lane.name: sum(span.end - span.start for span in lane.spans if span.instance is None) for lane in lanes}
    device = max(seconds, key=seconds.__getitem__)
    share = seconds[device] / (plan.simulation.step_time or 1.0)
    if share < _LARGE_SHARE:
        return None
    return (
        f"The optimizer takes {percent(share)} of the step on {device}; "
        "try a larger batch, or an optimizer with `fused=True`."
    )


def _one_device(plan: CompiledPlan, workers: list[Lane]) -> str | None:
    if len(workers) > 1:
        return None
    alone = f"{workers[0].name} does all the work"
    accelerators = [name for name in plan.options.devices if not device_of(name).is_host]
    if len(plan.options.devices) == 1 or accelerators == [workers[0].name]:
        return f"{alone}; {_for_less_compute(plan)}."
    if any(node.meta.get("pin") for node in plan.graph.nodes):
        return f"{alone} under this placement; try giving some modules to another device."
    return f"{alone}, since the planner found no split that gains more than it costs; try a larger batch."


def _no_overlap(plan: CompiledPlan, busiest: Lane) -> str | None:
    if busiest.busy >= _WELL_USED:
        return None
    if plan.strategy.microbatches == 1:
        advice = "try `microbatches=4` and a larger batch" if plan.batch > 1 else "try a batch of several samples"
        return f"With one micro-batch the devices take turns, and none is busy over {percent(busiest.busy)}; {advice}."
    if join := next((join for join in plan.joins if join.stalls), None):
        advice = "a split rule for it" if remedy_for_join(join.op) else "an op that treats each sample on its own there"
        advice = "GroupNorm for BatchNorm" if "batch_norm" in join.op else advice
        return (
            f"The pipeline drains at `{join.op}` {module_phrase(join.module)} ({printable(join.source)}), "
            f"which needs the whole batch; try {advice}."
        )
    if plan.split_share < 0.5:
        return f"Only {percent(plan.split_share)} of the work is split into micro-batches; try another `batch_dim`."
    return None


def _uneven_load(plan: CompiledPlan, workers: list[Lane], busiest: Lane) -> str | None:
    others = fmean(lane.busy for lane in workers if lane is not busiest)
    # Evening out the load gains the gap to the others. A fuller pipeline gains the busiest device's idle time.
    if busiest.busy < _UNEVEN * others or busiest.busy - others < 1 - busiest.busy:
        return None
    idlest = min(workers, key=lambda lane: lane.busy)
    advice = "try moving modules from the first to the second" + (", or fewer rules" if plan.options.rules else "")
    loads = f"{busiest.name} is busy {percent(busiest.busy)} of the step and {idlest.name} only {percent(idlest.busy)}"
    return f"{loads}; {advice}."


def _bubble(plan: CompiledPlan, busiest: Lane) -> str | None:
    if busiest.busy >= _WELL_USED:
        return None
    options, count = plan.options, plan.strategy.microbatches
    advice = "more micro-batches" if options.microbatches and count < plan.batch else "a larger batch"
    if plan.is_training and options.schedule in ("gpipe", "1f1b"):
        advice += ', or `schedule="zero-bubble"`'
    return (
        f"With {counted(count, 'micro-batch', 'micro-batches')} even the busiest device waits "
        f"{percent(1 - busiest.busy)} of the step for other devices and copies; try {advice}."
    )


def _for_less_compute(plan: CompiledPlan) -> str:
    if any(node.meta.get("is_recomputed") for node in plan.graph.nodes):
        return "try more memory, or less `recompute`, so that backward repeats less of the forward"
    return "try more devices" + (', or `backend="inductor"`' if plan.options.backend == "aten" else "")
