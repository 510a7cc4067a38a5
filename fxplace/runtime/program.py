"""Gives each instruction of a schedule its meaning, and works out where each value goes and when it is dropped."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fxplace.codegen.lower import TaskFunction
from fxplace.codegen.rng import Draws
from fxplace.codegen.specialize import Specialization, Variant
from fxplace.config.devices import device_of, shares_memory
from fxplace.core import ir, torch_compat
from fxplace.core.script import Read, Shards
from fxplace.core.sizes import ROWS, START, Extent, value_of
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.planning.schedule.instructions import Instruction, Key
from fxplace.planning.schedule.unroll import TaskInstance
from fxplace.runtime.call_state import CallState, Operation
from fxplace.runtime.copies import BlockingRoute, Bundles, InFlight, route_between
from fxplace.runtime.pinned_pool import PinnedPool
from fxplace.runtime.session import Session

_HANDED_ON = (ir.store, ir.update, ir.accumulate, ir.total)
"""The ops whose operand's memory may end up with the user."""


Functions = dict[tuple[int, Variant, tuple[int, ...]], TaskFunction]
"""The tasks that have been lowered. A plan shares them with its forms for other sizes."""
Prepare = Callable[[Bundles, CallState], Bundles]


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
    microbatch: int | None


class Program:
    """This process's part of a schedule."""

    def __init__(self, plan: CompiledPlan, session: Session, threads: dict[str, int], functions: Functions) -> None:
        self.routes: dict[tuple[str, str], BlockingRoute] = {}
        self.segments: list[list[BoundInstruction]] = []
        self.loads: list[list[Load]] = []
        self._operations = _Operations(plan, session, threads, self.routes, functions)
        self._numbers: dict[Key, int] = {}
        self.keys: list[Key] = []
        """By number."""
        self._session = session
        segments = self._instructions(plan)
        self._readers: dict[Key, dict[str, Instruction]] = defaultdict(dict)
        """For each key, the last instruction of each worker that reads it."""
        for instruction in self._in_order_of_use(segments):
            for key in (*instruction.reads, *instruction.after):
                self._readers[key][instruction.device] = instruction
        for loads, instructions in itertools.zip_longest(plan.simulation.loads, segments, fillvalue=list[Any]()):
            self.loads.append(
                [
                    Load(
                        self._number(buffer),
                        [node.meta["read"] for node in plan.tasks.bundles[buffer.bundle].values],
                        device_of(instance.device).torch,
                        list(self._readers[buffer]),
                        instance.microbatch,
                    )
                    for instance in loads
                    for buffer in instance.writes
                    if session.owns(instance.device) and self._readers[buffer]
                ]
            )
            self.segments.append(self._bind_segment(instructions, plan))
        self.by_device = list(map(_by_device, self.segments))
        self.devices = {name for segment in self.by_device for name in segment}

    def _instructions(self, plan: CompiledPlan) -> list[list[Instruction]]:
        return [[each for each in own if self._session.owns(each.device)] for own in plan.simulation.instructions]

    def _in_order_of_use(self, segments: list[list[Instruction]]) -> Iterable[Instruction]:
        return itertools.chain.from_iterable(segments)

    def _bind_segment(self, instructions: list[Instruction], plan: CompiledPlan) -> list[BoundInstruction]:
        return [self._bind(instruction, plan) for instruction in instructions]

    def _number(self, key: Key) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.keys)
            self.keys.append(key)
        return self._numbers[key]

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


def _by_device(instructions: list[BoundInstruction]) -> dict[str, list[BoundInstruction]]:
    by_device = defaultdict(list)
    for instruction in instructions:
        by_device[instruction.device].append(instruction)
    return dict(by_device)


