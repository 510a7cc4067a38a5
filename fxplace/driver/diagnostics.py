"""What a finished search has to tell the user: joins, a split that was defeated, a budget that nothing fits."""

import math
import warnings

import torch
from torch import fx

from fxplace.config.units import format_bytes
from fxplace.core import ir, torch_compat
from fxplace.core.ops import traits
from fxplace.core.ops.traits import Trait
from fxplace.driver.trial import Trial
from fxplace.passes.support.context import Context
from fxplace.planning.compiled_plan import CompiledPlan, Join
from fxplace.planning.memory.headroom import budget_for

_POORLY_SPLIT = 0.5
_MOST_SUSPECTS = 3


def find_joins(graph: fx.Graph, context: Context) -> list[Join]:
    """Putting a result together for the caller is no join: nothing waits for it."""
    heavy = ir.depending_on_weights(graph, context.script.slots)
    awaited: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if (
            node.meta.get("phase") in ("input_grad", "weight_grad")
            or ir.runs_per_microbatch(node)
            or awaited.intersection(node.users)
        ):
            awaited.add(node)
    return [
        Join(
            node.meta["needed_by"],
            node.meta["module"],
            node.meta["source"],
            ir.nbytes(node),
            node in heavy and node in awaited,
        )
        for node in graph.find_nodes(op="call_function", target=ir.join)
        if node.meta["needed_by"] != "store" and "part" not in node.meta
    ]


def split_share(graph: fx.Graph, context: Context) -> float:
    seconds = {False: 0.0, True: 0.0}
    for node in ir.values(graph):
        if node.meta["phase"] != "update" and node.target not in ir.OWN_OPS and not ir.is_inlined(node):
            seconds[ir.runs_per_microbatch(node) or "part" in node.meta] += context.costs.seconds(
                node.meta["work"], context.options.devices[0]
            )
    return seconds[True] / (sum(seconds.values()) or 1.0)


def warn_if_defeated(plan: CompiledPlan) -> None:
    options, count = plan.options, plan.strategy.microbatches
    wants_split = (options.microbatches or 1) > 1 or any(len(rule.devices) > 1 for rule in options.rules)
    wants_schedule = options.schedule in ("1f1b", "zero-bubble") and count > 1
    stall = next((join for join in plan.joins if join.stalls), None)
    if stall and (wants_split or wants_schedule):
        message = (
            f"{stall.source}: `{stall.op}`{f' in {stall.module}' if stall.module else ''} needs the whole batch, so "
            f"the {count} micro-batches join there. The result is exact, but the pipeline drains and holds every "
            "activation."
        )
    elif wants_split and count > 1 and plan.split_share < _POORLY_SPLIT:
        cause = f"{plan.joins[0].source}: `{plan.joins[0].op}` needs the whole batch, so " if plan.joins else ""
        message = f"{cause}only {plan.split_share:.0%} of the work is split into micro-batches. Check `batch_dim`."
    elif wants_split and count == 1 and options.microbatches != 1:
        message = (
            "the step runs as one micro-batch: it has no tensor argument with a batch to split, or uses `as_strided`."
        )
    else:
        return
    warnings.warn(f"fxplace: {message}", stacklevel=2)


def explain_shortfall(leanest: Trial) -> str:
    graph, context, simulation, budgets = leanest.graph, leanest.context, leanest.simulation, leanest.budgets
    peaks = {name: budget_for(name, peak, leanest.communicators[name]) for name, peak in simulation.peak_memory.items()}
    overfull = [name for name, peak in peaks.items() if peak >= budgets.get(name, math.inf)]
    device = max(overfull, key=lambda name: peaks[name] / budgets[name])
    slots, resident = context.script.slots, leanest.resident(device)
    sizes = {
        slots[slot].name: slots[slot].nbytes(context.sizes) for slot, home in context.homes.items() if home == device
    }
    for node in ir.values(graph):
        is_kernel = node.op == "call_function" and not ir.is_view(node) and node.target not in ir.OWN_OPS
        if is_kernel and device in ir.devices_of(node):
            name = f"{ir.op_name(node)} in {node.meta['module'] or node.meta['source']}"
            sizes[name] = ir.local_bytes(node, context.share)
    largest = ", ".join(
        f"{name} ({format_bytes(sizes[name])})" for name in sorted(sizes, key=sizes.__getitem__, reverse=True)[:4]
    )
    return (
        f'no plan fits "{device}": its budget is {format_bytes(budgets[device])}, and the leanest plan needs '
        f"{format_bytes(peaks[device])} there, {format_bytes(resident)} of it for weights, "
        f"gradients, optimizer state and inputs. The largest tensors are {largest}. "
        f"A budget of memory={max(peaks[name] for name in overfull)} would do. Or add devices, allow `offload` and "
        '`recompute`, or list "cpu", so that weights can live there.'
    )


def note_source(error: BaseException, graph: fx.Graph) -> None:
    """An op fails on its values long after the line that called it, which is in no traceback."""
    if isinstance(error, RuntimeError | IndexError) and not isinstance(error, torch.OutOfMemoryError):
        op, fallible = torch_compat.op_that_raised(error), Trait.MAY_FAIL | Trait.MAY_FAIL_ON_INTEGERS
        forward = (node for node in ir.values(graph) if node.meta["phase"] == "forward")
        suspects = (node for node in forward if (node.target is op if op else traits.has(node.target, fallible)))
        if lines := list(dict.fromkeys(node.meta["source"] for node in suspects)):
            error.add_note(f"It comes from {' or '.join(lines[:_MOST_SUSPECTS])}.")
