"""Runs the user's optimizer or scaler for real."""

import contextlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from fxplace.core import torch_compat
from fxplace.core.script import Bindings, HeldCall, Invocation
from fxplace.core.stock_optimizers import leaves_kernel_open
from fxplace.runtime.spread_updates import on_several_devices


def make_call(call: HeldCall, bindings: Bindings) -> None:
    invocation, parameters = bindings.invocations[call.number], [bindings.tensors[slot] for slot in call.slots]
    invocation.has_run = True
    with contextlib.ExitStack() as stack:
        if call.optimizer is not None:
            stack.enter_context(_as_when_called(invocation))
            stack.enter_context(local_only(parameters))
            stack.enter_context(_fused_on_host(call.optimizer))
            settings = (each for group in call.optimizer.param_groups for each in group.values())
            scalars = {each.device for each in settings if isinstance(each, Tensor) and not each.is_cpu}
            may_mix = scalars or torch_compat.has_step_hooks(call.optimizer)
            if may_mix and len(scalars | {each.device for each in parameters if not each.is_meta}) > 1:
                stack.enter_context(on_several_devices())
            if bindings.before_update and call.scaler is None:
                bindings.before_update(call.optimizer)
        invocation.result = invocation.function()


@contextlib.contextmanager
def _as_when_called(invocation: Invocation) -> Iterator[None]:
    """What the optimizer itself changes in its groups stays."""
    later = [
        {key: value for key, value in group.items() if then.get(key, value) is not value}
        for group, then in invocation.groups
    ]
    try:
        for (group, then), changed in zip(invocation.groups, later, strict=True):
            group.update({key: then[key] for key in changed})
        yield
    finally:
        for (group, _), changed in zip(invocation.groups, later, strict=True):
            group.update(changed)


@contextlib.contextmanager
def local_only(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Hide the gradients of parameters that live in another process."""
    hidden = [(each, each.grad) for each in parameters if each.is_meta]
    try:
        for parameter, _ in hidden:
            parameter.grad = None
        yield
    finally:
        for parameter, grad in hidden:
            parameter.grad = grad


@contextlib.contextmanager
def _fused_on_host(optimizer: optim.Optimizer) -> Iterator[None]:
    """Where the user left the kernel to torch, use its fused Adam: one pass over the host's memory instead of seven."""
    groups = [
        group
        for group in optimizer.param_groups
        if leaves_kernel_open(optimizer, group) and _suits_fused_kernel(group["params"], optimizer.state)
    ]
    try:
        for group in groups:
            group["fused"] = True
        yield
    finally:
        for group in groups:
            group["fused"] = None


def _suits_fused_kernel(parameters: list[Tensor], state: dict[Tensor, Any]) -> bool:
    """The kernel walks all its tensors as flat arrays. This runs on every step, so it works in bulk."""
    trained = [each for each in parameters if each.grad is not None]
    moments = itertools.chain.from_iterable(map(dict.values, filter(None, map(state.get, trained))))
    tensors = itertools.chain(trained, map(operator.attrgetter("grad"), trained), moments)
    kinds = set(map(operator.attrgetter("is_cpu", "dtype"), trained))
    try:
        return kinds <= {(True, torch.float32)} and all(map(Tensor.is_contiguous, tensors))
    except TypeError:  # The user keeps something of their own in the state.
        return False
