"""The placed graph in Graphviz's language: a box for each op, or for each group of modules if there are many."""

import operator
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import fx

from fxplace.config.devices import Devices
from fxplace.config.rules import BACKWARD
from fxplace.config.units import format_bytes
from fxplace.core import ir
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.report.dump.palette import device_colours
from fxplace.report.outline import outline
from fxplace.report.wording import module_label, printable

_MOST_OPS = 150
_MOST_GROUPS = 32
"""Graphviz takes minutes over a few thousand edges, and nobody can read the result."""
_FOLDED = (ir.transfer, ir.accumulate, ir.total, operator.getitem)


class _Box(NamedTuple):
    cluster: str
    label: str
    devices: Devices
    op: str = ""
    """Keeps ops with one label apart."""


def as_dot(plan: CompiledPlan) -> str:
    box_of = _boxes(plan)
    ids = {box: f"n{number}" for number, box in enumerate(dict.fromkeys(box_of.values()))}
    clusters: dict[str, list[_Box]] = defaultdict(list)
    for box in ids:
        clusters[box.cluster].append(box)
    colours = device_colours(plan)
    lines = [
        "digraph plan {",
        '  graph [fontname="Helvetica", fontsize=11, style=rounded, color="#b8bfc9", labeljust=l, newrank=true]',
        '  node [fontname="Helvetica", fontsize=10, shape=box, style=filled, color="#5b6573"]',
        '  edge [fontname="Helvetica", fontsize=10, color="#8a93a0", arrowsize=0.7]',
    ]
    for number, (cluster, boxes) in enumerate(clusters.items()):
        lines += [f"  subgraph cluster_{number} {{", f"    label={_quoted(cluster)}"]
        for box in boxes:
            fill = ":".join(colours[device] for device in box.devices)
            stripes = ", style=striped" if len(box.devices) > 1 else ""
            label = _quoted(box.label, ", ".join(box.devices))
            lines.append(f'    {ids[box]} [label={label}, fillcolor="{fill}"{stripes}]')
        lines.append("  }")
    for (source, target), nbytes in _edges(plan, box_of).items():
        look = f' [label="{format_bytes(nbytes)}", color="#c2362b", fontcolor="#c2362b", penwidth=2]' if nbytes else ""
        lines.append(f"  {ids[source]} -> {ids[target]}{look}")
    return "\n".join([*lines, "}", ""])


def _boxes(plan: CompiledPlan) -> dict[fx.Node, _Box]:
    nodes = [node for node in ir.values(plan.graph) if not _is_folded(node)]
    devices = {node: tuple(dict.fromkeys(ir.devices_of(node))) for node in nodes}
    if len(nodes) <= _MOST_OPS:
        return {
            node: _Box(module_label(node.meta["module"]), _op_label(node, plan), devices[node], node.name)
            for node in nodes
        }
    groups = {module: row.label for row in outline(plan, _MOST_GROUPS, is_brief=True) for module in row.modules}
    return {
        node: _Box(groups.get(node.meta["module"], module_label("")), _stage(node), devices[node]) for node in nodes
    }


def _is_folded(node: fx.Node) -> bool:
    return node.target in _FOLDED or ir.is_inlined(node)


def _op_label(node: fx.Node, plan: CompiledPlan) -> str:
    if node.op != "placeholder":
        return f"{ir.op_name(node)} ({node.meta['phase']})"
    index = ir.slot_index(node)
    return "number" if index is None else printable(plan.script.slots[index].name)


def _stage(node: fx.Node) -> str:
    phase: str = node.meta["phase"]
    if node.op == "placeholder":
        return "weights" if phase == "update" else "inputs"
    return "offloaded" if node.target is ir.offload else "backward" if phase in BACKWARD else phase


def _edges(plan: CompiledPlan, box_of: dict[fx.Node, _Box]) -> dict[tuple[_Box, _Box], int]:
    """A value travels to a device once, so its bytes for the whole step go on the edge to its first reader there."""
    unclaimed: Counter[tuple[str, str]] = Counter()
    for transfer in plan.transfers:
        unclaimed[transfer.value, transfer.target] += transfer.nbytes
    edges: dict[tuple[_Box, _Box], int] = defaultdict(int)
    for reader, box in box_of.items():
        for value in reader.all_input_nodes:
            trail = list(_trail(value))
            nbytes = 0
            targets: set[str] = set()
            for node in trail:
                nbytes += sum(unclaimed.pop((node.name, target), 0) for target in targets)
                if node.target in (ir.transfer, ir.total):
                    targets.update(ir.devices_of(node))
            if trail[-1] in box_of and (nbytes or box_of[trail[-1]] != box):
                edges[box_of[trail[-1]], box] += nbytes
    return edges


def _trail(node: fx.Node) -> Iterator[fx.Node]:
    """From a value back to the op that made it."""
    yield node
    while _is_folded(node) and node.all_input_nodes:
        node = ir.operand(node)
        yield node


def _quoted(*lines: str) -> str:
    """Graphviz reads entities and backslash codes even inside quotes."""
    escaped = (line.replace("&", "&amp;").replace("\\", "\\\\").replace('"', '\\"') for line in lines)
    return '"' + "\\n".join(escaped) + '"'
