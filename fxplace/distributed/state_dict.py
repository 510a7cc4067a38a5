"""Keeps `state_dict` and `load_state_dict` truthful on a rank that holds only part of the state.

Every key stays, with a stand-in for what lives on another rank. torch.distributed.checkpoint passes over stand-ins,
and whatever would take one for data is refused.
"""

import weakref
from collections.abc import Iterable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fxplace.core import torch_compat
from fxplace.distributed.state_transfer import is_elsewhere, parameters_of
from fxplace.errors import FxplaceError

_WAY_OUT = "Call `step.gather()` on every rank before `state_dict()`, or use torch.distributed.checkpoint."
_watched_optimizers: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


class _StandIn:
    def __reduce_ex__(self, _: object) -> NoReturn:
        raise FxplaceError(f"this rank holds only part of the state, so saving it would lose the rest. {_WAY_OUT}")

    def __deepcopy__(self, _: object) -> Self:
        return self


class TensorElsewhere(_StandIn, Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.empty_like:  # A checkpoint's loader would give it storage, and never fill that.
            return args[0]
        return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]

    def __create_write_items__(self, *_: object) -> list[Any]:
        return []

    def __create_chunk_list__(self) -> list[Any]:
        return []

    def __get_tensor_shard__(self, _: object) -> NoReturn:
        raise AssertionError("it has no shards")


class StateElsewhere(_StandIn, dict[str, Any]):
    """An optimizer's state for one parameter."""


def watch_modules(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if _own_tensors(module) and _mark_tensors not in torch_compat.state_dict_hooks(module):
            module.register_state_dict_post_hook(_mark_tensors)
            module.register_load_state_dict_pre_hook(_skip_tensors)


def watch_optimizer(optimizer: Optimizer) -> None:
    if optimizer not in _watched_optimizers:
        _watched_optimizers.add(optimizer)
        optimizer.register_state_dict_post_hook(_mark_states)
        optimizer.register_load_state_dict_pre_hook(_skip_states)


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    return dict((*parameters, *module.named_buffers(recurse=False, remove_duplicate=False)))


def _mark_tensors(module: nn.Module, entries: dict[str, Any], prefix: str, _: object) -> None:
    for name, tensor in _own_tensors(module).items():
        if is_elsewhere(tensor) and prefix + name in entries:
            entries[prefix + name] = tensor.detach().as_subclass(TensorElsewhere)


def _skip_tensors(module: nn.Module, entries: dict[str, Any], prefix: str, settings: dict[str, Any], *_: Any) -> None:
    assigns = settings.get("assign_to_params_buffers", False)
    for name, tensor in _own_tensors(module).items():
        entry = entries.get(prefix + name)
        if isinstance(entry, TensorElsewhere) and (assigns or not is_elsewhere(tensor)):
            raise FxplaceError(f'"{prefix + name}" lived on another rank when this state_dict was made. {_WAY_OUT}')
        if isinstance(entry, Tensor) and is_elsewhere(tensor) and not assigns:
            entries[prefix + name] = entry.to("meta")  # Or torch warns that the copy does nothing.


def _by_key(optimizer: Optimizer, saved: dict[str, Any]) -> dict[Any, Tensor]:
    keys = (key for group in saved["param_groups"] for key in group["params"])
    return dict(zip(keys, parameters_of(optimizer), strict=False))


def _mark_states(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    absent = [key for key, parameter in _by_key(optimizer, saved).items() if is_elsewhere(parameter)]
    saved["state"].update({key: StateElsewhere() for key in absent})


def _skip_states(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    absent = {key for key, parameter in _by_key(optimizer, saved).items() if is_elsewhere(parameter)}
    kept = {key: value for key, value in saved["state"].items() if key not in absent}
    if any(isinstance(value, StateElsewhere) for value in kept.values()):
        raise FxplaceError(f"some of the optimizer lived on another rank when this state_dict was made. {_WAY_OUT}")
    return saved | {"state": kept}
