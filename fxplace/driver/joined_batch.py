"""With `batch="per_rank"`: shows capture and the guards the ranks' rows as one batch, which no rank holds."""

import dataclasses
import inspect
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxplace.capture.guards import is_traceable
from fxplace.capture.tensors.fake_inputs import hooks_of
from fxplace.capture.trace import Capture
from fxplace.config.options import Options
from fxplace.core import containers
from fxplace.core.script import Bindings, OfSizes, Shards
from fxplace.errors import FxplaceError, PeerError, PlacementError
from fxplace.runtime.cluster import Cluster

_COUNTING = 2
"""Tells this meeting of the ranks from their others."""
PAD_ALIKE = "Pad it to one size on every rank."


class _Part(NamedTuple):
    """This rank's rows of one tensor argument."""

    name: str
    argument: str
    tensor: Tensor
    dim: int

    def with_rows(self, shape: tuple[int, ...], rows: int) -> tuple[int, ...]:
        return (*shape[: self.dim], rows, *shape[self.dim + 1 :])


class JoinedBatch:
    def __init__(self, arguments: inspect.BoundArguments, options: Options, cluster: Cluster) -> None:
        """Every rank must make one for each call."""
        self._given = arguments
        self._options = options
        self._cluster = cluster
        self._parts = _parts_of(arguments, options)
        self.rows, self._shapes = self._exchange_shapes()
        """For each rank: its count of rows, and the shape of each part as if it had them all."""
        self._stand_ins = [
            _stand_in(part.tensor, [max(sizes) for sizes in zip(*shapes, strict=True)])
            for part, shapes in zip(self._parts, zip(*self._shapes, strict=True), strict=True)
        ]
        self._originals: dict[int, Any] = {}
        self.arguments = self._replacing(self._stand_ins)

    def _exchange_shapes(self) -> tuple[tuple[int, ...], list[list[tuple[int, ...]]]]:
        first = self._parts[0]
        form = [
            (part.name, str(part.tensor.dtype), part.with_rows(tuple(part.tensor.shape), 0)) for part in self._parts
        ]
        own = [_COUNTING, first.tensor.shape[first.dim], zlib.crc32(repr(form).encode())]
        # A process that plans for ranks that have not started takes them all to be like itself.
        table = [own] * self._options.shards if self._cluster.rank is None else self._cluster.all_gather_ints(own)
        if any(theirs[0] != _COUNTING for theirs in table):
            raise PeerError('with batch="per_rank", every rank must make each call of the step, and of its `plan`.')
        rows = tuple(theirs[1] for theirs in table)
        if not sum(rows):
            raise FxplaceError(f"`{first.name}` has no rows on any rank. Skip the call.")
        forms = [form] * len(rows) if all(theirs[2] == own[2] for theirs in table) else self._cluster.all_gather(form)
        outlines = [[f"{name}: {dtype}, {len(shape)}-D" for name, dtype, shape in each] for each in forms]
        for rank, outline in enumerate(outlines):
            if outline != outlines[0]:
                raise PeerError(
                    f"the ranks' rows cannot be joined: rank 0 has {outlines[0]}, and rank {rank} {outline}."
                )
        return rows, [
            [part.with_rows(shape, sum(rows)) for part, (*_, shape) in zip(self._parts, each, strict=True)]
            for each in forms
        ]

    @property
    def is_ragged(self) -> bool:
        return any(shapes != self._shapes[0] for shapes in self._shapes)

    def shapes_on_ranks(self) -> dict[int, list[tuple[int, ...]]]:
        return {
            id(stand_in): [
                part.with_rows(shapes[index], rows) for shapes, rows in zip(self._shapes, self.rows, strict=True)
            ]
            for index, (part, stand_in) in enumerate(zip(self._parts, self._stand_ins, strict=True))
        }

    def adopt(self, captured: Capture, bindings: Bindings) -> None:
        """Tell a new capture's script which of its tensors and sizes differ between the ranks, and `bind` the call."""
        script = captured.script
        for slot, index in self._slots(bindings).items():
            script.slots[slot] = dataclasses.replace(script.slots[slot], batch_dim=self._parts[index].dim)
        script.ragged = _differing(captured, sizes := self._sizes(captured, bindings))
        assumed = (condition.expression for condition in captured.guards.conditions)
        for leaf in (leaf for expression in (*script.expressions(), *assumed) for leaf in expression.leaves()):
            used = getattr(leaf.formula, "free_symbols", ()) if isinstance(leaf, OfSizes) else ()
            for variable in (each for each in script.variables if each.symbol in script.ragged.intersection(used)):
                raise PlacementError(
                    f"the step uses `{variable.name}` in Python, and it differs between ranks. {PAD_ALIKE}"
                )
        self._bind(captured, bindings, sizes)

    def bind(self, captured: Capture, bindings: Bindings) -> bool:
        """If the capture suits every rank's rows, put this rank's own tensors in place of the joined ones."""
        dims = {slot: self._parts[index].dim for slot, index in self._slots(bindings).items()}
        if dims != {
            index: slot.batch_dim for index, slot in enumerate(captured.script.slots) if slot.batch_dim is not None
        }:
            return False
        try:
            sizes = self._sizes(captured, bindings)
        except PlacementError:
            return False
        if not _differing(captured, sizes) <= captured.script.ragged:
            return False
        self._bind(captured, bindings, sizes)
        return True

    def whole(self) -> inspect.BoundArguments:
        """The arguments with every rank's rows really in them, for eager to run on."""
        if self.is_ragged:
            raise FxplaceError(
                "eager cannot join rows whose other sizes differ. Pad them alike on every rank for this."
            )
        table = self._cluster.all_gather([part.tensor.detach().to("cpu", copy=True) for part in self._parts])
        joined = [
            torch.cat(pieces, part.dim).requires_grad_(part.tensor.requires_grad)
            for part, pieces in zip(self._parts, zip(*table, strict=True), strict=True)
        ]
        return self._replacing(joined)

    def _slots(self, bindings: Bindings) -> dict[int, int]:
        """For each slot that is joined, the index of its part."""
        indices = {id(stand_in): index for index, stand_in in enumerate(self._stand_ins)}
        return {slot: indices[id(tensor)] for slot, tensor in enumerate(bindings.tensors) if id(tensor) in indices}

    def _sizes(self, captured: Capture, bindings: Bindings) -> tuple[tuple[int, ...], ...]:
        """Each rank's values of the variables. Raises where the trace does not hold for some rank's."""
        if not self.is_ragged:
            return (tuple(bindings.sizes),) * len(self.rows)
        guards, found, slots = captured.guards.sizes, [], self._slots(bindings)
        for rank, shapes in enumerate(self._shapes):
            tensors = list(bindings.tensors)
            for slot, index in slots.items():
                tensors[slot] = torch.empty(shapes[index], device="meta")
            found.append(values := guards.read(tensors))
            fixed = [
                slot for slot in slots if slot not in guards.forms and tensors[slot].shape != captured.shapes[slot]
            ]
            for slot in (*fixed, *guards.misfits(tensors, values)):
                name = captured.script.slots[slot].name
                raise PlacementError(f"the step needs one shape of `{name}`, and rank {rank} has another. {PAD_ALIKE}")
            for assumption in guards.broken(values):
                variable, value = guards.involved(assumption, values)[-1]
                raise PlacementError(
                    f"{assumption.source}: the step depends on `{variable.name}`, which differs between ranks: on rank "
                    f"{rank} it is {value}. {PAD_ALIKE}"
                )
        return tuple(found)

    def _bind(self, captured: Capture, bindings: Bindings, sizes: tuple[tuple[int, ...], ...]) -> None:
        script, slots = captured.script, self._slots(bindings)
        batch = {script.slots[slot].shape[self._parts[index].dim] for slot, index in slots.items()}
        fullest = len(self.rows) * max(self.rows)
        if any(type(size) is int and size < fullest for size in batch) and (self._options.memory or 0 in self.rows):
            raise PlacementError(
                f"the step needs its batch size as a fixed number, and the ranks have {list(self.rows)} rows, so the "
                "plan would not hold for them. Give every rank as many."
            )
        pairs = zip(script.variables, bindings.sizes, strict=True)
        largest = tuple(fullest if variable.symbol in batch else value for variable, value in pairs)
        bindings.shards = Shards(self.rows, sizes, largest)
        for slot, index in slots.items():
            bindings.tensors[slot] = self._parts[index].tensor
        for found in (bindings.containers, bindings.unread):
            found[:] = [self._originals.get(id(each), each) for each in found]

    def _replacing(self, tensors: list[Tensor]) -> inspect.BoundArguments:
        """A container that holds a part is copied. The others stay the user's own."""
        made: dict[int, Any] = {id(part.tensor): each for part, each in zip(self._parts, tensors, strict=True)}

        def visit(value: Any) -> Any:
            if id(value) not in made and containers.is_container(value):
                made[id(value)] = value
                old = containers.children(value)
                if not containers.same_children(old, new := [(key, visit(child)) for key, child in old]):
                    made[id(value)] = containers.builder(value)(new)
            if (replaced := made.get(id(value), value)) is not value:
                self._originals[id(replaced)] = value
            return replaced

        given = self._given
        return inspect.BoundArguments(given.signature, {name: visit(each) for name, each in given.arguments.items()})


