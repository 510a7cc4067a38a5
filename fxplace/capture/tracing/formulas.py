"""Finds how an int on the tape follows from sizes. Every call checks it, so a wrong formula costs only a capture."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

Column = tuple[int, ...]
"""What a size or a number has been in each recording."""


class SizeSource(NamedTuple):
    ref: int | None
    """The tensor whose size it is. None for a number on the tape."""
    index: int  # type: ignore[assignment]


class Formula(NamedTuple):
    terms: tuple[SizeSource, ...]
    is_sum: bool = False
    """Else the terms are multiplied."""
    scale: int = 1
    divisor: int = 1
    offset: int = 0

    def value(self, read: Callable[[SizeSource], Any]) -> Any:
        total = read(self.terms[0])
        for term in self.terms[1:]:
            total = total + read(term) if self.is_sum else total * read(term)
        total = total if self.scale == 1 else total * self.scale
        total = total if self.divisor == 1 else total // self.divisor
        return total + self.offset if self.offset else total


def fit(values: Column, terms: Mapping[SizeSource, Column]) -> Formula | None:
    """The simplest that gives `values`. Among equals, the one with the earliest terms."""
    for formula in _candidates(values, terms):
        if all(formula.value(lambda term: terms[term][at]) == value for at, value in enumerate(values)):  # noqa: B023
            return formula
    return None


def _candidates(values: Column, terms: Mapping[SizeSource, Column]) -> Iterator[Formula]:
    singles = [Formula((term,)) for term in terms]
    pairs = list(itertools.combinations_with_replacement(terms, 2))
    products, sums = ([Formula(pair, is_sum) for pair in pairs] for is_sum in (False, True))
    yield from (*singles, *products)
    if len(set(values)) == 1:  # With nothing to tell them by, any other would fit.
        return

    def last(formula: Formula) -> int:
        return formula.value(lambda term: terms[term][-1])  # type: ignore[no-any-return]

    yield from (each._replace(scale=values[-1] // last(each)) for each in (*singles, *products) if last(each))
    yield from (
        each._replace(scale=sign, offset=values[-1] - sign * last(each)) for sign in (1, -1) for each in singles
    )
    yield from sums
    yield from (each._replace(divisor=last(each) // values[-1]) for each in singles if 0 < values[-1] <= last(each))
    for each in singles:  # As the rows of `tokens[:, 1:].flatten()` do.
        column = terms[each.terms[0]]
        other = next((at for at, size in enumerate(column) if size != column[-1]), None)
        if other is not None:
            scale = (values[-1] - values[other]) // (column[-1] - column[other])
            yield each._replace(scale=scale, offset=values[-1] - scale * column[-1])
