"""Divides the joint graph into segments, between which the caller's thread takes answers and commits.

A node runs in the first segment that has its inputs. So a plan can run ahead of the step's Python, which has only got
as far as asking for the loss, and nothing has to be taken back if that goes another way.
"""

from collections.abc import Sequence

import torch
from torch import fx

from fxplace.capture.tracing.trace_log import Piece
from fxplace.core import ir
from fxplace.core.ops import traits
from fxplace.core.ops.traits import Trait
from fxplace.core.script import Answer, Segment
from fxplace.core.torch_compat import OpOverload

Position = tuple[int, int]
"""The number of commits made, and of answers given since the last one."""


def assign_segments(graph: fx.Graph, pieces: Sequence[Piece]) -> list[Segment]:
    answers = [answer for piece in pieces for answer in piece.answers]
    stores = {node.args[1]: node for node in graph.find_nodes(op="call_function", target=ir.store)}
    positions: dict[fx.Node, Position] = {}
    checked_at: list[Position] = []

    def check_position(index: int) -> Position:
        while len(checked_at) <= index:
            value = ir.operand(stores[answers[len(checked_at)].key])
            checked_at.append(max([positions[value], *checked_at[-1:]]))
        return checked_at[index]

    last_draw = (0, 0)
    for node in ir.values(graph):
        position = max((positions[source] for source in node.all_input_nodes), default=(0, 0))
        if node.op == "placeholder":
            position = (node.meta["read"].commit, 0)
        elif "tag" in node.meta and node.meta["tag"].answers_before and _may_fail(node):
            # The branch before it may be what keeps its indices in range.
            commit, check = check_position(node.meta["tag"].answers_before - 1)
            position = max(position, (commit, check + 1))
        if ir.is_random(node):
            position = last_draw = max(position, last_draw)
        positions[node] = position
    if answers:
        check_position(len(answers) - 1)
    return _number(positions, pieces, list(zip(answers, checked_at, strict=True)))


def _number(
    positions: dict[fx.Node, Position], pieces: Sequence[Piece], checks: list[tuple[Answer, Position]]
) -> list[Segment]:
    used = {*positions.values(), *(position for _, position in checks), *((commit, 0) for commit in range(len(pieces)))}
    segments = {position: Segment(position[0]) for position in sorted(used)}
    last_of_commit = {position[0]: position for position in segments}
    for answer, position in checks:
        segments[position].answers.append(answer)
    for commit, piece in enumerate(pieces):
        segments[last_of_commit[commit]].commit = piece.commit
    index = {position: number for number, position in enumerate(segments)}
    for node, position in positions.items():
        node.meta["segment"] = index[last_of_commit[node.meta["commit"]] if node.target is ir.update else position]
    return list(segments.values())


def _may_fail(node: fx.Node) -> bool:
    """Whether values that the step's own branches rule out could make this op raise, or assert on a device."""
    if node.meta["phase"] != "forward" or not isinstance(node.target, OpOverload) or ir.is_view(node):
        return False
    if any(map(ir.is_data_dependent, node.all_input_nodes)):
        return True
    if traits.has(node.target, Trait.MAY_FAIL):
        return not (ir.is_aten(node) and "p" in ir.arguments(node))  # A constant probability is checked by the trace.
    has_integers = any(
        tensor.dtype in (torch.int64, torch.int32)
        for source in node.all_input_nodes
        for tensor in ir.tensors_of(source)
    )
    return has_integers and traits.has(node.target, Trait.MAY_FAIL_ON_INTEGERS)
