"""Checks on every call that the ranks still hold the same batch, numbers and optimizer settings."""

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from fxplace.core.script import Bindings, Bound, Expression, Sample
from fxplace.core.streams import current_stream, has_streams
from fxplace.planning.compiled_plan import CompiledPlan

_ROW_BYTES = 8 * 1021
"""A prime count of words, so that a tensor's own rows seldom line up with these."""
_READ_WHOLE = 2**16
"""Bytes."""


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
        used = [
            *(expression for expression, _ in script.numbers),
            *(condition.expression for condition in script.conditions),
            *(call.arguments for call in script.calls),
        ]
        leaves = dict.fromkeys(leaf for expression in used for leaf in expression.leaves())
        self._numbers: dict[str, list[Expression]] = defaultdict(list)
        for leaf in leaves:
            if isinstance(leaf, Bound) and leaf.kind == "numbers":
                self._numbers[f"`{script.number_names[leaf.index]}`"].append(leaf)
            elif isinstance(leaf, Sample) and not leaf.commit:
                self._numbers[f"`{leaf.label}`"].append(leaf)
        self._optimizers = list(dict.fromkeys(call.optimizer for call in script.calls if call.optimizer))

    def read(self, bindings: Bindings, skipping: Collection[int] = ()) -> "Reading":
        """`skipping` has the slots that are about to get rank 0's values."""
        tensors = {name: bindings.tensors[index] for index, name in self._tensors.items() if index not in skipping}
        return Reading(tensors | dict(self._settings(bindings)))

    def _settings(self, bindings: Bindings) -> Iterator[tuple[str, Any]]:
        for name, expressions in self._numbers.items():
            values = [each.evaluate(bindings) for each in expressions]
            yield name, values[0] if len(values) == 1 else values
        for number, optimizer in enumerate(self._optimizers):
            for position, group in enumerate(optimizer.param_groups):
                place = f"in group {position} of optimizer {number}"
                yield from ((f"`{key}` {place}", value) for key, value in group.items() if key != "params")


class Reading:
    """Started with the call, and finished at its first barrier, so that it waits for none of the call's kernels."""

    def __init__(self, values: dict[str, Any]) -> None:
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor) and not value.is_meta}
        self._texts = {name: repr(value) for name, value in values.items() if not isinstance(value, Tensor)}
        self._sketches = {
            name: _sketch(tensor).to("cpu", non_blocking=has_streams(tensor.device)) for name, tensor in tensors.items()
        }
        devices = {tensor.device for tensor in tensors.values()}
        self._arrivals = [current_stream(device).record_event() for device in devices if has_streams(device)]

    def facts(self) -> dict[str, str]:
        for event in self._arrivals:
            event.synchronize()
        return {name: f"{zlib.crc32(each.numpy().data):08x}" for name, each in self._sketches.items()} | self._texts


def _sketch(tensor: Tensor) -> Tensor:
    """Its bytes, or for a large tensor their integer sums by row and by column, which every device gets alike."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    if len(data) <= _READ_WHOLE:
        return data
    data = data.clone() if data.storage_offset() % 8 else data
    end = len(data) - len(data) % _ROW_BYTES
    words = data[:end].view(torch.int64).view(-1, _ROW_BYTES // 8)
    return torch.cat([words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), data[end:]])
