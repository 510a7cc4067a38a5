"""The record of a trace: the values it stores, the numbers it takes, and its commit points."""

from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, fx

from fxplace.capture.tracing.fake_inputs import FakeInputs
from fxplace.core import ir, torch_compat
from fxplace.core.script import Answer, Commit, HeldCall, NumberInput, Read
from fxplace.errors import CaptureError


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
    answers: list[Answer] = field(default_factory=list)
    last_node: fx.Node | None = None
    grads: dict[fx.Node, int] = field(default_factory=dict)
    """The nodes that are some slot's `.grad` at its commit."""
    source: str = ""


class TraceLog:
    def __init__(self, fakes: FakeInputs, line: str) -> None:
        self.tracer = fakes.tracer
        self.fakes = fakes
        self.line = line
        """The user's, for the op that is being traced."""
        self.pieces = [Piece()]
        self.numbers: list[NumberInput] = []
        self.arguments: set[int] = set()
        """The slots that are tensor arguments, not state."""
        self.answer_count = 0
        self.data_assignments: list[tuple[fx.Node, str]] = []
        self._key_count = 0

    @property
    def commit_count(self) -> int:
        return len(self.pieces) - 1

    def refuse(self, what: str, way_out: str) -> NoReturn:
        raise CaptureError(f"{self.line}: {what}. {way_out}")

    def node_of(self, tensor: Tensor) -> fx.Node:
        node = torch_compat.traced_node(self.tracer, tensor)
        if node is None:
            self.refuse_hidden(tensor)
        return node

    def refuse_hidden(self, tensor: Tensor) -> NoReturn:
        self.refuse(
            f"a custom op or a saved-tensor hook uses a tensor of shape {tuple(tensor.shape)} that it was not given",
            "Pass it as an argument.",
        )

    def store(self, tensor: Tensor, slot: int | None = None) -> int:
        """Have the graph deliver the value that `tensor` has at the next commit. Returns its key."""
        self.pieces[-1].stores.append(Store(key := self.new_key(), self.node_of(tensor), slot, self.line))
        return key

    def new_key(self) -> int:
        self._key_count += 1
        return self._key_count - 1

    def answer(self, tensor: Tensor) -> int:
        """Have the graph deliver the value that `tensor` has now, and let the caller stop there."""
        self.pieces[-1].answers.append(Answer(key := self.store(tensor.detach().clone()), self.line))
        self.answer_count += 1
        return key

    def number_input(self, index: int | None, dtype: torch.dtype) -> Tensor:
        self.numbers.append(NumberInput(index, dtype, self.line))
        return self.fakes.add_number(Read("number", len(self.numbers) - 1, 0), dtype)

    def commit(self, call: HeldCall | None) -> None:
        """Ends the piece, with the gradients that have changed in it."""
        piece = self.pieces[-1]
        for slot, fake_input in enumerate(self.fakes.all):
            grad = fake_input.fake.grad if fake_input.fake.is_leaf else None
            if grad is not fake_input.grad:
                piece.commit.grads[slot] = None if grad is None else self.store(grad, slot)
                fake_input.grad = grad
            if grad is not None:
                piece.grads[self.node_of(grad)] = slot
        piece.commit.call, piece.last_node, piece.source = call, ir.last_node(self.tracer.graph), self.line
        self.pieces.append(Piece())
