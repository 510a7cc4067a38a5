"""Text that is made from values which only a call knows, such as `f"{loss:.3f}"`.

The step gets a mark in its place. When the mark turns up in something that is printed, kept or returned, the
formatting becomes part of the script. A mark that is lost or cut on the way is refused.
"""

import operator
import re
from collections.abc import Callable
from typing import Any, NoReturn

from fxplace.capture.python.authorship import current_line
from fxplace.core.script import Apply, Constant, Expression

_FILLER = "\ue002" * 200
"""Makes a mark longer than a slice that would cut the real text."""
_CONVERSION = re.compile(r"((?:[^%]|%%)*)%(?:\(\w*\))?([-+ #0]*\d*(?:\.\d+)?[a-zA-Z])")
_LOST = "a tensor's value is formatted into text that is neither printed, kept nor returned whole"
WAY_OUT = "Return the value and format it outside the step, or do it in a function given to `fxplace.effect`."
KEEP_MARKS = frozenset(("join", "format", "format_map", "strip", "lstrip", "rstrip"))
"""The methods of `str` that treat a mark as they would treat the text."""


class DeferredText(str):
    """A mark by itself. What is done to it is put off too."""

    texts: "Texts"

    def _deferred(self, name: str, *args: Any) -> str:
        return self.texts.defer(Apply(operator.methodcaller(name, *args), (self.texts.resolve(self),)))

    def __getitem__(self, key: Any) -> str:
        return self._deferred("__getitem__", key)

    def __format__(self, spec: str) -> str:
        return self._deferred("__format__", spec) if spec else self


def _deferring(name: str) -> Callable[..., str]:
    return lambda self, *args: self._deferred(name, *args)


for _name in ("center", "ljust", "rjust", "zfill", "replace", "strip", "lstrip", "rstrip", "upper", "lower"):
    setattr(DeferredText, _name, _deferring(_name))


class Texts:
    def __init__(self, refuse: Callable[[str, str, str], NoReturn]) -> None:
        self._refuse = refuse
        self._marks: dict[str, tuple[int, Expression]] = {}
        self._unshown: dict[int, str] = {}
        self._count = 0

    def defer(self, expression: Expression) -> str:
        mark = DeferredText(f"\ue000{self._count}{_FILLER}\ue001")
        mark.texts = self
        self._add({str.__str__(mark): expression})
        return mark

    def defer_percent(self, template: str, number: Expression, kind: type) -> Any:
        """`%` insists on a real number. It gets one that is too large to be mistaken, and whose text is the mark."""
        stand_in = kind(7 * 10 ** (40 + self._count % 250))
        parts = [f"{before}%{spec}" for before, spec in _CONVERSION.findall(template) if spec[-1] in "diueEfFgG"]
        self._add({part % stand_in: Apply(operator.mod, (Constant(part), number)) for part in parts})
        return stand_in

    def _add(self, marks: dict[str, Expression]) -> None:
        self._marks |= {mark: (self._count, expression) for mark, expression in marks.items()}
        self._unshown[self._count] = current_line()
        self._count += 1

    def are_in(self, text: str) -> bool:
        return any(mark in text for mark in self._marks)

    def resolve(self, marked: str) -> Expression:
        marks = sorted((mark for mark in self._marks if mark in marked), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, marks))})", marked) if marks else [marked]
        if self._marks and any(_FILLER[0] in part or repr(_FILLER[0])[1:-1] in part for part in parts[::2]):
            self._refuse(_LOST, WAY_OUT, "")
        for mark in parts[1::2]:
            self._unshown.pop(self._marks[mark][0], None)
        pieces = tuple(self._marks[part][1] if odd % 2 else Constant(part) for odd, part in enumerate(parts))
        return Apply(lambda *texts: "".join(texts), pieces) if marks else Constant(marked)

    def refuse_lost(self) -> None:
        for line in self._unshown.values():
            self._refuse(_LOST, WAY_OUT, line)
