"""Gives a call's outcome at new sizes by formulas, which takes a hundredth of the time that fake tensors take.

A rule costs as much as some twenty runs on fake tensors, so only a call whose sizes keep changing gets one.
"""

import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxplace.capture.calls.forms import Form, Number
from fxplace.capture.calls.outcomes import Kind, Outcome, TensorMeta, observe, operands_like
from fxplace.core import torch_compat
from fxplace.core.sizes import evaluator, expression

_CALLS_BEFORE_A_RULE = 6
_MOST_RULES = 4
SizeRule = Callable[[list[int]], Outcome | None]


@dataclasses.dataclass
class _Record:
    rules: list[SizeRule] = dataclasses.field(default_factory=list)
    tries: int = 0
    seen: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    """For each call of the step in which no rule held, the sizes, strides and ints of one case."""


class SizeRules:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._records: dict[object, _Record] = defaultdict(_Record)

    def apply(self, form: Form, layouts: Sequence[TensorMeta], numbers: Sequence[Number]) -> Outcome | None:
        ints = _ints(layouts, numbers)
        return next(filter(None, (rule(ints) for rule in self._record(form, layouts, numbers).rules)), None)

    def learn(self, outcome: Outcome, layouts: Sequence[TensorMeta], numbers: Sequence[Number], call: int) -> None:
        record, ints = self._record(outcome.form, layouts, numbers), _ints(layouts, numbers)
        if record.tries == _MOST_RULES or outcome.changes or outcome.kind is Kind.FACT:
            return
        record.seen[call] = ints
        if len(record.seen) >= _CALLS_BEFORE_A_RULE:
            varying = [len(set(column)) > 1 for column in zip(*record.seen.values(), strict=True)]
            record.tries, record.seen = record.tries + 1, {}
            with contextlib.suppress(Exception):  # Some kernels take no symbols, and stay on fake tensors.
                rule = self._rule(outcome, layouts, numbers, varying)
                if (found := rule(ints)) and _essentials(found) == _essentials(outcome):
                    record.rules.append(rule)

    def _record(self, form: Form, layouts: Sequence[TensorMeta], numbers: Sequence[Number]) -> _Record:
        # A float that decides a shape is a constant of the form. Of the others, only 0 and 1 change an outcome.
        floats = (each if each in (0, 1) else None for each in numbers if type(each) is float)
        return self._records[form, *floats, *((len(each.shape), *each[2:]) for each in layouts)]

    def _rule(
        self, plain: Outcome, layouts: Sequence[TensorMeta], numbers: Sequence[Number], varying: list[bool]
    ) -> SizeRule:
        symbols = _Symbols(varying)
        symbolic = [symbols.layout(each) for each in layouts]
        holes = [symbols.size(each) if type(each) is int else each for each in numbers]
        # Before the call, which replaces one of two symbols that it needs to be equal.
        variables = tuple(map(expression, symbols.made.values()))
        with torch_compat.enable_python_dispatcher(), torch_compat.FakeTensorMode(shape_env=symbols.environment):
            outcome = observe(plain.form, *operands_like(symbolic, self._device), holes, self._device)
        conditions = [condition for condition, _ in torch_compat.size_assumptions(symbols.environment)]
        conditions += torch_compat.deferred_assertions(symbols.environment)
        holds = evaluator(tuple(conditions), variables)
        given = evaluator(tuple(map(expression, _ints(symbolic, holes))), variables)
        returned = evaluator(tuple(map(expression, _ints([each.layout for each in outcome.results], ()))), variables)
        places = list(symbols.made)

        def rule(ints: list[int]) -> Outcome | None:
            values = [ints[place] for place in places]
            if min(values, default=2) < 2 or list(given(*values)) != ints or not all(holds(*values)):
                return None
            sizes, results = map(int, returned(*values)), []
            for result in outcome.results:
                shape, strides = (tuple(itertools.islice(sizes, len(result.layout.shape))) for _ in range(2))
                results.append(result._replace(layout=TensorMeta(torch.Size(shape), strides, *result.layout[2:])))
            return dataclasses.replace(outcome, results=results)

        return rule


class _Symbols:
    """Takes the ints of a call in the order of `_ints`."""

    def __init__(self, varying: list[bool]) -> None:
        self.environment = torch_compat.ShapeEnv(duck_shape=False)
        self.made: dict[int, torch.SymInt] = {}
        self._places = enumerate(varying)

    def size(self, value: int, known: Sequence[Any] = ()) -> Any:
        place, varies = next(self._places)
        for each in known:
            if torch_compat.traced_value(each) == value if isinstance(each, torch.SymInt) else each == value:
                return each
        if not varies or value < 2:
            return value
        self.made[place] = torch_compat.new_large_size(self.environment, f"size{place}", value)
        return self.made[place]

    def layout(self, plain: TensorMeta) -> TensorMeta:
        shape, products = [self.size(each) for each in plain.shape], [1]
        for dim in sorted(range(len(shape)), key=plain.strides.__getitem__):
            products += [products[-1] * shape[dim]] if plain.strides[dim] else []
        return plain._replace(shape=tuple(shape), strides=tuple(self.size(each, products) for each in plain.strides))  # type: ignore[arg-type]


def _ints(layouts: Sequence[TensorMeta], numbers: Sequence[Any]) -> list[int]:
    sizes = [size for each in layouts for size in (*each.shape, *each.strides)]
    return sizes + [each for each in numbers if type(each) is not float]


def _essentials(outcome: Outcome) -> object:
    """With symbols, torch may pick another stride for a size of 1."""
    return outcome.kind, [
        (layout.shape, [step for size, step in zip(*layout[:2], strict=True) if size > 1], *layout[2:], *rest)
        for layout, *rest in outcome.results
    ]
