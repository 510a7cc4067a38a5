"""Finds the fastest strategy that fits: the planner proposes, the passes build, the simulator prices."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from torch import fx

from fxplace.config.devices import device_of
from fxplace.core import ir
from fxplace.core.machine import gc_pause
from fxplace.driver.diagnostics import explain_shortfall
from fxplace.driver.pass_list import PLACING, SPLITTING, run_passes
from fxplace.driver.trial import Trial, price
from fxplace.errors import MemoryBudgetError, MissingKernelError
from fxplace.passes.costing import cost_nodes
from fxplace.passes.support.context import Context
from fxplace.passes.support.workload import is_planned, layer_phase_of, summarise
from fxplace.planning.footprint import Footprint
from fxplace.planning.headroom import usable
from fxplace.planning.placement.planner import Planner, Proposal
from fxplace.planning.placement.strategy import Overlap, Strategy, Weights

_NODES_TO_TRY = 30_000
"""The search is bounded by work: it builds about this many nodes' worth of strategies, and at least three."""
_HOPELESS = 1.3
"""A proposal is skipped if its estimate is this many times that of one that fits."""
_WORTH_MEMORY = 0.95
"""More micro-batches in flight must bring the step down to this share of its time."""
_EVICTION_STEPS = (0.25, 0.5, 0.75, 1.0, 1.5, 2.0)


def _is_serial(strategy: Strategy) -> bool:
    return strategy.microbatches == 1 and len(set(strategy.assignment.values())) == 1


