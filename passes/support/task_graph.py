"""Reads the grouped graph as tasks and bundles."""

import operator
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import networkx as nx
from torch import fx

from fxplace.core import ir
from fxplace.passes.support.allocations import follow_memory, is_stored
from fxplace.passes.support.context import Context
from fxplace.planning.schedule.pacing import pace_weights
from fxplace.planning.schedule.tasks import Bundle, Size, Task, TaskGraph


def build_tasks(graph: fx.Graph, context: Context) -> TaskGraph:
    order = {node: position for position, node in enumerate(graph.nodes)}
    members = _members(graph, order, context)
    label_of = {node: label for label, nodes in members.items() for node in nodes}
    bodies = {label: _with_inlined(nodes, order) for label, nodes in members.items()}
    reads = {label: _reads(body) for label, body in bodies.items()}
    follows = {
        label: {label_of[earlier] for node in nodes for earlier in node.meta.get("after", ()) if earlier in label_of}
        - {label}
        for label, nodes in members.items()
    }
    labels = _in_order(members, {label: {label_of[value] for value in reads[label]} for label in members}, order)
    index = {label: position for position, label in enumerate(labels)}
    tasks = [_task(members[label], bodies[label], context) for label in labels]
    readers: dict[fx.Node, list[int]] = defaultdict(list)
    for label in labels:
        tasks[index[label]].after = sorted(
            index[earlier] for earlier in follows[label] if index[earlier] < index[label]
        )
        for value in reads[label]:
            readers[value].append(index[label])
    bundles = _bundle(tasks, readers, {node: index[label] for node, label in label_of.items()}, order)
    bundle_of = {value: number for number, bundle in enumerate(bundles) for value in bundle.values}
    for task in tasks:
        if task.kind in ("compute", "reduce"):
            follow_memory(task, bundle_of, context.share)
    _spread_setup(tasks, bundles)
    rows = ir.micro_rows(context.batch, context.strategy.microbatches)
    if context.strategy.weights.are_fetched:
        on_data, sharing = ir.depending_on_data(graph, context.script.slots), len(rows) * context.strategy.is_layerwise
        pace_weights(tasks, bundles, on_data, context.strategy.prefetches, sharing)
    shards = context.options.shard_order
    by_row = sorted(range(len(rows)), key=lambda microbatch: shards[microbatch % len(shards)])
    return TaskGraph(tasks, bundles, [each.size / each.batch for each in rows], by_row)


def _members(graph: fx.Graph, order: dict[fx.Node, int], context: Context) -> dict[Hashable, list[fx.Node]]:
    """Copies share a task when they come from one task and go to the same ones, or at least to the same first."""
    first_segment = {
        segment.commits_before: number for number, segment in reversed(list(enumerate(context.script.segments)))
    }
    labels: dict[fx.Node, Hashable] = {}

    def producer(node: fx.Node) -> Hashable:
        if node.op == "placeholder":
            return "load", first_segment[node.meta["read"].commit], ir.devices_of(node), ir.runs_per_microbatch(node)
        if "task" in node.meta:
            return int(node.meta["task"])
        source = producer(ir.base_of(ir.operand(node)))
        return "reduce" if ir.is_reduction(node) else "copy", source, ir.devices_of(node), ir.runs_per_microbatch(node)

    for node in reversed(graph.nodes):
        if node.op == "output" or ir.is_inlined(node) or node.target is ir.update:
            continue
        label = producer(node)
        if node.target is ir.transfer:
            origin = ir.base_of(ir.operand(node))
            readers = [
                labels[reader] for reader in sorted(ir.readers_of(node), key=order.__getitem__) if reader in labels
            ]
            # What shares a message shares its memory, and so is kept until the last of it has been read.
            minded = readers if any(map(context.is_budgeted, ir.devices_of(node))) else readers[:1]
            label = (label, node.meta["segment"], ir.differs_per_microbatch(origin), frozenset(minded))
        elif node.target is ir.refetch:
            label = (label, frozenset(labels[reader] for reader in ir.readers_of(node)))
        labels[node] = label
    members: dict[Hashable, list[fx.Node]] = defaultdict(list)
    for node, label in reversed(labels.items()):
        members[label].append(node)
    return members


