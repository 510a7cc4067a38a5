"""Everything that the search decides about a plan. The passes make an exact plan of any strategy."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fxplace.planning.placement.workload import Assignment, LayerPhase
from fxplace.planning.schedule.scheduler import most_in_flight


class Weights(enum.StrEnum):
    """Where the weights that no rule has placed live, and for how long another device keeps a copy."""

    WITH_FORWARD = enum.auto()
    """Beside their first use. A copy lasts for the whole step."""
    WITH_BACKWARD = enum.auto()
    """Where their gradients are made, so that a device that runs only forward holds no more than a copy."""
    FETCHED = enum.auto()
    """Beside their first use. A layer's are fetched for its forward, and again for its backward, and freed after each.
    All micro-batches share a fetch, so a layer's activations are there for the whole batch at once."""
    FROM_HOST = enum.auto()
    """The same, but they live on the host."""
    FROM_HOST_BY_MICROBATCH = enum.auto()
    """Each micro-batch fetches them from the host for itself, and the host adds up the gradients."""

    @property
    def are_on_host(self) -> bool:
        return self in (Weights.FROM_HOST, Weights.FROM_HOST_BY_MICROBATCH)

    @property
    def are_fetched(self) -> bool:
        return self is Weights.FETCHED or self.are_on_host


class Overlap(enum.StrEnum):
    """What is done to hide copies behind compute."""

    FULL = enum.auto()
    """Tasks are cut into pieces, and a copy starts one piece ahead of its reader."""
    WHOLE_TASKS = enum.auto()
    """Tasks are not cut, which saves a hand-over for each piece."""
    NO_PREFETCH = enum.auto()
    """A copy starts when its reader is next, which saves memory."""


@dataclass(frozen=True)
class Strategy:
    assignment: Assignment = field(default_factory=dict)
    microbatches: int = 1
    weights: Weights = Weights.WITH_FORWARD
    owners: Mapping[int, int] = field(default_factory=dict)
    """For a layer, which of its replicas is home to its weights. By default, the first."""
    schedule: str = "1f1b"
    in_flight: int | None = None
    """How many micro-batches a stage may hold, if more than its schedule allows."""
    overlap: Overlap = Overlap.FULL
    evicted: Mapping[str, float] = field(default_factory=dict)
    """For each device, the share of its saved activations to recompute or offload. From 1 to 2, it does both."""
    head_groups: int = 0
    """If not 0, the micro-batches divide the tokens, and attention runs in this many groups of heads."""
    tile_bytes: int | None = None
    """A matmul that widens its rows to more than this runs a tile of tokens at a time, with the ops around it."""
    recomputed_across: float = 0.0
    """Where backward runs on other devices than forward, the share of the saved bytes that it computes again."""
    sole_worker: str | None = None
    """The one host worker that it uses, which then need not share the cores."""

    def home_side(self, first_use: LayerPhase) -> LayerPhase:
        """The work beside which a weight lives."""
        backward = (first_use[0], "weight_grad")
        return backward if self.weights is Weights.WITH_BACKWARD and backward in self.assignment else first_use

    @property
    def has_all_cores(self) -> bool:
        return self.sole_worker is not None

    @property
    def prefetches(self) -> bool:
        return self.overlap is not Overlap.NO_PREFETCH

    @property
    def is_layerwise(self) -> bool:
        """Whether all micro-batches pass a layer before the next. Otherwise they would keep all fetches alive."""
        return self.weights in (Weights.FETCHED, Weights.FROM_HOST)

    @property
    def policy(self) -> str:
        """The scheduler's."""
        return "layerwise" if self.is_layerwise else self.schedule

    def held_microbatches(self, stages: int, replicas: int = 1) -> int:
        """How many the first stage of a plain pipeline holds."""
        own = -(-self.microbatches // replicas)
        return min(own, self.in_flight or most_in_flight(self.policy, own, stages, stages))

    def to_json(self) -> dict[str, Any]:
        pairs = {"assignment": list(self.assignment.items()), "owners": list(self.owners.items())}
        return vars(self) | pairs | {"weights": self.weights.value, "overlap": self.overlap.value}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Strategy":
        parsed: dict[str, Any] = {
            "assignment": {tuple(layer_phase): tuple(devices) for layer_phase, devices in fields["assignment"]},
            "owners": dict(fields["owners"]),
            "weights": Weights(fields["weights"]),
            "overlap": Overlap(fields["overlap"]),
        }
        return cls(**fields | parsed)
