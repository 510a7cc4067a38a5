"""A placed graph with its simulated time and memory."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from torch import fx

from fxplace.config.devices import device_of
from fxplace.config.rules import BACKWARD
from fxplace.core import ir
from fxplace.driver.replay_choice import choose_replays
from fxplace.passes.support.context import Context
from fxplace.passes.support.task_graph import build_tasks
from fxplace.planning.costs import MARGIN, no_work
from fxplace.planning.footprint import Footprint
from fxplace.planning.headroom import usable
from fxplace.planning.placement.strategy import Strategy
from fxplace.planning.schedule.connections import communicators_on, nccl_groups
from fxplace.planning.schedule.ledger import CommitCost
from fxplace.planning.schedule.replays import NO_ROOM
from fxplace.planning.schedule.simulator import Setting, Simulation, Simulator, sketch
from fxplace.planning.schedule.tasks import TaskGraph
from fxplace.planning.schedule.two_batches import TurnSimulator

_MANY_INSTANCES = 30_000


@dataclass
class Trial:
    context: Context
    graph: fx.Graph
    tasks: TaskGraph
    simulation: Simulation
    is_sketch: bool = False
    """Whether only the first micro-batches were simulated. It can be compared, but not run."""

    @property
    def cost(self) -> float:
        """Its time with a handicap, so that a close call goes to the simpler plan.

        Each doubling of the devices, and each departure from the usual way to run them, is one more thing that the
        cost model may have wrong. Independent errors grow with the root of their number.
        """
        used = {
            device for task in self.tasks.tasks if task.kind == "compute" and task.work.any() for device in task.devices
        }
        strategy = self.context.strategy
        risks = math.log2(len(used) or 1) + bool(strategy.in_flight) + bool(strategy.remade)
        return float(self.simulation.step_time * MARGIN ** math.sqrt(risks))

    @property
    def stages(self) -> set[tuple[str, ...]]:
        """The groups of devices through which backward passes."""
        return {task.devices for task in self.tasks.tasks if task.role == "input_grad"}

    def in_flight_to_hide_copies(self) -> int | None:
        """By Little's law: one micro-batch's round trip over the pace of its slowest resource, and one to spare."""
        seconds: dict[str, float] = defaultdict(float)
        for span in self.simulation.spans:
            if span.instance and span.instance.microbatch == 0:
                seconds[span.resource] += span.end - span.start
        round_trip = sum(seconds.values())
        if round_trip <= MARGIN * sum(seconds[name] for name in self.context.options.devices):
            return None
        return min(math.ceil(round_trip / max(seconds.values())) + 1, self.context.strategy.microbatches)

    @functools.cached_property
    def communicators(self) -> Counter[str]:
        return communicators_on(nccl_groups(self.tasks, self.simulation))

    def room(self, device: str, budgets: Mapping[str, int]) -> int:
        """The bytes of tensors that fit beside this plan's communicators."""
        return usable(device, budgets[device], self.communicators[device])

    def resident(self, device: str) -> float:
        return self.simulation.setting.resident.get(device, 0.0)

    def share_that_fits(self, device: str, budgets: Mapping[str, int]) -> float:
        """Of what comes and goes on a device that is overfull. Not above 0 if what stays there is too much already."""
        resident = self.resident(device)
        return (self.room(device, budgets) - resident) / max(self.simulation.peak_memory[device] - resident, 1)

    def overfull(self, budgets: Mapping[str, int]) -> list[str]:
        peaks = self.simulation.peak_memory
        return [name for name in peaks if name in budgets and peaks[name] > self.room(name, budgets)]


