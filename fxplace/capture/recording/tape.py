"""The torch calls of a step since its last flush. Tensors are known by their number, a `Ref`."""

import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxplace.capture.calls.forms import Mark, Number
from fxplace.capture.calls.outcomes import Outcome, TensorMeta
from fxplace.capture.recording.sites import Site, Variable
from fxplace.core.script import Invocation

Ref = int


class Path:
    """A run of ops with one wiring, whatever their sizes and numbers. A step's paths form a tree."""

    __slots__ = ("digest", "following", "parent", "reach", "results", "site", "variable")

    def __init__(self, parent: "Path | None", site: Site, text: str) -> None:
        """`text` describes the last op, in words that are the same in every process."""
        self.parent, self.site = parent, site
        self.digest: int = zlib.crc32(text.encode(), parent.digest if parent else 0)
        self.following: dict[object, Path] = {}
        self.variable: Variable | None = None
        """If the last op is an input."""
        self.reach: Any = None
        """If it is a backward, what that reaches."""
        self.results: list[Ref] | None = None
        """What was alive, and no garbage, when a tape last ended here."""

    def ancestry(self) -> Iterator["Path"]:
        path: Path | None = self
        while path is not None:
            yield path
            path = path.parent


class Op(NamedTuple):
    outcome: Outcome
    operands: Sequence[Ref]
    first: Ref
    """Its first result."""
    numbers_end: int
    path: Path
    draw: int | None
    """Its position among the call's random ops. One that repeats another has the same."""

    @property
    def results(self) -> range:
        return range(self.first, self.first + len(self.outcome.results))

    @property
    def mark(self) -> Mark | None:
        function = self.outcome.form.function
        return function if type(function) is Mark else None

    @property
    def written(self) -> list[Ref]:
        return [self.operands[index] for index in self.outcome.writes]


class Backward(NamedTuple):
    """The operands of its op are the roots, the gradients that are given for them, and the inputs."""

    has_grads: tuple[bool, ...]
    inputs: int
    is_functional: bool
    retains: bool
    creates: bool
    is_held: bool


class Callback(NamedTuple):
    position: int
    """Of the hook, the input or the custom function that it belongs to."""
    is_after: bool = False
    """Whether it follows the accumulation of a gradient."""
    is_given: tuple[bool, ...] = ()
    """For each result of a custom function, whether it gets a gradient for that."""


class Attachment(NamedTuple):
    """The operands of its op are the inputs that need a gradient, the results, and the saved tensors."""

    inputs: int
    is_dirty: tuple[bool, ...]
    is_constant: tuple[bool, ...]


class Update(NamedTuple):
    """The operands of its op are the optimizer's parameters."""

    method: str
    optimizer: torch.optim.Optimizer | None
    scaler: torch.amp.GradScaler | None


class Question(NamedTuple):
    """A value that Python has asked for, as it is after so many ops."""

    position: int
    ref: Ref


class Input(NamedTuple):
    tensor: Tensor
    layout: TensorMeta
    """As it was when the step first used it."""
    position: int
    argument: tuple[str, str] | None
    """The argument that it came in, and the way to it."""
    sized_by: int | None = None
    """If values have decided its first size, as for `nonzero`: a number that the results of one such call share."""


