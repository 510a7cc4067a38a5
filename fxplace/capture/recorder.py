"""The record of a trace: the values it stores, the conditions it meets, and its commit points."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx

from fxplace.capture.guards import Guards
from fxplace.capture.python import scalars
from fxplace.capture.python.authorship import current_line
from fxplace.capture.python.scalars import SymbolicScalar
from fxplace.capture.tensors.branch_eval import BranchEvaluator
from fxplace.capture.tensors.fake_inputs import FakeInputs
from fxplace.config import limits
from fxplace.core import ir, torch_compat
from fxplace.core.script import UNKNOWN, Apply, Bindings, Commit, Condition, Constant, Expression, OfSizes, Read, Sample
from fxplace.core.sizes import expression as expression_of
from fxplace.errors import CaptureError

_TEXT_MARK = re.compile("\ue000(\\d+)\ue001")


class TraceStopped(BaseException):
    """Ends the trace at a branch whose outcome only a real run can tell."""


class Store(NamedTuple):
    key: int
    node: fx.Node
    slot: int | None
    source: str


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


class _StoredValues(dict[int, Tensor]):
    def __init__(self, compute: Callable[[int], Tensor]) -> None:
        self._compute = compute

    def __missing__(self, key: int) -> Tensor:
        return self._compute(key)


class Recorder:
    def __init__(
        self, tracer: Any, fakes: FakeInputs, bindings: Bindings, guards: Guards, known: Sequence[Any], guess: bool
    ):
        """`known` lists the outcomes of the first conditions. The evaluator guesses the others, if `guess` allows."""
        self.tracer = tracer
        self.fakes = fakes
        self.definition = "the step"
        """The line to blame for what shows only when the step has returned."""
        self.pieces = [Piece()]
        self.numbers: list[tuple[Expression, torch.dtype]] = []
        self.samples: list[Sample] = []
        self.arguments: set[int] = set()
        """The slots that are tensor arguments, not state."""
        self.condition_count = 0
        self.has_drawn = False
        self.has_doubtful_guess = False
        self.refusal: CaptureError | None = None
        self.unshown_texts: dict[int, str] = {}
        self.data_assignments: list[tuple[fx.Node, str]] = []
        self._guards = guards
        self._known = known
        self._may_guess = guess
        self._guessed_after_commit: set[str] = set()
        self._stored: list[fx.Node] = []
        self._texts: list[Expression] = []
        evaluator = BranchEvaluator(tracer, fakes.device, self._real_input)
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

    def number_input(self, expression: Expression, dtype: torch.dtype) -> Tensor:
        self.numbers.append((expression, dtype))
        return self.fakes.add_number(Read("number", len(self.numbers) - 1, last_commit(expression)), dtype)

    def decide(self, number: SymbolicScalar) -> Any:
        """The number's value on this call, which becomes a condition for the plan."""
        expression, source = number.expression, current_line()
        if number.from_tensors is None and last_commit(expression) == 0:
            value = expression.evaluate(self._bindings)
            self._guards.conditions.append(Condition(expression, value, source))
            self._guards.samples += [leaf for leaf in expression.leaves() if isinstance(leaf, Sample)]
            return value
        if number.kind is float and number.from_tensors is not None:
            self.refuse(
                "a tensor's value is needed as a Python float, which would differ on every call",
                "Keep it a tensor, or return it and use it outside the step.",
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

    def _guess(self, expression: Expression, source: str) -> Any:
        # The evaluator never sees an optimizer's update, so a loop that waits for training would not end.
        if not self._may_guess or source in self._guessed_after_commit:
            return UNKNOWN
        if self.commit_count:
            self._guessed_after_commit.add(source)
        self.has_doubtful_guess |= self.has_drawn or self.commit_count > 0
        with torch_compat.outside_trace():
            return expression.evaluate(self._bindings)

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

    def deferred_text(self, expression: Expression) -> str:
        """A mark that stands for formatted text until `text` finds it in something printed, stored or returned."""
        self._texts.append(expression)
        self.unshown_texts[len(self._texts) - 1] = current_line()
        return f"\ue000{len(self._texts) - 1}\ue001"

    def text(self, marked: str) -> Expression:
        parts: list[Any] = _TEXT_MARK.split(marked)
        if len(parts) == 1:
            return Constant(marked)
        for position in parts[1::2]:
            self.unshown_texts.pop(int(position), None)
        pieces = [self._texts[int(part)] if odd % 2 else Constant(part) for odd, part in enumerate(parts)]
        return Apply(lambda *texts: "".join(texts), tuple(pieces))

    def guessed_text(self, marked: str) -> str:
        with torch_compat.outside_trace():
            return str(self.text(marked).evaluate(self._bindings))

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
