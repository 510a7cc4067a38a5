"""A copy of everything that a step can change, from which it can be put back."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxplace.core import torch_compat
from fxplace.core.homes import home_of, set_home, trainers_of
from fxplace.core.script import Bindings, Script
from fxplace.core.wrappers import wrappers_in
from fxplace.runtime import state
from fxplace.runtime.python_state import PythonState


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
    def __init__(self, modules: Callable[[], Sequence[nn.Module]]) -> None:
        """`modules` gives those that the step has met."""
        self.optimizers: dict[torch.optim.Optimizer, None] = {}
        self._modules = modules
        self._python = PythonState()
        self._tensors: dict[int, _Saved] = {}
        self._restorers: list[Callable[[], object]] = []
        self._scalers: set[torch.amp.GradScaler] = set()
        self._scripts: list[Script] = []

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
        for call in script.calls:
            if call.optimizer is not None and call.optimizer not in self.optimizers:
                self.optimizers[call.optimizer] = None
                self._restorers.append(_optimizer_restorer(call.optimizer))
            if call.scaler is not None and call.scaler not in self._scalers:
                self._scalers.add(call.scaler)
                tensors = (each for each in vars(call.scaler).values() if isinstance(each, Tensor))
                self._restorers += [functools.partial(each.copy_, each.clone()) for each in tensors]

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
        self._python.restore(self._modules())
        self._follow_wrappers()

    def move_to(self, device: torch.device | None) -> None:
        """Bring everything to one device for an eager run. With None, take back what no plan will move."""
        for saved in self._tensors.values():
            if device is not None or not saved.has_home:
                state.move(saved.tensor, device or saved.device)
        for _, buffer in self._new_buffers() if device else ():
            state.move(buffer, device)  # type: ignore[arg-type]
        self._follow_wrappers()

    def _follow_wrappers(self) -> None:
        for wrapper in wrappers_in(self._modules()):
            state.follow_parts(wrapper)

    def _new_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Those that the step has put in the place of others."""
        for number, module in enumerate(self._modules() if any(each.rebound for each in self._scripts) else ()):
            for name, buffer in module.named_buffers(f"module {number}, a {type(module).__name__}", recurse=False):
                if id(buffer) not in self._tensors and not buffer.is_meta:
                    yield name, buffer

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
        yield from self._new_buffers()


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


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
