"""A placed graph with its simulated time and memory."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import fx

from fxplace.config.devices import device_of
from fxplace.driver.delayed_plans import turn_simulator
from fxplace.driver.replay_choice import choose_replays
from fxplace.passes.support.allocations import commit_costs, resident_bytes
from fxplace.passes.support.context import Context
from fxplace.passes.support.task_graph import build_tasks
from fxplace.planning.costs import MARGIN
from fxplace.planning.memory.footprint import Footprint
from fxplace.planning.memory.headroom import room_in
from fxplace.planning.placement.strategy import Strategy
from fxplace.planning.schedule.connections import communicators_on, nccl_groups
from fxplace.planning.schedule.replays import NO_ROOM
from fxplace.planning.schedule.simulator import Setting, Simulation, Simulator, sketch
from fxplace.planning.schedule.tasks import TaskGraph

_MANY_INSTANCES = 30_000


@dataclass
class Trial:
    context: Context
    graph: fx.Graph
    tasks: TaskGraph
    simulation: Simulation
    budgets: Mapping[str, int]
    is_sketch: bool = False
    """Whether only the first micro-batches were simulated. It can be compared, but not run."""

    @property
    def cost(self) -> float:
        """Its time with a handicap, so that a close call goes to the simpler plan.

        Each doubling of the devices, and copies that only more micro-batches in flight can hide, is one more thing that
        the cost model may have wrong. Independent errors grow with the root of their number.
        """
        used = {
            device for task in self.tasks.tasks if task.kind == "compute" and task.work.any() for device in task.devices
        }
        risks = math.log2(len(used) or 1) + bool(self.context.strategy.in_flight)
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

    @functools.cached_property
    def room(self) -> dict[str, int]:
        return room_in(self.budgets, self.communicators)

    @functools.cached_property
    def overfull(self) -> list[str]:
        return [name for name, peak in self.simulation.peak_memory.items() if peak > self.room.get(name, math.inf)]

    @property
    def excess(self) -> float:
        """The highest peak over its device's room, or 1 if the plan fits."""
        return max((self.simulation.peak_memory[name] / self.room[name] for name in self.overfull), default=1.0)

    def resident(self, device: str) -> float:
        return self.simulation.setting.resident.get(device, 0.0)

    def share_that_fits(self, device: str) -> float:
        """Of what comes and goes on a device that is overfull. Not above 0 if what stays there is too much already."""
        resident = self.resident(device)
        return (self.room[device] - resident) / max(self.simulation.peak_memory[device] - resident, 1)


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
        commit_costs(graph, context, footprints),
        resident_bytes(context, footprints),
        budgeted=list(filter(context.is_budgeted, devices)),
        priced_as={strategy.sole_worker: device_of(strategy.sole_worker).host} if strategy.sole_worker else {},
        prefetches=strategy.prefetches,
        processes=list({device_of(name).rank: name for name in devices}.values()),
        slots=len(context.script.slots),
        in_flight=strategy.in_flight,
        replays=choose_replays(graph, tasks, context),
    )
    count = _sketched_microbatches(tasks, strategy) if may_sketch else strategy.microbatches
    simulator = turn_simulator(graph, context, tasks) if context.options.staleness else Simulator

    def simulated(setting: Setting) -> Simulation:
        def simulate(tasks: TaskGraph) -> Simulation:
            return simulator(tasks, setting, context.costs).run()

        return sketch(tasks, count, simulate) if count < strategy.microbatches else simulate(tasks)

    trial = Trial(context, graph, tasks, simulated(setting), budgets, count < strategy.microbatches)
    if setting.replays.tasks and trial.overfull:
        without_graphs = replace(setting, replays=choose_replays(graph, tasks, context, NO_ROOM))
        return replace(trial, simulation=simulated(without_graphs))
    return trial


def _sketched_microbatches(tasks: TaskGraph, strategy: Strategy) -> int:
    """Enough to fill a long pipeline twice, where simulating all would take seconds."""
    stages = {task.devices for task in tasks.tasks if task.is_split and task.kind == "compute"}
    if len(tasks.tasks) * strategy.microbatches < _MANY_INSTANCES or strategy.policy not in ("1f1b", "zero-bubble"):
        return strategy.microbatches
    return 2 * max(len(stages), strategy.held_microbatches(len(stages))) * math.lcm(*map(len, stages))