def _parts_of(arguments: inspect.BoundArguments, options: Options) -> list[_Part]:
    seen: set[int] = set()

    def visit(value: Any, name: str, argument: str, dim: int) -> Iterator[_Part]:
        is_data = type(value) is Tensor and is_traceable(value) and value.is_leaf
        if id(value) in seen or not (is_data or containers.is_container(value)):
            return
        seen.add(id(value))
        if not is_data:
            for key, child in containers.children(value):
                yield from visit(child, containers.child_path(name, key), argument, dim)
        elif -value.dim() <= dim < value.dim():
            yield _Part(name, argument, value, dim % value.dim())

    parts = [
        part
        for name, value in arguments.arguments.items()
        if (dim := options.batch_dim_of(name)) is not None
        for part in visit(value, name, name, dim)
    ]
    if not parts:
        raise FxplaceError('batch="per_rank" needs a tensor argument that has the rows, and this call has none.')
    first, *others = parts
    for part in others:
        if (own := part.tensor.shape[part.dim]) != (rows := first.tensor.shape[first.dim]):
            raise FxplaceError(
                f"`{first.name}` has {rows} rows, and `{part.name}` has {own}. Pass a tensor that is the same on every "
                f'rank as an argument of its own, and name it: batch_dim={{"{part.argument}": None}}.'
            )
    return parts


def _stand_in(own: Tensor, shape: list[int]) -> Tensor:
    tensor = torch.empty(shape, dtype=own.dtype, device="meta", requires_grad=own.requires_grad)
    tensor.grad = None if own.grad is None else torch.empty_like(tensor)
    for hook in hooks_of(own):
        raise FxplaceError(f"a tensor argument has the hook {hook!r}, which would see only one rank's rows. Remove it.")
    vars(tensor).update(vars(own))
    return tensor


def _differing(captured: Capture, sizes: tuple[tuple[int, ...], ...]) -> frozenset[Any]:
    columns = zip(captured.script.variables, zip(*sizes, strict=True), strict=True)
    return frozenset(variable.symbol for variable, values in columns if len(set(values)) > 1)
