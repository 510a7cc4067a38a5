"""A cell is one place where Python keeps a value: a global, a closure variable, an attribute, an item."""

import contextlib
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple


class _Missing:
    def __repr__(self) -> str:
        return "<unset>"


MISSING: Any = _Missing()
"""What an empty cell holds. Putting it empties the cell."""


class Cell(NamedTuple):
    name: str
    identity: Hashable
    get: Callable[[], Any]
    put: Callable[[Any], None]


def item_cell(name: str, table: dict[Any, Any], key: Any) -> Cell:
    def put(value: Any) -> None:
        if value is MISSING:
            table.pop(key, None)
        else:
            table[key] = value

    return Cell(name, (id(table), key), functools.partial(dict.get, table, key, MISSING), put)


def closure_cell(name: str, cell: types.CellType) -> Cell:
    def get() -> Any:
        try:
            return cell.cell_contents
        except ValueError:
            return MISSING

    return Cell(name, id(cell), get, _setter(cell, "cell_contents"))


def class_cell(owner: type, attribute: str) -> Cell:
    get = functools.partial(vars(owner).get, attribute, MISSING)
    return Cell(f"{owner.__name__}.{attribute}", (id(owner), attribute), get, _setter(owner, attribute))


def attribute_cell(name: str, owner: object, attribute: str) -> Cell:
    get = functools.partial(getattr, owner, attribute, MISSING)
    return Cell(name, (id(owner), attribute), get, _setter(owner, attribute))


def _setter(owner: object, attribute: str) -> Callable[[Any], None]:
    def put(value: Any) -> None:
        if value is not MISSING:
            setattr(owner, attribute, value)
            return
        with contextlib.suppress(AttributeError, ValueError):
            delattr(owner, attribute)

    return put