class _Operations:
    def __init__(
        self,
        plan: CompiledPlan,
        session: Session,
        threads: dict[str, int],
        routes: dict[tuple[str, str], BlockingRoute],
        functions: Functions,
    ):
        self._plan = plan
        self._session = session
        self._threads = threads
        self._routes = routes
        self._rows = ir.micro_rows(plan.batch, plan.strategy.microbatches)
        self._functions = functions
        self._repeated_draws = frozenset(node.meta["draw"] for node in ir.repeated_draws(plan.graph))

    def of(self, instruction: Instruction) -> Operation:
        instance = instruction.instance
        if instruction.verb == "wait":
            return lambda inputs, call: ()
        if instruction.verb == "run":
            return _add if instance.kind == "add" else self._compute(instance)
        if instance.members or device_of(instance.source).rank != device_of(instance.device).rank:
            return self._exchange(instruction)
        prepare = self._prepare(instance)
        if shares_memory(instance.source, instance.device):
            return prepare
        ends = (instance.source, instance.device)
        if ends not in self._routes:
            source, target = (device_of(name).torch for name in ends)
            self._routes[ends] = route_between(source, target, self._session.pinned_pools)
        return self._copy(instruction, self._routes[ends], prepare)

    def _copy(self, instruction: Instruction, route: BlockingRoute, prepare: Prepare) -> Operation:
        if instruction.verb == "depart":
            return lambda inputs, call: [route.depart(prepare(inputs, call))]
        if instruction.verb == "land":
            return lambda inputs, call: route.land(inputs[0])
        if instruction.verb == "release":
            return lambda inputs, call: route.release(inputs[0]) or ()  # type: ignore[func-returns-value]
        if device_of(instruction.instance.source).is_host:
            return lambda inputs, call: route.fetch(InFlight(prepare(inputs, call), None))[:1]
        instance, bundles = instruction.instance, self._plan.tasks.bundles
        is_pinned = (device_of(instance.source).type, device_of(instance.device).type) == ("cuda", "cpu")
        pools = [self._pool_for(node) for each in instance.moved if is_pinned for node in bundles[each.bundle].values]
        return lambda inputs, call: route.fetch(inputs[0], pools)

    def _pool_for(self, download: fx.Node) -> PinnedPool | None:
        """A result is left to torch, which sees the copies that the user makes of it, and lets it be kept for long."""
        readers, pools = ir.readers_of(download), self._session.pinned_pools
        if download.target is ir.transfer and not any(each.target in _HANDED_ON for each in readers):
            return pools.activations
        is_result = any(each.target is ir.store and each.meta["slot"] is None for each in readers)
        return None if is_result or ir.symbols_of(download) else pools.state

    def _exchange(self, instruction: Instruction) -> Operation:
        instance = instruction.instance
        values = [self._plan.tasks.bundles[buffer.bundle].values for buffer in instance.moved]
        exchange, microbatch = self._session.cluster.exchange(instruction, values, self._plan), instance.microbatch
        if instruction.verb != "send":
            return lambda inputs, call: exchange(inputs, call.extents[microbatch])
        prepare = self._prepare(instance)
        return lambda inputs, call: exchange(prepare(inputs, call), call.extents[microbatch])

    def _prepare(self, instance: TaskInstance) -> Prepare:
        """Makes the views that a copy takes at its source."""
        if instance.kind == "relay":
            return lambda bundles, call: list(bundles)
        function, microbatch = self._function(instance, instance.source), instance.microbatch
        return lambda bundles, call: function(list(bundles), call.extents[microbatch], Draws(0, {}))[0]

    def _compute(self, instance: TaskInstance) -> Operation:
        function, microbatch = self._function(instance, instance.device), instance.microbatch

        def compute(inputs: list[Any], call: CallState) -> Sequence[Any]:
            draws = Draws(call.seed, call.first_draws[microbatch], microbatch, call.generator_for)
            bundles, stored = function(inputs, call.extents[microbatch], draws)
            if microbatch is None:
                call.stored.update(stored)
            else:
                for key, rows in stored.items():
                    call.stored_rows[key][microbatch] = rows
            return bundles

        return compute

    def _function(self, instance: TaskInstance, device: str) -> TaskFunction:
        plan, bundles = self._plan, self._plan.tasks.bundles
        task = plan.tasks.tasks[instance.task]
        typical_rows = plan.batch if instance.microbatch is None else self._rows[instance.microbatch].size
        is_fixed = type(plan.batch_size) is int and plan.options.shards == 1
        rows = plan.batch_size if instance.microbatch is None else typical_rows if is_fixed else ROWS
        variant = Variant(
            device_of(device).torch,
            rows,
            plan.batch_size,
            is_first=instance.is_first or not any(bundles[bundle].kind == "running" for bundle in task.outputs),
            is_seeded=not plan.keeps_eager_draws,
            repeated_draws=self._repeated_draws,
            threads=self._threads.get(device, 1),
            is_budgeted=device in plan.options.memory,
        )
        joined = [len(self._rows) * (not task.is_split and bundles[bundle].kind == "each") for bundle in task.inputs]
        if (key := (instance.task, variant, tuple(joined))) not in self._functions:
            sizes = {START: 0, ROWS: typical_rows, **plan.sizes}
            specialized = Specialization(task, bundles, plan.constants, variant, sizes)
            self._functions[key] = self._session.backend.compile(specialized, joined, is_copy=task.kind != "compute")
        return self._functions[key]


def extents_for(plan: CompiledPlan, sizes: Sequence[int], shards: Shards | None) -> dict[int | None, Extent]:
    batch, count = value_of(plan.batch_size, plan.script.by_symbol(sizes)), plan.strategy.microbatches
    extents: dict[int | None, Extent] = {None: (0, batch, *sizes)}
    shards = shards or Shards((batch,), (tuple(sizes),), tuple(sizes))
    for position, shard in enumerate(plan.options.shard_order):
        numbers = range(position, count, len(shards.rows))
        for number, rows in zip(numbers, ir.micro_rows(shards.rows[shard], len(numbers)), strict=True):
            extents[number] = (sum(shards.rows[:shard]) + rows.start, rows.size, *shards.sizes[shard])
    return extents


def _add(inputs: list[Any], _: CallState) -> Sequence[Any]:
    totals, terms = inputs
    torch_compat.add_each_(totals, terms)
    return [totals]
