"""Finds out, on small tensors, whether an optimizer that is not torch's own treats each parameter on its own."""

import contextlib
import copy
import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fxplace.core import torch_compat
from fxplace.core.live_optimizers import parameters_of
from fxplace.core.wrappers import stored_bytes

_SCALES = (1.0, 1e4, 1e-4, 1.0, 1e2, 1e-2)
"""Of the gradients. A global clip shows only above its limit."""
_PARAMETERS_A_GROUP = 4
_verdicts: "weakref.WeakKeyDictionary[Optimizer, bool]" = weakref.WeakKeyDictionary()
_state_sizes: "weakref.WeakKeyDictionary[Optimizer, float | None]" = weakref.WeakKeyDictionary()
_LONG_SIDE = 256
"""Optimizers quantize only the state of tensors that are not tiny."""


def passes_trial(optimizer: Optimizer) -> bool:
    """Whether copies of it that each get some of the gradients, as ranks do, make the updates of one that gets all."""
    if optimizer not in _verdicts:
        _verdicts[optimizer] = _can_be_copied(optimizer) and bool(_on_a_device(functools.partial(_try, optimizer)))
    return _verdicts[optimizer]


def state_for_each_element(optimizer: Optimizer) -> float | None:
    """In bytes, before it has any: fewer for 8-bit moments, and more for master weights. None if it cannot be tried."""
    if optimizer not in _state_sizes:
        _state_sizes[optimizer] = (
            _on_a_device(functools.partial(_measure, optimizer)) if _can_be_copied(optimizer) else None
        )
    return _state_sizes[optimizer]


def _measure(optimizer: Optimizer, device: str) -> float:
    twin = _run(optimizer, range(len(parameters_of(optimizer))), device, _LONG_SIDE, steps=1)
    largest = max(twin.state, key=Tensor.numel)
    state = (each for each in torch_compat.tree_leaves(twin.state[largest]) if isinstance(each, Tensor) and each.dim())
    return sum(map(stored_bytes, state)) / largest.numel()


def _own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """A scheduler puts its own `step` there."""
    return {key: value for key, value in vars(optimizer).items() if key not in ("step", "state", "param_groups")}


def _can_be_copied(optimizer: Optimizer) -> bool:
    """Through these, the copy could reach the real parameters."""
    leaves = torch_compat.tree_leaves(_own_attributes(optimizer))
    return not any(isinstance(each, nn.Module | Optimizer) or getattr(each, "__closure__", None) for each in leaves)


def _on_a_device(attempt: Callable[[str], Any]) -> Any:
    for device in ["cpu", *["cuda"] * torch.cuda.is_available()]:  # Some kernels exist only for GPUs.
        forked = torch.random.fork_rng([torch.cuda.current_device()] if device == "cuda" else [])
        with contextlib.suppress(Exception), torch_compat.outside_trace(), torch.inference_mode(False), forked:
            return attempt(device)
    return None


def _try(optimizer: Optimizer, device: str) -> bool:
    count = sum(len(_sample(group)) for group in optimizer.param_groups)
    shares = [range(count), range(0, count, 2), range(1, count, 2), range(count // 2), range(0)]
    whole, *parts = (_run(optimizer, share, device, 8, len(_SCALES)) for share in shares)
    return all(
        _settings(part) == _settings(whole)
        and all(torch.allclose(parameters_of(part)[at], parameters_of(whole)[at], 0, 0) for at in share)
        for share, part in zip(shares[1:], parts, strict=True)
    )


def _sample(group: dict[str, Any]) -> list[Tensor]:
    floating = [each for each in group["params"] if each.is_floating_point()]
    return sorted(floating, key=lambda each: not each.requires_grad)[:_PARAMETERS_A_GROUP]


def _settings(optimizer: Optimizer) -> str:
    return repr([{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups])


def _run(optimizer: Optimizer, share: Container[int], device: str, side: int, steps: int) -> Optimizer:
    """A copy of it, over a few trained parameters that are at most `side` long in any dimension."""
    generator, twin = torch.Generator().manual_seed(0), object.__new__(type(optimizer))

    def draw(like: Tensor) -> Tensor:
        shape = [min(size, side) for size in like.shape[:2]] + [min(size, 8) for size in like.shape[2:]]
        return torch.randn(shape, generator=generator, device="cpu").to(device, like.dtype)

    kept = [each for group in optimizer.param_groups for each in _sample(group)]
    small = dict.fromkeys(map(id, parameters_of(optimizer)), False) | {
        id(each): nn.Parameter(draw(each)) for each in kept
    }
    state: dict[Tensor, Any] = defaultdict(dict)
    copied = {**_own_attributes(optimizer), "param_groups": optimizer.param_groups}
    vars(twin).update(copy.deepcopy(copied, {id(optimizer): twin, id(optimizer.state): state, **small}), state=state)
    for group in twin.param_groups:
        group["params"] = [each for each in group["params"] if each is not False]
        if isinstance(group.get("lr"), float):
            group["lr"] = 0.01  # A warm-up starts at zero, where every optimizer would pass.
    parameters = parameters_of(twin)
    for number in range(steps):
        scales = itertools.cycle(_SCALES[number:] + _SCALES[:number])
        for at, (parameter, scale) in enumerate(zip(parameters, scales, strict=False)):
            grad = draw(parameter) * scale
            parameter.grad = grad if at in share else None
        twin.step()
    return twin
