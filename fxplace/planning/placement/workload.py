"""The step as the planner sees it: blocks of work, the bytes between them, and the weights they read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fxplace.config.devices import Devices
from fxplace.planning.costs import Work, no_work
from fxplace.planning.memory.formulas import borrowed_bytes

LayerPhase = tuple[int, str]
"""What the planner places: one phase of one layer. A layer is a module with weights and the weightless ops after it."""
Assignment = Mapping[LayerPhase, Devices]


class Input(NamedTuple):
    """A tensor with no home, such as the batch."""

    nbytes: int
    devices: Devices
    """Where each process has it."""


@dataclass
class Block:
    """Consecutive nodes of one part."""

    layer_phase: LayerPhase
    pin: Devices | None
    is_split: bool
    work: Work = field(default_factory=no_work)
    needs: dict[int, float] = field(default_factory=dict)
    """Earlier block -> the bytes read from it, for the whole batch."""
    weights: set[int] = field(default_factory=set)
    inputs: dict[int, Input] = field(default_factory=dict)
    """By slot."""
    saved: float = 0.0
    """The bytes of its results that backward reads, and of the inputs that it is the first to read."""
    barred: set[str] = field(default_factory=set)
    """The devices that lack one of its kernels."""


@dataclass
class Weight:
    nbytes: int
    itemsize: int
    resident: int
    """With its gradient and optimizer state."""
    first_use: LayerPhase
    home: str | None
    """Set by a rule or by an earlier plan."""
    is_trained: bool
    update: Work
    is_updated_alone: bool
    """Whether an optimizer updates it with no regard to other weights."""

    def borrowed(self, gradients: int) -> float:
        return borrowed_bytes(self.nbytes, self.itemsize, gradients * self.is_trained)


@dataclass
class Workload:
    blocks: list[Block]
    weights: dict[int, Weight]
    input_bytes: Mapping[str, float]
    """By the device on which they lie."""
    batch: int
    is_delayed: bool = False
