"""Cuts the raw trace at its commit points.

An optimizer changes state behind the graph's back, so each piece reads the state afresh. A view of state that
outlives a commit is made again from the fresh tensor; any other value is carried over.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fxplace.capture.tracing.trace_log import Piece, TraceLog
from fxplace.core import ir, torch_compat
from fxplace.core.script import Read
from fxplace.core.sizes import varies
from fxplace.errors import CaptureError

aten = torch.ops.aten


@dataclass
class Subtrace:
    """One piece as a function of raw nodes."""

    inputs: dict[fx.Node, Read | None] = field(default_factory=dict)
    """None for a value that the piece before carries over."""
    nodes: list[fx.Node] = field(default_factory=list)
    stored: list[fx.Node] = field(default_factory=list)
    carried: list[fx.Node] = field(default_factory=list)


def split_at_commits(graph: fx.Graph, log: TraceLog) -> list[Subtrace]:
    pieces = log.pieces[:-1]
    bodies = _bodies(graph, pieces)
    _check_data_assignments(graph, log)
    same = _name_tensors_once(graph)
    subtraces: list[Subtrace] = []
    needed: list[fx.Node] = []
    for position in reversed(range(len(pieces))):
        grads = {same.get(node, node): slot for node, slot in pieces[position - 1].grads.items()} if position else {}
        stored = [same.get(store.node, store.node) for store in pieces[position].stores]
        subtrace = _subtrace(bodies[position], stored, needed, log.fakes.reads, grads, position)
        needed = [node for node, read in subtrace.inputs.items() if read is None]
        subtraces.append(subtrace)
    return subtraces[::-1]


def _bodies(graph: fx.Graph, pieces: list[Piece]) -> list[list[fx.Node]]:
    nodes = list(graph.nodes)
    position = {node: index + 1 for index, node in enumerate(nodes)}
    ends = [position[piece.last_node] if piece.last_node else 0 for piece in pieces]
    return [nodes[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _subtrace(
    body: list[fx.Node],
    stored: list[fx.Node],
    carried: list[fx.Node],
    reads: dict[fx.Node, Read],
    grads: dict[fx.Node, int],
    position: int,
) -> Subtrace:
    subtrace = Subtrace(stored=stored, carried=carried)
    own = {node for node in body if node.op != "placeholder"}
    found = set(body)
    available: set[fx.Node] = set()

    def provide(node: fx.Node) -> None:
        if node in own or node in available:
            return
        available.add(node)
        read = reads.get(node)
        if node in grads:
            subtrace.inputs[node] = Read("grad", grads[node], position)
        elif read and read.kind == "number":
            subtrace.inputs[node] = read
        elif read and (read.kind == "tensor" or node in found):
            subtrace.inputs[node] = read._replace(commit=position)
        elif node.op == "get_attr" or ir.shares_storage(node):
            for source in node.all_input_nodes:
                provide(source)
            subtrace.nodes.append(node)
        else:
            subtrace.inputs[node] = None

    for node in body:
        if node in own:
            for source in node.all_input_nodes:
                provide(source)
            subtrace.nodes.append(node)
    for node in (*stored, *carried):
        provide(node)
    return subtrace


def _name_tensors_once(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Make the readers of an in-place op's result read the tensor that it wrote. Returns what was renamed."""
    same: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        op: Any = node.target
        if not isinstance(op, torch_compat.OpOverload):
            continue
        if torch.Tag.inplace_view in op.tags and hasattr(aten, name := ir.op_name(node)[:-1]) and name != "resize":
            node.target = getattr(getattr(aten, name), "int" if name == "transpose" else torch_compat.overload_name(op))
            continue
        schema = torch_compat.schema_of(op)
        result = schema.returns[0].alias_info if len(schema.returns) == 1 else None
        if result is not None and result.is_write:
            same[node] = _written_by(node)[0]
            node.replace_all_uses_with(same[node])
    return same


def _written_by(node: fx.Node) -> list[fx.Node]:
    """With `out=`, that is not its first argument."""
    names = torch_compat.written_arguments(node.target) if ir.is_mutating(node) else ()
    written = [ir.arguments(node)[name] for name in names]
    return [each for each in torch_compat.tree_leaves(written) if isinstance(each, fx.Node)]


def _check_data_assignments(graph: fx.Graph, log: TraceLog) -> None:
    """`tensor.data = value` was traced as a copy. That holds if the value and all older views are done with."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    for copy, line in log.data_assignments:
        target, value = ir.operand(ir.operand(copy)), copy.args[1]
        assert isinstance(value, fx.Node)
        while ir.shares_storage(value):
            value = ir.operand(value)
        aliases = [value, *filter(ir.shares_storage, target.users)]
        for alias in aliases:
            aliases += filter(ir.shares_storage, alias.users)
        older = (alias for alias in aliases if order[alias] < order[copy])
        if value.op == "placeholder" or any(order[user] > order[copy] for alias in older for user in alias.users):
            raise CaptureError(f"{line}: `.data = ...` makes two tensors share memory. Use `.data.copy_(...)`.")


def assume_copies_stay_copies(graph: fx.Graph) -> None:
    """`contiguous` and `reshape` copy nothing where a size is 1. A later write would then reach both tensors."""

    def root(node: fx.Node) -> fx.Node:
        while sources := [ir.operand(node)] if ir.shares_storage(node) and node.all_input_nodes else _written_by(node):
            node = sources[0]
        return node

    copies: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.target is aten.clone.default and node.kwargs.get("memory_format") is not None:
            copies[node].append(node)
            copies[root(ir.operand(node))].append(node)
        elif ir.is_mutating(node):
            written = (copy for each in _written_by(node) for copy in copies.get(root(each), ()))
            for size in (size for copy in written for size in copy.meta["val"].shape if varies(size)):
                bool(size == 1)
