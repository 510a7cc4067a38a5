"""Gives each instruction of a schedule its meaning, and works out where each value goes and when it is dropped."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxplace.codegen.lower import TaskFunction
from fxplace.codegen.rng import derive
from fxplace.codegen.specialize import Variant
from fxplace.config.devices import device_of, shares_memory
from fxplace.core import ir, torch_compat
from fxplace.core.script import Read
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.planning.schedule.instructions import Instruction, Key
from fxplace.planning.schedule.unroll import TaskInstance
from fxplace.runtime.copies import BlockingRoute, Bundles, InFlight, route_between
from fxplace.runtime.session import Session


@dataclass
class CallState:
    """What the instructions of one call share."""

    seed: int
    stored: dict[int, Any]


Operation = Callable[[list[Any], CallState], Sequence[Any]]


@dataclass
class BoundInstruction:
    """An instruction with the function that carries it out, and its keys as numbers."""

    device: str
    name: str
    is_task: bool
    operation: Operation
    reads: list[int]
    awaits: list[int] = field(default_factory=list)
    """What other workers must have posted first."""
    frees: list[int] = field(default_factory=list)
    writes: list[tuple[int, Sequence[str]]] = field(default_factory=list)
    """Each result, and the workers that read it."""
    signals: list[tuple[int, Sequence[str]]] = field(default_factory=list)


@dataclass
class Load:
    key: int
    reads: list[Read]
    device: torch.device
    readers: Sequence[str]


class Program:
    """This process's part of a schedule."""

    def __init__(self, plan: CompiledPlan, session: Session, threads: dict[str, int]) -> None:
        self.routes: dict[tuple[str, str], BlockingRoute] = {}
        self.segments: list[list[BoundInstruction]] = []
        self.loads: list[list[Load]] = []
        self._operations = _Operations(plan, session, threads, self.routes)
        self._numbers: dict[Key, int] = {}
        simulation = plan.simulation
        segments = [
            [each for each in instructions if session.owns(each.device)] for instructions in simulation.instructions
        ]
        self._readers: dict[Key, dict[str, Instruction]] = defaultdict(dict)
        """For each key, the last instruction of each worker that reads it."""
        for instruction in (instruction for instructions in segments for instruction in instructions):
            for key in (*instruction.reads, *instruction.after):
                self._readers[key][instruction.device] = instruction
        for loads, instructions in zip(simulation.loads, segments, strict=True):
            self.loads.append(
                [
                    Load(
                        self._number(buffer),
                        [node.meta["read"] for node in plan.tasks.bundles[buffer.bundle].values],
                        device_of(instance.device).torch,
                        list(self._readers[buffer]),
                    )
                    for instance in loads
                    for buffer in instance.writes
                    if session.owns(instance.device) and self._readers[buffer]
                ]
            )
            self.segments.append([self._bind(instruction, plan) for instruction in instructions])

    def _number(self, key: Key) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _bind(self, instruction: Instruction, plan: CompiledPlan) -> BoundInstruction:
        instance, needed = instruction.instance, dict.fromkeys((*instruction.reads, *instruction.after))
        task = plan.tasks.tasks[instance.task]
        name = task.name if instruction.verb == "run" else f"{instruction.verb} {task.name}"
        return BoundInstruction(
            instruction.device,
            name if instance.microbatch is None else f"{name} #{instance.microbatch}",
            instruction.verb == "run",
            self._operations.of(instruction),
            reads=list(map(self._number, instruction.reads)),
            awaits=list(map(self._number, needed)),
            frees=[self._number(key) for key in needed if self._readers[key][instruction.device] is instruction],
            writes=[(self._number(key), list(self._readers[key])) for key in instruction.writes],
            signals=[(self._number(key), list(self._readers[key])) for key in instruction.signals],
        )


