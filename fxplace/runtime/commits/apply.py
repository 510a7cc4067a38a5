"""Makes a commit's writes visible to the user."""

from collections.abc import Sequence

import torch

from fxplace.core.script import Bindings, Commit, Slot


def write_back(commit: Commit, bindings: Bindings) -> None:
    """Apply all of the writes, or none. What the frame lacks belongs to another process."""
    try:
        _write(commit, bindings)
    except KeyboardInterrupt:
        _write(commit, bindings)  # Every write can be repeated.
        raise
    bindings.dropped = ()


def detect_anomaly(commit: Commit, bindings: Bindings, slots: Sequence[Slot]) -> None:
    """What is left of `torch.autograd.detect_anomaly` with no autograd: the gradients that a commit would write."""
    for slot, key in (commit.grad_data | commit.grads).items():
        if key in bindings.stored and not (grad := bindings.stored[key]).is_meta and grad.isnan().any():
            raise RuntimeError(
                f"The gradient of {slots[slot].name} has nan values. Run the step in eager to find the op."
            )


def _write(commit: Commit, bindings: Bindings) -> None:
    tensors, stored = bindings.tensors, bindings.stored
    for tensor in bindings.dropped:
        tensor.grad = None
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
