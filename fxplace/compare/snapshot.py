"""A copy of everything that a step can change, from which it can be put back."""

import copy
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxplace.core import containers, torch_compat
from fxplace.core.homes import home_of, set_home, trainers_of
from fxplace.core.script import Bindings, Script
from fxplace.runtime import state


class _Saved(NamedTuple):
    name: str
    tensor: Tensor
    data: Tensor
    grad: Tensor | None
    device: torch.device
    home: str | None
    trainers: tuple[int, ...]
    has_home: bool


class _OnHost(NamedTuple):
    """An optimizer's tensor, kept on the host so that the snapshot takes no device memory."""

    data: Tensor
    device: torch.device


class Snapshot:
    def __init__(self) -> None:
        self.optimizers: dict[torch.optim.Optimizer, None] = {}
        self._tensors: dict[int, _Saved] = {}
        self._restorers: list[Callable[[], None]] = [functools.partial(torch.set_rng_state, torch.get_rng_state())]
        self._variables: list[Callable[[], Any]] = []
        self._owners: set[int] = set()
        self._scripts: list[Script] = []
        self._restorers += [
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state()),
        ]
        if torch.cuda.is_initialized():
            self._restorers.append(functools.partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))

    def include(self, script: Script, bindings: Bindings) -> None:
        """Add what this plan touches. What the snapshot already has keeps its earlier value."""
        if any(script is each for each in self._scripts):
            return
        self._scripts.append(script)
        for slot, tensor in zip(script.slots, bindings.tensors, strict=True):
            if id(tensor) not in self._tensors and tensor.is_leaf and not tensor.is_meta:
                grad = None if tensor.grad is None else _on_host(tensor.grad)
                home = found.device if (found := home_of(tensor)) else None
                saved = _Saved(
                    slot.name, tensor, _on_host(tensor), grad, tensor.device, home, trainers_of(tensor), slot.has_home
                )
                self._tensors[id(tensor)] = saved
        for assignment in (each for commit in script.commits for each in commit.assignments):
            self._restorers.append(functools.partial(assignment.put, bindings, assignment.get(bindings)))
            self._variables.append(functools.partial(assignment.get, bindings))
        for sequence in (each.evaluate(bindings) for commit in script.commits for each in commit.appended):
            self._restorers.append(functools.partial(containers.refill, sequence, containers.children(sequence)))
        for call in script.calls:
            for owner in (call.owner, call.optimizer, getattr(call.owner, "optimizer", None)):
                self._include_owner(owner)

    def _include_owner(self, owner: Any) -> None:
        if owner is None or id(owner) in self._owners:
            return
        self._owners.add(id(owner))
        if isinstance(owner, torch.optim.Optimizer):
            self.optimizers[owner] = None
            self._restorers.append(_optimizer_restorer(owner))
            return
        attributes = {name: _shallow_copy(value) for name, value in vars(owner).items()}
        self._restorers.append(
            lambda: vars(owner).update({key: _shallow_copy(each) for key, each in attributes.items()})
        )
        for inner in (each for value in attributes.values() if isinstance(value, list) for each in value):
            if isinstance(inner, torch.optim.lr_scheduler.LRScheduler):
                self._include_owner(inner)

    def restore(self) -> None:
        with torch.no_grad():
            for saved in self._tensors.values():
                grad = None if saved.grad is None else saved.grad.to(saved.device, copy=True)
                if saved.tensor.device == saved.device:
                    saved.tensor.copy_(saved.data)
                    saved.tensor.grad = grad
                else:
                    state.replace(saved.tensor, saved.data.to(saved.device, copy=True), grad)
                set_home(saved.tensor, saved.home, saved.trainers)
        for restore in reversed(self._restorers):
            restore()

    def move_to(self, device: torch.device | None) -> None:
        """Bring everything to one device for an eager run. With None, take back what no plan will move."""
        for saved in self._tensors.values():
            if device is not None or not saved.has_home:
                state.move(saved.tensor, device or saved.device)

    def name_of(self, tensor: Tensor) -> str:
        return self._tensors[id(tensor)].name if id(tensor) in self._tensors else "a parameter"

    def present_values(self) -> Iterator[tuple[str, Any]]:
        """Each part of the state by name: gradients and buffers first, then what the optimizers change."""
        tensors = [saved for saved in self._tensors.values() if not saved.tensor.is_meta]
        for saved in tensors:
            yield f"{saved.name}.grad", saved.tensor.grad
        for saved in sorted(tensors, key=lambda saved: saved.tensor.requires_grad):
            yield saved.name, saved.tensor
        for number, optimizer in enumerate(self.optimizers):
            for saved in tensors:
                yield f"the state of optimizer {number} for {saved.name}", optimizer.state.get(saved.tensor)
        for number, read in enumerate(self._variables):
            yield f"variable {number} that the step sets", read()


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _shallow_copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.copy(value) if isinstance(value, list | dict) else value


def _optimizer_restorer(optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    def fetch(value: Any) -> Any:
        return value.data.to(value.device, copy=True) if isinstance(value, _OnHost) else value

    states = {
        parameter: torch_compat.tree_map_only(Tensor, lambda each: _OnHost(_on_host(each), each.device), values)
        for parameter, values in optimizer.state.items()
    }
    groups = [(group, dict(group)) for group in optimizer.param_groups]

    def restore() -> None:
        optimizer.state.clear()
        for parameter, values in states.items():
            optimizer.state[parameter] = torch_compat.tree_map(
                fetch, values, is_leaf=lambda each: isinstance(each, _OnHost)
            )
        for group, settings in groups:
            group.clear()
            group.update(settings)

    return restore
