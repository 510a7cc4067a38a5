"""Makes a commit's writes visible to the user."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxplace.core.script import Bindings, Commit, Slot
from fxplace.runtime.commits.rollback import Swap


def write_back(commit: Commit, bindings: Bindings) -> None:
    """Apply all of the writes, or none. What the frame lacks belongs to another process."""
    values = [assignment.value.evaluate(bindings) for assignment in commit.assignments]
    try:
        _write(commit, bindings, values)
    except KeyboardInterrupt:
        _write(commit, bindings, values)  # Every write can be repeated.
        raise


def run_effects(commit: Commit, bindings: Bindings) -> None:
    for effect in commit.effects:
        effect.evaluate(bindings)


def detect_anomaly(commit: Commit, bindings: Bindings, slots: Sequence[Slot]) -> None:
    """What is left of `torch.autograd.detect_anomaly` with no autograd: the gradients that a commit would write."""
    for slot, key in (commit.grad_data | commit.grads).items():
        if key in bindings.stored and not (grad := bindings.stored[key]).is_meta and grad.isnan().any():
            raise RuntimeError(
                f"The gradient of {slots[slot].name} has nan values. Run the step in eager to find the op."
            )


def _write(commit: Commit, bindings: Bindings, values: list[Any]) -> None:
    tensors, stored = bindings.tensors, bindings.stored
    with torch.no_grad():
        for slot, key in commit.grad_data.items():
            if (grad := tensors[slot].grad) is not None and not grad.is_meta:
                grad.copy_(stored[key])
        for slot, key in commit.data.items():
            if not tensors[slot].is_meta:
                tensors[slot].copy_(stored[key])
    for slot, new in commit.grads.items():
        tensor = tensors[slot]
        if new is None:
            tensor.grad = None
        elif not tensor.is_meta:
            tensor.grad = stored[new]
        elif tensor.grad is None:  # Every rank must see that there is a gradient, or their plans would differ.
            tensor.grad = torch.empty_like(tensor)
    for assignment, value in zip(commit.assignments, values, strict=True):
        assignment.put(bindings, value)


def swaps_for_writes(commit: Commit, bindings: Bindings) -> list[Swap]:
    """Call before `write_back`."""
    tensors = bindings.tensors
    return [
        *(_content_swap(tensors[slot].grad) for slot in commit.grad_data),
        *(_content_swap(tensors[slot]) for slot in commit.data),
        *(
            _swap(functools.partial(getattr, tensors[slot], "grad"), functools.partial(setattr, tensors[slot], "grad"))
            for slot in commit.grads
            if slot not in commit.dropped
        ),
        *(
            _swap(functools.partial(each.get, bindings), functools.partial(each.put, bindings))
            for each in commit.assignments
        ),
    ]


def swaps_for_call(commit: Commit, bindings: Bindings) -> list[Swap]:
    """Call after `write_back`, before the optimizer runs."""
    tensors, (weights, grads) = bindings.tensors, commit.overwritten_by_call()
    changed = [
        *(tensors[slot] for slot in weights if tensors[slot].grad is not None),
        *(tensors[slot].grad for slot in grads),
    ]
    return [_content_swap(each) for each in changed if each is not None]


def _swap(get: Callable[[], Any], put: Callable[[Any], object]) -> Swap:
    other = get()

    def swap() -> None:
        nonlocal other
        present = get()
        put(other)
        other = present

    return swap


def _content_swap(tensor: Tensor | None) -> Swap:
    assert tensor is not None
    return _swap(lambda: tensor.detach().clone(), tensor.copy_)
