"""Gives each action of a schedule its meaning, and works out where each value goes and when it is dropped."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fxplace.codegen import inductor
from fxplace.codegen.host.torchscript import NativeBackend
from fxplace.codegen.lower import Backend, TaskFunction, lower
from fxplace.codegen.rng import derive
from fxplace.codegen.specialize import Specialization, Variant
from fxplace.config.devices import device_of, shares_memory
from fxplace.core import ir, torch_compat
from fxplace.core.script import Read
from fxplace.planning.compiled_plan import Blueprint
from fxplace.planning.schedule.instructions import Action, Key
from fxplace.planning.schedule.unroll import Run
from fxplace.runtime.copies import Bundles, Route
from fxplace.runtime.session import Session


@dataclass
class CallState:
    """What the instructions of one call share."""

    seed: int
    stored: dict[int, Any]


Operation = Callable[[list[Any], CallState], Sequence[Any]]


@dataclass
class Instruction:
    """An action, with its keys as numbers."""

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
    readers: Sequence[str]


class Program:
    """This process's part of a schedule."""

    def __init__(self, blueprint: Blueprint, session: Session, threads: dict[str, int]) -> None:
        self.routes: dict[tuple[str, str], Route] = {}
        self.segments: list[list[Instruction]] = []
        self.loads: list[list[Load]] = []
        self._operations = _Operations(blueprint, session, threads, self.routes)
        self._numbers: dict[Key, int] = {}
        simulation = blueprint.simulation
        segments = [[each for each in actions if session.owns(each.device)] for actions in simulation.actions]
        self._readers: dict[Key, dict[str, Action]] = defaultdict(dict)
        """For each key, the last action of each worker that reads it."""
        for action in (action for actions in segments for action in actions):
            for key in (*action.reads, *action.after):
                self._readers[key][action.device] = action
        for loads, actions in zip(simulation.loads, segments, strict=True):
            self.loads.append(
                [
                    Load(
                        self._number(buffer),
                        [node.meta["read"] for node in blueprint.tasks.bundles[buffer.bundle].values],
                        list(self._readers[buffer]),
                    )
                    for run in loads
                    for buffer in run.writes
                    if session.owns(run.device) and self._readers[buffer]
                ]
            )
            self.segments.append([self._instruction(action, blueprint) for action in actions])

    def _number(self, key: Key) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _instruction(self, action: Action, blueprint: Blueprint) -> Instruction:
        run, needed = action.run, dict.fromkeys((*action.reads, *action.after))
        task = blueprint.tasks.tasks[run.task]
        name = task.name if action.verb == "run" else f"{action.verb} {task.name}"
        return Instruction(
            action.device,
            name if run.microbatch is None else f"{name} #{run.microbatch}",
            action.verb == "run",
            self._operations.of(action),
            reads=list(map(self._number, action.reads)),
            awaits=list(map(self._number, needed)),
            frees=[self._number(key) for key in needed if self._readers[key][action.device] is action],
            writes=[(self._number(key), list(self._readers[key])) for key in action.writes],
            signals=[(self._number(key), list(self._readers[key])) for key in action.signals],
        )