@dataclass(eq=False)
class Tape:
    path: Path
    device: torch.device
    ops: list[Op] = field(default_factory=list)
    numbers: list[Number] = field(default_factory=list)
    layouts: list[TensorMeta] = field(default_factory=list)
    producers: list[int] = field(default_factory=list)
    storages: list[Ref] = field(default_factory=list)
    """For each tensor, the first with the same memory."""
    bases: list[Ref] = field(default_factory=list)
    """For each tensor, the one that autograd takes it for a view of, else itself."""
    writes: dict[Ref, list[int]] = field(default_factory=dict)
    """For each storage, the positions of the ops that write to it."""
    inputs: dict[Ref, Input] = field(default_factory=dict)
    refs: dict[int, Ref] = field(default_factory=dict)
    """For real tensors, by `id`."""
    made: set[Ref] = field(default_factory=set)
    """The inputs that this call has made from Python's values."""
    placeholders: list[weakref.ref[Any]] = field(default_factory=list)
    measured: dict[Ref, int] = field(default_factory=dict)
    """The tensors whose sizes Python has read, each with the count of numbers on the tape by then."""
    counts: dict[Number, int] = field(default_factory=dict)
    """The same for the ints above 1 that Python has had from tensors."""
    dropped: dict[int, Tensor] = field(default_factory=dict)
    """By `id`, the tensors whose gradient is set to None before any op has used it."""
    questions: list[Question] = field(default_factory=list)
    """Those that depend on weights, and so are best answered by a plan."""
    updates: list[Invocation] = field(default_factory=list)
    policies: dict[int, Any] = field(default_factory=dict)
    """By position, what makes the contexts of each selective checkpoint."""
    draws: Any = None
    loss: Ref | None = None
    """If it is returned for the caller to differentiate."""
    effects: list[Callable[[], object]] = field(default_factory=list)
    """Across ranks, those that wait for the commit, after which they can read any state."""
    sparse_terms: list[Any] = field(default_factory=list)
    """What its commit adds to the gradients of tables with `sparse=True`."""
    has_effects_anywhere: bool = False
    is_whole_call: bool = False
    has_asked: bool = False
    creates_graph: bool = False
    """Whether one of its backwards does."""
    flushed_at: str = ""
    accumulated: set[Ref] = field(default_factory=set)
    """The leaves to whose gradient a backward adds."""
    spent: set[Ref] = field(default_factory=set)
    """The tensors whose history a backward has freed."""
    delivered: dict[Ref, Tensor] = field(default_factory=dict)
    """After a flush, the values of the tensors that a later backward may still pass through."""
    resolve: Callable[[Any], None] | None = None
    """Once the tape has ended: makes one of its placeholders real, or raises."""

    def numbers_of(self, position: int) -> range:
        return range(self.ops[position - 1].numbers_end if position else 0, self.ops[position].numbers_end)

    def alive(self) -> list[Any]:
        found = [each for reference in self.placeholders if getattr(each := reference(), "_tape", None) is self]
        self.placeholders[:] = map(weakref.ref, found)
        return found

    def line_of(self, ref: Ref) -> str:
        return self.ops[self.producers[ref]].path.site.line

    def variable_of(self, ref: Ref) -> Variable:
        """For an input."""
        variable = self.ops[self.inputs[ref].position].path.variable
        assert variable is not None
        return variable

    def is_weight(self, ref: Ref) -> bool:
        found = self.input_behind(ref)
        return found is not None and (found.layout.requires_grad or isinstance(found.tensor, torch.nn.Parameter))

    def input_behind(self, ref: Ref) -> Input | None:
        return self.inputs.get(self.storages[ref])

    def views_to(self, ref: Ref) -> list[int]:
        """The positions of the ops that lead from its storage's first tensor to `ref`."""
        chain = []
        while ref != self.storages[ref]:
            chain.append(self.producers[ref])
            op = self.ops[chain[-1]]
            ref = op.operands[op.outcome.results[ref - op.first].shares or 0]
        return chain[::-1]

    def cone(self, refs: Iterable[Ref], is_known: Callable[[Ref, int], bool] = lambda *_: False) -> list[int]:
        """The positions of the ops that these values need. It follows memory, so writes through views count."""
        needed: set[int] = set()
        pending = [(ref, len(self.ops)) for ref in refs]
        while pending:
            ref, reader = pending.pop()
            if not is_known(ref, reader):
                writers = (each for each in self.writes.get(self.storages[ref], ()) if each < reader)
                for position in {self.producers[ref], *writers} - needed:
                    needed.add(position)
                    pending += ((operand, position) for operand in self.ops[position].operands)
        return sorted(needed)

    def until(self, position: int) -> "Tape":
        """The tape as it was when it had so many ops."""
        last, ops = self.ops[position - 1], self.ops[:position]
        part = replace(self, path=last.path, ops=ops, numbers=self.numbers[: last.numbers_end])
        part.inputs = {ref: each for ref, each in self.inputs.items() if each.position < position}
        part.questions = [each for each in self.questions if each.position <= position]
        return part


def prune(root: Path, kept: Iterable[Path]) -> None:
    wanted = {root, *(each for path in kept for each in path.ancestry())}
    for path in wanted:
        path.following = {key: each for key, each in path.following.items() if each in wanted}
