"""Decides which sizes of the call's tensors become symbols, and collects what the trace assumes of them."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fxplace.capture.recording.tape import Input
from fxplace.capture.tracing.empty_sizes import EmptySizes
from fxplace.capture.tracing.size_guards import Assumption, SizeGuards, VaryingLayout
from fxplace.core import torch_compat
from fxplace.core.script import VaryingSize
from fxplace.core.sizes import dense_strides, expression

NamedDim = tuple[str, int]
"""A tensor's name, and one of its dimensions."""


@dataclass
class ShapeHistory:
    """What the captures of one step have learnt about its shapes."""

    batch_dim: int | Mapping[str, int | None] = 0
    seen: dict[str, list[tuple[int, ...]]] = field(default_factory=lambda: defaultdict(list))
    """Each tensor's shape at each capture."""
    has_changed: bool = False
    has_changed_beside_batch: bool = False
    special_at_one: set[NamedDim] = field(default_factory=set)
    """Where the step takes another path for a size of 1."""
    special_at_zero: set[NamedDim] = field(default_factory=set)
    fixings: Counter[NamedDim] = field(default_factory=Counter)
    """How often the step has needed a size as a plain int, as `range` does."""
    on_ranks: Mapping[int, Sequence[tuple[int, ...]]] = field(default_factory=dict)
    """By the `id` of a joined tensor of the call in progress: the shape of each rank's part."""

    @property
    def lessons(self) -> tuple[set[NamedDim], set[NamedDim], Mapping[NamedDim, int]]:
        """What traces add to it."""
        return self.special_at_one, self.special_at_zero, self.fixings

    def relearn(
        self, special_at_one: set[NamedDim], special_at_zero: set[NamedDim], fixings: Mapping[NamedDim, int]
    ) -> None:
        self.special_at_one, self.special_at_zero, self.fixings = special_at_one, special_at_zero, Counter(fixings)

    def facts(self, tensors: Sequence[Tensor]) -> object:
        """All of it, as plain data."""
        seen = {name: shapes for name, shapes in self.seen.items() if shapes}
        return vars(self) | {"seen": seen, "on_ranks": [self.on_ranks.get(id(each)) for each in tensors]}

    def note_capture(self, names: Sequence[str], shapes: Sequence[torch.Size]) -> None:
        for name, shape in zip(names, shapes, strict=True):
            self.seen[name].append(tuple(shape))

    def note_change(self, name: str, argument: str | None, new: tuple[int, ...]) -> None:
        old = self.seen[name][-1] if self.seen[name] else new
        if len(old) == len(new) and old != new:
            changed = {dim for dim in range(len(new)) if old[dim] != new[dim]}
            self.has_changed = True
            self.has_changed_beside_batch |= argument is not None and changed != {self._batch_of(argument, len(new))}

    def varies(self, name: str, found: Input, dim: int) -> bool:
        """Once any size has changed, those that often do are made symbols too, which saves their captures."""
        tensor, argument = found.tensor, found.argument and found.argument[0]
        size, is_from_values = tensor.shape[dim], found.sized_by is not None and dim == 0
        if self.fixings[name, dim] > 1 or (size == 1 and (name, dim) in self.special_at_one):
            return False
        if size == 0 or is_from_values:
            return is_from_values and (size > 0 or (name, dim) not in self.special_at_zero)
        if len({size, *self.sizes(name, tensor, dim)}) > 1:
            return True
        if argument is None or not self.has_changed:
            return False
        is_batch = dim == self._batch_of(argument, tensor.dim())
        return size > 1 and (is_batch or self.has_changed_beside_batch or not tensor.is_floating_point())

    def sizes(self, name: str, tensor: Tensor, dim: int) -> tuple[int, ...]:
        shapes = (*self.seen[name], *self.on_ranks.get(id(tensor), ()))
        return tuple(shape[dim] for shape in shapes if len(shape) == tensor.dim())

    def _batch_of(self, argument: str, rank: int) -> int | None:
        dim = self.batch_dim.get(argument, 0) if isinstance(self.batch_dim, Mapping) else self.batch_dim
        return None if dim is None else dim % rank


