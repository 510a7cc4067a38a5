"""Guards: everything a capture assumed about Python's state, checked before each call."""

import itertools
import math
import operator
import types
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fxplace.capture.python.cells import MISSING, Cell, Column, closure_cell
from fxplace.capture.size_guards import SizeGuards
from fxplace.core import containers, torch_compat
from fxplace.core.homes import HOME_ATTRIBUTE
from fxplace.core.script import Bindings, Condition

NUMBERS = (int, float, np.float64)
_PLAIN = (bool, str, bytes, type(None), complex, range, torch.dtype, torch.device, torch.Size, np.generic)
_TENSOR_FACTS = ("shape", "strides", "dtype", "requires_grad", "is_leaf", "device", "hooks or attributes")
_BOOKKEEPING = (HOME_ATTRIBUTE, *torch_compat.DYNAMO_MARKS)
_HOOKS = operator.attrgetter(*torch_compat.TENSOR_HOOKS)
_TABLES = operator.itemgetter(*torch_compat.MODULE_TABLES, *torch_compat.MODULE_HOOKS)


class Held:
    """An object that is known by its identity, or by its value if it is immutable."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and same_value(self.value, other.value)

    def __repr__(self) -> str:
        is_plain = self.value is MISSING or isinstance(self.value, _PLAIN)
        return repr(self.value) if is_plain else f"a {type(self.value).__name__}"


def same_value(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, float):
        return (old == new and math.copysign(1, old) == math.copysign(1, new)) or (old != old and new != new)
    return isinstance(old, (int, slice, types.MethodType, types.BuiltinMethodType, *_PLAIN)) and bool(old == new)


def is_traceable(value: object) -> bool:
    """Whether `value` is an ordinary dense tensor, for which a fake input can stand in."""
    return (
        isinstance(value, Tensor)
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        and (type(value) is Tensor or isinstance(value, nn.Parameter))
        and not nn.parameter.is_lazy(value)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested)
    )


def is_label(attribute: object) -> bool:
    """Whether an attribute of a tensor is known by its value. Any other is watched as a cell."""
    return isinstance(attribute, _PLAIN)


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """Those that the user has put on it."""
    return {name: value for name, value in vars(tensor).items() if not name.startswith(_BOOKKEEPING)}


def tensor_facts(tensor: Tensor, with_device: bool, is_varying: bool) -> tuple[Any, ...]:
    hooks, attributes = _HOOKS(tensor), vars(tensor)
    extras: list[object] = [tuple(table or ()) for table in hooks] if any(hooks) else []
    if len(attributes) > (HOME_ATTRIBUTE in attributes):
        extras += [(name, Held(value) if is_label(value) else None) for name, value in attributes_of(tensor).items()]
    device = tensor.device if with_device else None
    layout = (tensor.dim(), None) if is_varying else (tensor.shape, tensor.stride())
    return *layout, tensor.dtype, tensor.requires_grad, tensor.is_leaf, device, extras


def grad_facts(tensor: Tensor, is_varying: bool) -> tuple[Any, ...] | None:
    grad = tensor.grad
    return (
        None
        if grad is None
        else (
            grad.dtype,
            grad.layout,
            grad.layout is torch.strided and (grad.is_contiguous() if is_varying else grad.stride()),
        )
    )


@dataclass(frozen=True)
class Unread:
    kind: type


class Inventory:
    """Numbers the tensors, numbers and containers of a call in the order in which it meets them."""

    def __init__(self, unread: dict[int, Collection[Any]]) -> None:
        self.unread = unread
        """By a container's position: the keys whose values count by their class alone."""
        self.choose_unread: Callable[[containers.Children], Collection[Any]] | None = None
        """Fills `unread`, during a capture."""
        self.bindings = Bindings([], [], [])
        self.index: dict[int, int] = {}
        """By `id`: the position of a tensor or mutable container in its list."""

    def describe(self, value: Any) -> Any:
        """Take in what `value` holds, and return its shape: equal for values that one plan can serve."""
        kind = type(value)
        if kind in NUMBERS:
            self.bindings.numbers.append(value)
            return kind
        if kind is tuple:  # Common, as an optimizer's parameters and as a layer's settings.
            return kind, list(enumerate(map(self.describe, value)))
        if kind is nn.Parameter or is_traceable(value):
            position = self.index.setdefault(id(value), len(self.bindings.tensors))
            if position == len(self.bindings.tensors):
                self.bindings.tensors.append(value)
            return position
        if kind is weakref.ref and containers.is_container(value()) and id(value()) in self.index:
            return "container", self.index[id(value())]
        if isinstance(value, _PLAIN) or not containers.is_container(value):
            return Held(value)
        if id(value) in self.index:
            return "container", self.index[id(value)]
        children = containers.children(value)
        unread: Collection[Any] = ()
        if not containers.is_immutable(value):
            position = self.index[id(value)] = len(self.bindings.containers)
            self.bindings.containers.append(value)
            if self.choose_unread:
                self.unread[position] = self.choose_unread(children)
            unread = self.unread.get(position, ())
        return kind, [
            (self._key(key), self.skip(child) if key in unread else self.describe(child)) for key, child in children
        ]

    def describe_as(self, value: Any, shape: Any) -> Any:
        return self.skip(value) if type(shape) is Unread else self.describe(value)

    def _key(self, key: object) -> object:
        if isinstance(key, str | int | containers.Attribute):
            return key
        return [self.describe(key)] if containers.has_identity(key) else Held(key)

    def skip(self, value: object) -> Any:
        self.bindings.unread.append(value)
        return Unread(type(value))


