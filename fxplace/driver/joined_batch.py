"""With `batch="per_rank"`: shows capture and the guards the ranks' rows as one batch, which no rank holds."""

import dataclasses
import inspect
from typing import Any

import torch
from torch import Tensor

from fxplace.capture.calls.outcomes import TensorMeta
from fxplace.capture.tracing.guards import Given
from fxplace.capture.tracing.trace import Capture
from fxplace.config.options import Options
from fxplace.core import containers, torch_compat
from fxplace.core.script import Bindings, Shards
from fxplace.driver.own_rows import OwnRows
from fxplace.errors import FxplaceError, PeerError, PlacementError
from fxplace.runtime.cluster import Cluster

PAD_ALIKE = "Pad it to one size on every rank."


class JoinedBatch:
    def __init__(self, arguments: inspect.BoundArguments, options: Options, cluster: Cluster) -> None:
        """Every rank must make one for each call."""
        self._given = arguments
        self._options = options
        self._cluster = cluster
        own = OwnRows(arguments, options, cluster)
        self._parts, self.rows, self._shapes, self._joined = own.parts, own.rows, own.shapes, own.joined
        self._stand_ins = [
            _stand_in(part.tensor, [max(sizes) for sizes in zip(*shapes, strict=True)])
            for part, shapes in zip(self._parts, zip(*self._shapes, strict=True), strict=True)
        ]
        """With the largest sizes that any rank has, for the compiler."""
        pairs = zip(self._parts, self._stand_ins, self._shapes[cluster.rank or 0], strict=True)
        self._shown = [
            each if each.shape == shape else _stand_in(part.tensor, list(shape)) for part, each, shape in pairs
        ]
        """With the sizes that this rank has padded to, for its Python."""
        self._indices = {id(each): index for index, each in enumerate(self._shown)}
        self._copies: list[tuple[Any, Any, containers.Children]] = []
        """Each container that holds a part, the copy that the step is given, and what that held at first."""
        self.arguments = self._replacing(self._shown)
        self.first = self._shown[0]
        self.has_rows = self.rows[cluster.rank or 0] > 0

    def release(self) -> None:
        """What the step has kept or returned of its arguments becomes this rank's rows, in the caller's containers."""
        for part, shown in zip(self._parts, self._shown, strict=True):
            torch_compat.swap_contents(shown, part.tensor.detach())
        originals = {id(shown): part.tensor for part, shown in zip(self._parts, self._shown, strict=True)}
        originals |= {id(copy): original for original, copy, _ in self._copies}
        for original, copy, given in self._copies:
            if not containers.same_children(given, left := containers.children(copy)):
                own, first = dict(containers.children(original)), dict(given)
                changed = {key: originals.get(id(each), each) for key, each in left if first.get(key, copy) is not each}
                keys = [key for key, _ in left if key in changed or key in own]
                containers.refill(original, [(key, changed[key] if key in changed else own[key]) for key in keys])

    def largest(self, given: Given) -> Given:
        tensors, layouts = list(given.tensors), list(given.layouts)
        for slot, tensor in enumerate(given.tensors) if self.is_ragged else ():
            if (index := self._indices.get(id(tensor))) is not None:
                tensors[slot], layouts[slot] = self._stand_ins[index], TensorMeta.of(self._stand_ins[index])
        return given._replace(tensors=tensors, layouts=layouts)

    def differs(self, shown: Tensor) -> bool:
        index = self._indices.get(id(shown))
        return index is not None and len({shapes[index] for shapes in self._shapes}) > 1

    def value_of(self, shown: Tensor, is_local: bool) -> Tensor:
        """Every rank's rows. With `is_local`, this rank's are repeated to that size."""
        if (index := self._indices.get(id(shown))) is None:
            return shown
        _, own, dim, _ = self._parts[index]
        if is_local:
            return own.detach().index_select(dim, torch.arange(shown.shape[dim], device=own.device) % own.shape[dim])
        return torch.cat(self._cluster.all_gather(own.detach().to("cpu", copy=True)), dim)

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
        copied = set(map(id, torch_compat.tree_leaves(list(self._joined.values()))))
        for slot in (slot for commit in script.commits for slot in commit.data if id(bindings.tensors[slot]) in copied):
            name = script.slots[slot].name
            raise PlacementError(f"the step writes to `{name}`, which has no row for each sample. Write to a clone.")
        script.ragged = _differing(captured, sizes := self._sizes(captured, bindings))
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
                "eager cannot join samples whose other sizes differ. Pad them alike on every rank for this."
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
            found.append(values := guards.read(tensors, bindings.numbers))
            fixed = [
                slot
                for slot in slots
                if slot not in guards.forms and tensors[slot].shape != captured.guards.layouts[slot].shape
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
                f"the step needs its batch size as a fixed number, and the ranks have {list(self.rows)} samples, so "
                "the plan would not hold for them. Give every rank as many."
            )
        pairs = zip(script.variables, bindings.sizes, strict=True)
        largest = tuple(fullest if variable.symbol in batch else value for variable, value in pairs)
        bindings.shards = Shards(self.rows, sizes, largest)
        for slot, index in slots.items():
            bindings.tensors[slot] = self._parts[index].tensor

    def _replacing(self, tensors: list[Tensor]) -> inspect.BoundArguments:
        """A container that holds a part is copied. The others stay the user's own."""
        made: dict[int, Any] = {id(part.tensor): each for part, each in zip(self._parts, tensors, strict=True)}

        unplaced = dict(self._joined)

        def with_joined(name: str, children: containers.Children, is_mapping: bool) -> containers.Children:
            """A rank may lack one of those values, so in a mapping they go last on every rank."""
            due = {key: unplaced.pop((name, key)) for container, key in list(unplaced) if container == name}
            for key, child in children:
                if key in due and id(child) in made:  # Here it is the same object as another argument.
                    unplaced[name, key] = due.pop(key)
            kept = [(key, child) for key, child in children if not (is_mapping and key in due)]
            paths = {key: containers.child_path(name, key) if name else key for key, _ in kept}
            new = [(key, due.pop(key) if key in due else visit(child, paths[key])) for key, child in kept]
            unplaced.update({} if is_mapping else {(name, key): each for key, each in due.items()})
            return new + list(due.items()) * is_mapping

        def visit(value: Any, name: str) -> Any:
            if id(value) not in made and containers.is_container(value):
                made[id(value)] = value
                old = containers.children(value)
                if not containers.same_children(old, new := with_joined(name, old, isinstance(value, dict))):
                    made[id(value)] = containers.builder(value)(new)
                    self._copies.append((value, made[id(value)], containers.children(made[id(value)])))
            return made.get(id(value), value)

        arguments = dict(with_joined("", list(self._given.arguments.items()), is_mapping=False))
        for name, key in unplaced:
            raise PeerError(
                f"the ranks' batches cannot be joined: only some have `{containers.child_path(name, key)}`."
            )
        return inspect.BoundArguments(self._given.signature, arguments)


def _stand_in(own: Tensor, shape: list[int]) -> Tensor:
    tensor = torch.empty(shape, dtype=own.dtype, device="meta", requires_grad=own.requires_grad)
    tensor.grad = None if own.grad is None else torch.empty_like(tensor)
    for hook in (hook for table in torch_compat.hook_tables(own) for hook in (table or {}).values()):
        raise FxplaceError(
            f"a tensor argument has the hook {hook!r}, which would see only one rank's samples. Remove it."
        )
    vars(tensor).update(vars(own))
    return tensor


def _differing(captured: Capture, sizes: tuple[tuple[int, ...], ...]) -> frozenset[Any]:
    columns = zip(captured.script.variables, zip(*sizes, strict=True), strict=True)
    return frozenset(variable.symbol for variable, values in columns if len(set(values)) > 1)
