"""Reads the varying sizes of a call, and checks what the trace assumed of them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fxplace.core.script import Variable
from fxplace.core.sizes import Dim, evaluator

_MOST_REMEMBERED = 4096


class Form(NamedTuple):
    """The layout of a tensor with a varying size."""

    name: str
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]


class Assumption(NamedTuple):
    condition: Any
    source: str


class SizeGuards:
    def __init__(self, variables: list[Variable]) -> None:
        self.variables = variables
        self.forms: dict[int, Form] = {}
        """By slot."""
        self.places: dict[Any, list[tuple[str, int]]] = {}
        """For each symbol, the tensors and dimensions that have it."""
        self._assumptions: list[Assumption] = []
        self._passed: set[tuple[int, ...]] = set()

    def seal(self, assumptions: list[Assumption]) -> None:
        symbols = tuple(variable.symbol for variable in self.variables)
        self._assumptions = assumptions
        self._holds = evaluator(tuple(each.condition for each in assumptions), symbols)
        self._layouts = {slot: evaluator(form.shape + form.strides, symbols) for slot, form in self.forms.items()}

    def read(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> tuple[int, ...]:
        return tuple(
            numbers[each.dim] * each.sign
            if each.slot is None
            else (tensors[each.slot].stride() if each.is_stride else tensors[each.slot].shape)[each.dim]
            for each in self.variables
        )

    def misfits(self, tensors: Sequence[Tensor], values: Sequence[int]) -> Iterator[int]:
        """The slots whose tensors do not have their form."""
        for slot, layout in self._layouts.items():
            shape, strides, expected = tensors[slot].shape, tensors[slot].stride(), layout(*values)
            pairs = zip(shape, strides, expected[len(shape) :], strict=True)
            has_other_strides = any(size > 1 and one != other for size, one, other in pairs)
            is_newly_empty = 0 in shape and 0 not in self.forms[slot].shape
            if shape != expected[: len(shape)] or has_other_strides or is_newly_empty:
                yield slot

    def broken(self, values: Sequence[int]) -> list[Assumption]:
        if (key := tuple(values)) in self._passed:
            return []
        broken = [each for each, holds in zip(self._assumptions, self._holds(*values), strict=True) if not holds]
        if not broken and len(self._passed) < _MOST_REMEMBERED:
            self._passed.add(key)
        return broken

    def involved(self, assumption: Assumption, values: Sequence[int]) -> list[tuple[Variable, int]]:
        pairs = zip(self.variables, values, strict=True)
        return [pair for pair in pairs if pair[0].symbol in assumption.condition.free_symbols]

    def ones_in(self, broken: Sequence[Assumption], values: Sequence[int]) -> set[tuple[str, int]]:
        """The dimensions of size 1 that these assumptions are about."""
        ones = (variable for each in broken for variable, value in self.involved(each, values) if value == 1)
        return {place for variable in ones for place in self.places.get(variable.symbol, ())}
