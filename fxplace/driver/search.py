"""Finds the fastest strategy that fits: the planner proposes, the passes build, the simulator prices."""

import functools
import gc
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from torch import fx

from fxplace.config.devices import device_of
from fxplace.core import ir
from fxplace.driver.diagnostics import explain_shortfall
from fxplace.driver.pass_list import PLACING, PREPARING, run_passes, splitting_for
from fxplace.driver.trial import Trial, price
from fxplace.errors import MemoryBudgetError, MissingKernelError
from fxplace.passes.costing import cost_nodes
from fxplace.passes.heads import is_fused_attention
from fxplace.passes.support.batch_layout import batch_layout
from fxplace.passes.support.context import Context
from fxplace.passes.support.tile_labels import widening_matmuls
from fxplace.passes.support.workload import is_planned, layer_phase_of, summarise
from fxplace.planning.costs import MARGIN
from fxplace.planning.memory.footprint import Footprint
from fxplace.planning.memory.headroom import room_in
from fxplace.planning.placement.planner import Planner, Proposal
from fxplace.planning.placement.strategy import Overlap, Strategy, Weights

_NODES_TO_TRY = 30_000
"""The search is bounded by work: it starts from about this many nodes' worth of proposals, and from at least three."""
_MOST_UNCOLLECTED = 200_000
"""Nodes. A graph is full of cycles, and the collector is paused during a call."""
_TILE_COPIES = 8
"""A loop holds about this many times its matmul's tile: casts to single precision, activations and gradients."""
_MOST_TILES = 256
_FEWEST_TOKENS = 512
"""For each replica that shares a row. With fewer, its matmuls are too small to pay for the all-to-alls."""
_EVICTION_STEPS = (0.25, 0.5, 0.75, 1.0, 1.5, 2.0)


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
        """`graph` is as captured."""
        self.graph = run_passes(graph, PREPARING, context)
        self._context = context = replace(context, batch_size=batch_layout(self.graph, context).size)
        self._footprints = footprints
        self._budgets = budgets
        self._room = room_in(budgets, communicators={})
        self._progress = progress
        self._graphs: dict[tuple[int, int], fx.Graph] = {}
        self._most = context.batch // context.options.shards * context.options.shards
        self._count = microbatches and min(microbatches, self._most)
        self._may_sketch = True
        self._uncollected = 0
        self.on_trial: Callable[[], None] = lambda: None

    def _context_for(self, strategy: Strategy) -> Context:
        context = replace(self._context, strategy=strategy)
        return replace(context, batch_size=batch_layout(self.graph, context).size) if strategy.head_groups else context

    def _costed(self, strategy: Strategy) -> fx.Graph:
        """The graph up to the placing passes, which many strategies share."""
        splitting = splitting_for(strategy)
        if (key := (len(splitting), strategy.head_groups)) not in self._graphs:
            self._graphs[key] = run_passes(self.graph, [*splitting, cost_nodes], self._context_for(strategy))
        return self._graphs[key]

    @property
    def _whole(self) -> fx.Graph:
        return self._costed(Strategy())

    @functools.cached_property
    def planner(self) -> Planner:
        context, options, count = self._context, self._context.options, self._count
        may_split = count != 1 and context.batch > 1 and (count or len(options.devices) > 1 or self._may_run_short())
        return Planner(
            summarise(self._whole, context, self._footprints),
            summarise(self._costed(Strategy(microbatches=2)), context, self._footprints) if may_split else None,
            options.devices,
            context.costs,
            self._room,
            count if may_split else 1,
            may_evict=options.offload is not False or options.recompute is not False,
            shards=options.shards,
            may_recompute=options.recompute == "auto",
        )

    def _may_run_short(self) -> bool:
        everything = sum(map(ir.nbytes, (node for node in ir.values(self._whole) if not ir.is_view(node))))
        state = sum(footprint.resident for footprint in self._footprints.values())
        return everything + state > min(self._room.values(), default=math.inf)

    def with_known(self, strategy: Strategy) -> Trial | None:
        """A strategy that an earlier search chose, if it suits this graph and fits as it is."""
        if strategy.head_groups:
            if strategy.head_groups != self._head_groups():
                return None
        elif strategy.microbatches != (self._count or min(strategy.microbatches, self._most)):
            return None
        graph = self._costed(strategy)
        if any(layer_phase_of(node) not in strategy.assignment for node in filter(is_planned, ir.values(graph))):
            return None
        try:
            trial = self._try(strategy, is_final=True)
        except MissingKernelError:
            return None
        return None if trial.overfull else trial

    def best(self) -> Trial:
        """Start from each promising proposal, and make single changes for as long as the simulator finds a gain."""
        best, bar, visited = None, math.inf, []
        count = min(8, max(3, _NODES_TO_TRY // len(self._whole.nodes)))
        for proposal in (*self._across_tokens(), *self.planner.finalists(count)):
            if proposal.seconds > MARGIN * bar and not proposal.is_baseline:
                continue
            pending = [self._try(self._with_schedule(proposal.strategy))]
            while pending:
                if (trial := pending.pop()).context.strategy in visited:
                    continue
                visited.append(trial.context.strategy)
                if trial.overfull:
                    pending += self._nearer_to_fitting(trial) if trial.cost < MARGIN * bar else []
                    continue
                if trial.cost < bar:
                    best, bar = trial, trial.cost
                changed = map(self._try, self._quicker(trial, bar))
                gains = [each for each in changed if each.cost < trial.cost and not each.overfull]
                pending += heapq.nsmallest(1, gains, key=lambda each: each.cost)
        final = self._try((best or self._leanest()).context.strategy, is_final=True)
        if final.overfull and self._may_sketch:  # The micro-batches that were left out have added to a peak.
            self._may_sketch = False
            return self.best()
        return final

    def _head_groups(self) -> int:
        """The count of replicas, if the rows are too few to go round and long enough to be shared. Else 0."""
        context, count = self._context, len(self.planner.replicas)
        options = context.options
        is_free = (
            options.microbatches is None and options.batch_dim == 0 and options.shards == 1 and not options.staleness
        )
        if not is_free or context.batch >= count or not any(map(is_fused_attention, self.graph.nodes)):
            return 0
        return count if self._context_for(Strategy(head_groups=count)).batch >= _FEWEST_TOKENS * count else 0

    def _across_tokens(self) -> Iterator[Proposal]:
        """The estimate knows only rows. So this goes first, and fetches by layer only if nothing else has fitted."""
        if count := self._head_groups():
            strategy = Strategy(microbatches=count, head_groups=count)
            assignment = dict.fromkeys(map(layer_phase_of, ir.values(self._costed(strategy))), self.planner.replicas)
            for seconds, weights in ((0.0, Weights.WITH_FORWARD), (math.inf, Weights.FETCHED)):
                placed = replace(strategy, assignment=assignment, weights=weights)
                yield Proposal(seconds, "tokens", self.planner.with_owners(placed))

    def _nearer_to_fitting(self, trial: Trial) -> list[Trial]:
        """The change that comes nearest without fitting, and the quickest that fits. The first may yet overtake it."""
        changed: list[Trial] = []
        for way in self._leaner(trial):
            changed += itertools.islice((each for each in map(self._try, way) if each.excess < trial.excess), 1)
        nearer = heapq.nsmallest(1, (each for each in changed if each.overfull), key=lambda each: each.excess)
        return nearer + heapq.nsmallest(1, (each for each in changed if not each.overfull), key=lambda each: each.cost)

    def _quicker(self, trial: Trial, bar: float) -> Iterator[Strategy]:
        """Other ways to run the same placement, between which only the simulator can choose."""
        strategy, stages, options = trial.context.strategy, trial.stages, self._context.options
        if strategy.weights.are_fetched:
            return
        may_reorder = options.schedule == "auto" and len(stages) > 1
        # A schedule's cap counts stages alone, so a pipeline over a slow link needs more micro-batches in flight.
        may_deepen = may_reorder and not (options.staleness or strategy.evicted or strategy.in_flight)
        if may_deepen and (in_flight := trial.in_flight_to_hide_copies()):
            yield replace(strategy, in_flight=in_flight)
        if trial.cost > MARGIN**2 * bar:  # What follows gains less than that.
            return
        # It holds more, and a plan that has had to evict has no room for that.
        if may_reorder and strategy.schedule != "zero-bubble" and not (strategy.evicted and trial.is_sketch):
            yield replace(strategy, schedule="zero-bubble")
        # A host pays for each message with its own time, which can be more than hiding the message saves.
        has_host_replicas = any(len({each.rank for each in map(device_of, own) if each.is_host}) > 1 for own in stages)
        if has_host_replicas and strategy.overlap is Overlap.FULL:
            yield replace(strategy, overlap=Overlap.WHOLE_TASKS)

    def _leaner(self, trial: Trial) -> Iterator[list[Strategy]]:
        """Each way to hold less: about as far as it would have to go alone, and further in case that gains nothing."""
        strategy = trial.context.strategy
        shares = {name: trial.share_that_fits(name) for name in trial.overfull}
        if min(shares.values()) <= 0:
            return
        ladders = [
            [
                (name, step)
                for step in self._eviction_steps()
                if step > strategy.evicted.get(name, 0) and step >= 1 - fits
            ]
            for name, fits in shares.items()
        ]
        rungs = [replace(strategy, evicted={**strategy.evicted, **dict(each)}) for each in zip(*ladders, strict=False)]
        yield rungs[:1] + rungs[1:][-2:]
        factor = 2 ** math.ceil(-math.log2(min(shares.values())))
        free = min(trial.room[name] - trial.resident(name) for name in shares)
        widest = strategy.tile_bytes or self._widest(strategy)
        if (tile_bytes := math.ceil(max(min(widest / factor, free / _TILE_COPIES), free / _TILE_COPIES**2))) < widest:
            yield [replace(strategy, tile_bytes=tile_bytes)]
        count = min(strategy.microbatches * factor, self.planner.most_microbatches)
        if count > strategy.microbatches and not (self._count or strategy.sole_worker):
            yield [self.planner.with_owners(replace(strategy, microbatches=count))]

    def _widest(self, strategy: Strategy) -> int:
        """The bytes of the largest activation that tiles could divide."""
        context = self._context_for(strategy)
        matmuls, _ = widening_matmuls(self._costed(strategy), context)
        return max((ir.local_bytes(node, context.share) for node in matmuls), default=0)

    def _with_schedule(self, strategy: Strategy) -> Strategy:
        schedule = self._context.options.schedule
        return strategy if schedule == "auto" else replace(strategy, schedule=schedule)

    def _eviction_steps(self) -> tuple[float, ...]:
        options = self._context.options
        has_host = not all(device_of(name).is_host for name in options.devices)
        ways = (options.offload == "auto" and has_host) + (options.recompute == "auto")
        return tuple(step for step in _EVICTION_STEPS if step <= ways)

    def _lean_strategies(self) -> Iterator[Strategy]:
        for strategy in map(self._with_schedule, self.planner.last_resorts()):
            tiles = dict.fromkeys((None, -(-self._widest(strategy) // _MOST_TILES) or None))
            for tile_bytes, share in itertools.product(tiles, dict.fromkeys((0.0, *self._eviction_steps()[-1:]))):
                evicted = dict.fromkeys(self._context.options.devices, share) if share else {}
                yield replace(strategy, evicted=evicted, tile_bytes=tile_bytes, overlap=Overlap.NO_PREFETCH)

    def _leanest(self) -> Trial:
        closest: Trial | None = None
        for trial in map(self._try, self._lean_strategies()):
            if not trial.overfull:
                return trial
            if closest is None or trial.excess < closest.excess:
                closest = trial
        assert closest is not None
        raise MemoryBudgetError(explain_shortfall(closest))

    def _try(self, strategy: Strategy, is_final: bool = False) -> Trial:
        """Only a graph that may run is verified, which takes a third of the time, and surely simulated whole."""
        self._progress(f"trying {strategy.microbatches} micro-batch(es), {strategy.policy}")
        self.on_trial()
        self._uncollected += len(self.graph.nodes)
        if self._uncollected > _MOST_UNCOLLECTED:
            gc.collect()
            self._uncollected = 0
        context = self._context_for(strategy)
        graph = run_passes(self._costed(strategy), PLACING, context, is_verified=is_final)
        return price(graph, context, self._footprints, self._budgets, self._may_sketch and not is_final)
