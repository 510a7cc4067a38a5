"""The part of a GPU's budget that a plan leaves free.

A budget bounds what torch's caching allocator reserves. That is more than the tensors take: it splits and rounds
blocks, and cuBLAS, cuDNN and large reductions take their workspaces from it. The budget also covers NCCL's
communicators, which lie outside the allocator.
"""

import math
from collections.abc import Mapping

from fxplace.config.devices import device_of

_FRAGMENTATION = 0.15
_WORKSPACES = 320 * 2**20
_WORKSPACE_PARTS = 8
_COMMUNICATOR = 2**29
"""Bytes, as reported for a pair of A100s on NVLink."""


def usable(device: str, budget: int, communicators: int = 0) -> int:
    """The bytes of tensors that fit a budget."""
    if device_of(device).type != "cuda":
        return budget
    # These are the same for any model, and must not rule out a small one.
    budget -= min(communicators * _COMMUNICATOR, budget // 2)
    return max(1, int((budget - min(_WORKSPACES, budget // _WORKSPACE_PARTS)) / (1 + _FRAGMENTATION)))


def room_in(budgets: Mapping[str, int], communicators: Mapping[str, int]) -> dict[str, int]:
    """For each device, the bytes of tensors that fit beside a plan's communicators."""
    return {name: usable(name, budget, communicators.get(name, 0)) for name, budget in budgets.items()}


def budget_for(device: str, nbytes: int, communicators: int = 0) -> int:
    """A budget that `nbytes` of tensors fit."""
    if device_of(device).type != "cuda":
        return nbytes
    reserved = math.ceil(nbytes * (1 + _FRAGMENTATION)) + 1
    reserved += min(_WORKSPACES, reserved // (_WORKSPACE_PARTS - 1) + 1)
    return reserved + min(communicators * _COMMUNICATOR, reserved)
