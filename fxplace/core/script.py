"""What a call does around its graph: what it reads, answers, writes back and runs for real.

Capture writes the script; the runtime follows it. Neither holds on to the user's tensors, which are
bound afresh on every call.
"""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from fxplace.core.sizes import Dim, Values, value_of


class Shards(NamedTuple):
    """How one call's batch lies on the ranks. A whole batch is one shard, which every rank has."""

    rows: tuple[int, ...]
    sizes: tuple[tuple[int, ...], ...]
    """For each rank, the values that the script's variables have in its rows. The batch size is the joined one."""
    largest: tuple[int, ...]
    """Their values if every rank had as much as the one with the most."""


@dataclass(eq=False)
class Invocation:
    """One call of an optimizer or a scaler, which the step has made and which has been held back."""

    function: Callable[[], Any]
    groups: list[tuple[dict[str, Any], dict[str, Any]]]
    """Each of the optimizer's groups, and what that held at the time. A scheduler may since have moved on."""
    result: Any = None
    has_run: bool = False


@dataclass
class Bindings:
    """The values of one call."""

    tensors: list[torch.Tensor]
    numbers: Sequence[Any]
    """All that are on the tape."""
    sizes: Sequence[int] = ()
    """The value of each of the script's variables."""
    stored: dict[int, torch.Tensor] = field(default_factory=dict)
    """What the graph's `store` nodes delivered, by key."""
    invocations: Sequence[Invocation] = ()
    before_update: Callable[[torch.optim.Optimizer], None] | None = None
    dropped: Sequence[torch.Tensor] = ()
    """The tensors whose gradient the first commit sets to None, before it writes any."""
    shards: Shards | None = None
    loss_scale: float = 1.0
    """The gradient that the caller's `backward()` is taken to bring to a returned loss."""
    copies: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    """In a stream, what the graph reads in place of a weight or an argument."""

    @property
    def largest_sizes(self) -> Sequence[int]:
        """Those that a plan must have room for."""
        return self.shards.largest if self.shards else self.sizes


SlotKind = Literal["parameter", "buffer", "argument", "other"]


@dataclass(frozen=True)
class Slot:
    """A tensor that exists before the call."""

    name: str
    kind: SlotKind
    device: torch.device
    shape: tuple[Dim, ...]
    itemsize: int
    names: tuple[str, ...] = ()
    """Every `named_parameters()` or `named_buffers()` name it answers to."""
    argument: str | None = None
    batch_dim: int | None = None
    """If each rank passes its own rows of it. `shape` is then that of them all, joined."""

    def nbytes(self, sizes: Values) -> int:
        return int(math.prod(value_of(size, sizes) for size in self.shape)) * self.itemsize

    @property
    def has_home(self) -> bool:
        """Whether it moves to a device of the plan and stays there. The rest is copied on every call."""
        return self.kind in ("parameter", "buffer")


class VaryingSize(NamedTuple):
    """A size that varies between calls, and where it is read from."""

    symbol: Any
    name: str
    slot: int | None
    """None for a number on the tape, whose index is `dim`."""
    dim: int
    is_stride: bool
    largest: int
    """Of the values that it had at a capture."""
    sign: int = 1
    may_be_zero: bool = False


class Read(NamedTuple):
    """What a placeholder of the graph stands for, once `commit` commits have been made."""

    kind: Literal["tensor", "grad", "number"]
    index: int  # type: ignore[assignment]
    commit: int


class NumberInput(NamedTuple):
    """A Python number that the graph takes as an input."""

    index: int | None  # type: ignore[assignment]
    """Among those on the tape. None for the gradient of a returned loss."""
    dtype: torch.dtype
    source: str

    def value(self, bindings: Bindings) -> Any:
        return bindings.loss_scale if self.index is None else bindings.numbers[self.index]


class Answer(NamedTuple):
    """A stored value that the step's Python asks for, and may branch on."""

    key: int
    source: str


class HeldCall(NamedTuple):
    """A method of an optimizer or a scaler that runs for real."""

    number: int
    """Of its invocation."""
    method: str
    optimizer: torch.optim.Optimizer | None
    scaler: torch.amp.GradScaler | None
    slots: tuple[int, ...]
    """The parameters that it may change, with their gradients."""


@dataclass
class Commit:
    """Everything that becomes visible at one commit point, in the order in which it is applied."""

    data: dict[int, int] = field(default_factory=dict)
    """Slot -> key of its new content."""
    grad_data: dict[int, int] = field(default_factory=dict)
    """Slot -> key of the new content of the gradient that it already has."""
    grads: dict[int, int | None] = field(default_factory=dict)
    """Slot -> key of its new `.grad`."""
    call: HeldCall | None = None


@dataclass
class Segment:
    """A stretch of the graph that runs without the caller's thread, and what that thread does after it."""

    commits_before: int
    answers: list[Answer] = field(default_factory=list)
    commit: Commit | None = None


class HeldLoss(NamedTuple):
    """A loss that the step returns for its caller to differentiate. The graph has its backward already."""

    key: int
    grads: Mapping[int, int]
    """Slot -> key of its gradient."""
    others: frozenset[int]
    """The other stored values that eager could differentiate."""
    is_linear: bool
    """Whether the gradients for one scale of the loss give those for any other."""
    source: str


@dataclass
class Script:
    slots: list[Slot]
    segments: list[Segment]
    numbers: list[NumberInput]
    variables: list[VaryingSize]
    results: frozenset[int] = frozenset()
    """The keys of the values that the step returns or keeps."""
    rebound: Mapping[int, int] = field(default_factory=dict)
    """For the key of each new buffer, the slot whose place it takes."""
    ragged: frozenset[Any] = frozenset()
    """The symbols that may have another value in each rank's rows, such as the length that it pads to."""
    loss: HeldLoss | None = None
    outside_optimizers: weakref.WeakSet[torch.optim.Optimizer] = field(default_factory=weakref.WeakSet, init=False)
    """Those that the step never calls, and that hold some of its parameters."""

    def by_symbol(self, values: Sequence[int]) -> dict[Any, int]:
        return {variable.symbol: value for variable, value in zip(self.variables, values, strict=True)}

    @property
    def answers(self) -> list[Answer]:
        return [answer for segment in self.segments for answer in segment.answers]

    @property
    def commits(self) -> list[Commit]:
        return [segment.commit for segment in self.segments if segment.commit]

    @property
    def calls(self) -> list[HeldCall]:
        return [commit.call for commit in self.commits if commit.call]

    @property
    def argument_slots(self) -> list[int]:
        return [index for index, slot in enumerate(self.slots) if slot.kind == "argument"]

    def weight_slots(self, bindings: Bindings) -> list[int]:
        """Those that are trained, and so are delayed in a stream."""
        batch = set(self.argument_slots).difference(*(call.slots for call in self.calls))
        return [slot for slot, tensor in enumerate(bindings.tensors) if tensor.requires_grad and slot not in batch]
