"""Makes a save of state across ranks fail before it opens a file, and take no room on a GPU."""

import contextlib
import functools
import os
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fxplace.core import torch_compat
from fxplace.core.live_optimizers import parameters_of
from fxplace.core.wrappers import parts_of, wrappers_in
from fxplace.distributed import shared_state
from fxplace.distributed.placed_tensors import DATA, Placed
from fxplace.distributed.shells import HOST, Remote, Shell, mend_wrapper, remote_of
from fxplace.errors import FxplaceError


def watch_modules(modules: Sequence[nn.Module]) -> None:
    _fetch_before_saving()
    for wrapper in wrappers_in(modules):
        mend_wrapper(type(wrapper))
    for module in modules:
        if _own_tensors(module) and _check_tensors not in torch_compat.state_dict_hooks(module):
            module.register_state_dict_post_hook(_check_tensors)
            module.register_load_state_dict_pre_hook(_make_way)


def watch_optimizer(optimizer: Optimizer) -> None:
    optimizer.register_state_dict_pre_hook(_check_states)
    optimizer.register_load_state_dict_pre_hook(_load_on_host)
    optimizer.register_load_state_dict_post_hook(_end_loading, prepend=True)


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    members = (*parameters, *module.named_buffers(recurse=False, remove_duplicate=False))
    return {name: part for key, tensor in members for name, part in parts_of(tensor, key).items()}


def _records(tensors: Iterable[Tensor]) -> list[Placed]:
    return list(filter(None, map(shared_state.record_of, tensors)))


def _check_tensors(module: nn.Module, entries: dict[str, Any], prefix: str, _: object) -> None:
    for name, tensor in _own_tensors(module).items():
        if placed := shared_state.record_of(tensor):
            placed.round.require_whole()
            placed.spare_the_device(DATA)
            entry = entries.get(prefix + name)
            if placed.is_elsewhere and type(entry) is Tensor and entry.is_meta:  # As a signal handler finds it.
                entries[prefix + name] = placed.view()


def _make_way(module: nn.Module, *_: Any) -> None:
    for placed in _records(_own_tensors(module).values()):
        placed.spare_the_device(DATA)


def _check_states(optimizer: Optimizer) -> None:
    for parameter in parameters_of(optimizer):
        if placed := shared_state.record_of(parameter):
            if placed.is_elsewhere and parameter.is_meta:
                raise FxplaceError("an optimizer cannot be saved in the middle of a call. Save it between calls.")
            placed.round.require_whole()
            placed.spare_the_device(*shared_state.optimizers)


def _load_on_host(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """torch would put the whole state on this rank's GPU. What lives elsewhere is set aside, and waits on the host."""
    keys = (key for group in saved["param_groups"] for key in group["params"])
    absent = {key: each for key, each in zip(keys, parameters_of(optimizer), strict=False) if isinstance(each, Shell)}

    def cast(parameter: Tensor, name: str, value: Any) -> Any:
        dtype = parameter.dtype if parameter.is_floating_point() and name != "step" else None
        return torch_compat.tree_map_only(Tensor, lambda each: each.detach().to(HOST, dtype), value)

    vars(optimizer)["_fxplace_loading"] = {
        parameter: {name: cast(parameter, name, value) for name, value in saved["state"][key].items()}
        for key, parameter in absent.items()
        if key in saved["state"]
    }
    return saved | {"state": {key: value for key, value in saved["state"].items() if key not in absent}}


def _end_loading(optimizer: Optimizer) -> None:
    optimizer.state.update(vars(optimizer).pop("_fxplace_loading"))


class _Rehearsal(pickle.Pickler):
    """Finds the tensors in what is about to be saved."""

    def __init__(self, file: Any, visit: Callable[[Tensor], None]) -> None:
        super().__init__(file)
        self._visit = visit

    def persistent_id(self, value: Any) -> int | None:
        for part in parts_of(value).values() if isinstance(value, Tensor) else ():
            self._visit(part)
        return 0 if isinstance(value, Tensor) or torch.is_storage(value) else None


@functools.cache
def _fetch_before_saving() -> None:
    """`torch.save` empties the file first, so a read that failed later would destroy the checkpoint that was there."""
    original = torch.save

    @functools.wraps(original)
    def save(obj: object, *args: Any, **kwargs: Any) -> None:
        fetched: list[Remote] = []

        def prepare(tensor: Tensor) -> None:
            if placed := shared_state.record_of(tensor):
                placed.round.require_whole()
                placed.spare_the_device()
                if tensor.is_meta:
                    raise FxplaceError(f"`{placed.name}` cannot be saved in the middle of a call. Save between calls.")
            if isinstance(tensor, Shell) and (remote := remote_of(tensor)).held is None:
                remote.hold()
                fetched.append(remote)

        try:
            # Another `pickle_module` may manage what this one cannot.
            with contextlib.suppress(pickle.PickleError, TypeError, AttributeError), open(os.devnull, "wb") as nowhere:
                _Rehearsal(nowhere, prepare).dump(obj)
            original(obj, *args, **kwargs)
        finally:
            for remote in fetched:
                remote.forget()

    with torch_compat.ONE_TRACE_AT_A_TIME:
        torch.save = save
