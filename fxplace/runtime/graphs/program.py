"""A program whose tasks, or whole segments, are replayed."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxplace.config.devices import device_of
from fxplace.core import ir
from fxplace.core.ops import traits
from fxplace.core.ops.traits import Trait
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.planning.schedule.instructions import Instruction
from fxplace.planning.schedule.replays import Side, is_cuda, sides_of
from fxplace.runtime.call_state import CallState
from fxplace.runtime.executor import Executor
from fxplace.runtime.graphs.replay import ReplaySite
from fxplace.runtime.program import BoundInstruction, Program


class ReplayingProgram(Program):
    def _instructions(self, plan: CompiledPlan) -> list[list[Instruction]]:
        """For whole segments, one thread does everything, and the host's part goes before and after the GPUs'."""
        segments, self._sites = super()._instructions(plan), itertools.count()
        if not plan.simulation.replays.is_whole:
            return segments
        self._sides: dict[int, Side] = {}
        for instructions in segments:
            self._sides |= sides_of({id(each.instance): each.instance for each in instructions}.values()) or {}
        worker = next(filter(is_cuda, plan.options.devices))
        return [
            sorted(
                (replace(each, device=worker, after=[], signals=[]) for each in instructions if each.verb != "wait"),
                key=lambda each: self._sides[id(each.instance)],
            )
            for instructions in segments
        ]

    def _bind_segment(self, instructions: list[Instruction], plan: CompiledPlan) -> list[BoundInstruction]:
        pairs = list(zip(instructions, super()._bind_segment(instructions, plan), strict=True))
        if not plan.simulation.replays.is_whole:
            return [self._replayed(bound, [each], plan) if _is_replayed(each, plan) else bound for each, bound in pairs]
        program: list[BoundInstruction] = []
        for side, group in itertools.groupby(pairs, lambda pair: self._sides[id(pair[0].instance)]):
            own, bound = zip(*group, strict=True)
            program += [self._replayed(self._merged(own, bound), own, plan)] if side is Side.INSIDE else bound
        return program

    def _merged(self, instructions: Sequence[Instruction], parts: Sequence[BoundInstruction]) -> BoundInstruction:
        worker, made = parts[0].device, {key: readers for each in parts for key, readers in each.writes}
        freed = {key for each in parts for key in each.frees}
        reads = list({key: None for each in parts for key in each.reads if key not in made})
        writes = [(key, readers) for key, readers in made.items() if readers and key not in freed]
        ends = {(each.instance.source, each.instance.device) for each in instructions if each.instance.is_copy}
        routes = [self.routes[each] for each in ends if each in self.routes]

        def operation(inputs: list[Any], call: CallState) -> Sequence[Any]:
            executor = Executor(call, [worker], None)
            for key in reads:
                executor.load(key, inputs.pop(0), [worker])
            executor.interpret(parts)
            for route in routes:
                route.finish()
            return [executor.value(key, worker) for key, _ in writes]

        frees = [key for key in reads if key in freed]
        return BoundInstruction(worker, "all tasks", True, operation, reads, reads, frees, writes)

    def _replayed(
        self, bound: BoundInstruction, instructions: Sequence[Instruction], plan: CompiledPlan
    ) -> BoundInstruction:
        instances, tasks, bundles = [each.instance for each in instructions], plan.tasks.tasks, plan.tasks.bundles
        reads, writes = ([bundles[self.keys[key].bundle] for key in keys] for keys in (bound.reads, dict(bound.writes)))  # type: ignore[union-attr]
        draws = [
            each.device
            for each in instances
            if each.kind == "compute"
            for node in tasks[each.task].nodes
            if ir.is_random(node)
        ]
        names = (name for each in instances for name in (each.device, *[each.source for _ in each.hops()]))
        site = ReplaySite(
            next(self._sites),
            bound.name.partition(" #")[0],
            bound.operation,
            [device_of(name).torch for name in dict.fromkeys((*draws, *names))],
            {position for position, bundle in enumerate(reads) if bundle.kind == "running"},
            0 if plan.keeps_eager_draws else len(draws),
            [_is_defined(value) for bundle in writes for value in bundle.values],
        )
        return replace(bound, operation=functools.partial(_run, site))


def _is_replayed(instruction: Instruction, plan: CompiledPlan) -> bool:
    instance = instruction.instance
    return instance.kind == "compute" and instruction.verb == "run" and instance.task in plan.simulation.replays.tasks


def _run(site: ReplaySite, inputs: list[Any], call: CallState) -> Sequence[Any]:
    return call.graphs.run(site, inputs, call)  # type: ignore[no-any-return]


def _is_defined(value: fx.Node) -> bool:
    """Whether all of it has been written, and lies on the same device with and without a capture."""
    while value.target is ir.transfer:
        value = ir.base_of(ir.operand(value))
    if value.target is not operator.getitem or not value.args[1]:
        return not traits.has(value.target, Trait.UNINITIALISED)
    op = ir.operand(value).target
    is_attention = traits.has(op, Trait.KEEPS_SEED) and not traits.has(op, Trait.BACKWARD)
    return not is_attention and value.meta["val"] is not None and value.meta["val"].dtype is not torch.uint8