class Change(NamedTuple):
    name: str
    how: str
    is_number: bool = False
    slot: int | None = None
    """For a tensor whose shape has changed."""
    source: str | None = None
    """For a size that the step's Python depends on, the line that does."""
    keys: tuple[Any, ...] = ()
    """Those on the way from a variable to what has changed in it."""

    @property
    def is_minor(self) -> bool:
        """Whether the next capture is likely to run the same layers."""
        return self.is_number or self.slot is not None or self.source is not None


@dataclass
class Guards:
    sizes: SizeGuards
    arguments: Any = None
    """The shape of the arguments."""
    unread: dict[int, Collection[Any]] = field(default_factory=dict)
    shaped: list[tuple[Cell, Any]] = field(default_factory=list)
    """Cells that hold tensors, numbers or containers, each with its shape."""
    fixed: list[tuple[Cell, Any]] = field(default_factory=list)
    """Cells that must hold the same object."""
    equal: list[tuple[str, Callable[[], Any], Any]] = field(default_factory=list)
    modules: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    keys: list[tuple[str, Callable[[], Any]]] = field(default_factory=list)
    """Namespaces and other tables that must gain no name."""
    numbers: dict[int, tuple[str, Any, tuple[Any, ...]]] = field(default_factory=dict)
    """The numbers that were baked into the graph."""
    tensors: list[tuple[str, bool, tuple[Any, ...]]] = field(default_factory=list)
    attribute_tables: dict[int, dict[str, Any]] = field(default_factory=dict)
    """By slot: the `__dict__` that a tensor must still have, since cells read from it."""
    grads: dict[int, tuple[Any, ...] | None] = field(default_factory=dict)
    """Only the gradients that the step looks at before it replaces them."""
    conditions: list[Condition] = field(default_factory=list)
    used: set[int] = field(default_factory=set)
    """The slots that the graph reads or writes."""

    def seal(self) -> None:
        """Lay the guards out for checking in bulk. The user's state must be as it was before the capture."""
        self._fixed_cells = Column([cell for cell, _ in self.fixed])
        self._objects = [value for _, value in self.fixed]
        self._shaped_cells = Column([cell for cell, _ in self.shaped])
        self._shapes = [shape for _, shape in self.shaped]
        self._attributes = [attributes for _, attributes in self.modules]
        self._tables = self._table_keys()
        self._has_unread_cells = Unread in map(type, self._shapes)
        self.equal += [(name, get, get()) for name, get in self.keys]

    def bind(self, arguments: dict[str, Any], sampled: dict[Any, Any]) -> Bindings | None:
        """The call's values, if every assumption holds."""
        inventory = Inventory(self.unread)
        inventory.bindings.sampled = sampled
        return (
            None if any(self._changes(inventory, arguments)) or self._failed(inventory.bindings) else inventory.bindings
        )

    def changes(self, arguments: dict[str, Any]) -> tuple[list[Change], Bindings]:
        """Also returns the call's values, as far as they could be read."""
        inventory = Inventory(self.unread)
        found = list(itertools.islice(self._changes(inventory, arguments), 1000))
        return found or self._failed(inventory.bindings), inventory.bindings

    def _failed(self, bindings: Bindings) -> list[Change]:
        """Conditions come last, and end at the first that fails, since one may draw a random number."""
        for condition in self.conditions:
            if not same_value(condition.expected, value := condition.evaluate(bindings)):
                return [Change(f"the number used at {condition.source}", f"gave {condition.expected}, gives {value}")]
        return []

    def _changes(self, inventory: Inventory, arguments: dict[str, Any]) -> Iterator[Change]:
        bindings = inventory.bindings
        for name, shape in self.arguments.items():
            if (found := inventory.describe_as(arguments[name], shape)) != shape:
                yield _reshaped(name, shape, found)
                return
        if not all(map(operator.is_, self._fixed_cells.read(), self._objects)):
            for cell, expected in self.fixed:
                if not same_value(expected, cell.get()):
                    yield Change(cell.name, f"was {Held(expected)}, is {Held(cell.get())}")
        if (tables := self._table_keys()) != self._tables:
            first = next(position for position, keys in enumerate(tables) if keys != self._tables[position])
            yield Change(self.modules[first * len(self.modules) // len(tables)][0], "has other members or hooks")
        for name, get, expected in self.equal:
            if get() != expected:
                yield Change(name, "has changed")
        values = self._shaped_cells.read()
        shapes = (
            map(inventory.describe_as, values, self._shapes)
            if self._has_unread_cells
            else map(inventory.describe, values)
        )
        for position, found in enumerate(shapes):
            if found != self._shapes[position]:
                # From here on the numbering is off, so further differences would be noise.
                yield _reshaped(self.shaped[position][0].name, self._shapes[position], found)
                return
        yield from self._changed_values(bindings)

    def _changed_values(self, bindings: Bindings) -> Iterator[Change]:
        for position, (name, old, keys) in self.numbers.items():
            new = bindings.numbers[position]
            if old is not new and not same_value(old, new):
                yield Change(name, f"was {old}, is {new}", is_number=True, keys=keys)
        varying, has_ranks = self.sizes.forms, True
        for slot, (tensor, (name, with_device, expected)) in enumerate(
            zip(bindings.tensors, self.tensors, strict=True)
        ):
            if (facts := tensor_facts(tensor, with_device, slot in varying)) != expected:
                rows = zip(_TENSOR_FACTS, expected, facts, strict=True)
                fact, old, new = next(row for row in rows if row[1] != row[2])
                has_ranks = has_ranks and not (fact == "shape" and slot in varying)
                yield Change(f"the {fact} of {name}", f"was {old}, is {new}", slot=slot if fact == "shape" else None)
        for slot, table in self.attribute_tables.items():
            if vars(bindings.tensors[slot]) is not table:
                yield Change(self.tensors[slot][0], "is another tensor, and has a container or object as an attribute")
        if not has_ranks:
            return
        if varying:
            bindings.sizes = self.sizes.read(bindings.tensors)
            if changes := list(self._changed_sizes(bindings)):
                yield from changes
                return
        for position, expected_grad in self.grads.items():
            if grad_facts(bindings.tensors[position], position in varying) != expected_grad:
                yield Change(f"{self.tensors[position][0]}.grad", "is new" if expected_grad is None else "has changed")

    def _changed_sizes(self, bindings: Bindings) -> Iterator[Change]:
        if misfits := list(self.sizes.misfits(bindings.tensors, bindings.sizes)):
            for slot in misfits:
                tensor, name = bindings.tensors[slot], self.tensors[slot][0]
                yield Change(
                    f"the shape of {name}", f"is {tuple(tensor.shape)}, with strides {tensor.stride()}", slot=slot
                )
            return
        for assumption in self.sizes.broken(bindings.sizes):
            for variable, value in self.sizes.involved(assumption, bindings.sizes):
                yield Change(variable.name, f"is {value}, and the step depends on that", source=assumption.source)

    def _table_keys(self) -> list[tuple[Any, ...]]:
        return list(map(tuple, itertools.chain.from_iterable(map(_TABLES, self._attributes))))


def _reshaped(name: str, old: Any, new: Any) -> Change:
    if isinstance(old, Held) and isinstance(new, Held):
        return Change(name, f"was {old}, is {new}")
    if isinstance(old, tuple) and isinstance(new, tuple) and isinstance(old[1], list) and isinstance(new[1], list):
        for (old_key, old_child), (new_key, new_child) in zip(old[1], new[1], strict=False):
            if old_key == new_key and old_child != new_child:
                change = _reshaped(containers.child_path(name, old_key), old_child, new_child)
                return change._replace(keys=(old_key, *change.keys))
    return Change(name, "has another structure")


def ambient_settings() -> tuple[Any, ...]:
    """The modes around the call that change which ops a step runs."""
    accelerator = torch.accelerator.current_accelerator()
    kinds = ["cpu", *([accelerator.type] if accelerator else [])]
    attention = torch.backends.cuda
    return (
        torch.is_grad_enabled(),
        [(kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind)],
        torch.get_default_dtype(),
        list(map(_behaviour, torch_compat.saved_tensor_hooks())),
        torch.are_deterministic_algorithms_enabled(),
        attention.flash_sdp_enabled(),
        attention.mem_efficient_sdp_enabled(),
        attention.cudnn_sdp_enabled(),
        attention.math_sdp_enabled(),
        list(map(tuple, torch_compat.global_module_hooks())),
    )


def _behaviour(hook: Any) -> object:
    """A hook is often made anew for each call."""
    if not isinstance(hook, types.FunctionType):
        return Held(hook)
    return hook.__code__, [Held(closure_cell("", cell).get()) for cell in hook.__closure__ or ()]
