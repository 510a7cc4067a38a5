"""The program of a turn, whose instructions work on two batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.planning.schedule.instructions import Instruction
from fxplace.runtime.program import BoundInstruction, Program


@dataclass
class BatchInstruction(BoundInstruction):
    """It works on one batch. Any other instruction of a turn only orders the workers."""

    is_ahead: bool = False


class TurnProgram(Program):
    def _instructions(self, plan: CompiledPlan) -> list[list[Instruction]]:
        return [[part for each in own for part in _with_signals_apart(each)] for own in super()._instructions(plan)]

    def _in_order_of_use(self, segments: list[list[Instruction]]) -> Iterable[Instruction]:
        """A batch meets the instructions that are ahead one turn before the others."""
        return sorted(super()._in_order_of_use(segments), key=lambda each: not each.instance.is_ahead)

    def _bind(self, instruction: Instruction, plan: CompiledPlan) -> BoundInstruction:
        bound = super()._bind(instruction, plan)
        if instruction.verb == "wait":
            return bound
        return BatchInstruction(**vars(bound), is_ahead=instruction.instance.is_ahead)


def _with_signals_apart(instruction: Instruction) -> Iterator[Instruction]:
    """Signals pass between the two batches, and must do so even in a turn that lacks one of them."""
    if instruction.after:
        yield Instruction("wait", instruction.device, instruction.instance, after=instruction.after)
    if instruction.verb != "wait":
        yield replace(instruction, after=[], signals=[])
    if instruction.signals:
        yield Instruction("wait", instruction.device, instruction.instance, signals=instruction.signals)
