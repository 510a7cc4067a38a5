"""What a call does around its graph: what it reads, checks, writes back and runs for real.

Capture writes the script; the runtime follows it. Neither holds on to the user's tensors, which are
bound afresh on every call.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from fxplace.core.containers import Children
from fxplace.core.sizes import Dim, Values, evaluator, value_of


class Shards(NamedTuple):
    """How one call's batch lies on the ranks, with `batch="per_rank"`."""

    rows: tuple[int, ...]
    sizes: tuple[tuple[int, ...], ...]
    """For each rank, the values that the script's variables have in its rows. The batch size is the joined one."""
    largest: tuple[int, ...]
    """Their values if every rank had as much as the one with the most."""


@dataclass
class Bindings:
    """The values of one call."""

    tensors: list[torch.Tensor]
    numbers: list[Any]
    containers: list[Any]
    sizes: Sequence[int] = ()
    """The value of each of the script's variables."""
    stored: dict[int, torch.Tensor] = field(default_factory=dict)
    """What the graph's `store` nodes delivered, by key."""
    sampled: dict[tuple[str, int], Any] = field(default_factory=dict)
    """Numbers read from optimizers, schedulers and scalers, each as it stood at some commit."""
    unread: list[Any] = field(default_factory=list)
    """Values that the step may pass on, but does not look at."""
    shards: Shards | None = None
    loss_scale: float = 1.0
    """The gradient that the caller's `backward()` is taken to bring to a returned loss."""
    copies: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    """In a stream, what the graph reads in place of a weight or an argument."""

    @property
    def largest_sizes(self) -> Sequence[int]:
        """Those that a plan must have room for."""
        return self.shards.largest if self.shards else self.sizes


class Expression:
    """A Python value that is worked out on every call."""

    def evaluate(self, bindings: Bindings) -> Any:
        raise NotImplementedError

    def leaves(self) -> list["Expression"]:
        return [self]


@dataclass(frozen=True, eq=False)
class Constant(Expression):
    value: Any

    def evaluate(self, bindings: Bindings) -> Any:
        return self.value


@dataclass(frozen=True)
class Bound(Expression):
    """A tensor, number or container that the call found in the user's state or arguments."""

    kind: Literal["tensors", "numbers", "containers", "unread"]
    index: int

    def evaluate(self, bindings: Bindings) -> Any:
        return getattr(bindings, self.kind)[self.index]


@dataclass(frozen=True)
class Stored(Expression):
    key: int

    def evaluate(self, bindings: Bindings) -> torch.Tensor:
        return bindings.stored[self.key]


@dataclass(frozen=True)
class OfSizes(Expression):
    """A number that follows from the sizes of the call's tensors."""

    formula: Dim
    symbols: tuple[Any, ...]
    """The first of the script's variables."""

    def evaluate(self, bindings: Bindings) -> Any:
        return evaluator((self.formula,), self.symbols)(*bindings.sizes[: len(self.symbols)])[0]


class LossScale(Expression):
    def evaluate(self, bindings: Bindings) -> float:
        return bindings.loss_scale


@dataclass(frozen=True, eq=False)
class Sample(Expression):
    """A number such as a learning rate, read once `commit` commits have been made."""

    name: str
    commit: int
    read: Callable[[], Any]
    is_reading: bool = False
    """Whether it is a random draw or a clock's time, which cannot be read ahead of its call."""

    @property
    def label(self) -> str:
        """Its name without the address of its owner, and so the same in every process."""
        return self.name.partition("@")[0]

    def evaluate(self, bindings: Bindings) -> Any:
        if (key := (self.name, self.commit)) not in bindings.sampled:
            bindings.sampled[key] = self.read()
        return bindings.sampled[key]


@dataclass(frozen=True, eq=False)
class Apply(Expression):
    function: Callable[..., Any]
    operands: tuple[Expression, ...]

    def evaluate(self, bindings: Bindings) -> Any:
        return self.function(*[operand.evaluate(bindings) for operand in self.operands])

    def leaves(self) -> list[Expression]:
        return [leaf for operand in self.operands for leaf in operand.leaves()]


def stored_keys(expression: Expression) -> list[int]:
    return [leaf.key for leaf in expression.leaves() if isinstance(leaf, Stored)]


def container_of(build: Callable[[Children], Any], items: list[tuple[Expression, Expression]]) -> Expression:
    flat = tuple(part for item in items for part in item)
    return Apply(lambda *parts: build(list(zip(parts[::2], parts[1::2], strict=True))), flat)


def call_of(function: Expression, arguments: Expression) -> Expression:
    """`arguments` gives a tuple and a dict."""
    return Apply(lambda called, given: called(*given[0], **given[1]), (function, arguments))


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


