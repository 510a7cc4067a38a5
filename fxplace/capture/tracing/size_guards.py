"""Reads the varying sizes of a call, and checks what the trace assumed of them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from fxplace.capture.tracing.empty_sizes import EmptySizes
from fxplace.core.script import VaryingSize
from fxplace.core.sizes import Dim, evaluator

_MOST_REMEMBERED = 4096


class VaryingLayout(NamedTuple):
    """The layout of a tensor with a varying size."""

    name: str
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]


class Assumption(NamedTuple):
    condition: Any
    source: str


@dataclass
class SizeGuards:
    """The trace fills it in before it is asked anything."""

    variables: list[VaryingSize]
    forms: dict[int, VaryingLayout] = field(default_factory=dict)
    """By slot."""
    places: dict[Any, list[tuple[str, int]]] = field(default_factory=dict)
    """For each symbol, the tensors and dimensions that have it."""
    assumptions: list[Assumption] = field(default_factory=list)
    empty: EmptySizes | None = None
    _passed: set[tuple[int, ...]] = field(default_factory=set, init=False)

    @functools.cached_property
    def _symbols(self) -> tuple[Any, ...]:
        return tuple(variable.symbol for variable in self.variables)

    @functools.cached_property
    def _layouts(self) -> dict[int, Callable[..., tuple[int, ...]]]:
        return {slot: evaluator(form.shape + form.strides, self._symbols) for slot, form in self.forms.items()}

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
            has_other_strides = 0 not in shape and any(size > 1 and one != other for size, one, other in pairs)
            if shape != expected[: len(shape)] or has_other_strides:
                yield slot

    def refused_zero(self, values: Sequence[int]) -> VaryingSize | None:
        """One that is 0 where the graph cannot take that, or has changed its sign."""
        low = [(variable, value) for variable, value in zip(self.variables, values, strict=True) if value < 1]
        if low and self.empty and all(variable.may_be_zero and not value for variable, value in low):
            with contextlib.suppress(ZeroDivisionError):
                self.broken(values)
                if self.empty.allows(self._symbols, values):
                    return None
        return low[0][0] if low else None

    def broken(self, values: Sequence[int]) -> list[Assumption]:
        if (key := tuple(values)) in self._passed:
            return []
        outcomes = evaluator(tuple(each.condition for each in self.assumptions), self._symbols)(*values)
        broken = [each for each, holds in zip(self.assumptions, outcomes, strict=True) if not holds]
        if not broken and len(self._passed) < _MOST_REMEMBERED:
            self._passed.add(key)
        return broken

    def involved(self, assumption: Assumption, values: Sequence[int]) -> list[tuple[VaryingSize, int]]:
        pairs = zip(self.variables, values, strict=True)
        return [pair for pair in pairs if pair[0].symbol in assumption.condition.free_symbols]

    def ones_in(self, broken: Sequence[Assumption], values: Sequence[int]) -> set[tuple[str, int]]:
        """The dimensions of size 1 that these assumptions are about."""
        ones = (variable for each in broken for variable, value in self.involved(each, values) if value == 1)
        return {place for variable in ones for place in self.places.get(variable.symbol, ())}
