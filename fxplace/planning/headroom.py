"""The part of a GPU's budget that a plan leaves free.

A budget bounds what torch's caching allocator reserves. That is more than the tensors take: it splits and rounds
blocks, and cuBLAS, cuDNN and large reductions take their workspaces from it.
"""

import math

from fxplace.config.devices import device_of

_FRAGMENTATION = 0.15
_WORKSPACES = 320 * 2**20
_WORKSPACE_PARTS = 8


def usable(device: str, budget: int) -> int:
    """The bytes of tensors that fit a budget."""
    if device_of(device).type != "cuda":
        return budget
    # The workspaces are the same for any model, and must not rule out a small one.
    return max(1, int((budget - min(_WORKSPACES, budget // _WORKSPACE_PARTS)) / (1 + _FRAGMENTATION)))


def budget_for(device: str, nbytes: int) -> int:
    """A budget that `nbytes` of tensors fit."""
    if device_of(device).type != "cuda":
        return nbytes
    reserved = math.ceil(nbytes * (1 + _FRAGMENTATION)) + 1
    return reserved + min(_WORKSPACES, reserved // (_WORKSPACE_PARTS - 1) + 1)