class _Operations:
    def __init__(
        self, blueprint: Blueprint, session: Session, threads: dict[str, int], routes: dict[tuple[str, str], Route]
    ):
        self._blueprint = blueprint
        self._session = session
        self._threads = threads
        self._routes = routes
        self._rows = ir.micro_rows(blueprint.batch, blueprint.strategy.microbatches)
        self._is_seeded = not keeps_eager_draws(blueprint)
        self._functions: dict[tuple[int, Variant], TaskFunction] = {}
        self._native = NativeBackend()
        self._inductor = functools.cache(inductor.InductorBackend)

    def of(self, action: Action) -> Operation:
        run = action.run
        if action.verb == "wait":
            return lambda inputs, call: ()
        if action.verb == "run":
            return _add if run.kind == "add" else self._compute(run)
        if run.kind == "collective" or device_of(run.source).rank != device_of(run.device).rank:
            return self._exchange(action)
        prepare = self._prepare(run)
        if shares_memory(run.source, run.device):
            return lambda inputs, call: prepare(inputs)
        ends = (run.source, run.device)
        route = self._routes[ends] = self._routes.get(ends) or Route(*(device_of(name).torch for name in ends))
        if action.verb == "depart":
            return lambda inputs, call: [route.depart(list(inputs))]
        if action.verb == "land":
            return lambda inputs, call: route.land(*inputs[0])
        if device_of(run.source).is_host:
            return lambda inputs, call: [route.fetch(inputs, None, prepare)]
        return lambda inputs, call: [route.fetch(inputs[0][0], inputs[0][1], prepare)]

    def _exchange(self, action: Action) -> Operation:
        run = action.run
        values = [self._blueprint.tasks.bundles[buffer.bundle].values for buffer in run.writes]
        prepare = self._prepare(run) if action.verb == "send" else list
        exchange = self._session.cluster.exchange(action, values, self._rows_of(run), prepare)
        return lambda inputs, call: exchange(inputs)

    def _rows_of(self, run: Run) -> ir.Rows:
        batch = self._blueprint.batch
        return ir.Rows(0, batch, batch) if run.microbatch is None else self._rows[run.microbatch]

    def _prepare(self, run: Run) -> Callable[[Bundles], Bundles]:
        """Makes the views that a copy takes at its source."""
        if run.kind == "relay":
            return list
        function, start = self._function(run, run.source), self._rows_of(run).start
        return lambda bundles: function(list(bundles), start, 0)[0]

    def _compute(self, run: Run) -> Operation:
        function, start = self._function(run, run.device), self._rows_of(run).start
        part = -1 if run.microbatch is None else run.microbatch

        def compute(inputs: list[Any], call: CallState) -> Sequence[Any]:
            bundles, stored = function(inputs, start, call.seed and derive(call.seed, part))
            call.stored.update(stored)
            return bundles

        return compute

    def _function(self, run: Run, device: str) -> TaskFunction:
        graph, rows = self._blueprint.tasks, self._rows_of(run)
        task = graph.tasks[run.task]
        is_first = run.is_first or not any(graph.bundles[bundle].kind == "running" for bundle in task.outputs)
        place, threads = device_of(device).torch, self._threads.get(device, 1)
        is_for_compiler = self._blueprint.options.backend == "inductor" and place.type in inductor.DEVICE_TYPES
        variant = Variant(place, rows.size, rows.batch, is_first, self._is_seeded, threads, is_for_compiler)
        if (run.task, variant) not in self._functions:
            joined = [
                len(self._rows) * (not task.is_split and graph.bundles[bundle].kind == "each") for bundle in task.inputs
            ]
            specialized = Specialization(task, graph.bundles, self._blueprint.constants, variant)
            self._functions[run.task, variant] = lower(
                specialized, joined, self._backend(device, variant) if task.kind == "compute" else None
            )
        return self._functions[run.task, variant]

    def _backend(self, device: str, variant: Variant) -> Backend | None:
        if variant.is_for_compiler:
            return self._inductor(variant.threads)
        # A fused run holds all its inputs until it ends, which the count of bytes does not allow for.
        return self._native if variant.device.type == "cpu" and device not in self._blueprint.options.memory else None


def _add(inputs: list[Any], _: CallState) -> Sequence[Any]:
    totals, terms = inputs
    torch_compat.add_each_(totals, terms)
    return [totals]


def keeps_eager_draws(blueprint: Blueprint) -> bool:
    """Whether random ops run in the step's own order on one generator. A choice of the planner's must not decide."""
    options = blueprint.options
    is_one_device = len(options.devices) == 1 or (bool(options.rules) and len(blueprint.busy_devices) == 1)
    return is_one_device and blueprint.strategy.microbatches == 1 and not options.is_distributed
