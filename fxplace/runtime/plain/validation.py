"""Lets a trainer's validation use a weight or a buffer outside any module's call, as a loss uses class weights.

From `eval()` until `train()` or the next compiled call, those tensors are of a subclass whose ops follow the weights.
They are the same objects, and their copies, pickles and `state_dict` entries are plain.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

from torch import Tensor, nn

from fxplace.core import torch_compat
from fxplace.runtime.operands import operands_of
from fxplace.runtime.plain.following import following, held_tensors, is_following, moved, written_by

_LEFT_ALONE = {"__set__", "_has_compatible_shallow_copy_type", "detach", "clone", "copy_", "to", "cpu", "cuda"}
"""What moves a tensor, or hands it out to be kept."""
_KEPT_ATTRIBUTES = tuple(vars(torch_compat.TensorBase)[name].__get__ for name in ("data", "grad"))
_watched: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_evaluating: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_derived: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()
"""What has been computed from weights alone, such as a transpose."""
_device_types: set[str] = set()


def watch(modules: Iterable[nn.Module], device_types: Collection[str]) -> None:
    _watched.update(modules)
    _device_types.update(device_types)
    _listen_for_eval()


def stop_watching(modules: Iterable[nn.Module]) -> None:
    _watched.difference_update(modules)


def end() -> None:
    """Give every tensor its own class again."""
    while _evaluating:
        _change_classes(_own_tensors(_evaluating.pop()), _PLAIN)
    if _derived:
        _change_classes(_derived.values(), _PLAIN)
        _derived.clear()


@functools.cache
def _listen_for_eval() -> None:
    train = nn.Module.train

    @functools.wraps(train)
    def noting(module: nn.Module, mode: bool = True) -> nn.Module:
        if not torch_compat.is_tracing() and isinstance(module, Hashable) and module in _watched:
            _evaluating.discard(module) if mode else _evaluating.add(module)
            _change_classes(_own_tensors(module), _PLAIN if mode else _FOLLOWING)
        return train(module, mode)

    with torch_compat.ONE_TRACE_AT_A_TIME:
        nn.Module.train = noting  # type: ignore[method-assign, assignment]


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _change_classes(tensors: Iterable[Tensor], classes: dict[type, type]) -> None:
    for tensor in tensors:
        tensor.__class__ = classes.get(type(tensor), type(tensor))


def _as_plain(name: str) -> Callable[..., Any]:
    def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        _change_classes([tensor], _PLAIN)
        try:
            return getattr(tensor, name)(*args, **kwargs)
        finally:
            _change_classes([tensor], _FOLLOWING)

    return method


class _Following(Tensor):
    __deepcopy__, __reduce_ex__, __repr__ = map(_as_plain, ("__deepcopy__", "__reduce_ex__", "__repr__"))  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        with torch_compat.without_subclasses():
            if is_following() or name in _LEFT_ALONE or function in _KEPT_ATTRIBUTES:
                return function(*args, **kwargs)
            operands = operands_of(args, kwargs)
            weights: list[Tensor] = [each for each in operands if isinstance(each, _Following)]
            data = [each for each in operands if not isinstance(each, _Following)]
            with following(weights, data, _device_types):
                result = function(*args, **kwargs)
            if written_by(name, args, kwargs):
                return result
            if data:
                return moved(result, max(data, key=Tensor.numel).device)
        derived = {id(each): each for each in held_tensors(result) if type(each) is Tensor}
        _change_classes(derived.values(), _FOLLOWING)
        _derived.update(derived)
        return result


class _FollowingParameter(_Following, nn.Parameter):
    pass


_FOLLOWING: dict[type, type] = {Tensor: _Following, nn.Parameter: _FollowingParameter}
_PLAIN = {following: plain for plain, following in _FOLLOWING.items()}
