"""From a capture to a blueprint."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import fx

from fxplace import ir
from fxplace.capture.trace import Capture
from fxplace.devices import is_present
from fxplace.homes import Home
from fxplace.options import Options
from fxplace.passes.context import Context
from fxplace.passes.pins import required_homes
from fxplace.passes.verifier import verify
from fxplace.passes.work import work_of
from fxplace.pipeline import PASSES, PREPARING, SPLITTING, run_passes
from fxplace.planning.blueprint import Blueprint, Join
from fxplace.planning.costs import Costs
from fxplace.planning.footprint import Footprint
from fxplace.planning.schedule_checks import verify_schedule
from fxplace.search import Search, Trial

_POORLY_SPLIT = 0.5


def make_search(
    captured: Capture,
    options: Options,
    costs: Costs,
    budgets: Mapping[str, int],
    homes: Mapping[int, Home],
    footprints: Mapping[int, Footprint],
    microbatches: int | None,
    progress: Callable[[str], None],
) -> Search:
    verify(captured.graph, after="capture", done=set())
    context = Context(options, captured.script, captured.module_names, captured.fake_mode, costs)
    graph = run_passes(captured.graph, PREPARING, context)
    context.required_homes = required_homes(context, homes, captured.is_training)
    return Search(graph, context, footprints, budgets, microbatches, progress)


def draw_up(captured: Capture, trial: Trial, budgets: Mapping[str, int]) -> Blueprint:
    context = trial.context
    verify_schedule(trial.simulation.loads, trial.simulation.actions)

    def replay_passes() -> list[tuple[str, fx.Graph]]:
        snapshots = [("capture", captured.graph)]
        passes = [each for each in PASSES if each not in SPLITTING or context.strategy.microbatches > 1]
        run_passes(captured.graph, passes, replace(context), snapshots)
        return snapshots

    blueprint = Blueprint(
        graph=trial.graph,
        constants=captured.constants,
        script=captured.script,
        module_names=captured.module_names,
        options=context.options,
        costs=context.costs,
        strategy=context.strategy,
        batch=context.batch,
        homes=context.homes,
        tasks=trial.tasks,
        simulation=trial.simulation,
        budgets=budgets,
        joins=_joins(trial),
        split_share=_split_share(trial),
        is_training=captured.is_training,
        is_approximate=not all(map(is_present, context.options.devices)),
        replay_passes=replay_passes,
    )
    _warn_if_defeated(blueprint)
    return blueprint


def _joins(trial: Trial) -> list[Join]:
    """Putting a result together for the caller is no join: nothing waits for it."""
    heavy = ir.depending_on_weights(trial.graph, trial.context.script.slots)
    awaited: set[fx.Node] = set()
    for node in reversed(trial.graph.nodes):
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
        for node in trial.graph.find_nodes(op="call_function", target=ir.join)
        if node.meta["needed_by"] != "store"
    ]


def _split_share(trial: Trial) -> float:
    context = trial.context
    seconds = {False: 0.0, True: 0.0}
    for node in ir.values(trial.graph):
        if node.meta["phase"] != "update" and node.target not in ir.OWN_OPS and not ir.is_remade(node):
            seconds[ir.runs_per_microbatch(node)] += context.costs.seconds(work_of(node), context.options.devices[0])
    return seconds[True] / (sum(seconds.values()) or 1.0)


def _warn_if_defeated(blueprint: Blueprint) -> None:
    options, count = blueprint.options, blueprint.strategy.microbatches
    wants_split = (options.microbatches or 1) > 1 or any(len(rule.devices) > 1 for rule in options.rules)
    wants_schedule = options.schedule in ("1f1b", "zero-bubble") and count > 1
    stall = next((join for join in blueprint.joins if join.stalls), None)
    if stall and (wants_split or wants_schedule):
        message = (
            f"{stall.source}: `{stall.op}`{f' in {stall.module}' if stall.module else ''} needs the whole batch, so "
            f"the {count} micro-batches join there. The result is exact, but the pipeline drains and holds every "
            "activation."
        )
    elif wants_split and count > 1 and blueprint.split_share < _POORLY_SPLIT:
        cause = (
            f"{blueprint.joins[0].source}: `{blueprint.joins[0].op}` needs the whole batch, so "
            if blueprint.joins
            else ""
        )
        message = f"{cause}only {blueprint.split_share:.0%} of the work is split into micro-batches. Check `batch_dim`."
    elif wants_split and count == 1 and options.microbatches != 1:
        message = (
            "the step runs as one micro-batch: it has no tensor argument with a batch to split, or uses `as_strided`."
        )
    else:
        return
    warnings.warn(f"fxplace: {message}", stacklevel=2)
