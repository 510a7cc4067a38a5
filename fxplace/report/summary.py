"""The plan in a few lines of plain text. The HTML report is built from the same sentences."""

from collections import Counter, defaultdict
from typing import NamedTuple

from fxplace.config.rules import BACKWARD
from fxplace.config.units import format_bytes, format_seconds
from fxplace.core import ir
from fxplace.core.sizes import shape_of
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.planning.schedule.replays import Replays
from fxplace.report.bottleneck import bottleneck, remedy_for_join
from fxplace.report.outline import Row, outline
from fxplace.report.usage import Lane, device_lanes
from fxplace.report.wording import counted, module_phrase, percent, printable

_MOST_NAMES = 4


class JoinSite(NamedTuple):
    """The joins of one op in one module, on one of the user's lines."""

    op: str
    module: str
    source: str
    nbytes: int
    stalls: bool


def as_text(plan: CompiledPlan) -> str:
    lines = [headline(plan), "", *_table(plan), "", *notes(plan)]
    for site in join_sites(plan):
        effect = ", drains the pipeline" if site.stalls else ""
        where = f"{module_phrase(site.module)} at {site.source}"
        lines.append(f"  join: {site.op} {where} ({format_bytes(site.nbytes)}{effect})")
        lines += [f"    {remedy}"] if (remedy := remedy_for_join(site.op)) else []
    return "\n".join([*lines, f"Bottleneck: {bottleneck(plan)}"])


def headline(plan: CompiledPlan) -> str:
    strategy = plan.strategy
    batches = counted(strategy.microbatches, "micro-batch", "micro-batches")
    schedule = f", schedule {strategy.policy}" if strategy.microbatches > 1 else ""
    if strategy.in_flight:
        schedule += f" with up to {strategy.in_flight} in flight"
    moved = format_bytes(sum(transfer.nbytes for transfer in plan.transfers))
    return (
        f"Plan: {format_seconds(plan.simulation.step_time)} a step (predicted), {batches}{schedule}, "
        f"{moved} transferred in {counted(len(plan.transfers), 'copy', 'copies')}"
    )


def notes(plan: CompiledPlan) -> list[str]:
    found = []
    if weights := _weights_by_dtype(plan):
        found.append(
            f"Weights: {', '.join(f'{format_bytes(size)} in {name}' for name, size in weights.most_common())}."
        )
    if varying := [each for each in plan.script.variables if not each.is_stride and each.symbol in _symbols_in(plan)]:
        named = ", ".join(f"{printable(each.name)} = {plan.sizes[each.symbol]}" for each in varying)
        found.append(f"These sizes vary between calls, and the figures are for: {named}.")
    if plan.options.staleness:
        found.append(
            "This is the steady state of `step.stream`, with two versions of each weight and two batches in flight."
        )
    if plan.is_approximate:
        found.append("This plan is approximate: it was traced on the host, for devices that this machine lacks.")
    if worker := plan.strategy.sole_worker:
        found.append(f"{worker} has all the cores: one host worker is predicted to beat several that divide them.")
    recomputed = sum(1 for node in plan.graph.nodes if node.meta.get("is_recomputed") and not ir.is_inlined(node))
    if recomputed:
        reason = "To send less between devices" if plan.strategy.recomputed_across else "To save memory"
        found.append(f"{reason}, backward recomputes {counted(recomputed, 'op')}.")
    if loops := {node.meta["loop"]: node.meta["module"] for node in reversed(plan.graph.nodes) if "loop" in node.meta}:
        finest = max(loops, key=lambda loop: loop.tiles)
        most = f"up to {finest.tiles} tiles {module_phrase(loops[finest])}"
        found.append(
            f"To save memory, wide activations are made in tiles of tokens: {counted(len(loops), 'loop')}, {most}."
        )
    if offloaded := plan.graph.find_nodes(op="call_function", target=ir.offload):
        found.append(f"To save memory, {format_bytes(sum(map(ir.nbytes, offloaded)))} of activations wait on the host.")
    if plan.strategy.weights.are_fetched:
        whose = "its forward and its" if plan.strategy.is_layerwise else "each micro-batch's forward and"
        found.append(f"To save memory, each layer's weights are fetched for {whose} backward, and freed after each.")
    if plan.strategy.head_groups:
        found.append(
            "The micro-batches divide each sample's tokens. Attention is divided by heads, after an all-to-all."
        )
    if plan.strategy.microbatches > 1:
        joins = counted(len(join_sites(plan)), "join") if plan.joins else "no joins"
        found.append(f"{percent(plan.split_share)} of the work is split into micro-batches, with {joins}.")
    return found + _graph_notes(plan.simulation.replays)


