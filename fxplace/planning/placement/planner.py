"""Proposes placements and micro-batch counts, the most promising first. The simulator has the last word."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from fxplace.config.devices import Devices, device_of, shares_memory
from fxplace.planning.costs import MARGIN, Costs
from fxplace.planning.partition.solver import Infeasible, Machine, balance
from fxplace.planning.placement.estimate import DOES_NOT_FIT, Estimate, parted_forwards
from fxplace.planning.placement.owners import deal_owners
from fxplace.planning.placement.sides import moved_aside
from fxplace.planning.placement.solver_graph import solver_graph
from fxplace.planning.placement.strategy import Strategy, Weights
from fxplace.planning.placement.workload import Assignment, Workload

_MOST_AUTOMATIC_MICROBATCHES = 256
_MOST_A_DEVICE = 16
"""With many devices, the automatic count goes up to this many for each."""
_SEARCH_EFFORT = 0.25
_MOST_STAGES_WITH_SIDES = 8
_EXPOSED_COPIES = 0.1
"""The share of a copy that the solver counts where compute is to hide it: enough to prefer the narrower cut."""
_RECOMPUTED_SHARES = (0.25, 0.5, 0.75, 1.0)


class Proposal(NamedTuple):
    seconds: float
    family: str
    strategy: Strategy
    is_baseline: bool = False
    """Whether it is plain data parallelism, which the estimate is too rough to rule out."""
    has_sides: bool = False
    """Whether some devices take only forward work, or only weight gradients."""


@dataclass
class Planner:
    whole: Workload
    split: Workload | None
    """The same step cut into micro-batches, if it can be."""
    devices: Devices
    costs: Costs
    budgets: Mapping[str, float]
    microbatches: int | None
    may_evict: bool
    shards: int = 1
    """Every count of micro-batches must be a multiple of this."""
    may_recompute: bool = True

    def __post_init__(self) -> None:
        blocks = [block for workload in (self.whole, self.split) if workload for block in workload.blocks]
        self._layer_phases = list(dict.fromkeys(block.layer_phase for block in blocks))
        self._is_pinned = any(block.pin for block in blocks)
        self._is_free = not all(block.pin for block in blocks)
        work = sum(block.work for block in self.whole.blocks)
        speed = {name: self.costs.seconds(work, name) if blocks else 0.0 for name in self.devices}  # type: ignore[arg-type]
        # Speeds that differ by less than a measurement's noise keep the user's order.
        fastest = min(speed.values()) or 1.0
        # The ranks take turns, as the rows of the micro-batches do.
        in_turn = sorted(self.devices, key=self._place_in_its_rank) if self.shards > 1 else self.devices
        self._slowness = {name: round(math.log(max(speed[name] / fastest, 1), 1.5)) for name in self.devices}
        self._ranked = tuple(sorted(in_turn, key=self._slowness.__getitem__))
        self._accelerators = tuple(name for name in self._ranked if not device_of(name).is_host) or self._ranked
        cap = max(_MOST_AUTOMATIC_MICROBATCHES, _MOST_A_DEVICE * len(self.devices))
        self.most_microbatches = min(self.split.batch, cap) // self.shards * self.shards if self.split else 1

    def _place_in_its_rank(self, name: str) -> int:
        return [each for each in self.devices if device_of(each).rank == device_of(name).rank].index(name)

    def finalists(self, count: int) -> list[Proposal]:
        """The `count` most promising, then the baselines, and the best of each family with sides."""
        proposals = self.proposals()
        leaders = {each.family: each for each in reversed(proposals)}
        # The estimate errs alike within a family, so the best of another one tells the search more.
        ranked = sorted(proposals, key=lambda each: each.seconds * (1 if leaders[each.family] is each else MARGIN))
        chosen = [each for each in ranked if not each.has_sides][:count]
        extra = (each for each in ranked if (each.is_baseline or each.has_sides) and leaders[each.family] is each)
        return chosen + [each for each in extra if each not in chosen]

    def proposals(self) -> list[Proposal]:
        found, seen = [], []
        for family, assignment in self._assignments():
            if assignment in seen or self._is_barred(assignment):
                continue
            seen.append(assignment)
            is_data_parallel = len(self._accelerators) > 1 and set(assignment.values()) == {self._accelerators}
            for strategy in (Strategy(assignment), *self._fetching(assignment)):
                best = sorted(self._price(strategy), key=lambda priced: priced[0])[:2]
                found += [
                    Proposal(seconds, f"{family} {strategy.weights}", each, is_data_parallel and penalty < DOES_NOT_FIT)
                    for seconds, penalty, each in best
                ]
                if best and best[0][1] == 1:  # It fits, so there is no need for weights to move more.
                    break
            found += self._with_recomputation(family, Strategy(assignment))
        for family, strategy in self._with_sides():
            best = sorted(self._price(strategy), key=lambda priced: priced[0])[:1]
            proposals = [Proposal(seconds, family, each) for seconds, _, each in best]
            found += [each._replace(has_sides=True) for each in proposals + self._with_recomputation(family, strategy)]
        if self._could_use_all_cores():
            assignment = self._following()
            alone = Estimate(self.whole, Strategy(dict.fromkeys(assignment, ("cpu",))), self.costs, {})
            strategy = Strategy(assignment, sole_worker=self._ranked[0])
            found.append(Proposal(alone.seconds(1), "all cores", strategy))
        return sorted(found, key=lambda proposal: proposal.seconds)

    @property
    def replicas(self) -> Devices:
        """The longest list that a rule gives, or with no rules all accelerators."""
        pins = [block.pin for block in self.whole.blocks if block.pin]
        is_barred = any(block.barred.intersection(self._accelerators) for block in self.whole.blocks)
        return max(pins, key=len) if pins else () if is_barred else self._accelerators

    def _with_recomputation(self, family: str, strategy: Strategy) -> list[Proposal]:
        """Where backward runs elsewhere, computing activations again may be quicker than sending them."""
        if not self.may_recompute or not parted_forwards(self.split or self.whole, strategy.assignment):
            return []
        sent = min(seconds for seconds, _, _ in self._price(strategy))
        priced = (
            each for share in _RECOMPUTED_SHARES for each in self._price(replace(strategy, recomputed_across=share))
        )
        seconds, _, best = min(priced, key=lambda each: each[0])
        return [Proposal(seconds, f"{family} recomputed", best)] if seconds < sent else []

    def _with_sides(self) -> Iterator[tuple[str, Strategy]]:
        """The slowest or smallest devices work for the others. Among equal ones, a quarter or a third do."""
        if self.split is None or self._is_pinned or self.shards > 1:
            return
        kinds = {name: (self._slowness[name], -round(math.log(self.budgets[name], 1.5))) for name in self._accelerators}
        devices, total = tuple(sorted(kinds, key=kinds.__getitem__)), len(kinds)
        widths = {width for width in range(1, total) if kinds[devices[width - 1]] != kinds[devices[width]]}
        seen = []
        for width in sorted(widths or {total - total // 4, total - total // 3} - {total}):
            main, side = devices[:width], devices[width:]
            for together, phase in itertools.product(self._together_on(main), ("forward", "weight_grad")):
                for assignment in moved_aside(self.split, together, side, phase, self.costs, self.budgets):
                    if assignment not in seen and not self._is_barred(assignment):
                        seen.append(assignment)
                        weights = Weights.WITH_BACKWARD if phase == "forward" else Weights.WITH_FORWARD
                        yield f"{phase} aside", Strategy(assignment, weights=weights)

    def _together_on(self, devices: Devices) -> Iterator[Assignment]:
        """As replicas, and as stages."""
        assert self.split is not None
        if len(devices) <= (self.microbatches or self.split.batch):
            yield dict.fromkeys(self._layer_phases, devices)
        if 1 < len(devices) <= _MOST_STAGES_WITH_SIDES:
            with contextlib.suppress(Infeasible):
                yield self._solve([(name,) for name in devices], "contiguous")

    def last_resorts(self) -> Iterator[Strategy]:
        """The strategies that need the least memory. They do not depend on the budgets, so an error can quote them."""
        counts = dict.fromkeys((self.microbatches or self.most_microbatches, self.microbatches or self.shards))
        assignments = [self._following()]
        if self._is_free:
            with contextlib.suppress(Infeasible):
                assignments.append(self._solve([(name,) for name in self._accelerators], "contiguous", by_size=True))
        for assignment, count in itertools.product(assignments, counts):
            yield self.with_owners(Strategy(assignment, count))
        replicas = self._accelerators[: max(counts)] if not self._is_pinned else ()
        for strategy in self._fetching(dict.fromkeys(self._layer_phases, replicas) if replicas else assignments[0]):
            width = math.lcm(self.shards, max(map(len, strategy.assignment.values()), default=1))
            for count in dict.fromkeys((self.microbatches or min(width, self.most_microbatches), max(counts))):
                if count > 1 or strategy.weights is not Weights.FROM_HOST_BY_MICROBATCH:
                    yield self.with_owners(replace(strategy, microbatches=count))

    def with_owners(self, strategy: Strategy) -> Strategy:
        workload = self.split if self.split and strategy.microbatches > 1 else self.whole
        return replace(strategy, owners=deal_owners(workload, strategy))

    def _fetching(self, assignment: Assignment) -> Iterator[Strategy]:
        """The forms of a placement in which weights come and go. A pipeline's stages would have to take turns."""
        stages = {block.pin or assignment[block.layer_phase] for block in self.whole.blocks}
        if not stages or (len(stages) > 1 and not self._is_pinned):
            return
        readers = {name for stage in stages for name in stage}
        homes = {weight.home for weight in self.whole.weights.values()}
        has_replicas = any(not shares_memory(stage[0], name) for stage in stages for name in stage[1:])
        if has_replicas or any(home and not any(shares_memory(home, name) for name in readers) for home in homes):
            yield Strategy(assignment, weights=Weights.FETCHED)
        hosts = {device_of(name).host for name in readers}
        if not hosts <= set(self.devices) or any(device_of(name).is_host for name in readers):
            return
        if None in homes:
            yield Strategy(assignment, weights=Weights.FROM_HOST)
        if self.split is not None and len(hosts) == 1 and homes <= {None, *hosts}:
            yield Strategy(assignment, weights=Weights.FROM_HOST_BY_MICROBATCH)

    def _could_use_all_cores(self) -> bool:
        first = self.devices[0]
        is_one_host = len(self.devices) > 1 and all(shares_memory(first, name) for name in self.devices)
        homes = {weight.home for weight in self.whole.weights.values()}
        return (
            is_one_host and not self._is_pinned and homes <= {None, self._ranked[0]} and self.microbatches in (None, 1)
        )

    def _price(self, strategy: Strategy) -> Iterator[tuple[float, float, Strategy]]:
        """For each count of micro-batches worth trying: the seconds, and the factor in them for lack of memory."""
        is_replicated = self.split is not None and any(
            len(block.pin or strategy.assignment[block.layer_phase]) > 1 for block in self.split.blocks
        )
        needs_split = is_replicated or self.shards > 1 or strategy.weights is Weights.FROM_HOST_BY_MICROBATCH
        if self.split is None or (self.microbatches is None and not needs_split):
            whole = Estimate(self.whole, strategy, self.costs, self.budgets)
            penalty = whole.memory_penalty(1, self.may_evict)
            yield whole.seconds(1) * penalty, penalty, strategy
        if self.split is not None:
            estimate = Estimate(self.split, strategy, self.costs, self.budgets)
            least = math.lcm(estimate.replicas, self.shards)
            automatic = {
                min(self.most_microbatches, least << power) for power in range(self.most_microbatches.bit_length() + 1)
            } - {1}
            for count in [self.microbatches] if self.microbatches else sorted(automatic):
                counted = replace(strategy, microbatches=count, owners=estimate.owners)
                penalty = estimate.memory_penalty(count, self.may_evict)
                yield estimate.seconds(count) * penalty, penalty, counted

    def _is_barred(self, assignment: Assignment) -> bool:
        return self._is_free and any(
            not block.pin and block.barred.intersection(assignment[block.layer_phase]) for block in self.whole.blocks
        )

    def _assignments(self) -> Iterator[tuple[str, Assignment]]:
        yield "following", self._following()
        if not self._is_free or len(self.devices) == 1:
            return
        # The solver balances loads. This shortens the path instead, as few micro-batches need.
        yield (
            "weight gradients aside",
            {layer_phase: (self._ranked[layer_phase[1] == "weight_grad"],) for layer_phase in self._layer_phases},
        )
        most_replicas = (self.microbatches or self.split.batch) if self.split and not self._is_pinned else 1
        layers = len({layer for layer, _ in self._layer_phases})
        total = len(self._ranked)
        sizes = {
            total,
            len(self._accelerators),
            *(size for size in (2, 3, 4, 8, 16, 32, 64, 128) if total / 8 <= size < total),
        }
        shapes = [
            ("contiguous", size // replicas, replicas)
            for size in sorted(sizes)
            for replicas in range(1, min(size, most_replicas) + 1)
            if size % replicas == 0 and size // replicas <= layers
        ]
        widths = [width for width in range(1, most_replicas + 1) if total % width == 0 and total // width <= 16]
        for width in widths[:1]:
            shapes += [(family, total // width, width) for family in ("scattered", "parted")]
        for family, stages, replicas in shapes:
            stage_devices = [self._ranked[stage * replicas : (stage + 1) * replicas] for stage in range(stages)]
            with contextlib.suppress(Infeasible):
                solved = self._solve(stage_devices, family)
                yield f"{family} {stages}x{replicas}", solved
                # The solver charges copies to the devices, so over a slow link it leaves stages idle.
                if family == "contiguous" and most_replicas > 1 and len(set(solved.values())) < stages:
                    yield f"overlapped {stages}x{replicas}", self._solve(stage_devices, family, exposed=_EXPOSED_COPIES)

    def _following(self) -> Assignment:
        """Free work goes where its weights live, else where the work before it ran. With no pins, on one device."""
        forward: dict[int, Devices] = {}
        workload = self.split or self.whole
        for block in workload.blocks:
            homes = [workload.weights[slot].home for slot in sorted(block.weights)]
            first = block.pin or next(((home,) for home in homes if home and self._is_worth_following(home)), None)
            if first and block.layer_phase[1] == "forward":
                forward.setdefault(block.layer_phase[0], first)
        last = next(iter(forward.values()), self._ranked[:1])
        for layer, _ in self._layer_phases:
            last = forward.setdefault(layer, last)
        return {layer_phase: forward[layer_phase[0]] for layer_phase in self._layer_phases}

    def _is_worth_following(self, home: str) -> bool:
        return not device_of(home).is_host or device_of(self._ranked[0]).is_host

    def _solve(self, stages: list[Devices], family: str, by_size: bool = False, exposed: float = 1) -> Assignment:
        if len(stages) == 1 and not self._is_pinned:  # If it does not fit, its weights may yet be fetched by layer.
            return dict.fromkeys(self._layer_phases, stages[0])
        workload, enough = self.split or self.whole, 4 * len(stages) * len(stages[0])  # To fill the pipeline.
        count = self.microbatches or (min(workload.batch, enough) if self.split else 1)
        graph = solver_graph(workload, stages, count, self.costs, is_parted=family == "parted", by_size=by_size)
        for *_, edge in graph.edges(data=True):
            edge["cost"] *= exposed
        machines = [
            Machine(math.inf if by_size else min(self.budgets.get(name, math.inf) for name in stage))
            for stage in stages
        ]
        solution = balance(graph, machines, effort=_SEARCH_EFFORT, contiguous=family == "contiguous")
        solved = {block.layer_phase: stages[solution[at]] for at, block in enumerate(workload.blocks) if not block.pin}
        return {**self._following(), **solved}
