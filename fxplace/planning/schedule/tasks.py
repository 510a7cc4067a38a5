"""The placed graph as tasks, and the bundles of values that pass between them.

Everything after grouping works on these, so its cost grows with tasks times micro-batches, not with nodes.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from fxplace.config.devices import Devices
from fxplace.planning.costs import Work, no_work
from fxplace.planning.schedule.job_graph import Role


class Size(NamedTuple):
    fixed: float = 0.0
    split: float = 0.0
    """Bytes for the whole batch, of which a micro-batch has its share."""

    def at(self, share: float) -> float:
        return self.fixed + self.split * share


@dataclass
class Bundle:
    """Values with one producer and one set of readers, which therefore live and die together."""

    producer: int
    values: list[Any]
    size: Size
    kind: Literal["whole", "each", "running"]
    """One for the step, one for each micro-batch, or running sums that each micro-batch adds to."""
    is_kept: bool = False
    """Also handed to the caller's thread, which holds it until the commit."""


class MemoryStep(NamedTuple):
    """An allocation within a task, or with a negative size a release."""

    size: Size
    bundle: int | None = None
    """For an input, which is released only if this task is its last reader."""
    starts_sum: bool = False
    """It happens only in the task's first run on a device."""


@dataclass
class Task:
    kind: Literal["load", "compute", "copy", "reduce"]
    segment: int
    devices: Devices
    is_split: bool
    role: Role
    nodes: list[Any] = field(default_factory=list)
    """In order, with the views and constants that it makes for itself."""
    name: str = ""
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    after: list[int] = field(default_factory=list)
    """Tasks that it should follow although it reads nothing of theirs."""
    work: Work = field(default_factory=no_work)
    memory: list[MemoryStep] = field(default_factory=list)
    kept: float = 0.0
    """The bytes that it makes for the caller's thread alone."""
    is_setup: bool = False
    """Work on the inputs alone, such as counting labels, which runs ahead of the pipeline."""
    window: int = 0
    """Where weights are fetched by layer: the run of tasks whose micro-batches all use one fetch."""


@dataclass
class TaskGraph:
    tasks: list[Task]
    """In topological order."""
    bundles: list[Bundle]
    shares: list[float]
    """Each micro-batch's share of the rows."""
    by_row: list[int]
    """The micro-batches in the order of their rows."""

    def share(self, microbatch: int | None) -> float:
        return 1.0 if microbatch is None else self.shares[microbatch]

    def busy_devices(self, listed: Devices) -> list[str]:
        """Those that compute something."""
        computing = (task for task in self.tasks if task.kind == "compute" and task.work.any())
        used = {device for task in computing for device in task.devices[: len(self.shares)]}
        return [device for device in listed if device in used]
