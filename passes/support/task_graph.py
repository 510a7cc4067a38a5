"""Reads the grouped graph as tasks and bundles."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import networkx as nx
from torch import fx

from fxplace.core import ir
from fxplace.passes.grouping import is_reduction
from fxplace.passes.support.context import Context
from fxplace.planning.schedule.pacing import pace_weights
from fxplace.planning.schedule.tasks import Bundle, MemoryStep, Size, Task, TaskGraph

_GATHERING = (ir.join_tiles, ir.sum_tiles)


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
            _follow_memory(task, bundle_of, context.share)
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
        return "reduce" if is_reduction(node) else "copy", source, ir.devices_of(node), ir.runs_per_microbatch(node)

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
        "reduce" if is_reduction(first) else kind,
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


def _is_stored(value: fx.Node) -> bool:
    """A total in single precision is its running sum, under another name."""
    return any(reader.target is ir.store for reader in ir.readers_of(value))


def _bundle(
    tasks: list[Task], readers: dict[fx.Node, list[int]], task_of: dict[fx.Node, int], order: dict[fx.Node, int]
) -> list[Bundle]:
    grouped: dict[tuple[int, tuple[int, ...], Any, bool], list[fx.Node]] = defaultdict(list)
    for value in sorted(readers, key=order.__getitem__):
        kind = "running" if value.target is ir.accumulate else "each" if ir.runs_per_microbatch(value) else "whole"
        grouped[task_of[value], tuple(readers[value]), kind, _is_stored(value)].append(value)
    bundles: list[Bundle] = []
    for (producer, reading, kind, is_kept), values in grouped.items():
        size = Size(*(sum(amounts) for amounts in zip(*(value.meta["size"] for value in values), strict=True)))
        tasks[producer].outputs.append(len(bundles))
        for reader in reading:
            tasks[reader].inputs.append(len(bundles))
        bundles.append(Bundle(producer, values, size, kind, is_kept))
    return bundles


def _follow_memory(task: Task, bundle_of: dict[fx.Node, int], share: float) -> None:
    """Record what the task allocates and releases, in the order in which its code does."""
    own = set(task.nodes)
    last_read = {ir.base_of(source): node for node in task.nodes for source in node.all_input_nodes}
    # Every turn of a loop has its inputs and its results.
    loops = {key: list(nodes) for key, nodes in itertools.groupby(task.nodes, ir.loop_or_self) if type(key) is ir.Loop}
    for value, reader in last_read.items():
        if "loop" in reader.meta and value.meta.get("loop") != reader.meta["loop"]:
            last_read[value] = loops[reader.meta["loop"]][-1]
    started = {nodes[0]: [each for each in nodes if each.target in _GATHERING] for nodes in loops.values()}
    dying: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for value in [*(node for node in task.nodes if node not in last_read), *last_read]:
        dying[last_read.get(value, value)].append(value)

    def released(size: Size) -> Size:
        return Size(-size.fixed, -size.split)

    for node in task.nodes:
        is_renaming = node.target in (operator.getitem, ir.total)
        task.memory += [MemoryStep(result.meta["size"]) for result in started.get(node, ())]
        if _allocates(node) and not is_renaming and node.target not in _GATHERING:
            task.memory.append(MemoryStep(node.meta["size"]))
        starts = [MemoryStep(node.meta["size"], starts_sum=True)] if node.target is ir.accumulate else []
        adopts = bool(starts) and ir.adopts_first_term(node, own)
        task.memory += [] if adopts else starts
        if ir.keeps_unreduced(node):
            terms = ir.operand(node).meta["size"]
            task.memory += [MemoryStep(terms), MemoryStep(released(terms))]
        for value in dying[node]:
            if _is_stored(value):
                task.kept += value.meta["size"].at(share) if value in own and value not in bundle_of else 0
            elif value not in own:
                is_joined = not task.is_split and ir.differs_per_microbatch(value)
                task.memory.append(
                    MemoryStep(released(Size(ir.nbytes(value)) if is_joined else value.meta["size"]), bundle_of[value])
                )
            elif value not in bundle_of and _allocates(value):
                task.memory.append(MemoryStep(released(value.meta["size"])))
        if is_renaming and _allocates(node):  # It takes over from its input, which has just been released.
            task.memory.append(MemoryStep(node.meta["size"]))
        task.memory += starts if adopts else []


def _allocates(node: fx.Node) -> bool:
    return not ir.is_view(node) and node.target not in (ir.store, ir.accumulate)


def _spread_setup(tasks: list[Task], bundles: list[Bundle]) -> None:
    """A copy that setup work needs is setup work."""
    for task in reversed(tasks):
        for bundle in task.inputs if task.is_setup else ():
            producer = tasks[bundles[bundle].producer]
            producer.is_setup |= producer.kind == "copy"
