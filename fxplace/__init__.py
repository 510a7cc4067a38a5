"""Run an unmodified PyTorch training step across devices, with eager's result."""

import importlib
import os
from typing import TYPE_CHECKING

from fxplace.errors import CaptureError, FxplaceError, MemoryBudgetError, MismatchError, PeerError, PlacementError

if TYPE_CHECKING:
    from fxplace.compare.benchmark import benchmark
    from fxplace.compare.check import check
    from fxplace.config.effect import effect
    from fxplace.config.pinning import on
    from fxplace.core.ops.declared_rules import split_rule
    from fxplace.cost_model import CostModel
    from fxplace.plan import Plan
    from fxplace.step import Step, compile

__all__ = [
    "CaptureError",
    "CostModel",
    "FxplaceError",
    "MemoryBudgetError",
    "MismatchError",
    "PeerError",
    "PlacementError",
    "Plan",
    "Step",
    "benchmark",
    "check",
    "compile",
    "effect",
    "on",
    "split_rule",
]

# Only with this does NCCL promise that several communicators on one GPU cannot deadlock. It reads the setting once,
# and a script under a launcher may use NCCL itself before its first step.
if "WORLD_SIZE" in os.environ:
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")

# Imported on first use, so that the solver and the scheduler load without torch, which takes seconds.
_MODULE_OF = {
    "CostModel": "cost_model",
    "Plan": "plan",
    "Step": "step",
    "benchmark": "compare.benchmark",
    "check": "compare.check",
    "compile": "step",
    "effect": "config.effect",
    "on": "config.pinning",
    "split_rule": "core.ops.declared_rules",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'fxplace' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fxplace.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
