"""The record of a trace: the values it stores, the conditions it meets, and its commit points."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx

from fxplace.capture.guards import Guards
from fxplace.capture.python.authorship import current_line
from fxplace.capture.python.patches import Patches
from fxplace.capture.stand_ins import scalars
from fxplace.capture.stand_ins.scalars import SymbolicScalar
from fxplace.capture.stand_ins.texts import Texts
from fxplace.capture.tensors.branch_eval import BranchEvaluator
from fxplace.capture.tensors.fake_inputs import FakeInputs
from fxplace.config import limits
from fxplace.core import ir, torch_compat
from fxplace.core.script import (
    UNKNOWN,
    Apply,
    Bindings,
    Bound,
    Commit,
    Condition,
    Expression,
    OfSizes,
    Read,
    Sample,
    stored_keys,
)
from fxplace.core.sizes import expression as expression_of
from fxplace.errors import CaptureError

_MANY_OUTCOMES = 32


class TraceStopped(BaseException):
    """Ends the trace at a branch whose outcome only a real run can tell."""


class Store(NamedTuple):
    key: int
    node: fx.Node
    slot: int | None
    source: str


class Keeping(NamedTuple):
    """A call such as `append`, which keeps its arguments. They are expressed at the commit, as they then are."""

    owner: Expression
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class Piece:
    """The trace from one commit point to the next."""

    commit: Commit = field(default_factory=Commit)
    stores: list[Store] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    last_node: fx.Node | None = None
    grads: dict[fx.Node, int] = field(default_factory=dict)
    """The nodes that are some slot's `.grad` at its commit."""
    source: str = ""
    effects: list[Expression | Keeping] = field(default_factory=list)


class _StoredValues(dict[int, Tensor]):
    def __init__(self, compute: Callable[[int], Tensor]) -> None:
        self._compute = compute

    def __missing__(self, key: int) -> Tensor:
        return self._compute(key)


