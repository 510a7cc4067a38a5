"""Finds the fastest strategy that fits: the planner proposes, the passes build, the simulator prices."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from torch import fx

from fxplace.config.devices import device_of
from fxplace.core import gc_pause, ir
from fxplace.driver.diagnostics import explain_shortfall
from fxplace.driver.pass_list import PLACING, SPLITTING, run_passes
from fxplace.errors import MemoryBudgetError
from fxplace.passes.microbatches import batch_size
from fxplace.passes.support.context import Context
from fxplace.passes.support.task_graph import build_tasks
from fxplace.passes.support.workload import summarise
from fxplace.planning.costs import no_work
from fxplace.planning.footprint import Footprint
from fxplace.planning.headroom import usable
from fxplace.planning.placement.planner import Planner, Proposal
from fxplace.planning.placement.workload import Strategy
from fxplace.planning.schedule.simulator import CommitCost, Setting, Simulation, simulate
from fxplace.planning.schedule.tasks import TaskGraph

_NODES_TO_TRY = 30_000
"""The search is bounded by work: it builds about this many nodes' worth of strategies, and at least three."""
_HOPELESS = 1.3
"""A proposal is skipped if its estimate is this many times that of one that fits."""
_WORTH_A_DEVICE = 0.97
_EVICTION_STEPS = (0.25, 0.5, 0.75, 1.0, 1.5, 2.0)