class Variable(NamedTuple):
    """A size that varies between calls, and the tensor that it is read from."""

    symbol: Any
    name: str
    slot: int
    dim: int
    is_stride: bool
    largest: int
    """Of the values that it had at a capture."""


class Read(NamedTuple):
    """What a placeholder of the graph stands for, once `commit` commits have been made."""

    kind: Literal["tensor", "grad", "number"]
    index: int  # type: ignore[assignment]
    commit: int


class Condition(NamedTuple):
    """The captured path holds only while `expression` gives `expected`."""

    expression: Expression
    expected: Any
    source: str

    def evaluate(self, bindings: Bindings) -> Any:
        return self.expression.evaluate(bindings)


UNKNOWN: Any = object()
"""Expected by the last condition of a trace that stopped there, to learn the outcome from a real run."""


class Assignment(NamedTuple):
    """A change to a Python variable, attribute or container."""

    get: Callable[[Bindings], Any]
    put: Callable[[Bindings, Any], None]
    value: Expression


class Call(NamedTuple):
    """A method of an optimizer, scheduler or scaler that runs for real."""

    owner: Any
    method: str
    arguments: Expression
    optimizer: torch.optim.Optimizer | None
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
    dropped: set[int] = field(default_factory=set)
    """The slots whose gradient from before the call it replaces unread. Taking it back need not restore those."""
    assignments: list[Assignment] = field(default_factory=list)
    effects: list[Expression] = field(default_factory=list)
    """Evaluating one makes a call such as `print`."""
    appended: list[Expression] = field(default_factory=list)
    """The objects that those add to."""
    call: Call | None = None

    def overwritten_by_call(self) -> tuple[Sequence[int], Sequence[int]]:
        """The slots whose weights, and those whose old gradients, the call may change in place."""
        slots = self.call.slots if self.call else ()
        return () if self.call and self.call.method == "unscale_" else slots, [
            each for each in slots if each not in self.grads
        ]


@dataclass
class Segment:
    """A stretch of the graph that runs without the caller's thread, and what that thread does after it."""

    commits_before: int
    conditions: list[Condition] = field(default_factory=list)
    commit: Commit | None = None


class HeldLoss(NamedTuple):
    """A loss that the step returns for its caller to differentiate. The graph has its backward already."""

    keys: frozenset[int]
    """The stored values that are the loss."""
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
    numbers: list[tuple[Expression, torch.dtype]]
    """The Python numbers that the graph takes as inputs."""
    samples: list[Sample]
    result: Expression
    variables: list[Variable]
    handler: str | None = None
    """A line where ops run inside a `try`, whose `except` cannot catch what they raise."""
    number_names: Mapping[int, str] = field(default_factory=dict)
    """For the numbers of the bindings that are not baked into the graph."""
    ragged: frozenset[Any] = frozenset()
    """The symbols that may have another value in each rank's rows, such as the length that it pads to."""
    loss: HeldLoss | None = None
    outside_optimizers: weakref.WeakSet[torch.optim.Optimizer] = field(default_factory=weakref.WeakSet)
    """Those that the step never calls, and that hold some of its parameters."""

    def by_symbol(self, values: Sequence[int]) -> dict[Any, int]:
        return {variable.symbol: value for variable, value in zip(self.variables, values, strict=True)}

    @property
    def conditions(self) -> list[Condition]:
        return [condition for segment in self.segments for condition in segment.conditions]

    @property
    def commits(self) -> list[Commit]:
        return [segment.commit for segment in self.segments if segment.commit]

    @property
    def revocable_commits(self) -> list[Commit]:
        """Those that a later condition may take back, which needs copies of what they overwrite."""
        last = max((number for number, each in enumerate(self.segments) if each.conditions), default=0)
        return [segment.commit for segment in self.segments[:last] if segment.commit]

    @property
    def calls(self) -> list[Call]:
        return [commit.call for commit in self.commits if commit.call]

    @property
    def argument_slots(self) -> list[int]:
        return [index for index, slot in enumerate(self.slots) if slot.kind == "argument"]

    def weight_slots(self, bindings: Bindings) -> list[int]:
        """Those that are trained, and so are delayed in a stream."""
        batch = set(self.argument_slots).difference(*(call.slots for call in self.calls))
        return [slot for slot, tensor in enumerate(bindings.tensors) if tensor.requires_grad and slot not in batch]

    def expressions(self) -> Iterator[Expression]:
        yield self.result
        yield from (expression for expression, _ in self.numbers)
        yield from (condition.expression for condition in self.conditions)
        yield from (call.arguments for call in self.calls)
        for commit in self.commits:
            yield from (*commit.effects, *(each.value for each in commit.assignments))
