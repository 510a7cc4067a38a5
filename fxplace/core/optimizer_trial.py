"""Finds out, on small tensors, whether an optimizer that is not torch's own treats each parameter on its own."""

import contextlib
import copy
import itertools
import weakref
from collections import defaultdict
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fxplace.core import torch_compat
from fxplace.core.live_optimizers import parameters_of

_SCALES = (1.0, 1e4, 1e-4, 1.0, 1e2, 1e-2)
"""Of the gradients. A global clip shows only above its limit."""
_PARAMETERS_A_GROUP = 4
_verdicts: "weakref.WeakKeyDictionary[Optimizer, bool]" = weakref.WeakKeyDictionary()


def passes_trial(optimizer: Optimizer) -> bool:
    """Whether copies of it that each get some of the gradients, as ranks do, make the updates of one that gets all."""
    if optimizer not in _verdicts:
        _verdicts[optimizer] = _can_be_copied(optimizer) and _try(optimizer)
    return _verdicts[optimizer]


def _own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """A scheduler puts its own `step` there."""
    return {key: value for key, value in vars(optimizer).items() if key not in ("step", "state", "param_groups")}


def _can_be_copied(optimizer: Optimizer) -> bool:
    """Through these, the copy could reach the real parameters."""
    leaves = torch_compat.tree_leaves(_own_attributes(optimizer))
    return not any(isinstance(each, nn.Module | Optimizer) or getattr(each, "__closure__", None) for each in leaves)


def _try(optimizer: Optimizer) -> bool:
    count = sum(min(len(group["params"]), _PARAMETERS_A_GROUP) for group in optimizer.param_groups)
    shares = [range(count), range(0, count, 2), range(1, count, 2), range(count // 2), range(0)]
    for device in ["cpu", *["cuda"] * torch.cuda.is_available()]:  # Some kernels exist only for GPUs.
        forked = torch.random.fork_rng([torch.cuda.current_device()] if device == "cuda" else [])
        with contextlib.suppress(Exception), torch_compat.outside_trace(), torch.inference_mode(False), forked:
            (whole, settings), *parts = (_run(optimizer, share, device) for share in shares)
            return all(
                theirs == settings and all(torch.allclose(own[at], whole[at], 0, 0, equal_nan=False) for at in share)
                for share, (own, theirs) in zip(shares[1:], parts, strict=True)
            )
    return False


def _run(optimizer: Optimizer, share: Container[int], device: str) -> tuple[list[Tensor], str]:
    """The parameters after a few steps, and all else that the optimizer keeps in its groups."""
    generator, twin = torch.Generator().manual_seed(0), object.__new__(type(optimizer))

    def draw(like: Tensor) -> Tensor:
        shape = [min(size, 8) for size in like.shape]
        return torch.randn(shape, generator=generator, device="cpu").to(device, like.dtype)

    small = {id(each): nn.Parameter(draw(each)) for each in parameters_of(optimizer)}
    state: dict[Tensor, Any] = defaultdict(dict)
    copied = {**_own_attributes(optimizer), "param_groups": optimizer.param_groups}
    vars(twin).update(copy.deepcopy(copied, {id(optimizer): twin, id(optimizer.state): state, **small}), state=state)
    for group in twin.param_groups:
        del group["params"][_PARAMETERS_A_GROUP:]
        if isinstance(group.get("lr"), float):
            group["lr"] = 0.01  # A warm-up starts at zero, where every optimizer would pass.
    parameters = parameters_of(twin)
    for number in range(len(_SCALES)):
        scales = itertools.cycle(_SCALES[number:] + _SCALES[:number])
        for at, (parameter, scale) in enumerate(zip(parameters, scales, strict=False)):
            grad = draw(parameter) * scale
            parameter.grad = grad if at in share else None
        twin.step()
    settings = [{key: value for key, value in group.items() if key != "params"} for group in twin.param_groups]
    return parameters, repr(settings)