class _Operations:
    def __init__(
        self,
        plan: CompiledPlan,
        session: Session,
        threads: dict[str, int],
        routes: dict[tuple[str, str], BlockingRoute],
    ):
        self._plan = plan
        self._session = session
        self._threads = threads
        self._routes = routes
        self._rows = ir.micro_rows(plan.batch, plan.strategy.microbatches)
        self._is_seeded = not keeps_eager_draws(plan)
        self._functions: dict[tuple[int, Variant], TaskFunction] = {}

    def of(self, instruction: Instruction) -> Operation:
        instance = instruction.instance
        if instruction.verb == "wait":
            return lambda inputs, call: ()
        if instruction.verb == "run":
            return _add if instance.kind == "add" else self._compute(instance)
        if instance.kind == "collective" or device_of(instance.source).rank != device_of(instance.device).rank:
            return self._exchange(instruction)
        prepare = self._prepare(instance)
        if shares_memory(instance.source, instance.device):
            return lambda inputs, call: prepare(inputs)
        ends = (instance.source, instance.device)
        if ends not in self._routes:
            source, target = (device_of(name).torch for name in ends)
            self._routes[ends] = route_between(source, target, self._session.pinned_pool)
        return self._copy(instruction, self._routes[ends], prepare)

    def _copy(self, instruction: Instruction, route: BlockingRoute, prepare: Callable[[Bundles], Bundles]) -> Operation:
        if instruction.verb == "depart":
            return lambda inputs, call: [route.depart(prepare(inputs))]
        if instruction.verb == "land":
            return lambda inputs, call: route.land(inputs[0])
        if instruction.verb == "release":
            return lambda inputs, call: route.release(inputs[0]) or ()  # type: ignore[func-returns-value]
        if device_of(instruction.instance.source).is_host:
            return lambda inputs, call: route.fetch(InFlight(prepare(inputs), None))[:1]
        copied = [
            node for node in self._plan.tasks.tasks[instruction.instance.task].nodes if node.target is ir.transfer
        ]
        is_offload = bool(copied) and all(user.target is ir.offload for node in copied for user in node.users)
        return lambda inputs, call: route.fetch(inputs[0], is_offload)

    def _exchange(self, instruction: Instruction) -> Operation:
        instance = instruction.instance
        values = [self._plan.tasks.bundles[buffer.bundle].values for buffer in instance.writes]
        prepare = self._prepare(instance) if instruction.verb == "send" else list
        exchange = self._session.cluster.exchange(instruction, values, self._rows_of(instance), prepare)
        return lambda inputs, call: exchange(inputs)

    def _rows_of(self, instance: TaskInstance) -> ir.Rows:
        batch = self._plan.batch
        return ir.Rows(0, batch, batch) if instance.microbatch is None else self._rows[instance.microbatch]

    def _prepare(self, instance: TaskInstance) -> Callable[[Bundles], Bundles]:
        """Makes the views that a copy takes at its source."""
        if instance.kind == "relay":
            return list
        function, start = self._function(instance, instance.source), self._rows_of(instance).start
        return lambda bundles: function(list(bundles), start, 0)[0]

    def _compute(self, instance: TaskInstance) -> Operation:
        function, start = self._function(instance, instance.device), self._rows_of(instance).start
        part = -1 if instance.microbatch is None else instance.microbatch

        def compute(inputs: list[Any], call: CallState) -> Sequence[Any]:
            bundles, stored = function(inputs, start, call.seed and derive(call.seed, part))
            call.stored.update(stored)
            return bundles

        return compute

    def _function(self, instance: TaskInstance, device: str) -> TaskFunction:
        graph, rows = self._plan.tasks, self._rows_of(instance)
        task = graph.tasks[instance.task]
        is_first = instance.is_first or not any(graph.bundles[bundle].kind == "running" for bundle in task.outputs)
        place, threads = device_of(device).torch, self._threads.get(device, 1)
        is_budgeted = device in self._plan.options.memory
        variant = Variant(place, rows.size, rows.batch, is_first, self._is_seeded, threads, is_budgeted)
        if (instance.task, variant) not in self._functions:
            joined = [
                len(self._rows) * (not task.is_split and graph.bundles[bundle].kind == "each") for bundle in task.inputs
            ]
            function = self._session.backend.compile(task, graph.bundles, self._plan.constants, variant, joined)
            self._functions[instance.task, variant] = function
        return self._functions[instance.task, variant]


def _add(inputs: list[Any], _: CallState) -> Sequence[Any]:
    totals, terms = inputs
    torch_compat.add_each_(totals, terms)
    return [totals]


def keeps_eager_draws(plan: CompiledPlan) -> bool:
    """Whether random ops run in the step's own order on one generator. A choice of the planner's must not decide."""
    options = plan.options
    is_one_device = len(options.devices) == 1 or (bool(options.rules) and len(plan.busy_devices) == 1)
    return is_one_device and plan.strategy.microbatches == 1 and not options.is_distributed
