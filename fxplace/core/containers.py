"""Taking the user's containers apart and putting them together again, whatever their class."""

import collections
import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

Children = list[tuple[Any, Any]]
_ACTORS = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, functools.partial)


class Attribute(NamedTuple):
    """The key of a child that is an attribute, not an item."""

    name: str


def is_container(value: object) -> bool:
    """Whether `value` is plain data, known by its content. Other objects are known by their identity."""
    if isinstance(value, tuple | list | dict | collections.deque | types.SimpleNamespace | collections.UserDict):
        return True
    if not has_attributes(value):
        return False
    held = [child for _, child in _attributes(value)]
    if any(isinstance(child, _ACTORS) for child in held):
        return False
    is_record = dataclasses.is_dataclass(value) and not own_lookup(type(value))
    return is_record or any(isinstance(child, torch.Tensor) for child in held)


def own_lookup(kind: type) -> types.FunctionType | None:
    """The `__getattribute__` that a class has in place of Python's own."""
    lookup = inspect.unwrap(kind.__getattribute__)
    return lookup if isinstance(lookup, types.FunctionType) else None


def has_attributes(value: object) -> bool:
    """Whether `value` is an instance that can be rebuilt from its attributes."""
    if isinstance(value, (torch.Tensor, *_ACTORS, *_CODE)):
        return False
    return hasattr(value, "__dict__") or bool(_slot_names(value))


def children(container: Any) -> Children:
    kind = type(container)
    if kind is tuple or kind is list:
        return list(enumerate(container))
    if kind is dict:
        return list(container.items())
    if isinstance(container, tuple | list | collections.deque):
        return [*enumerate(container), *_attributes(container)]
    if isinstance(container, dict):
        return [*_dict_base(container).items(container), *_attributes(container)]
    return _attributes(container)


def builder(container: Any) -> Callable[[Children], Any]:
    """A function that makes a container of the same class from children. It does not keep `container` alive."""
    kind: Any = type(container)
    if hasattr(kind, "_make"):
        return lambda items: kind._make(child for _, child in items)
    if isinstance(container, tuple):
        return lambda items: kind([child for _, child in items])
    if isinstance(container, collections.defaultdict | collections.deque):
        emptied = copy.copy(container)
        emptied.clear()
        return lambda items: refill(copy.copy(emptied), items)
    return lambda items: refill(kind.__new__(kind), items)


def refill(container: Any, items: Children) -> Any:
    """Replace a mutable container's content in place, bypassing what its class overrides."""
    plain = [(key, child) for key, child in items if not isinstance(key, Attribute)]
    if isinstance(container, list):
        list.__setitem__(container, slice(None), [child for _, child in plain])
    elif isinstance(container, collections.deque):
        container.clear()
        container.extend(child for _, child in plain)
    elif isinstance(container, dict):
        base = _dict_base(container)
        base.clear(container)
        for key, child in plain:
            base.__setitem__(container, key, child)
    attributes = getattr(container, "__dict__", None)
    if attributes is not container and attributes is not None:
        attributes.clear()
    for key, child in items:
        if isinstance(key, Attribute):
            object.__setattr__(container, key.name, child)
    return container


def child_path(path: str, key: object) -> str:
    return f"{path}.{key.name}" if isinstance(key, Attribute) else f"{path}[{key!r}]"


def same_children(first: Children, second: Children) -> bool:
    return len(first) == len(second) and all(
        old is new and (old_key is new_key or old_key == new_key)
        for (old_key, old), (new_key, new) in zip(first, second, strict=True)
    )


def _dict_base(container: dict[Any, Any]) -> Any:
    return collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict


def _attributes(value: object) -> Children:
    names = getattr(value, "__dict__", {})
    found = [] if names is value else [(Attribute(name), child) for name, child in names.items()]
    return found + [(Attribute(name), getattr(value, name)) for name in _slot_names(value) if hasattr(value, name)]


def _slot_names(value: Any) -> Sequence[str]:
    kind: Any = type(value)
    return _slots(kind)


@functools.lru_cache(maxsize=1024)
def _slots(kind: Any) -> Sequence[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
