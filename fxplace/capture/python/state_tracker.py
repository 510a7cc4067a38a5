"""Swaps fake inputs into the cells that the step touches, guards what they held, and puts everything back."""

import collections
import contextlib
import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from types import CodeType, ModuleType
from typing import Any

import numpy as np
from torch import Size, Tensor

from fxplace.capture.guards import NUMBERS, Guards, Held, Inventory, Unread, is_label
from fxplace.capture.python.bystanders import Writers
from fxplace.capture.python.cells import MISSING, Cell, computed_cell
from fxplace.capture.python.patches import Patches
from fxplace.capture.recorder import Keeping, Recorder
from fxplace.capture.stand_ins.scalars import SymbolicScalar
from fxplace.capture.stand_ins.unread import UnreadValues
from fxplace.core import containers
from fxplace.core.script import Bound


@dataclass
class WatchedCell:
    cell: Cell
    committed: Any
    """What the traced step last left in it at a commit."""


@dataclass
class WatchedContainer:
    name: str
    container: Any
    committed: containers.Children


@dataclass
class WatchedTable:
    """A namespace whose entries are watched as cells, such as a module's buffers."""

    name: str
    table: Collection[Any]
    keys: set[Any]
    cell_for: Callable[[Any], Cell]
    may_grow: bool

    def new_cells(self) -> list[Cell]:
        """Python adds some entries itself, such as a submodule on its import."""
        cells = (
            self.cell_for(key) for key in list(self.table) if key not in self.keys and not str(key).startswith("__")
        )
        return [cell for cell in cells if not isinstance(cell.get(), ModuleType)]


@dataclass
class Tracked:
    """An object that is known by its identity, and whose attributes are watched as the step reads them."""

    owner: Any
    name: str
    keys: set[str]
    """The attributes that it had when it was found."""
    touched: set[str] = field(default_factory=set)
    has_own_lookup: bool = False