def _with_inlined(nodes: list[fx.Node], order: dict[fx.Node, int]) -> list[fx.Node]:
    """The task's nodes, each just after the views and constants that it needs."""
    body: dict[fx.Node, None] = {}

    def add(node: fx.Node) -> None:
        for source in node.all_input_nodes:
            if ir.is_inlined(source) and source not in body:
                add(source)
        body[node] = None

    for node in sorted(nodes, key=order.__getitem__):
        add(node)
    ends = {ir.loop_or_self(node): position for position, node in enumerate(body)}
    # What a loop needs from outside goes ahead of it.
    return sorted(body, key=lambda node: ends[ir.loop_or_self(node)])


def _reads(body: list[fx.Node]) -> list[fx.Node]:
    own = set(body)
    return list({source: None for node in body for source in node.all_input_nodes if source not in own})


def _in_order(
    members: dict[Hashable, list[fx.Node]], needs: dict[Hashable, set[Hashable]], order: dict[fx.Node, int]
) -> list[Hashable]:
    labels = list(members)
    number = {label: position for position, label in enumerate(labels)}
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(number.values())
    graph.add_edges_from((number[need], number[label]) for label in labels for need in needs[label])
    ends = [order[members[label][-1]] for label in labels]
    return [labels[position] for position in nx.lexicographical_topological_sort(graph, key=ends.__getitem__)]


def _task(nodes: list[fx.Node], body: list[fx.Node], context: Context) -> Task:
    first = nodes[0]
    kind: Any = "load" if first.op == "placeholder" else "compute" if "task" in first.meta else "copy"
    task = Task(
        "reduce" if ir.is_reduction(first) else kind,
        min(node.meta["segment"] for node in nodes),
        ir.devices_of(first),
        ir.runs_per_microbatch(first),
        first.meta.get("role", "update"),
        body,
        is_setup=first.meta.get("is_setup", False),
    )
    for node in body:
        task.work += node.meta["work"]
    modules = [node.meta["module"] for node in nodes if node.meta["module"]]
    span = " .. ".join(dict.fromkeys(modules[:1] + modules[-1:]))
    phases = {node.meta["phase"] for node in nodes if node.target not in (ir.store, ir.total, operator.getitem)}
    what = (
        "backward"
        if phases == {"input_grad", "weight_grad"}
        else phases.pop()
        if len(phases) == 1
        else "step"
        if phases
        else "store"
    )
    task.name = f"{what if task.kind == 'compute' else task.kind} {span}".strip()
    return task


def _bundle(
    tasks: list[Task], readers: dict[fx.Node, list[int]], task_of: dict[fx.Node, int], order: dict[fx.Node, int]
) -> list[Bundle]:
    grouped: dict[tuple[int, tuple[int, ...], Any, bool], list[fx.Node]] = defaultdict(list)
    for value in sorted(readers, key=order.__getitem__):
        kind = "running" if value.target is ir.accumulate else "each" if ir.runs_per_microbatch(value) else "whole"
        grouped[task_of[value], tuple(readers[value]), kind, is_stored(value)].append(value)
    bundles: list[Bundle] = []
    for (producer, reading, kind, is_kept), values in grouped.items():
        size = Size(*(sum(amounts) for amounts in zip(*(value.meta["size"] for value in values), strict=True)))
        tasks[producer].outputs.append(len(bundles))
        for reader in reading:
            tasks[reader].inputs.append(len(bundles))
        bundles.append(Bundle(producer, values, size, kind, is_kept))
    return bundles


def _spread_setup(tasks: list[Task], bundles: list[Bundle]) -> None:
    """A copy that setup work needs is setup work."""
    for task in reversed(tasks):
        for bundle in task.inputs if task.is_setup else ():
            producer = tasks[bundles[bundle].producer]
            producer.is_setup |= producer.kind == "copy"