class SizeEnvironment(torch_compat.ShapeEnv):
    """A `ShapeEnv` that knows the user's line for each guard, and can leave out those that only pick a layout."""

    def __init__(self) -> None:
        super().__init__()
        self.line = ""
        self.lines: list[str] = []
        self.is_choosing_layout = False

    @contextlib.contextmanager
    def choosing_layout(self) -> Iterator[None]:
        """For ops that take a short cut where a size is 1. The long way is right there too."""
        was_choosing, self.is_choosing_layout = self.is_choosing_layout, True
        try:
            yield
        finally:
            self.is_choosing_layout = was_choosing

    def evaluate_expr(self, condition: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        is_ignored = self.is_choosing_layout and _sets_only_one_apart(condition)
        with self.suppress_guards() if is_ignored else contextlib.nullcontext():
            outcome = super().evaluate_expr(condition, *args, **kwargs)
        if len(self.guards) > len(self.lines):
            self.lines += [self.line] * (len(self.guards) - len(self.lines))
        return outcome


def _sets_only_one_apart(condition: Any) -> bool:
    """Whether it compares a product of sizes with a number, and so tells sizes of 1 from all larger ones."""
    if not condition.is_Relational or torch_compat.has_unbacked_symbols(condition):
        return False
    product, number = sorted(condition.args, key=lambda side: bool(side.is_number))
    if not number.is_number or not all(each.is_Symbol or each.is_number for each in product.as_ordered_factors()):
        return False
    outcomes = [bool(condition.xreplace(dict.fromkeys(condition.free_symbols, size))) for size in (1, 2, 2**20)]
    return outcomes[0] != outcomes[1] == outcomes[2]


class VaryingSizes:
    """The symbols of one trace."""

    def __init__(self, history: ShapeHistory | None) -> None:
        """Without a `history`, every size is fixed."""
        self.variables: list[VaryingSize] = []
        self.values: list[int] = []
        """Each variable's value in this call."""
        self.guards = SizeGuards(self.variables)
        self.environment = SizeEnvironment()
        self.fake_mode = torch_compat.FakeTensorMode(
            allow_non_fake_inputs=True, shape_env=self.environment, static_shapes=True
        )
        self.may_vary = history is not None
        self.has_new_special_ones = False
        self._history = history
        self._has_varied: set[Any] = set()
        self._made: dict[object, torch.SymInt] = {}
        self._places: dict[Any, list[NamedDim]] = defaultdict(list)

    @classmethod
    def as_traced(cls, values: Sequence[int]) -> tuple[torch_compat.FakeTensorMode, list[Any]]:
        """The fake mode and the symbols of an earlier trace, in which the variables had these values."""
        sizes = cls(None)
        return sizes.fake_mode, [expression(sizes.symbol_for(at, value or 1, 0, "")) for at, value in enumerate(values)]

    def layout_for(self, found: Input, slot: int, name: str) -> tuple[list[Any], list[Any]]:
        """The shape and strides of the fake input."""
        real = found.tensor
        shape: list[Any] = list(real.shape)
        history, repeats = self._history, Counter[object]()
        for dim in range(real.dim()) if history and not isinstance(real, torch.nn.Parameter) else ():
            assert history is not None
            if history.varies(name, found, dim):
                # Sizes that have always been equal share a symbol, but never two of one tensor.
                sizes = (*history.sizes(name, real, dim), real.shape[dim])
                repeats[sizes] += 1
                is_from_values = found.sized_by is not None and dim == 0
                variable = VaryingSize(None, f"{name}.shape[{dim}]", slot, dim, False, max(sizes), 1, is_from_values)
                key = ("from values", found.sized_by, sizes[-1]) if is_from_values else (sizes, repeats[sizes])
                shape[dim] = self._symbol(key, variable, real.shape[dim])
                self._places[expression(shape[dim])].append((name, dim))
                self._has_varied.update([expression(shape[dim])] * (len(set(sizes)) > 1))
        if all(type(size) is int for size in shape):
            return shape, list(real.stride())
        strides = self._strides(real, shape, slot, name)
        self.guards.forms[slot] = VaryingLayout(name, tuple(map(expression, shape)), tuple(map(expression, strides)))
        return shape, strides

    def _strides(self, real: Tensor, shape: list[Any], slot: int, name: str) -> list[Any]:
        dense = dense_strides(real.shape, real)
        if all(expression(size) == 1 or real.stride(dim) == dense[dim] for dim, size in enumerate(shape)):
            return dense_strides(shape, real)
        # A slice, such as `tokens[:, :-1]`, has gaps that vary too.
        return [
            stride
            if stride <= 1
            else self._symbol((slot, dim), VaryingSize(None, f"{name}.stride({dim})", slot, dim, True, stride), stride)
            for dim, stride in enumerate(real.stride())
        ]

    def symbol_for(self, index: int, number: int, largest: int, name: str) -> Any:
        """For a number on the tape, which must keep its sign."""
        sign = 1 if number > 0 else -1
        return self._symbol(index, VaryingSize(None, name, None, index, False, largest, sign, True), abs(number))

    def _symbol(self, key: object, variable: VaryingSize, value: int) -> torch.SymInt:
        if key not in self._made:
            # Traced as 1, it would lead torch into short cuts that hold for no other value.
            size = self._made[key] = torch_compat.new_size(self.environment, f"size{len(self._made)}", max(value, 2))
            self.variables.append(variable._replace(symbol=expression(size)))
            self.values.append(value)
        return self._made[key]

    def seal(self) -> bool:
        """Returns False if the trace does not hold for this call, which then has a size of 1 that is special."""
        lines = [*self.environment.lines, *[""] * len(self.environment.guards)]
        found = torch_compat.size_assumptions(self.environment)
        self.guards.assumptions = [Assumption(each, "" if number is None else lines[number]) for each, number in found]
        self.guards.places = dict(self._places)
        broken = self.guards.broken(self.values)
        if self._history is not None:
            ones = self.guards.ones_in(broken, self.values) - self._history.special_at_one
            self.has_new_special_ones = bool(ones)
            self._history.special_at_one |= ones
            for variable, value in zip(self.variables, self.values, strict=True):
                if not broken and value > 1 and variable.symbol in self.environment.replacements:
                    is_fixed = self.environment.replacements[variable.symbol].is_number
                    has_varied = variable.slot is not None and variable.symbol in self._has_varied
                    self._history.fixings.update(self._places[variable.symbol] * (is_fixed and has_varied))
        return not broken

    def allow_zeros(self, graph: fx.Graph) -> bool:
        """Returns False if this call has one that the graph cannot take."""
        if any(each.may_be_zero for each in self.variables):
            self.guards.empty = EmptySizes.of(graph)
        return self.guards.refused_zero(self.values) is None

    def places_of_zeros(self) -> set[NamedDim]:
        pairs = zip(self.variables, self.values, strict=True)
        return {place for variable, value in pairs if not value for place in self._places[variable.symbol]}
