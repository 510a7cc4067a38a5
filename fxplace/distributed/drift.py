"""Checks on every call that the ranks still hold the same batch, numbers, constants and optimizer settings."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from fxplace.core.checksums import Checksums
from fxplace.core.script import Bindings, NumberInput
from fxplace.distributed.agreement import describe_constants
from fxplace.planning.compiled_plan import CompiledPlan


class Inputs:
    """What a plan takes from each rank, and relies on being the same on all."""

    def __init__(self, plan: CompiledPlan) -> None:
        script = plan.script
        reads = (node.meta["read"] for node in plan.graph.find_nodes(op="placeholder"))
        slots = {read.index: script.slots[read.index] for read in reads if read.kind == "tensor"}
        self._tensors = {
            index: f"{'the batch: ' * (slot.kind == 'argument')}the checksum of `{slot.name}`"
            for index, slot in slots.items()
            if not slot.has_home and slot.batch_dim is None
        }
        self._numbers: dict[str, list[NumberInput]] = defaultdict(list)
        for number in script.numbers:
            self._numbers[f"a number at {number.source}"].append(number)
        self._constants = describe_constants(plan)
        self._optimizers = list(dict.fromkeys(call.optimizer for call in script.calls if call.optimizer))

    def read(self, bindings: Bindings, skipping: Collection[int] = ()) -> Checksums:
        """`skipping` has the slots that are about to get rank 0's values."""
        tensors = {name: bindings.tensors[index] for index, name in self._tensors.items() if index not in skipping}
        return Checksums(tensors | self._constants | dict(self._settings(bindings)))

    def _settings(self, bindings: Bindings) -> Iterator[tuple[str, Any]]:
        for name, numbers in self._numbers.items():
            values = [each.value(bindings) for each in numbers]
            yield name, values[0] if len(values) == 1 else values
        for number, optimizer in enumerate(self._optimizers):
            for position, group in enumerate(optimizer.param_groups):
                place = f"in group {position} of optimizer {number}"
                yield from ((f"`{key}` {place}", value) for key, value in group.items() if key != "params")
