"""Tells the step's writes from those that another thread or a signal handler made during the capture.

Python does not say who wrote. So a write counts as the step's unless the step's code could not have made it.
"""

import threading
from types import CodeType
from typing import Any

from fxplace.capture.python.bytecode import instructions, stores_under_computed_key
from fxplace.capture.python.cells import Cell
from fxplace.capture.stand_ins import scalars
from fxplace.capture.stand_ins.unread import UnreadValues
from fxplace.core import containers, torch_compat

_WRITE_ANYWHERE = {"setattr", "__setattr__", "__setitem__", "__dict__", "globals", "vars", "exec", "heappush", "insort"}


class Writers:
    def __init__(self, unread: UnreadValues) -> None:
        self.stored: set[Any] = set()
        """The variables and attributes that the step's code assigns to."""
        self.methods: dict[int, dict[str, str]] = {}
        """By a container's `id`: the methods that the step has changed it with, each with its line."""
        self.has_seen_signal = False
        self._unread = unread
        self._writes_anywhere = self._writes_any_item = self._writes_items = False

    @property
    def may_be_others(self) -> bool:
        others = (each for each in threading.enumerate() if each is not threading.current_thread())
        return self.has_seen_signal or any(not each.name.startswith("fxplace") for each in others)

    def note_code(self, code: CodeType, is_users: bool) -> None:
        stores = [use for use in instructions(code) if use.opname.startswith(("STORE_", "DELETE_"))]
        self.stored.update(use.argval for use in stores if "FAST" not in use.opname)
        if is_users:
            self._writes_anywhere |= not _WRITE_ANYWHERE.isdisjoint(code.co_names)
            self._writes_any_item |= stores_under_computed_key(code)
            self._writes_items |= any(use.opname.endswith(("SUBSCR", "SLICE")) for use in stores)
            self._writes_items |= any(use.argrepr in ("+=", "|=") for use in instructions(code))

    def is_steps(self, cell: Cell, value: object) -> bool:
        name = cell.name if cell.key == "cell_contents" else cell.key
        return name in self.stored or self._writes_anywhere or _is_traced(value) or not self.may_be_others

    def steps_view(self, container: Any, before: containers.Children) -> containers.Children:
        """Its children, with the writes of others left out."""
        now = containers.children(container)
        if containers.same_children(before, now) or id(container) in self.methods or self._writes_anywhere:
            return now
        if not self.may_be_others:
            return now
        known = {id(child) for _, child in before}
        if not isinstance(container, dict) and hasattr(container, "append"):
            is_steps = self._writes_items or any(_is_traced(each) for _, each in now if id(each) not in known)
            return now if is_steps else before
        if not all(isinstance(key, str | containers.Attribute) for key, _ in (*before, *now)):
            return now
        view = dict(before)
        present = dict(now)
        for key in view | present:
            if isinstance(key, containers.Attribute):
                is_steps = key.name in self.stored
            else:
                is_steps = self._writes_any_item or self._unread.is_named(key)
            if is_steps or _is_traced(present.get(key)):
                view.update({key: present[key]}) if key in present else view.pop(key)
        return list(view.items())


def _is_traced(value: object) -> bool:
    leaves = torch_compat.tree_leaves(value)
    return any(type(each) is torch_compat.FakeTensor or scalars.is_symbolic(each) for each in leaves)