class StateTracker:
    def __init__(
        self,
        recorder: Recorder,
        inventory: Inventory,
        guards: Guards,
        changing: Collection[str],
        unread: UnreadValues,
        patches: Patches,
        undo: contextlib.ExitStack,
    ) -> None:
        """The numbers named in `changing` become symbolic. `undo` collects what restores the user's objects."""
        self.recorder = recorder
        self.inventory = inventory
        self.guards = guards
        self.unread = unread
        self.undo = undo
        self.writers = Writers(unread)
        self.cells: dict[Any, WatchedCell] = {}
        self.containers: list[WatchedContainer] = []
        self.tables: list[WatchedTable] = []
        self.baked: list[tuple[Any, Any, str]] = []
        self.tracked: dict[int, Tracked] = {}
        self.executed: list[CodeType] = []
        """The user's code that has run."""
        self.originals: dict[int, tuple[Any, Any]] = {}
        """By `id`: each object that the step was shown, and the user's object that it stands for."""
        self.argument_of: dict[int, str] = {}
        """Slot -> the argument in which it was found."""
        self.found: collections.deque[tuple[Any, str]] = collections.deque()
        """Objects that are not data, with their names. `Discovery` takes them from here."""
        self._patches = patches
        self._changing = changing
        self._number_count = 0
        self._argument: str | None = None
        self._is_describing_arguments = False
        inventory.choose_unread = self._choose_unread

    def watch_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        self._is_describing_arguments = True
        unread = self._choose_unread(list(arguments.items()))
        self.guards.arguments = {
            name: (self.inventory.skip if name in unread else self.inventory.describe)(value)
            for name, value in arguments.items()
        }
        self._is_describing_arguments = False
        swapped = {}
        for name, value in arguments.items():
            first, self._argument = len(self.recorder.fakes.all), name
            swapped[name] = self._swap(value, self.guards.arguments[name], name, name)
            self.argument_of |= dict.fromkeys(range(first, len(self.recorder.fakes.all)), name)
        self._argument = None
        return swapped

    def watch(self, cell: Cell, *, is_new: bool = False) -> None:
        """Guard the cell's value and swap it. With `is_new`, the step has already put something in an empty cell."""
        if cell.identity in self.cells:
            return
        original = MISSING if is_new else cell.get()
        if self._patches.is_patch(original):
            return
        watched = self.cells[cell.identity] = WatchedCell(cell, original)
        shown = watched.committed = self._guard(cell, original)

        def restore() -> None:
            if (value := cell.get()) is not original and (value is shown or self.writers.is_steps(cell, value)):
                cell.put(original)

        self.undo.callback(restore)
        if shown is not original:
            cell.put(shown)

    def watch_value(self, name: str, get: Callable[[], Any]) -> Any:
        """Guard a value that the step cannot rebind, and return its swapped form."""
        return self._guard(computed_cell(name, get), get())

    def _guard(self, cell: Cell, value: Any) -> Any:
        shape = (self.inventory.skip if self.unread.is_only_appended(value) else self.inventory.describe)(value)
        if isinstance(shape, Held):
            self.guards.fixed.append((cell, value))
        else:
            self.guards.shaped.append((cell, shape))
        return self._swap(value, shape, cell.name, None)

    def watch_table(self, name: str, table: Collection[Any], cell_for: Callable[[Any], Cell], may_grow: bool) -> None:
        watched = WatchedTable(name, table, set(table), cell_for, may_grow)
        self.tables.append(watched)

        def drop_new() -> None:
            for cell in watched.new_cells():
                if not may_grow or self.writers.is_steps(cell, cell.get()):
                    cell.put(MISSING)

        self.undo.callback(drop_new)

    def watch_content(self, value: Any, name: str) -> None:
        """For arrays and sets of plain values, whose content is baked into the graph."""
        before = copy.copy(value)
        self.guards.equal.append((name, lambda: content_of(value), content_of(before)))
        self.baked.append((value, before, name))
        if isinstance(value, np.ndarray):
            self.recorder.arrays[name] = value
        self.undo.callback(_put_back, value, before)

    def _choose_unread(self, items: containers.Children) -> Collection[Any]:
        is_argument = self._is_describing_arguments
        return {key for key, child in items if self.unread.may_hide(key, child, is_argument=is_argument)} or ()

    def _swap(self, value: Any, shape: Any, name: str, key: object) -> Any:
        """What the step sees for `value`. `Inventory.describe` has walked it, and `shape` says what it found."""
        if isinstance(shape, Unread):
            return self.unread.hide(key, value, self._keep)
        if isinstance(shape, Held):
            return self.show(value, name)
        if isinstance(value, Tensor):
            return self._swap_tensor(value, shape, name)
        if shape in NUMBERS:
            return self._swap_number(value, name, key)
        if shape[0] == "container":  # It was met before.
            return value
        if containers.is_immutable(value):
            items = containers.children(value)
            swapped = self._swap_children(items, shape[1], name)
            return value if containers.same_children(items, swapped) else containers.builder(value)(swapped)
        self._swap_content(value, shape[1], name)
        return value

    def show(self, value: Any, name: str) -> Any:
        if isinstance(value, Tensor | Size):
            return value
        self.found.append((value, name))
        shown = self._patches.stand_in(value)
        self.originals[id(shown)] = (shown, value)
        return shown

    def _swap_children(self, items: containers.Children, shapes: list[Any], name: str) -> containers.Children:
        swapped = []
        for (key, child), (key_shape, shape) in zip(items, shapes, strict=False):
            path = containers.child_path(name, key)
            shown_key = self._swap(key, key_shape[0], f"a key of {name}", None) if type(key_shape) is list else key
            swapped.append((shown_key, self._swap(child, shape, path, key)))
        return swapped + items[len(swapped) :]

    def _swap_content(self, container: Any, shapes: list[Any], name: str) -> None:
        items = containers.children(container)
        watched = WatchedContainer(name, container, items)
        self.containers.append(watched)
        self.found.append((type(container), name))
        shown = self._swap_children(items, shapes, name)

        def restore() -> None:
            view = self.writers.steps_view(container, watched.committed)
            if (changed := containers.changed_children(container, view, items)) is None:
                containers.change(container, view, items)
                return
            viewed, present = dict(view), dict(containers.children(container))
            for key, child in changed:
                if present.get(key, MISSING) is viewed.get(key, MISSING):  # Else another thread has written since.
                    containers.put_child(container, key, child)

        self.undo.callback(restore)
        containers.change(container, items, shown)
        watched.committed = containers.children(container) if isinstance(container, set) else shown

    def _swap_number(self, value: Any, name: str, key: object) -> Any:
        position, self._number_count = self._number_count, self._number_count + 1
        if name in self._changing:
            self.recorder.number_names[position] = name
            return SymbolicScalar(self.recorder, Bound("numbers", position), float if isinstance(value, float) else int)
        self.guards.numbers[position] = (name, self.inventory.bindings.numbers[position], (key,))
        return value

    def _swap_tensor(self, tensor: Tensor, slot: int, name: str) -> Tensor:
        fakes = self.recorder.fakes
        if slot == len(fakes.all):
            fakes.add(tensor, name, self._argument, lambda hook: self.show(hook, f"a hook of {name}"))
            if not all(map(is_label, fakes.all[slot].attributes.values())):
                self.found.append((tensor, name))
        return fakes.all[slot].fake

    def _keep(self, index: int, method: str, *args: Any) -> None:
        self.recorder.pieces[-1].effects.append(Keeping(Bound("unread", index), method, args, {}))


def content_of(value: Any) -> Any:
    return (value.shape, value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else value


def _put_back(value: Any, before: Any) -> None:
    if content_of(value) == content_of(before):
        return
    if isinstance(value, set):
        value.clear()
        value.update(before)
    else:
        value[... if isinstance(value, np.ndarray) else slice(None)] = before