@dataclass
class Trial:
    context: Context
    graph: fx.Graph
    tasks: TaskGraph
    simulation: Simulation

    @property
    def cost(self) -> float:
        """Its time, with a small handicap for each doubling of the devices, so that a tie goes to the fewer."""
        used = {device for task in self.tasks.tasks if task.kind == "compute" for device in task.devices}
        return float(self.simulation.step_time / _WORTH_A_DEVICE ** math.log2(max(len(used), 1)))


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
        self._whole = graph
        self._split: fx.Graph | None = None
        options = context.options
        context.batch = batch_size(graph, context)
        count = microbatches and min(microbatches, context.batch)
        if count != 1 and context.batch > 1 and (count or len(options.devices) > 1 or self._may_run_short()):
            self._split = run_passes(graph, SPLITTING, context)
        self.planner = Planner(
            summarise(graph, context, footprints),
            summarise(self._split, context, footprints) if self._split else None,
            options.devices,
            context.costs,
            self._budgets,
            count if self._split else 1,
            may_evict=options.offload is not False or options.recompute is not False,
        )

    def _may_run_short(self) -> bool:
        everything = sum(map(ir.nbytes, (node for node in ir.values(self._whole) if not ir.is_view(node))))
        state = sum(footprint.resident for footprint in self._footprints.values())
        return everything + state > min(self._budgets.values(), default=math.inf)

    def best(self) -> Trial:
        fitting: list[Trial] = []
        bar = math.inf
        for proposal in self._finalists(self.planner.proposals()):
            # The estimate leaves out what hand-overs cost, so it must not rule out a plan that has none.
            may_win = proposal.seconds <= bar or (_is_serial(proposal.strategy) and proposal.seconds < fitting[0].cost)
            if may_win and (trial := self._fit(proposal.strategy)):
                fitting.append(trial)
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

    def _variations(self, trial: Trial) -> Iterator[Strategy]:
        """Other ways to run the same placement, between which only the simulator can choose."""
        strategy, tasks = trial.context.strategy, trial.tasks.tasks
        stages = {task.devices for task in tasks if task.role == "input_grad"}
        if self._context.options.schedule == "auto" and len(stages) > 1:
            yield replace(strategy, schedule="zero-bubble")
        # A host pays for each message with its own time, which can be more than hiding the message saves.
        if any(len({each.rank for each in map(device_of, stage) if each.is_host}) > 1 for stage in stages):
            yield replace(strategy, overlaps_comm=False)

    def _finalists(self, proposals: list[Proposal]) -> list[Proposal]:
        """The best of each family first, since the estimate errs alike within a family."""
        leaders = {proposal.family: proposal for proposal in reversed(proposals)}
        ranked = sorted(
            proposals, key=lambda proposal: proposal.seconds * (1 if leaders[proposal.family] is proposal else 1.1)
        )
        return ranked[: min(8, max(3, _NODES_TO_TRY // len(self._whole.nodes)))]

    def _with_schedule(self, strategy: Strategy) -> Strategy:
        schedule = self._context.options.schedule
        return strategy if schedule == "auto" else replace(strategy, schedule=schedule)

    def _fit(self, strategy: Strategy) -> Trial | None:
        """Evict more and more on the devices that run over, until none does."""
        trial = self._try(self._with_schedule(strategy))
        while overfull := self._overfull(trial):
            evicted = dict(trial.context.strategy.evicted)
            resident = self._resident(trial.context)
            for device in overfull:
                room, held = (
                    self._budgets[device] - resident[device],
                    trial.simulation.peak_memory[device] - resident[device],
                )
                steps = [
                    step
                    for step in self._eviction_steps()
                    if step > evicted.get(device, 0) and (step >= 1 - room / held or step >= 1)
                ]
                if room <= 0 or not steps:
                    return None
                evicted[device] = steps[0]
            trial = self._try(replace(trial.context.strategy, evicted=evicted))
        return trial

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
                    prefetches=False,
                )

    def _leanest(self) -> Trial:
        closest: Trial | None = None
        for trial in map(self._try, self._lean_strategies()):
            if not self._overfull(trial):
                return trial
            if closest is None or self._excess(trial) < self._excess(closest):
                closest = trial
        assert closest is not None
        peaks, resident = closest.simulation.peak_memory, self._resident(closest.context)
        raise MemoryBudgetError(explain_shortfall(closest.graph, closest.context, peaks, self._given_budgets, resident))

    def _excess(self, trial: Trial) -> float:
        return max(trial.simulation.peak_memory[device] / self._budgets[device] for device in self._overfull(trial))

    def _overfull(self, trial: Trial) -> list[str]:
        return [name for name, peak in trial.simulation.peak_memory.items() if peak > self._budgets.get(name, math.inf)]

    @gc_pause.paused()  # It would search the millions of small objects of a large schedule over and over.
    def _try(self, strategy: Strategy) -> Trial:
        self._progress(f"trying {strategy.microbatches} micro-batch(es), {strategy.schedule}")
        context = replace(self._context, strategy=strategy)
        graph = run_passes(self._split if self._split and strategy.microbatches > 1 else self._whole, PLACING, context)
        tasks = build_tasks(graph, context)
        options = context.options
        setting = Setting(
            strategy.schedule,
            self._commits(graph, context),
            self._resident(context),
            budgeted=list(filter(context.is_budgeted, options.devices)),
            priced_as={name: device_of(name).host for name in options.devices if strategy.has_all_cores},
            prefetches=strategy.prefetches,
            processes=list({device_of(name).rank: name for name in options.devices}.values()),
            slots=len(context.script.slots),
        )
        return Trial(context, graph, tasks, simulate(tasks, setting, context.costs))

    def _resident(self, context: Context) -> dict[str, float]:
        resident: dict[str, float] = defaultdict(float)
        for index, slot in enumerate(context.script.slots):
            for device in (
                [context.homes[index]] if index in context.homes else () if slot.has_home else context.everywhere(slot)
            ):
                resident[device] += self._footprints[index].resident
        return resident

    def _commits(self, graph: fx.Graph, context: Context) -> list[CommitCost]:
        commits = [CommitCost(is_commit=segment.commit is not None) for segment in context.script.segments]
        updated: dict[tuple[int, str], list[Footprint]] = defaultdict(list)
        for node in graph.find_nodes(op="call_function", target=ir.update):
            updated[node.meta["segment"], node.meta["device"]].append(self._footprints[node.meta["slot"]])
        for (segment, device), footprints in updated.items():
            # The optimizer runs on the caller's thread, which has all of the host's cores.
            runner = device_of(device).host if device_of(device).is_host else device
            work = commits[segment].work
            work[runner] = sum((each.update for each in footprints), work.get(runner, no_work()))
            scratch = sum(each.scratch_together for each in footprints) + max(each.scratch_alone for each in footprints)
            commits[segment].scratch[device] = scratch - sum(each.grad for each in footprints)
        return commits
