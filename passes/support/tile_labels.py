"""Finds the stretches around wide activations, and how each of their ops runs on some of the tokens.

A matmul that widens its rows starts a stretch, as a head or an MLP does. The stretch spreads through the wide values
to all that makes or reads them, backward included, as far as the split rules allow.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from fxplace.core import ir
from fxplace.core.ir import OPAQUE, Split, Tile
from fxplace.core.ops import traits
from fxplace.core.ops.traits import Trait
from fxplace.core.sizes import ROWS, Dim, expression, value_of
from fxplace.passes.support.context import Context
from fxplace.passes.support.split_labels import choices_for
from fxplace.passes.support.split_rules import tensor_arguments

aten = torch.ops.aten
_WIDE = 2
"""A wide value has at least this many times the elements of the model's hidden state."""


class Way(NamedTuple):
    """How a node runs on a tile: the label that it needs of each tensor argument, and that of its result."""

    inputs: list[Any]
    output: Any


class Stretch(NamedTuple):
    ways: dict[fx.Node, Way]
    wide: set[fx.Node]
    tokens: Dim
    """The length that the margins of its labels are counted from."""
    tiles: int


def widening_matmuls(graph: fx.Graph, context: Context) -> tuple[list[fx.Node], float]:
    """Also the fewest elements of a wide value. What the costliest of them reads is taken for the hidden state."""
    if ir.reads_storage(graph):
        return [], math.inf
    matmuls = {
        node: _elements(tensor_arguments(node)[-2])
        for node in graph.nodes
        if traits.has(node.target, Trait.MATMUL) and node.meta["phase"] in ("forward", "input_grad")
    }
    widening = [node for node, read in matmuls.items() if _elements(node) >= _WIDE * read > 0]
    if not widening:
        return [], math.inf
    fewest = _WIDE * matmuls[max(widening, key=lambda node: _elements(node) * _depth(node, context))]
    return [node for node in widening if _elements(node) >= fewest], fewest


def find_stretches(graph: fx.Graph, context: Context) -> list[Stretch]:
    """Those whose matmul gives more than the strategy's `tile_bytes`."""
    if (limit := context.strategy.tile_bytes) is None:
        return []
    matmuls, fewest = widening_matmuls(graph, context)
    stretches = []
    taken: set[fx.Node] = set()
    for matmul in matmuls:
        if matmul in taken or (tiles := -(-ir.local_bytes(matmul, context.share) // limit)) < 2:
            continue
        best = max((_Spreading(*start, fewest, taken, context) for start in _starts(matmul)), key=_Spreading.saving)
        if best.saving():
            taken.update(best.ways)
            stretches.append(Stretch(best.ways, best.wide, best.tokens, min(tiles, context.typical(best.tokens))))
    return stretches


def _elements(node: fx.Node) -> float:
    value = node.meta["val"]
    return ir.nbytes(node) / value.itemsize if isinstance(value, torch.Tensor) else 0.0


def _depth(matmul: fx.Node, context: Context) -> int:
    return int(value_of(tensor_arguments(matmul)[-2].meta["val"].shape[-1], context.sizes))


def _starts(matmul: fx.Node) -> Iterator[tuple[fx.Node, int]]:
    """The matmul's rows, or one of the dimensions that were flattened into them."""
    yield matmul, matmul.meta["val"].dim() - 2
    for view in [user for user in matmul.users if user.target is aten.view.default][:1]:
        yield from ((view, dim) for dim in reversed(range(view.meta["val"].dim() - 1)))


class _Spreading:
    """Sizes are those of a micro-batch, so the rows may be a factor of the tokens, or lie beside them."""

    def __init__(self, start: fx.Node, dim: int, fewest: float, taken: set[fx.Node], context: Context) -> None:
        self.ways: dict[fx.Node, Way] = {}
        self.wide: set[fx.Node] = set()
        self._context = context
        self.tokens = self._shape(start)[dim]
        pending: list[tuple[fx.Node, Tile, int | None]] = [(start, Tile(dim), None)]
        while pending:
            node, tile, position = pending.pop()
            if node.target is operator.getitem and position is None:
                node = ir.operand(node)
            is_alike = ir.runs_per_microbatch(node) == ir.runs_per_microbatch(start)
            if node in self.ways or node in taken or not is_alike or not (way := self._way(node, tile, position)):
                continue
            self.ways[node] = way
            picks = [user for user in node.users if user.target is operator.getitem]
            self.ways |= {pick: Way([way.output], way.output[pick.args[1]]) for pick in picks}
            results = [(each, self.ways[each].output) for each in picks or [node]]
            for value, label in (*zip(tensor_arguments(node), way.inputs, strict=True), *results):
                if isinstance(label, Tile) and value not in self.wide and _elements(value) >= fewest:
                    self.wide.add(value)
                    readers = (user for user in value.users if user.op != "output")
                    pending += [(user, label, tensor_arguments(user).index(value)) for user in readers]
                    pending.append((value, label, None))

    def saving(self) -> float:
        """The bytes that need never exist whole."""
        inner = (value for value in self.wide if value in self.ways and not ir.is_inlined(value))
        nbytes = sum(ir.nbytes(value) for value in inner if all(each in self.ways for each in ir.readers_of(value)))
        return nbytes * (1 - 1 / max(self._context.typical(self.tokens), 1))

    def _shape(self, node: fx.Node) -> list[Dim]:
        return ir.local_shape(node, ROWS, self._context.batch_size)

    def _way(self, node: fx.Node, tile: Tile, position: int | None) -> Way | None:
        """With `tile` on the argument at `position`, or with None on the result."""
        if node.op != "call_function" or ir.is_random(node):  # A mask must not depend on the count of tiles.
            return None
        if ir.slices_along(node, tile.dim):
            return self._shifted(node, tile, position)
        length = self.tokens + tile.before + tile.after
        for choice in choices_for(node, Split(tile.dim, tile.outer), position, length, self._shape):
            picked = (choice.outputs[user.args[1]] for user in node.users if user.target is operator.getitem)  # type: ignore[index]
            if not choice.renumbers_rows and OPAQUE not in (*choice.inputs, *picked):
                inputs, outputs = (
                    [
                        tile._replace(dim=each.dim, outer=each.outer) if isinstance(each, Split) else each
                        for each in side
                    ]
                    for side in (choice.inputs, choice.outputs)
                )
                return Way(inputs, tuple(outputs) if isinstance(node.meta["val"], tuple | list) else outputs[0])
        return None

    def _shifted(self, node: fx.Node, tile: Tile, position: int | None) -> Way | None:
        """`logits[:, :-1]` takes tokens from the first or last tile alone, and its backward gives them back."""
        arguments, is_forward = ir.arguments(node), node.target is aten.slice.Tensor
        read, made = (self._shape(each)[tile.dim] for each in (ir.operand(node), node))
        given = made if position is None else read
        start, dropped = expression(arguments["start"] or 0), expression(read - made if is_forward else made - read)
        is_plain = type(start) is type(dropped) is int and 0 <= start <= dropped and arguments["step"] == 1
        if not is_plain or "row_arguments" in node.meta or given != self.tokens + tile.before + tile.after:
            return None
        sign = 1 if is_forward == (position is None) else -1
        other = tile._replace(before=tile.before + sign * start, after=tile.after + sign * (dropped - start))
        return Way([other], tile) if position is None else Way([tile], other)
