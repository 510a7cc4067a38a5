"""Decides for each number on the tape whether the trace takes it as a constant, a formula, a size or an input."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fxplace.capture.calls.forms import Number, map_arguments
from fxplace.capture.recording.tape import Ref, Tape
from fxplace.capture.tracing.formulas import Column, Formula, SizeSource, fit
from fxplace.capture.tracing.recordings import Recording
from fxplace.capture.tracing.trace_log import TraceLog
from fxplace.core.sizes import expression, varies

_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "true_divide", "pow"}
_TAKES_TENSORS = {prefix + name for name in _ARITHMETIC for prefix in ("", "r", "i")} | _COMPARISONS | {"lerp"}
"""They give the same result for a number as for a tensor that holds it."""
_TAKES_ANY_AS_TENSORS = {"clamp", "clip", "clamp_min", "clamp_max", "where", "masked_fill", "fill"}
_SCALED = {"add", "sub", "addcmul", "addcdiv"}
_RESHAPING = {"view", "reshape", "expand"}
_MAKING = {
    "zeros",
    "ones",
    "empty",
    "full",
    "rand",
    "randn",
    "arange",
    "new_zeros",
    "new_ones",
    "new_empty",
    "new_full",
}
_CUTTING = {"getitem", "setitem", "split", "split_with_sizes", "repeat"}


def counts_from_tensors(tape: Tape) -> set[int]:
    """The indices of the ints that cut a tensor, and that Python has had from a tensor. They will change."""
    found: set[int] = set()
    for position, op in enumerate(tape.ops) if tape.counts else ():
        if op.outcome.form.name.strip("_") in _CUTTING:
            indices = (index for index in tape.numbers_of(position) if type(tape.numbers[index]) is int)
            found.update(index for index in indices if tape.counts.get(tape.numbers[index], index + 1) <= index)
    return found


@dataclass
class NumberGuards:
    expected: list[Number]
    free: set[int]
    formulas: dict[Formula, list[int]] = field(default_factory=dict)

    def first_difference(self, tape: Tape) -> int | None:
        """The tape may be shorter than the one that was traced."""
        numbers, count = tape.numbers, len(tape.numbers)
        expected = self.expected[:count]

        def read(term: SizeSource) -> Any:
            return numbers[term.index] if term.ref is None else tape.layouts[term.ref].shape[term.index]

        for index in self.free:
            if index < count:
                expected[index] = numbers[index]
        for formula, indices in self.formulas.items():
            try:
                value = formula.value(read) if min(indices) < count else None
            except IndexError:  # A tensor has another rank.
                value = None
            for index in indices:
                if index < count:
                    expected[index] = value  # type: ignore[assignment]
        return None if expected == numbers else next(at for at in range(count) if expected[at] != numbers[at])


class _Free:
    """A number that has changed, and follows from no size."""

    def __init__(self, index: int, kind: type) -> None:
        self.index, self.kind = index, kind


class Numbers:
    def __init__(
        self, tape: Tape, recordings: Sequence[Recording], log: TraceLog, shapes: Mapping[Ref, Any], may_be_sizes: bool
    ) -> None:
        """`shapes` has each tensor's in the trace, once it has been made."""
        self._tape, self._recordings, self._log, self._shapes = tape, recordings, log, shapes
        self._may_be_sizes = may_be_sizes
        self._columns: list[Any] = list(zip(*(each.numbers for each in recordings), strict=True))
        self._own = [each.has_same_path for each in recordings]
        self.guards = NumberGuards(
            list(tape.numbers), {at for at, each in enumerate(self._columns) if self._changes(each)}
        )
        known = recordings[-1].shapes
        offered = {ref: tape.ops[found.position].numbers_end for ref, found in tape.inputs.items()} | tape.measured
        self._offers = sorted(((count, ref) for ref, count in offered.items() if ref in known), reverse=True)
        self._counted = counts_from_tensors(tape) if may_be_sizes else set()
        self._terms: dict[SizeSource, Column] = {}
        self._seen: set[object] = set()
        self._symbols: dict[int, Any] = {}
        self._chosen: dict[int, Any] = {}
        """A checkpoint's ops are traced twice."""

    def _changes(self, column: Sequence[Any]) -> bool:
        """An int that differs on another path may be a constant of each, and a float can always be an input."""
        is_int = type(column[-1]) is int
        return len({each for each, is_own in zip(column, self._own, strict=True) if is_own or not is_int} - {None}) > 1

    def _fit(self, index: int, terms: Mapping[SizeSource, Column]) -> Formula | None:
        """For all recordings if it can be, else for those of this path."""
        column = self._columns[index]
        for rows in dict.fromkeys((tuple(each is not None for each in column), tuple(self._own))):
            values, *sizes = (tuple(itertools.compress(each, rows)) for each in (column, *terms.values()))
            usable = {term: each for term, each in zip(terms, sizes, strict=True) if None not in each}
            if len(set(values)) > 1 and (formula := fit(values, usable)):
                return formula
        return None

    def of_op(self, position: int, name: str, operands: Sequence[Tensor]) -> list[Any]:
        indices = self._tape.numbers_of(position)
        self._take_offers(indices.start)
        guessed: set[Formula] = set()
        for place, index in enumerate(indices):
            if index not in self._chosen:
                formula = self._formula(index, name.strip("_"), place, operands, guessed)
                value = self._tape.numbers[index]
                if formula is None and index in self._counted:
                    self.guards.free.add(index)
                plain = _Free(index, type(value)) if index in self.guards.free else value
                self._chosen[index] = self._follow(index, formula) if formula else plain
        return [self._chosen[index] for index in indices]

    def _take_offers(self, count: int) -> None:
        """A size is on offer from the moment at which Python could have read it."""
        while self._offers and self._offers[-1][0] <= count and self._offers[-1][1] in self._shapes:
            ref = self._offers.pop()[1]
            shapes = [each.shapes.get(ref, ()) for each in self._recordings]
            for dim, size in enumerate(self._shapes[ref]):
                column: Any = tuple(shape[dim] if len(shape) == len(self._shapes[ref]) else None for shape in shapes)
                if (varies(size) or len(set(column) - {None}) > 1) and (column, expression(size)) not in self._seen:
                    self._seen.add((column, expression(size)))
                    self._terms[SizeSource(ref, dim)] = column

    def _formula(
        self, index: int, name: str, place: int, operands: Sequence[Tensor], guessed: set[Formula]
    ) -> Formula | None:
        column = self._columns[index]
        if type(column[-1]) is not int or not self._terms:
            return None
        if len(set(column) - {None}) > 1:
            return self._fit(index, {term: each for term, each in self._terms.items() if term.ref is not None})
        # It has not changed, and neither has a size that may. Taken as a constant, it would fix that size.
        rows = [each is not None for each in column]
        seen = {term: set(itertools.compress(each, rows)) for term, each in self._terms.items()}
        steady = {term: (self._terms[term][-1],) for term, each in seen.items() if len(each - {None}) == 1}
        formula = fit(column[-1:], steady) if column[-1] > 1 and name in _RESHAPING | _MAKING | _CUTTING else None
        if formula is None or (formula in guessed and name in _RESHAPING):
            return None
        if name in _RESHAPING and place:
            own = operands[0].shape[place : place + 1]
            if name != "expand" and list(map(expression, own)) != [expression(formula.value(self._read))]:
                return None
        guessed.add(formula)
        return formula

    def _follow(self, index: int, formula: Formula) -> Any:
        self.guards.free.discard(index)
        self.guards.formulas.setdefault(formula, []).append(index)
        return formula.value(self._read)

    def _read(self, term: SizeSource) -> Any:
        return self._symbols[term.index] if term.ref is None else self._shapes[term.ref][term.index]

    def _settled(self, value: Any) -> Any:
        """For an op that takes no tensor in its place. An int can still be a size of the plan."""
        if type(value) is not _Free:
            return value
        index, number = value.index, self._tape.numbers[value.index]
        if type(self._chosen[index]) is _Free:
            formula = self._fit(index, self._terms) if value.kind is int else None
            # A count comes from the data. A few recordings would fit it to its neighbours by chance.
            if formula and (index not in self._counted or formula == Formula(formula.terms[:1])):
                self._chosen[index] = self._follow(index, formula)
            elif value.kind is int and abs(number) > 1 and self._may_be_sizes:
                largest = max(map(abs, itertools.compress(self._columns[index], self._own)))
                symbol = self._log.fakes.add_size(index, int(number), largest, f"a number at {self._log.line}")
                self._chosen[index] = self._symbols[index] = symbol
                self._terms[SizeSource(None, index)] = self._columns[index]
            else:
                self.guards.free.discard(index)
                self._chosen[index] = number
        return self._chosen[index]

    def _selected(self, call: Any, tensor: Tensor, index: Any) -> Any:
        """Indexing would fix a position that changes, and `select` does not."""
        parts = index if type(index) is tuple else (index,)
        dim = next((at for at, each in enumerate(parts) if type(each) is _Free), None)
        if dim is None or not all(type(each) in (slice, int, _Free) for each in parts):
            return None
        rest = (*parts[:dim], *parts[dim + 1 :])
        return self.call(call, Tensor.__getitem__, [tensor.select(dim, self._settled(parts[dim])), rest], {})

    def _as_tensor(self, number: _Free, dtype: torch.dtype) -> Tensor:
        return self._log.number_input(number.index, dtype)

    def call(self, call: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """`call(function, args, kwargs)`, with each changing number as a tensor where the op allows."""
        found: list[_Free] = []
        map_arguments(lambda each: type(each) is _Free and found.append(each), (args, kwargs))  # type: ignore[func-returns-value]
        if found and (result := self._with_tensors(call, function, args, kwargs, found)) is not NotImplemented:
            return result
        return call(function, *map_arguments(self._settled, (args, kwargs))) if found else call(function, args, kwargs)

    def _with_tensors(
        self, call: Any, function: Any, args: list[Any], kwargs: dict[str, Any], found: list[_Free]
    ) -> Any:
        full_name, number = getattr(function, "__name__", ""), found[-1]
        name, tensors = full_name.strip("_"), [each for each in args if isinstance(each, Tensor)]
        if name.startswith("foreach_") and hasattr(Tensor, method := full_name.removeprefix("_foreach_")):
            each_call = zip(
                *(each if isinstance(each, list | tuple) else [each] * len(args[0]) for each in args), strict=True
            )
            results = [self.call(call, getattr(Tensor, method), list(each), kwargs) for each in each_call]
            return args[0] if method.endswith("_") else tuple(results)
        if name in _SCALED and (factor := next((key for key in ("alpha", "value") if kwargs.get(key) is number), None)):
            scaled = self.call(call, Tensor.mul, [args[1], number], {})
            return self.call(
                call, function, [args[0], scaled, *args[2:]], {key: kwargs[key] for key in kwargs.keys() - {factor}}
            )
        if name in ("full", "new_full", "full_like") and any(
            number is each for each in (*args[1:], kwargs.get("fill_value"))
        ):
            args, kwargs = map_arguments(lambda each: number.kind(1) if each is number else each, (args, kwargs))
            ones = self.call(call, function, args, kwargs)
            return self._as_tensor(number, ones.dtype).expand(ones.shape).clone()
        if name == "getitem" and (selected := self._selected(call, *args)) is not None:
            return selected
        if name == "setitem" and args[2] is number:
            return self.call(call, function, [*args[:2], self._as_tensor(number, args[0].dtype)], kwargs)
        operands = [each for each in (*args, *kwargs.values()) if type(each) is _Free]
        if not tensors or len(operands) < len(found):
            return NotImplemented
        dtype = torch.result_type(tensors[-1] if name == "where" else tensors[0], number.kind(1))
        if name in _TAKES_ANY_AS_TENSORS and dtype is not torch.bool and (name != "where" or len(tensors) == 2):

            def as_tensor(each: Any) -> Any:
                is_constant = type(each) in (int, float)
                return (
                    self._as_tensor(each, dtype)
                    if type(each) is _Free
                    else tensors[0].new_full((), each, dtype=dtype)
                    if is_constant
                    else each
                )

            return call(function, *map_arguments(as_tensor, (args, kwargs)))
        if name not in _TAKES_TENSORS or len(found) > 1 or args[-1] is not number:
            return NotImplemented
        if dtype not in (torch.float16, torch.bfloat16):
            return call(function, [*args[:-1], self._as_tensor(number, dtype)], kwargs)
        # Kernels keep a number in single precision, which a half-precision tensor would round.
        widened = [each.to(torch.float32, copy=True) for each in args[:-1]]
        result = call(function, [*widened, self._as_tensor(number, torch.float32)], kwargs)
        if result is widened[0]:
            return args[0].copy_(result)
        return result if name in _COMPARISONS else result.to(dtype)
