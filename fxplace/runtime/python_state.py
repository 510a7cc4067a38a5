"""The state that torch's own objects keep in Python, which the step's Python changes at once."""

import copy
import functools
import gc
import itertools
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fxplace.core import torch_compat

_KINDS = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler)


class PythonState:
    """Nothing tells which objects a step will reach before it has, so all in the process are looked at."""

    def __init__(self) -> None:
        kinds: list[type] = list(_KINDS)
        for kind in kinds:
            kinds += kind.__subclasses__()
        objects = gc.get_objects()
        found = list(itertools.compress(objects, map(set(kinds).__contains__, map(type, objects))))
        self._modules = {id(each): (each, _attributes(each)) for each in found if isinstance(each, nn.Module)}
        self._flags = {
            key: [(tensor, tensor.requires_grad) for tensor in torch_compat.own_parameters(module)]
            for key, (module, _) in self._modules.items()
        }
        self._others = [(each, _attributes(each)) for each in found if not isinstance(each, nn.Module | Optimizer)]
        groups = (
            group for each in found if isinstance(each, Optimizer) for group in vars(each).get("param_groups", ())
        )
        self._groups = [(group, dict(group)) for group in groups]
        self._generators: list[Callable[[], None]] = [
            functools.partial(torch.set_rng_state, torch.get_rng_state()),
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state()),
        ]
        if torch.cuda.is_initialized():
            self._generators.append(functools.partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))

    def restore(self, modules: Iterable[nn.Module]) -> None:
        """Of the modules, only the buffers and the plain attributes of these. Hooks that were put on them stay."""
        for module, before in filter(None, map(self._modules.get, map(id, modules))):
            present = vars(module)
            for name in [name for name, value in present.items() if name not in before and isinstance(value, Tensor)]:
                del present[name]
            present.update(
                {name: value for name, value in before.items() if _is_plain(value) and _is_plain(present.get(name))}
            )
            torch_compat.put_buffers(module, before)
            for parameter, requires_grad in self._flags[id(module)]:
                if parameter.requires_grad != requires_grad:
                    parameter.requires_grad_(requires_grad)
        for owner, before in self._others:
            vars(owner).update({name: _copied(value) for name, value in before.items()})
        for group, before in self._groups:
            group.update(before)
        for restore in self._generators:
            restore()


def _is_plain(value: object) -> bool:
    """A flag may say that a library has put its hooks in place."""
    return value is None or isinstance(value, Tensor) or type(value) in (int, float)


def _attributes(owner: object) -> dict[str, Any]:
    if isinstance(owner, nn.Module):
        return torch_compat.with_own_buffers(vars(owner))
    return {name: _copied(value) for name, value in vars(owner).items()}


def _copied(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, list | dict) else value
