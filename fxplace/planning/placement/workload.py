"""The step as the planner sees it: blocks of work, the bytes between them, and the weights they read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fxplace.config.devices import Devices
from fxplace.planning.costs import Work, no_work

LayerPhase = tuple[int, str]
"""What the planner places: one phase of one layer. A layer is a module with weights and the weightless ops after it."""
Assignment = Mapping[LayerPhase, Devices]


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
    saved: float = 0.0
    """The bytes of its results that backward reads."""
    barred: set[str] = field(default_factory=set)
    """The devices that lack one of its kernels."""


@dataclass
class Weight:
    nbytes: int
    resident: int
    """With its gradient and optimizer state."""
    first_use: LayerPhase
    home: str | None
    """Set by a rule or by an earlier plan."""
    is_trained: bool
    update: Work
    is_updated_alone: bool
    """Whether an optimizer updates it with no regard to other weights."""


@dataclass
class Workload:
    blocks: list[Block]
    weights: dict[int, Weight]
    batch: int
    is_stream: bool = False


@dataclass(frozen=True)
class Strategy:
    """Everything that the search decides."""

    assignment: Assignment = field(default_factory=dict)
    microbatches: int = 1
    owners: Mapping[int, int] = field(default_factory=dict)
    """For a layer, which of its replicas is home to its weights. By default, the first."""
    schedule: str = "1f1b"
    in_flight: int | None = None
    """How many micro-batches a stage may hold, if more than its schedule allows."""
    has_all_cores: bool = False
    """Whether it uses one host worker, which then need not share the cores."""
    prefetches: bool = True
    """Whether copies start one task ahead of their reader, which hides them and costs memory."""
    overlaps_comm: bool = True
    """Whether tasks are cut into pieces, so that copies go on beside them. Each piece costs a hand-over."""
    evicted: Mapping[str, float] = field(default_factory=dict)
    """For each device, the share of its saved activations to recompute or offload. From 1 to 2, it does both."""
    streams_weights: bool = False
    """Whether a layer's weights are fetched for its forward, and again for its backward, and freed after each."""
    streams_by_microbatch: bool = False
    """Whether each micro-batch does that for itself, and the host adds up their gradients. Otherwise all share one
    fetch, and so a layer's activations are there for the whole batch at once."""
    homes_on_host: bool = False
    """Whether the parameters that no rule has placed live on the host."""
    homes_with_backward: bool = False
    """Whether they live where their gradients are made, so that a device that runs only forward holds no more."""
    remade: float = 0.0
    """Where backward runs on other devices than forward, the share of the saved bytes that it computes again."""

    def home_side(self, first_use: LayerPhase) -> LayerPhase:
        """The work beside which a weight lives."""
        backward = (first_use[0], "weight_grad")
        return backward if self.homes_with_backward and backward in self.assignment else first_use

    @property
    def is_layerwise(self) -> bool:
        """Whether all micro-batches pass a layer before the next. Otherwise they would keep all fetches alive."""
        return self.streams_weights and not self.streams_by_microbatch

    @property
    def policy(self) -> str:
        """The scheduler's."""
        return "layerwise" if self.is_layerwise else self.schedule
