"""Taking the user's containers apart and putting them together again, whatever their class."""

import collections
import copy
import dataclasses
import enum
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

Children = list[tuple[Any, Any]]
_ACTORS = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
_SCALARS = {int, float, str, bool, type(None)}
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, functools.partial)


class Attribute(NamedTuple):
    """The key of a child that is an attribute, not an item."""

    name: str


def is_container(value: object) -> bool:
    """Whether `value` is plain data, known by its content. Other objects are known by their identity."""
    if isinstance(value, tuple | list | dict | collections.deque | types.SimpleNamespace | collections.UserDict):
        return True
    if isinstance(value, set | frozenset):  # One that holds only plain values is compared as a whole.
        return any(map(has_identity, value))
    if isinstance(value, functools.partial):
        return True
    if not has_attributes(value):
        return False
    held = [child for _, child in _attributes(value)]
    if any(isinstance(child, _ACTORS) for child in held):
        return False
    is_record = dataclasses.is_dataclass(value) and not own_lookup(type(value))
    # A batch that can be sent to a device may keep its tensors in a table, as a graph of PyG's does.
    is_batch = hasattr(type(value), "to") and any(isinstance(child, Mapping) for child in held)
    return is_record or is_batch or any(isinstance(child, torch.Tensor) for child in held)


def tensors_in(value: Any, path: str, seen: set[int] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
    """Each once, with the way to it."""
    seen = set() if seen is None else seen
    if type(value) in _SCALARS or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield path, value
    elif is_container(value):
        for key, child in children(value):
            yield from () if type(child) in _SCALARS else tensors_in(child, child_path(path, key), seen)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """A container in which nothing changes is not copied."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if not is_container(value):
        return value
    items = children(value)
    changed = [(key, map_tensors(function, child)) for key, child in items]
    return value if same_children(items, changed) else builder(value)(changed)


def has_identity(key: object) -> bool:
    """Whether a key or a member of a set is a tensor or an object with state, or a tuple that holds one."""
    if type(key) is tuple:
        return any(map(has_identity, key))
    return hasattr(key, "__dict__") and not isinstance(key, Attribute | enum.Enum | type | str)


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
    if isinstance(container, set | frozenset):
        return list(enumerate(container))
    if isinstance(container, functools.partial):
        return list(enumerate((container.func, container.args, container.keywords)))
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
    if isinstance(container, functools.partial):
        return lambda items: kind(items[0][1], *items[1][1], **items[2][1])
    if isinstance(container, tuple | frozenset):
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
    elif isinstance(container, set):
        container.clear()
        container.update(child for _, child in plain)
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
            put_child(container, key, child)
    return container


def put_child(container: Any, key: Any, child: Any) -> None:
    """For a dict or a record."""
    if not isinstance(key, Attribute):
        _dict_base(container).__setitem__(container, key, child)
    elif key.name in _slot_names(container):
        object.__setattr__(container, key.name, child)
    else:
        vars(container)[key.name] = child


def child_path(path: str, key: object) -> str:
    return (
        f"{path}.{key.name}" if isinstance(key, Attribute) else f"{path}[{'...' if has_identity(key) else repr(key)}]"
    )


def same_keys(first: Children, second: Children) -> bool:
    return len(first) == len(second) and all(
        old is new or (not has_identity(old) and not has_identity(new) and old == new)
        for (old, _), (new, _) in zip(first, second, strict=True)
    )


def same_children(first: Children, second: Children) -> bool:
    return same_keys(first, second) and all(old[1] is new[1] for old, new in zip(first, second, strict=True))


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
