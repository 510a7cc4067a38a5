"""Everything that compiling a step produces. The runtime runs it, and the reports describe it."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from fxplace.config.devices import Devices
from fxplace.config.options import Options
from fxplace.core import ir
from fxplace.core.script import Script
from fxplace.core.sizes import Dim, Values, value_of, varies
from fxplace.planning.costs import Costs
from fxplace.planning.memory.headroom import room_in
from fxplace.planning.placement.strategy import Strategy
from fxplace.planning.schedule.connections import communicators_on, nccl_groups
from fxplace.planning.schedule.simulator import Simulation
from fxplace.planning.schedule.tasks import TaskGraph


class Transfer(NamedTuple):
    """One tensor's copy from one device to another."""

    source: str
    target: str
    nbytes: int
    value: str
    """The name of the node that it copies."""
    module: str
    """The module that made the value, or owns the weight."""
    phase: str
    """The phase that needs it."""
    microbatch: int | None


class Join(NamedTuple):
    """A place where the micro-batches must meet, because an op needs all rows at once."""

    op: str
    module: str
    source: str
    nbytes: int
    stalls: bool
    """Whether it joins activations that later work on micro-batches waits for."""


@dataclass
class CompiledPlan:
    graph: fx.Graph
    constants: Mapping[str, Any]
    script: Script
    module_names: Mapping[str, tuple[str, ...]]
    """For the name that nodes carry, every name that the module answers to."""
    options: Options
    costs: Costs
    strategy: Strategy
    sizes: Values
    """The values of the varying sizes that it is priced for."""
    batch_size: Dim
    """1 if the step cannot be split."""
    keeps_eager_draws: bool
    """Whether random ops run in the step's own order, on one generator."""
    homes: Mapping[int, str]
    """By slot."""
    tasks: TaskGraph
    simulation: Simulation
    budgets: Mapping[str, int]
    joins: list[Join]
    split_share: float
    """The share of forward and backward time that runs a micro-batch at a time."""
    is_training: bool
    is_approximate: bool
    """Whether it was traced on the host for devices that this machine lacks."""
    replay_passes: Callable[[], list[tuple[str, fx.Graph]]]
    """Runs the passes again, and returns the graph as captured and after each."""

    @property
    def batch(self) -> int:
        return int(value_of(self.batch_size, self.sizes))

    def graph_at_its_sizes(self) -> fx.Graph:
        """A copy of the graph in which no argument is symbolic, so that it can be run."""
        graph = ir.copy_graph(self.graph)
        for node in ir.values(graph) if self.sizes else ():
            node.args, node.kwargs = fx.node.map_aggregate(
                (node.args, node.kwargs), lambda each: value_of(each, self.sizes) if varies(each) else each
            )
        return graph

    @functools.cached_property
    def transfers(self) -> list[Transfer]:
        found = []
        for instance in (span.instance for span in self.simulation.spans if span.instance is not None):
            values = [value for buffer in instance.moved for value in self.tasks.bundles[buffer.bundle].values]
            for (source, target), node in itertools.product(instance.hops(), values):
                origin, microbatch = ir.origin_of(ir.operand(node)), instance.microbatch
                nbytes = ir.local_bytes(node, self.tasks.share(microbatch))
                found.append(
                    Transfer(source, target, nbytes, origin.name, origin.meta["module"], node.meta["phase"], microbatch)
                )
        return found

    @functools.cached_property
    def nccl_groups(self) -> set[Devices]:
        return nccl_groups(self.tasks, self.simulation)

    @functools.cached_property
    def room(self) -> dict[str, int]:
        return room_in(self.budgets, communicators_on(self.nccl_groups))

    @functools.cached_property
    def busy_devices(self) -> list[str]:
        return self.tasks.busy_devices(self.options.devices)