def price(
    graph: fx.Graph,
    context: Context,
    footprints: Mapping[int, Footprint],
    budgets: Mapping[str, int],
    may_sketch: bool = False,
) -> Trial:
    """CUDA graphs are given up before anything is recomputed or offloaded for their sake."""
    tasks, strategy, devices = build_tasks(graph, context), context.strategy, context.options.devices
    setting = Setting(
        strategy.policy,
        _commits(graph, context, footprints),
        _resident(context, footprints),
        budgeted=list(filter(context.is_budgeted, devices)),
        priced_as={strategy.sole_worker: device_of(strategy.sole_worker).host} if strategy.sole_worker else {},
        prefetches=strategy.prefetches,
        processes=list({device_of(name).rank: name for name in devices}.values()),
        slots=len(context.script.slots),
        in_flight=strategy.in_flight,
        replays=choose_replays(graph, tasks, context),
    )
    count = _sketched_microbatches(tasks, strategy) if may_sketch else strategy.microbatches
    simulator = _turn_simulator(graph, context, tasks) if context.options.staleness else Simulator

    def simulated(setting: Setting) -> Simulation:
        def simulate(tasks: TaskGraph) -> Simulation:
            return simulator(tasks, setting, context.costs).run()

        return sketch(tasks, count, simulate) if count < strategy.microbatches else simulate(tasks)

    trial = Trial(context, graph, tasks, simulated(setting), count < strategy.microbatches)
    if setting.replays.tasks and trial.overfull(budgets):
        without_graphs = replace(setting, replays=choose_replays(graph, tasks, context, NO_ROOM))
        return replace(trial, simulation=simulated(without_graphs))
    return trial


def _sketched_microbatches(tasks: TaskGraph, strategy: Strategy) -> int:
    """Enough to fill a long pipeline twice, where simulating all would take seconds."""
    stages = {task.devices for task in tasks.tasks if task.is_split and task.kind == "compute"}
    if len(tasks.tasks) * strategy.microbatches < _MANY_INSTANCES or strategy.policy not in ("1f1b", "zero-bubble"):
        return strategy.microbatches
    return 2 * max(len(stages), strategy.in_flight or 0) * math.lcm(*map(len, stages))


def _turn_simulator(graph: fx.Graph, context: Context, tasks: TaskGraph) -> Callable[..., Simulator]:
    script, strategy = context.script, context.strategy
    homes = {node.meta["device"] for node in graph.find_nodes(op="call_function", target=ir.update)}
    backward = (node for node in ir.values(graph) if "task" in node.meta and node.meta["phase"] in BACKWARD)
    trainers = {name for node in backward if ir.is_aten(node) for name in ir.devices_of(node)}
    written = {slot for commit in script.commits for slot in commit.data}
    reads = [node.meta["read"] for node in graph.find_nodes(op="placeholder")]
    # The commits must need no worker, and change nothing but weights that the workers read.
    is_free = not script.answers and all(task.kind == "load" or not task.segment for task in tasks.tasks)
    is_free &= not any(read.kind == "grad" or (read.kind == "tensor" and read.index in written) for read in reads)
    # A plan that is short of memory has no room for the activations, or the fetched weights, of two batches.
    has_room = strategy.prefetches and not strategy.weights.are_fetched
    is_aside = bool(homes) and homes.isdisjoint(trainers)
    overlaps = len(context.options.devices) > 1 and has_room
    return functools.partial(TurnSimulator, overlaps_batches=overlaps, updates_aside=is_aside and is_free)


def _resident(context: Context, footprints: Mapping[int, Footprint]) -> dict[str, float]:
    resident: dict[str, float] = defaultdict(float)
    for index, slot in enumerate(context.script.slots):
        homes = [context.homes[index]] if index in context.homes else []
        for device in homes if slot.has_home else context.everywhere(slot):
            resident[device] += footprints[index].resident / (1 if slot.batch_dim is None else context.options.shards)
    return dict(resident)


def _commits(graph: fx.Graph, context: Context, footprints: Mapping[int, Footprint]) -> list[CommitCost]:
    commits = [CommitCost(is_commit=segment.commit is not None) for segment in context.script.segments]
    updated: dict[tuple[int, str], list[Footprint]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=ir.update):
        updated[node.meta["segment"], node.meta["device"]].append(footprints[node.meta["slot"]])
    for (segment, device), own in updated.items():
        # The optimizer runs on the caller's thread, which has all of the host's cores.
        runner = device_of(device).host if device_of(device).is_host else device
        work = commits[segment].work
        work[runner] = sum((each.update for each in own), work.get(runner, no_work()))
        scratch = sum(each.scratch_together for each in own) + max(each.scratch_alone for each in own)
        commits[segment].scratch[device] = scratch - sum(each.grad for each in own)
    return commits