class Search:
    def __init__(
        self,
        graph: fx.Graph,
        context: Context,
        footprints: Mapping[int, Footprint],
        budgets: Mapping[str, int],
        microbatches: int | None,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._context = context
        self._footprints = footprints
        self._given_budgets = budgets
        self._budgets = {name: usable(name, budget) for name, budget in budgets.items()}
        self._progress = progress
        self._prepared = graph
        self._most = context.batch // context.options.shards * context.options.shards
        self._count = microbatches and min(microbatches, self._most)
        self.on_trial: Callable[[], None] = lambda: None

    @functools.cached_property
    def _whole(self) -> fx.Graph:
        return run_passes(self._prepared, [cost_nodes], self._context)

    @functools.cached_property
    def _split(self) -> fx.Graph:
        return run_passes(self._prepared, [*SPLITTING, cost_nodes], self._context)

    @functools.cached_property
    def planner(self) -> Planner:
        context, options, count = self._context, self._context.options, self._count
        may_split = count != 1 and context.batch > 1 and (count or len(options.devices) > 1 or self._may_run_short())
        return Planner(
            summarise(self._whole, context, self._footprints),
            summarise(self._split, context, self._footprints) if may_split else None,
            options.devices,
            context.costs,
            self._budgets,
            count if may_split else 1,
            may_evict=options.offload is not False or options.recompute is not False,
            shards=options.shards,
            may_recompute=options.recompute == "auto",
        )

    def _may_run_short(self) -> bool:
        everything = sum(map(ir.nbytes, (node for node in ir.values(self._whole) if not ir.is_view(node))))
        state = sum(footprint.resident for footprint in self._footprints.values())
        return everything + state > min(self._budgets.values(), default=math.inf)

    def with_known(self, strategy: Strategy) -> Trial | None:
        """A strategy that an earlier search chose, if it suits this graph and fits as it is."""
        if strategy.microbatches != (self._count or min(strategy.microbatches, self._most)):
            return None
        graph = self._split if strategy.microbatches > 1 else self._whole
        if any(layer_phase_of(node) not in strategy.assignment for node in filter(is_planned, ir.values(graph))):
            return None
        try:
            trial = self._try(strategy)
        except MissingKernelError:
            return None
        return None if self._overfull(trial) else trial

    def best(self) -> Trial:
        fitting: list[Trial] = []
        bar = math.inf
        proposals = self.planner.proposals()
        # The estimate is too rough on memory to rule out plain data parallelism, with weights kept or streamed.
        certain = list({each.family: each for each in reversed(proposals) if each.is_data_parallel}.values())
        finalists = self._finalists(proposals)
        for proposal in (*finalists, *(each for each in certain if each not in finalists)):
            # The estimate leaves out what hand-overs cost, so it must not rule out a plan that has none.
            may_win = proposal.seconds <= bar or (_is_serial(proposal.strategy) and proposal.seconds < fitting[0].cost)
            if (may_win or proposal in certain) and (trial := self._fit(proposal.strategy)):
                fitting.append(self._deepened(trial))
                # A proposal that had to evict is slower than its estimate, so the others are still worth a try.
                bar = min(
                    bar,
                    _HOPELESS
                    * max(proposal.seconds, trial.simulation.step_time if trial.context.strategy.evicted else 0),
                )
                fitting = sorted(fitting, key=lambda trial: trial.cost)[:2]
        if not fitting:
            return self._leanest()
        for trial in fitting[: 1 if len(self._whole.nodes) > _NODES_TO_TRY / 8 else 2]:
            fitting += [other for other in map(self._try, self._variations(trial)) if not self._overfull(other)]
        return min(fitting, key=lambda trial: trial.cost)

    def _deepened(self, trial: Trial) -> Trial:
        """A schedule's cap counts stages alone, so a pipeline over a slow link needs more micro-batches in flight."""
        options, strategy = self._context.options, trial.context.strategy
        is_fixed = options.schedule != "auto" or options.staleness
        is_short_of_memory = strategy.evicted or strategy.weights.are_streamed
        if is_fixed or is_short_of_memory or len(trial.stages) < 2:
            return trial
        if (in_flight := trial.in_flight_to_hide_copies()) is None:
            return trial
        deeper = self._try(replace(strategy, in_flight=in_flight))
        return deeper if deeper.cost < _WORTH_MEMORY * trial.cost and not self._overfull(deeper) else trial

    def _variations(self, trial: Trial) -> Iterator[Strategy]:
        """Other ways to run the same placement, between which only the simulator can choose."""
        strategy, stages = trial.context.strategy, trial.stages
        if strategy.weights.are_streamed:
            return
        if self._context.options.schedule == "auto" and len(stages) > 1:
            yield replace(strategy, schedule="zero-bubble")
        # A host pays for each message with its own time, which can be more than hiding the message saves.
        if any(len({each.rank for each in map(device_of, stage) if each.is_host}) > 1 for stage in stages):
            yield replace(strategy, overlap=Overlap.WHOLE_TASKS)

    def _finalists(self, proposals: list[Proposal]) -> list[Proposal]:
        """The best of each family first, since the estimate errs alike within a family."""
        with_sides = [each for each in proposals if each.has_sides]
        proposals = [each for each in proposals if not each.has_sides]
        leaders = {proposal.family: proposal for proposal in reversed(proposals)}
        ranked = sorted(
            proposals, key=lambda proposal: proposal.seconds * (1 if leaders[proposal.family] is proposal else 1.1)
        )
        count = min(8, max(3, _NODES_TO_TRY // len(self._whole.nodes)))
        # Those with sides come last, and so are tried only if they look near the best of the others.
        return ranked[:count] + list({each.family: each for each in reversed(with_sides)}.values())

    def _with_schedule(self, strategy: Strategy) -> Strategy:
        schedule = self._context.options.schedule
        return strategy if schedule == "auto" else replace(strategy, schedule=schedule)

    def _fit(self, strategy: Strategy) -> Trial | None:
        """Evict more and more on the devices that run over, until none does."""
        trial = self._try(self._with_schedule(strategy))
        while overfull := self._overfull(trial):
            evicted = dict(trial.context.strategy.evicted)
            resident = defaultdict(float, trial.simulation.setting.resident)
            for device in overfull:
                room, held = (
                    trial.room(device, self._given_budgets) - resident[device],
                    trial.simulation.peak_memory[device] - resident[device],
                )
                steps = [
                    step
                    for step in self._eviction_steps()
                    if step > evicted.get(device, 0) and (step >= 1 - room / held or step >= 1)
                ]
                if room <= 0:
                    return None
                if not steps:
                    return self._fit_smaller(strategy, held / room)
                evicted[device] = steps[0]
            trial = self._try(replace(trial.context.strategy, evicted=evicted))
        return trial

    def _fit_smaller(self, strategy: Strategy, excess: float) -> Trial | None:
        """With a fetch for each micro-batch, the estimate favours fewer than can fit."""
        count = strategy.microbatches << max(1, math.ceil(math.log2(excess)))
        may_grow = (
            strategy.weights is Weights.FROM_HOST_BY_MICROBATCH
            and not self._count
            and count <= self.planner.most_microbatches
        )
        return self._fit(replace(strategy, microbatches=count)) if may_grow else None

    def _eviction_steps(self) -> tuple[float, ...]:
        options = self._context.options
        has_host = not all(device_of(name).is_host for name in options.devices)
        ways = (options.offload == "auto" and has_host) + (options.recompute == "auto")
        return tuple(step for step in _EVICTION_STEPS if step <= ways)

    def _lean_strategies(self) -> Iterator[Strategy]:
        for strategy in map(self._with_schedule, self.planner.last_resorts()):
            for share in dict.fromkeys((0.0, *self._eviction_steps()[-1:])):
                yield replace(
                    strategy,
                    evicted=dict.fromkeys(self._context.options.devices, share) if share else {},
                    overlap=Overlap.NO_PREFETCH,
                )

    def _leanest(self) -> Trial:
        closest: Trial | None = None
        for trial in map(self._try, self._lean_strategies()):
            if not self._overfull(trial):
                return trial
            if closest is None or self._excess(trial) < self._excess(closest):
                closest = trial
        assert closest is not None
        raise MemoryBudgetError(explain_shortfall(closest, self._given_budgets))

    def _excess(self, trial: Trial) -> float:
        peaks = trial.simulation.peak_memory
        return max(peaks[device] / trial.room(device, self._given_budgets) for device in self._overfull(trial))

    def _overfull(self, trial: Trial) -> list[str]:
        return trial.overfull(self._given_budgets)

    @gc_pause.paused()  # It would search the millions of small objects of a large schedule over and over.
    def _try(self, strategy: Strategy) -> Trial:
        self._progress(f"trying {strategy.microbatches} micro-batch(es), {strategy.policy}")
        self.on_trial()
        context = replace(self._context, strategy=strategy)
        graph = run_passes(self._split if strategy.microbatches > 1 else self._whole, PLACING, context)
        return price(graph, context, self._footprints)
