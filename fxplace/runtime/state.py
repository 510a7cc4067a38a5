"""Moves parameters and buffers to their homes, in place, with their gradients and optimizer state."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fxplace.core import torch_compat
from fxplace.core.homes import home_of, may_live_on
from fxplace.core.live_optimizers import optimizers_over, parameters_of
from fxplace.core.script import Bindings
from fxplace.core.wrappers import Wrapping, is_wrapper, parts_of
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.runtime.pinned_pool import pinned_like

_optimizers: "weakref.WeakKeyDictionary[Optimizer, None]" = weakref.WeakKeyDictionary()
"""Every optimizer that a compiled step has used, since any step may be the one that moves its parameters."""


def follow_optimizers(optimizers: Iterable[Optimizer]) -> None:
    _optimizers.update(dict.fromkeys(optimizers))


def follow_outside_optimizers(tensors: Iterable[Tensor]) -> None:
    """In one process, before `tensors` move."""
    followed = {id(parameter) for optimizer in _optimizers for parameter in parameters_of(optimizer)}
    if strays := [each for each in tensors if each.requires_grad and id(each) not in followed]:
        follow_optimizers(optimizers_over(strays))


def can_settle(plan: CompiledPlan, bindings: Bindings) -> bool:
    """Whether no training plan has since fixed a home elsewhere."""
    return all(may_live_on(bindings.tensors[slot], device) for slot, device in plan.homes.items())


def optimizers_of(tensor: Tensor) -> list[Optimizer]:
    return [optimizer for optimizer in _optimizers if tensor in optimizer.state]


def move(tensor: Tensor, device: torch.device) -> None:
    """Every copy is made before anything is replaced, so running out of memory loses nothing."""
    with torch.inference_mode(False), torch.no_grad():
        states = [
            (each.state[tensor], moved_state(each, tensor, each.state[tensor], device))
            for each in optimizers_of(tensor)
        ]
        if tensor.device != device:
            replace(tensor, tensor.detach().to(device), None if tensor.grad is None else tensor.grad.to(device))
        for state, moved in states:
            state.update(moved)


def follow_parts(wrapper: Any) -> None:
    """Once a plan has moved its parts, a wrapper must say that it is where they are."""
    parts = list(parts_of(wrapper).values())
    device = max(parts, key=lambda each: (home_of(each) is not None, each.numel())).device
    if device.type == "meta" or any(each.is_meta for each in parts):
        return
    for part in (each for each in parts if each.device != device and not home_of(each)):
        move(part, device)
    for inner in (getattr(wrapper, key) for key in wrapper.__tensor_flatten__()[0]):
        if is_wrapper(type(inner)):
            follow_parts(inner)
    if wrapper.device != device and all(each.device == device for each in parts):
        with torch.inference_mode(False):
            torch_compat.swap_contents(wrapper, Wrapping(wrapper)(parts))


def pin_weight(tensor: Tensor) -> None:
    """For a weight on the host that a GPU fetches each step. A copy from pageable memory is slow, and blocks."""
    if not tensor.is_pinned():
        with torch.inference_mode(False):
            torch_compat.replace_data(tensor, pinned_like(tensor).copy_(tensor.detach()))


def replace(tensor: Tensor, data: Tensor, grad: Tensor | None) -> None:
    tensor.grad = None
    torch_compat.replace_data(tensor, data)
    tensor.grad = grad


def moved_state(optimizer: Optimizer, parameter: Tensor, state: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """torch keeps step counts on the host, except for fused and capturable optimizers."""

    def is_counted_on_device() -> bool:
        groups = (group for group in optimizer.param_groups if group.get("fused") or group.get("capturable"))
        return any(each is parameter for group in groups for each in group["params"])

    def mover(key: str) -> Callable[[Tensor], Tensor]:
        stays = key in ("step", "mu_product") and not is_counted_on_device()
        return lambda value: value if stays and value.is_cpu else value.to(device)

    return {key: torch_compat.tree_map_only(Tensor, mover(key), value) for key, value in state.items()}
