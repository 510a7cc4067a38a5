"""Swaps fake inputs into the cells that the step touches, guards what they held, and puts everything back."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Size, Tensor

from fxplace.capture.guards import NUMBERS, Guards, Held, Inventory
from fxplace.capture.python.cells import MISSING, Cell, computed_cell
from fxplace.capture.python.scalars import SymbolicScalar
from fxplace.capture.python.unread import UnreadValues
from fxplace.capture.recorder import Recorder
from fxplace.capture.tensors.fake_inputs import hooks_of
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
    """A dict whose items are watched as cells, such as a module's buffers."""

    name: str
    table: dict[Any, Any]
    keys: tuple[Any, ...]
    may_change: bool


class StateTracker:
    def __init__(
        self,
        recorder: Recorder,
        inventory: Inventory,
        guards: Guards,
        changing: Collection[str],
        unread: UnreadValues,
        undo: contextlib.ExitStack,
    ) -> None:
        """The numbers named in `changing` become symbolic. `undo` collects what restores the user's objects."""
        self.recorder = recorder
        self.guards = guards
        self.undo = undo
        self.cells: dict[Any, WatchedCell] = {}
        self.containers: list[WatchedContainer] = []
        self.tables: list[WatchedTable] = []
        self.originals: dict[int, tuple[Any, Any]] = {}
        """By `id`: each object that the step was shown, and the user's object that it stands for."""
        self.argument_of: dict[int, str] = {}
        """Slot -> the argument in which it was found."""
        self.on_object: Callable[[Any, str], Any] = lambda value, name: value
        """Told of every object that is not data. Returns what the step sees in its place."""
        self.inventory = inventory
        self.unread = unread
        inventory.choose_unread = self._choose_unread
        self._changing = changing
        self._is_describing_arguments = False
        self._number_count = 0
        self._argument: str | None = None

    def watch_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        self._is_describing_arguments = True
        unread = self._choose_unread(list(arguments.items()))
        self.guards.arguments = {
            name: (self.inventory.skip if name in unread else self.inventory.describe)(value)
            for name, value in arguments.items()
        }
        self._is_describing_arguments = False
        swapped = {}
        with self._adopting_last():
            for name, value in arguments.items():
                first, self._argument = len(self.recorder.fakes.all), name
                swapped[name] = self.unread.hide(name, value) if name in unread else self._swap(value, name)
                self.argument_of |= dict.fromkeys(range(first, len(self.recorder.fakes.all)), name)
            self._argument = None
        return swapped

    def watch(self, cell: Cell, *, is_new: bool = False) -> None:
        """Guard the cell's value and swap it. With `is_new`, the step has already put something in an empty cell."""
        if cell.identity in self.cells:
            return
        original = MISSING if is_new else cell.get()
        watched = self.cells[cell.identity] = WatchedCell(cell, original)
        self.undo.callback(lambda: cell.get() is original or cell.put(original))
        shape = self.inventory.describe(original)
        if isinstance(shape, Held):
            self.guards.fixed.append((cell, original))
            watched.committed = self._swap(original, cell.name)
        else:
            self.guards.shaped.append((cell, shape))
            with self._adopting_last():
                watched.committed = self._swap(original, cell.name)
        if watched.committed is not original:
            cell.put(watched.committed)

    def watch_table(self, name: str, table: dict[Any, Any], may_change: bool) -> None:
        keys = tuple(table)
        self.tables.append(WatchedTable(name, table, keys, may_change))
        self.undo.callback(lambda: [table.pop(key) for key in list(table) if key not in keys])

    def watch_value(self, name: str, get: Callable[[], Any]) -> Any:
        """Guard a value that the step cannot rebind, and return its swapped form."""
        value = get()
        self.guards.shaped.append((computed_cell(name, get), self.inventory.describe(value)))
        with self._adopting_last():
            return self._swap(value, name)

    def _choose_unread(self, items: containers.Children) -> Collection[Any]:
        is_argument = self._is_describing_arguments
        return {key for key, child in items if self.unread.may_hide(key, child, is_argument=is_argument)} or ()

    @contextlib.contextmanager
    def _adopting_last(self) -> Iterator[None]:
        """Adopting an object watches more cells, which must not be numbered in the middle of another value."""
        adopt = self.on_object
        found: list[tuple[Any, str]] = []

        def put_off(value: Any, name: str) -> Any:
            found.append((value, name))
            return value

        self.on_object = put_off
        try:
            yield
        finally:
            self.on_object = adopt
        for value, name in found:
            adopt(value, name)

    def _swap(self, value: Any, name: str) -> Any:
        """Follows `Inventory.describe` step for step, so that both count alike."""
        if type(value) in NUMBERS:
            return self._swap_number(value, name)
        position = self.inventory.index.get(id(value))
        if isinstance(value, Tensor):
            return value if position is None else self._swap_tensor(value, position, name)
        if position is not None:
            if position == len(self.containers):
                self._swap_content(value, name)
            return value
        if isinstance(value, tuple) and not isinstance(value, Size):
            items = containers.children(value)
            swapped = self._swap_children(items, name)
            return value if containers.same_children(items, swapped) else containers.builder(value)(swapped)
        shown = self.on_object(value, name)
        self.originals[id(shown)] = (shown, value)
        return shown

    def _swap_children(
        self, items: containers.Children, name: str, unread: Collection[Any] = ()
    ) -> containers.Children:
        return [
            (
                key,
                self.unread.hide(key, child) if key in unread else self._swap(child, containers.child_path(name, key)),
            )
            for key, child in items
        ]

    def _swap_content(self, container: Any, name: str) -> None:
        items = containers.children(container)
        watched = WatchedContainer(name, container, items)
        unread = self.inventory.unread[len(self.containers)]
        self.containers.append(watched)
        self.undo.callback(
            lambda: (
                containers.same_children(containers.children(container), items) or containers.refill(container, items)
            )
        )
        watched.committed = self._swap_children(items, name, unread)
        if not containers.same_children(items, watched.committed):
            containers.refill(container, watched.committed)

    def _swap_number(self, value: Any, name: str) -> Any:
        position, self._number_count = self._number_count, self._number_count + 1
        if name in self._changing:
            return SymbolicScalar(self.recorder, Bound("numbers", position), float if isinstance(value, float) else int)
        self.guards.numbers[position] = (name, value)
        return value

    def _swap_tensor(self, tensor: Tensor, slot: int, name: str) -> Tensor:
        fakes = self.recorder.fakes
        if slot == len(fakes.all):
            fakes.add(tensor, name, self._argument)
            for hook in hooks_of(tensor):
                self.on_object(hook, f"a hook of {name}")
        return fakes.all[slot].fake
