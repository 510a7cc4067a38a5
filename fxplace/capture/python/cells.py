"""A cell is one place where Python keeps a value: a global, a closure variable, an attribute, an item."""

import contextlib
import itertools
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple


class _Missing:
    def __repr__(self) -> str:
        return "<unset>"


MISSING: Any = _Missing()
"""What an empty cell holds. Putting it empties the cell."""


class Cell(NamedTuple):
    name: str
    owner: Any
    key: Any
    look_up: Callable[[Any, Any, Any], Any]
    """Takes the owner, the key and a default, as `getattr` does."""
    put: Callable[[Any], None]

    @property
    def identity(self) -> Hashable:
        return id(self.owner), self.key

    def get(self) -> Any:
        return self.look_up(self.owner, self.key, MISSING)


class Column:
    """Many cells, laid out to be read in one pass. Visiting each `Cell` would cost every call its cache misses."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self._look_ups = [cell.look_up for cell in cells]
        self._owners = [cell.owner for cell in cells]
        self._keys = [cell.key for cell in cells]

    def read(self) -> Iterator[Any]:
        return map(operator.call, self._look_ups, self._owners, self._keys, itertools.repeat(MISSING))


def item_cell(name: str, table: dict[Any, Any], key: Any) -> Cell:
    def put(value: Any) -> None:
        if value is MISSING:
            table.pop(key, None)
        else:
            table[key] = value

    return Cell(name, table, key, dict.get, put)


def cells_in(name: str, table: dict[Any, Any]) -> Callable[[Any], Cell]:
    return lambda key: item_cell(f"{name}.{key}", table, key)


def names_in(table: Iterable[str]) -> list[str]:
    """But for those that Python, torch or fxplace may add."""
    return [name for name in table if not name.startswith(("__", "_fxplace", "_compiled_call"))]


def closure_cell(name: str, cell: types.CellType) -> Cell:
    return Cell(name, cell, "cell_contents", _look_in_closure, _setter(cell, "cell_contents"))


def class_cell(owner: type, attribute: str) -> Cell:
    return Cell(f"{owner.__name__}.{attribute}", owner, attribute, _look_in_class, _setter(owner, attribute))


def attribute_cell(name: str, owner: object, attribute: str) -> Cell:
    return Cell(name, owner, attribute, getattr, _setter(owner, attribute))


def computed_cell(name: str, get: Callable[[], Any], put: Callable[[Any], None] = lambda _: None) -> Cell:
    """For a value that must be found anew each time."""
    return Cell(name, get, None, lambda *_: get(), put)


def _look_in_closure(cell: types.CellType, attribute: str, default: Any) -> Any:
    try:
        return getattr(cell, attribute)
    except ValueError:
        return default


def _look_in_class(owner: type, attribute: str, default: Any) -> Any:
    return vars(owner).get(attribute, default)


def _setter(owner: object, attribute: str) -> Callable[[Any], None]:
    def put(value: Any) -> None:
        if value is not MISSING:
            setattr(owner, attribute, value)
            return
        with contextlib.suppress(AttributeError, ValueError):
            delattr(owner, attribute)

    return put
