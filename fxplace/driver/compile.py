"""The driver: capture, the passes and the search, in order."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import fx

from fxplace.capture.aliasing import refuse_shared_memory
from fxplace.capture.trace import Capture, Request, capture
from fxplace.config.devices import is_present
from fxplace.core.homes import inherited_homes
from fxplace.core.script import Bindings
from fxplace.driver.diagnostics import find_joins, split_share, warn_if_defeated
from fxplace.driver.pass_list import PASSES, PREPARING, SPLITTING, run_passes
from fxplace.driver.plan_cache import Entry
from fxplace.driver.search import Search, Trial
from fxplace.passes.pins import required_homes
from fxplace.passes.support.context import Context
from fxplace.passes.support.verifier import verify
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.planning.footprint import footprints
from fxplace.planning.schedule.verify import verify_schedule
from fxplace.runtime.session import Session


def compile_call(
    request: Request, session: Session, microbatches: int | None, progress: Callable[[str], None]
) -> tuple[Entry, Bindings]:
    """Compile the step for one call. Nothing of the user's changes or moves."""
    options = session.options
    progress("capturing")
    captured, bindings = capture(request)
    verify(captured.graph, after="capture", done=set())
    refuse_shared_memory(captured.script, bindings, captured.guards.used)
    session.cluster.agree_on_call(captured.script, bindings, captured.graph)
    costs, budgets = session.costs(progress), session.budgets(bindings)

    progress("planning")
    context = Context(options, captured.script, captured.module_names, captured.fake_mode, costs)
    context.locations = session.locations(captured.script)
    graph = run_passes(captured.graph, PREPARING, context)
    context.required_homes = required_homes(context, inherited_homes(bindings), captured.is_training)
    sizes = footprints(captured.script, bindings, options.devices)
    best = Search(graph, context, sizes, budgets, microbatches, progress).best()

    compiled_plan = finalize(captured, best, budgets)
    warn_if_defeated(compiled_plan)
    return Entry(compiled_plan, captured.guards, captured.modules), bindings


def finalize(captured: Capture, trial: Trial, budgets: Mapping[str, int]) -> CompiledPlan:
    context = trial.context
    verify_schedule(trial.simulation.loads, trial.simulation.instructions)

    def replay_passes() -> list[tuple[str, fx.Graph]]:
        snapshots = [("capture", captured.graph)]
        passes = [each for each in PASSES if each not in SPLITTING or context.strategy.microbatches > 1]
        run_passes(captured.graph, passes, replace(context), snapshots)
        return snapshots

    return CompiledPlan(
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
        joins=find_joins(trial.graph, context),
        split_share=split_share(trial.graph, context),
        is_training=captured.is_training,
        is_approximate=not all(map(is_present, context.options.devices)),
        replay_passes=replay_passes,
    )
