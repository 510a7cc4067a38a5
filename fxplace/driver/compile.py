"""The driver: capture, the passes and the search, in order."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from fxplace.capture.tracing.aliasing import refuse_shared_memory
from fxplace.capture.tracing.request import Request
from fxplace.capture.tracing.trace import Capture
from fxplace.config.devices import is_present
from fxplace.config.options import Options
from fxplace.core.homes import inherited_homes
from fxplace.core.live_optimizers import optimizers_over
from fxplace.core.script import Bindings
from fxplace.driver import strategy_cache
from fxplace.driver.delayed_plans import require_delayable
from fxplace.driver.diagnostics import find_joins, split_share, warn_if_defeated
from fxplace.driver.disk_plans import StoredTrials, load_or_capture
from fxplace.driver.joined_batch import JoinedBatch
from fxplace.driver.pass_list import PASSES, SPLITTING, run_passes, splitting_for
from fxplace.driver.replay_choice import keeps_eager_draws
from fxplace.driver.runnable import Runnable
from fxplace.driver.search import Search
from fxplace.driver.strategy_cache import Precedent
from fxplace.driver.trial import Trial
from fxplace.errors import MemoryBudgetError
from fxplace.passes.pins import required_homes
from fxplace.passes.support.allocations import resident_bytes
from fxplace.passes.support.batch_layout import batch_layout
from fxplace.passes.support.context import Context
from fxplace.passes.support.verifier import verify
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.planning.memory.footprint import Footprint, footprints
from fxplace.planning.placement.strategy import Strategy
from fxplace.planning.schedule.verify import verify_schedule
from fxplace.runtime.session import Session

Budgets = Mapping[str, int]


@dataclass
class Compilation:
    """Compiles the step for one call. Nothing of the user's changes or moves."""

    session: Session
    options: Options
    microbatches: int | None
    progress: Callable[[str], None]
    batch: JoinedBatch | None = None
    may_be_alone: bool = False
    """Whether the other ranks may be doing something else, and so cannot be asked."""

    def compile(self, request: Request, precedent: Precedent | None) -> tuple[Capture, Bindings, Runnable]:
        self.progress("capturing")
        captured, bindings = load_or_capture(request)
        verify(captured.graph, after="capture", done=())
        if self.batch:
            self.batch.adopt(captured, bindings)
        refuse_shared_memory(captured, bindings)
        if self.options.staleness:
            require_delayable(captured, bindings)
        if captured.is_training and not captured.script.calls:
            captured.script.outside_optimizers.update(optimizers_over(bindings.tensors))
        self.session.cluster.agree_on_call(captured.script, bindings, captured.graph)
        return captured, bindings, self.plan(captured, bindings, precedent)

    def plan(self, captured: Capture, bindings: Bindings, precedent: Precedent | None = None) -> Runnable:
        session, script, options = self.session, captured.script, self.options
        costs, budgets = session.costs(self.progress), session.budgets(bindings)
        self.progress("planning")
        locations = session.locations(script, bindings)
        context = Context(options, script, captured.module_names, captured.fake_mode, costs, locations)
        context.sizes = script.by_symbol(bindings.largest_sizes)
        with captured.fake_mode.shape_env.suppress_guards():  # type: ignore[union-attr]
            context.required_homes = required_homes(
                context, inherited_homes(bindings, session.number), captured.is_training
            )
            best = self._best(captured, context, bindings, budgets, precedent)
        verify_schedule(best.simulation.loads, best.simulation.instructions)
        plan = _finalize(captured, best)
        warn_if_defeated(plan)
        return Runnable(
            plan, best.context, _fixed_bytes(best.context, footprints(script, bindings, options, plan.sizes))
        )

    def _best(
        self, captured: Capture, context: Context, bindings: Bindings, budgets: Budgets, precedent: Precedent | None
    ) -> Trial:
        """For the largest sizes seen so far, so that a short batch does not shape the plan for all that follow."""
        largest = {each.symbol: max(each.largest, context.sizes[each.symbol]) for each in context.script.variables}
        if self.microbatches and largest and (rows := batch_layout(captured.graph, context).size) in largest:
            largest[rows] = max(largest[rows], self.microbatches)
        if largest != context.sizes:
            with contextlib.suppress(MemoryBudgetError):
                return self._search(captured, replace(context, sizes=largest), bindings, budgets, precedent)
        return self._search(captured, context, bindings, budgets, precedent)

    def _search(
        self, captured: Capture, context: Context, bindings: Bindings, budgets: Budgets, precedent: Precedent | None
    ) -> Trial:
        sizes = footprints(context.script, bindings, context.options, context.sizes)
        search = functools.cache(
            lambda: Search(captured.graph, context, sizes, budgets, self.microbatches, self.progress)
        )
        on_disk = StoredTrials(captured, context, sizes, budgets, self.microbatches)

        def built(origin: object, build: Callable[[], Trial | None]) -> Trial | None:
            return on_disk.load(origin) or on_disk.save(origin, build())

        if precedent and (
            trial := built(precedent, lambda: search().with_known(precedent.carried_over(search().graph)))
        ):
            return trial

        def searched(signal: Callable[[], None]) -> Trial:
            search().on_trial = signal
            key = strategy_cache.key_for(search().graph, context, sizes, self.microbatches)
            if (saved := strategy_cache.load(key, budgets)) and (trial := search().with_known(saved)):
                return trial
            strategy_cache.save(key, (trial := search().best()).context.strategy, budgets)
            return trial

        found: list[Any] = []

        def look(signal: Callable[[], None]) -> Strategy:
            found.append(built(None, lambda: searched(signal)))
            return found[0].context.strategy  # type: ignore[no-any-return]

        strategy = look(lambda: None) if self.may_be_alone else self.session.cluster.one_strategy(look)
        # A strategy suits no graph of another step. The ranks find that out, and say so, when they compare plans.
        return found[0] if found else built(strategy, lambda: search().with_known(strategy)) or search().best()


def _fixed_bytes(context: Context, sizes: Mapping[int, Footprint]) -> dict[str, float]:
    """Of the state that no size changes."""
    slots = context.script.slots
    fixed = {slot: sizes[slot] for slot in context.homes if all(type(size) is int for size in slots[slot].shape)}
    return resident_bytes(context, fixed)


def _finalize(captured: Capture, trial: Trial) -> CompiledPlan:
    context, options = trial.context, trial.context.options

    def replay_passes() -> list[tuple[str, fx.Graph]]:
        snapshots = [("capture", captured.graph)]
        passes = [each for each in PASSES if each not in SPLITTING or each in splitting_for(context.strategy)]
        run_passes(captured.graph, passes, replace(context), snapshots)
        return snapshots

    return CompiledPlan(
        graph=trial.graph,
        constants=captured.constants,
        script=captured.script,
        module_names=captured.module_names,
        options=options,
        costs=context.costs,
        strategy=context.strategy,
        sizes=context.sizes,
        batch_size=context.batch_size,
        keeps_eager_draws=keeps_eager_draws(trial.tasks, context),
        homes=context.homes,
        tasks=trial.tasks,
        simulation=trial.simulation,
        budgets=trial.budgets,
        joins=find_joins(trial.graph, context),
        split_share=split_share(trial.graph, context),
        is_training=captured.is_training,
        is_approximate=not all(map(is_present, options.devices)),
        replay_passes=replay_passes,
    )