class Recorder:
    def __init__(
        self, fakes: FakeInputs, patches: Patches, bindings: Bindings, guards: Guards, known: Sequence[Any], guess: bool
    ):
        """`known` lists the outcomes of the first conditions. The evaluator guesses the others, if `guess` allows."""
        self.tracer = fakes.tracer
        self._patches = patches
        self.fakes = fakes
        self.definition = "the step"
        """The line to blame for what shows only when the step has returned."""
        self.pieces = [Piece()]
        self.numbers: list[tuple[Expression, torch.dtype]] = []
        self.number_names: dict[int, str] = {}
        self.samples: list[Sample] = []
        self.arguments: set[int] = set()
        """The slots that are tensor arguments, not state."""
        self.condition_count = 0
        self.draws = 0
        """How many random ops the step has run."""
        self.is_making_host_tensor = False
        """Whether the running torch call is a factory that eager runs on the host, and the trace on an accelerator."""
        self.has_doubtful_guess = False
        self.refusal: CaptureError | None = None
        self.texts = Texts(self.refuse)
        self.arrays: dict[str, Any] = {}
        """By name, the user's NumPy arrays that the step has met."""
        self.thread = threading.get_ident()
        self.handler: str | None = None
        """A line where an op ran inside the user's `try`."""
        self.data_assignments: list[tuple[fx.Node, str]] = []
        self._guards = guards
        self._known = known
        self._may_guess = guess
        self._guessed_after_commit: set[str] = set()
        self._stored: list[fx.Node] = []
        evaluator = BranchEvaluator(fakes.tracer, fakes.device, self._real_input)
        self._bindings = Bindings(
            bindings.tensors, bindings.numbers, bindings.containers, fakes.sizes.values, sampled=dict(bindings.sampled)
        )
        self._bindings.stored = _StoredValues(lambda key: evaluator.value(self._stored[key]))

    @property
    def commit_count(self) -> int:
        return len(self.pieces) - 1

    def refuse(self, what: str, way_out: str, line: str | None = None) -> NoReturn:
        error = CaptureError(f"{line or current_line() or self.definition}: {what}. {way_out}")
        self.refusal = self.refusal or error  # The step's own `except` must not be able to swallow it.
        raise error

    def node_of(self, tensor: Tensor) -> fx.Node:
        node = torch_compat.traced_node(self.tracer, tensor)
        if node is None:
            self.refuse_hidden(tensor)
        return node

    def refuse_hidden(self, tensor: Tensor) -> NoReturn:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
            self.refuse(
                f"the step uses a {type(tensor).__name__} with layout {tensor.layout}",
                "Only plain dense tensors can be placed. Convert it first; run a lazy module once before compiling.",
            )
        self.refuse(
            f"the step uses a tensor of shape {tuple(tensor.shape)} that it got from somewhere fxplace cannot watch",
            "Pass it as an argument, or keep it in a variable, attribute, list or dict.",
        )

    def store(self, tensor: Tensor, slot: int | None = None) -> int:
        """Have the graph deliver the value that `tensor` has at the next commit. Returns its key."""
        key = self.reserve_key(self.node_of(tensor))
        self.pieces[-1].stores.append(Store(key, self._stored[key], slot, current_line()))
        return key

    def reserve_key(self, node: fx.Node) -> int:
        self._stored.append(node)
        return len(self._stored) - 1

    def item(self, tensor: Tensor) -> SymbolicScalar:
        if tensor.numel() != 1 or tensor.is_complex():
            self.refuse(
                f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} is used as a number", "Reduce it first."
            )
        snapshot = tensor.detach().clone()
        return scalars.from_tensor(self, self.store(snapshot), snapshot)

    def size(self, size: Any) -> SymbolicScalar:
        """A varying size, as a Python number."""
        symbols = tuple(variable.symbol for variable in self.fakes.sizes.variables)
        return SymbolicScalar(self, OfSizes(expression_of(size), symbols), size.node.pytype)

    def sample(self, name: str, read: Callable[[], Any]) -> SymbolicScalar:
        """A number that an optimizer, scheduler or scaler holds at this point of the call."""
        sample = Sample(name, self.commit_count, read)
        self.samples.append(sample)
        with torch_compat.outside_trace():
            value = self._bindings.sampled.setdefault((name, sample.commit), read())
        return SymbolicScalar(self, sample, float if isinstance(value, float) else type(value))

    def present_value(self, expression: Expression) -> Any:
        with torch_compat.outside_trace(), self._patches.paused():
            return expression.evaluate(self._bindings)

    def number_input(self, expression: Expression, dtype: torch.dtype) -> Tensor:
        self.numbers.append((expression, dtype))
        return self.fakes.add_number(Read("number", len(self.numbers) - 1, last_commit(expression)), dtype)

    def decide(self, number: SymbolicScalar) -> Any:
        """The number's value on this call, which becomes a condition for the plan."""
        expression, source = number.expression, current_line()
        if number.from_tensors is None and last_commit(expression) == 0:
            value = self.present_value(expression)
            self._guards.conditions.append(Condition(expression, value, source))
            return value
        if number.kind is float and number.from_tensors is not None:
            self.refuse(
                "a tensor's value is needed as a Python float, which would differ on every call",
                "Keep it a tensor, or return it and use it outside the step.",
            )
        if number.kind is int and self._is_drawn_from_many(expression):
            self.refuse(
                "a random integer is needed in Python, and each value would take a plan of its own",
                "Index a tensor with it, or draw it outside the step and pass in what it selects.",
            )
        if self.condition_count >= limits.MAX_BRANCHES:
            self.refuse(f"the step branched on a tensor over {limits.MAX_BRANCHES} times", "Does this loop ever end?")
        position = self.condition_count
        value = self._known[position] if position < len(self._known) else self._guess(expression, source)
        self.pieces[-1].conditions.append(Condition(expression, value, source))
        self.condition_count += 1
        if value is UNKNOWN:
            raise TraceStopped
        return value

    def _is_drawn_from_many(self, expression: Expression) -> bool:
        """Whether it follows from `randint` over a wide range, and from no input."""
        ancestors = {self._stored[key]: None for key in stored_keys(expression) if self.draws}
        for node in (pending := list(ancestors)):
            if node.op == "placeholder":
                return False
            pending += [each for each in node.all_input_nodes if each not in ancestors]
            ancestors |= dict.fromkeys(node.all_input_nodes)
        highs = [ir.arguments(node)["high"] for node in ancestors if ir.op_name(node) == "randint"]
        return any(not isinstance(high, int) or high > _MANY_OUTCOMES for high in highs)

    def _guess(self, expression: Expression, source: str) -> Any:
        # The evaluator never sees an optimizer's update, so a loop that waits for training would not end.
        if not self._may_guess or source in self._guessed_after_commit:
            return UNKNOWN
        if self.commit_count:
            self._guessed_after_commit.add(source)
        self.has_doubtful_guess |= self.draws > 0 or self.commit_count > 0
        return self.present_value(expression)

    def _real_input(self, node: fx.Node) -> Tensor:
        read = self.fakes.reads[node]
        if read.kind == "number":
            expression, dtype = self.numbers[read.index]
            return torch.tensor(expression.evaluate(self._bindings), dtype=dtype)
        fake_input = self.fakes.all[read.index]
        if fake_input.real.is_meta:
            self.refuse(
                f"a branch depends on {fake_input.name}, which is on `meta`", "Load real weights before planning."
            )
        return fake_input.real if read.kind == "tensor" else fake_input.real.grad  # type: ignore[return-value]

    def assume_of_slot(self, slot: int, ask: Callable[[Tensor], int]) -> int:
        """Something about the user's own tensor, such as its `id`, which becomes a guard."""
        with torch_compat.outside_trace():
            answer = ask(self.fakes.all[slot].real)
        self._guards.conditions.append(Condition(Apply(ask, (Bound("tensors", slot),)), answer, current_line()))
        return answer

    def guessed_text(self, marked: str) -> str:
        return str(self.present_value(self.texts.resolve(marked)))

    def close_piece(self) -> None:
        piece = self.pieces[-1]
        piece.last_node = ir.last_node(self.tracer.graph)
        piece.source = current_line()
        for slot, fake_input in enumerate(self.fakes.all):
            if fake_input.grad is not None:
                piece.grads[self.node_of(fake_input.grad)] = slot
        self.pieces.append(Piece())


def last_commit(expression: Expression) -> int:
    """How many commits must have been made before the expression's samples can be read."""
    return max((leaf.commit for leaf in expression.leaves() if isinstance(leaf, Sample)), default=0)
