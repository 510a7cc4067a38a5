"""Run an unmodified PyTorch training step across devices, with eager's result."""

from fxplace.comparison import benchmark, check
from fxplace.cost_model import CostModel
from fxplace.errors import CaptureError, FxplaceError, MemoryBudgetError, MismatchError, PeerError, PlacementError
from fxplace.pinning import on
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
    "on",
]