def _graph_notes(replays: Replays) -> list[str]:
    what = "the GPUs' work as a whole" if replays.is_whole else counted(len(replays.tasks), "task")
    pools = format_bytes(max(replays.pools.values(), default=0))
    found = [f"CUDA graphs replay {what}. The peaks include pools of up to {pools}."]
    if not replays.tasks or (replays.is_whole and replays.obstacles):
        found = []
    for reason, names in replays.obstacles.items():
        more = f" and {counted(len(names) - 1, 'other task')}" if len(names) > 1 else ""
        found.append(printable(f"Op by op: `{names[0]}`{more}, because {reason}."))
    return found


def _weights_by_dtype(plan: CompiledPlan) -> Counter[str]:
    read = {ir.slot_index(node): node for node in plan.graph.find_nodes(op="placeholder")}
    totals: Counter[str] = Counter()
    for slot, node in read.items():
        if slot is not None and plan.script.slots[slot].kind == "parameter":
            totals[str(node.meta["val"].dtype).removeprefix("torch.")] += ir.nbytes(node)
    return totals


def _symbols_in(plan: CompiledPlan) -> set[object]:
    """Those that the trace has not fixed, or found equal to others."""
    tensors = (tensor for node in plan.graph.find_nodes(op="placeholder") for tensor in ir.tensors_of(node))
    return {size for tensor in tensors for size in shape_of(tensor)}


def join_sites(plan: CompiledPlan) -> list[JoinSite]:
    nbytes: Counter[tuple[str, str, str]] = Counter()
    for join in plan.joins:
        nbytes[join.op, join.module, join.source] += join.nbytes
    stalling = {(join.op, join.module, join.source) for join in plan.joins if join.stalls}
    return [
        JoinSite(op, module, printable(source), total, (op, module, source) in stalling)
        for (op, module, source), total in nbytes.items()
    ]


def peak_against_budget(plan: CompiledPlan, device: str) -> str:
    peak, budget = plan.simulation.peak_memory.get(device, 0), plan.budgets.get(device)
    return format_bytes(peak) + (f" of {format_bytes(budget)}" if budget else "")


def _table(plan: CompiledPlan) -> list[str]:
    rows = outline(plan, most_rows=8 + 2 * len(plan.options.devices), is_brief=True)
    cells = [("device", "busy", "peak memory", "runs")]
    for lane in device_lanes(plan):
        first, *more = _duties(lane.name, rows, plan) or [_other_duties(lane, plan)]
        cells.append((lane.name, percent(lane.busy), peak_against_budget(plan, lane.name), first))
        cells += [("", "", "", duty) for duty in more]
    widths = [max(len(line[column]) for line in cells) for column in range(3)]
    return [
        f"{name:<{widths[0]}}  {busy:>{widths[1]}}  {peak:>{widths[2]}}  {runs}" for name, busy, peak, runs in cells
    ]


def _duties(device: str, rows: list[Row], plan: CompiledPlan) -> list[str]:
    """A line for each set of phases that the device runs, with the modules that it runs them for."""
    groups: dict[str, list[tuple[Row, str]]] = defaultdict(list)
    shown: set[str] = set()
    for row in sorted(rows, key=lambda row: "update" not in row.places):
        phases = [phase for phase, places in row.places.items() if any(device in devices for devices in places)]
        # Activations, residual sums and the loss go without saying, beside the layers around them.
        if not phases or ("update" not in row.places and shown.issuperset(phases)):
            continue
        if "update" in row.places:
            shown.update([*phases, *(BACKWARD if "weight_grad" in phases and "input_grad" not in row.places else ())])
        is_part = any(device not in devices for phase in phases for devices in row.places[phase])
        groups[_phases_label(phases, row, plan)].append((row, f"part of {row.label}" if is_part else row.label))
    lines = []
    for phases_label, members in groups.items():
        largest = sorted(members, key=lambda member: -len(member[0].modules))[:_MOST_NAMES]
        names = ", ".join(member[1] for member in members if member in largest)
        more = f" and {len(members) - len(largest)} more" if len(members) > len(largest) else ""
        replicas = max(
            len(devices)
            for row, _ in members
            for found in row.places.values()
            for devices in found
            if device in devices
        )
        lines.append(f"{phases_label}: {names}{more}" + (f" (1 of {replicas} replicas)" if replicas > 1 else ""))
    return lines


def _phases_label(phases: list[str], row: Row, plan: CompiledPlan) -> str:
    if not plan.is_training:
        return "forward" if "forward" in phases else "weights"
    halves = [phase for phase in row.places if phase in BACKWARD]
    if halves and set(halves) <= set(phases):
        phases = list(dict.fromkeys("backward" if phase in BACKWARD else phase for phase in phases))
    return "+".join(phases)


def _other_duties(lane: Lane, plan: CompiledPlan) -> str:
    offloaded = plan.graph.find_nodes(op="call_function", target=ir.offload)
    duties = ["the optimizer"] if any(span.instance is None for span in lane.spans) else []
    if any(lane.name in ir.devices_of(node) for node in offloaded):
        duties.append("holds offloaded activations")
    return ", ".join(duties) or ("nothing" if lane.name in plan.options.devices else "holds inputs or results")
