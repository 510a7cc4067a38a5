"""Groups nodes into tasks."""

import itertools
import operator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

from fxplace.config.devices import Devices, device_of
from fxplace.config.rules import BACKWARD
from fxplace.core import ir
from fxplace.passes.support.context import Context
from fxplace.passes.support.pieces import PIECES, pieces_for
from fxplace.planning.placement.strategy import Overlap


def _shortest_piece(devices: Devices) -> float:
    """Seconds. A shorter task is not worth its hand-over, which a host worker pays for with its own time."""
    return 3e-3 if device_of(devices[0]).is_host else 3e-4


class _Key(NamedTuple):
    """Only nodes that agree in all of this can share a task."""

    segment: int
    devices: Devices
    is_split: bool
    role: str
    barriers: int
    """How many times all micro-batches must meet before it can run."""
    is_setup: bool


@dataclass(eq=False)
class _Group:
    key: _Key
    level: int
    """Higher than that of every group that it reads from, which keeps the groups free of cycles."""
    nodes: list[fx.Node] = field(default_factory=list)
    readers: set["_Group"] = field(default_factory=set)
    traffic: float = 0.0
    seconds: float = 0.0
    delay: float | None = None
    """For how long it goes on after making a value that another device waits for."""
    is_full: bool = False


def group_tasks(graph: fx.Graph, context: Context) -> None:
    """Set `task` on every node that computes. Transfers, placeholders and inlined nodes are in no group.

    Nodes join the latest group of their kind, in program order, unless that would make it wait for something new.
    """
    work = [node for node in ir.values(graph) if _computes(node)]
    grouping = _Grouping(_keys(graph, work, context), context)
    for _, nodes in itertools.groupby(work, ir.loop_or_self):
        grouping.add(list(nodes))
    _number(grouping.groups)


class _Grouping:
    def __init__(self, keys: dict[fx.Node, _Key], context: Context) -> None:
        self.groups: list[_Group] = []
        self._keys = keys
        self._context = context
        self._pieces = pieces_for(list(keys), context)
        self._seconds = {
            node: context.costs.seconds(node.meta["work"], key.devices[0], context.share) for node, key in keys.items()
        }
        self._longest_delays = {key.devices: _shortest_piece(key.devices) for key in set(keys.values())}
        for node, key in keys.items():
            self._longest_delays[key.devices] += self._seconds[node] / PIECES
        self._group_of: dict[fx.Node, _Group] = {}
        self._open: dict[_Key, _Group] = {}

    def add(self, nodes: list[fx.Node]) -> None:
        """One node, or those of a loop."""
        node = nodes[0]
        origins = (_origin(value) for each in nodes for value in (*each.all_input_nodes, *each.meta.get("after", ())))
        sources = {self._group_of[origin] for origin in origins if origin in self._group_of}
        key, previous = self._keys[node], self._candidate(node)
        if node.target in (operator.getitem, ir.accumulate) and ir.operand(node) in self._group_of:
            group = self._group_of[ir.operand(node)]
        elif previous and not previous.is_full and all(each.level < previous.level for each in sources - {previous}):
            group = self._open[key] = previous
        else:
            if previous is not None and previous.is_full:
                sources.add(previous)
                node.meta["after"] = [*node.meta.get("after", ()), previous.nodes[-1]]
            # One that may run on starts above all setup, so that a mask or a count does not cut it in two.
            level = max([len(self._keys) * self._may_run_on(node), *(source.level + 1 for source in sources)])
            group = self._open[key] = _Group(key, level)
            self.groups.append(group)
        for source in sources - {group}:
            source.readers.add(group)
        for each in nodes:
            self._put(each, group)

    def _candidate(self, node: fx.Node) -> _Group | None:
        """The group that a node would join. It is full if the node would keep another device waiting too long."""
        key = self._keys[node]
        group = self._open.get(key)
        if group is None and self._may_run_on(node):
            group = _quick_forward(key, self._open)
        if group and group.delay is not None and group.delay + self._seconds[node] > self._longest_delays[key.devices]:
            group.is_full = True
        if group and node in self._pieces.starts:
            group.is_full = True
        return group

    def _may_run_on(self, node: fx.Node) -> bool:
        key = self._keys[node]
        is_lone_host_run = self._context.runs_once_a_device(node) and device_of(key.devices[0]).is_host
        return is_lone_host_run and not (self._pieces.saves_memory or key.is_setup)

    def _put(self, node: fx.Node, group: _Group) -> None:
        devices, seconds = self._keys[node].devices, self._seconds[node]
        self._group_of[node] = group
        group.nodes.append(node)
        group.traffic += self._pieces.traffic[node]
        group.seconds += seconds
        group.delay = group.delay + seconds if group.delay is not None else 0.0 if _is_awaited(node) else None
        if group.traffic > self._pieces.limits[devices]:
            may_cut = self._context.strategy.overlap is not Overlap.WHOLE_TASKS
            group.is_full |= self._pieces.saves_memory or (may_cut and group.seconds > _shortest_piece(devices))


def _quick_forward(backward: _Key, open_groups: dict[_Key, _Group]) -> _Group | None:
    """A host's forward that nothing waits for may run straight on, which spares handing the activations over."""
    group = open_groups.get(backward._replace(role="forward"))
    if group is None or backward.role != "input_grad":
        return None
    return group if group.delay is None and group.seconds < PIECES * _shortest_piece(backward.devices) else None


def _computes(node: fx.Node) -> bool:
    return node.op == "call_function" and not (ir.is_inlined(node) or _moves(node) or node.target is ir.update)


def _moves(node: fx.Node) -> bool:
    """Whether it takes a value to other devices, in a task of its own."""
    return node.target in (ir.transfer, ir.offload, ir.refetch) or ir.is_reduction(node)


def _origin(value: fx.Node) -> fx.Node:
    """The node that computed a value, behind its views and copies."""
    value = ir.base_of(value)
    while _moves(value):
        value = ir.base_of(ir.operand(value))
    return value


def _keys(graph: fx.Graph, work: list[fx.Node], context: Context) -> dict[fx.Node, _Key]:
    strategy = context.strategy
    places = {
        ir.devices_of(node) for node in work if node.target is not ir.store and "is_drawn_on_host" not in node.meta
    }
    offloads = graph.find_nodes(op="call_function", target=ir.offload)
    is_serial = strategy.microbatches == 1 and len(places) <= 1 and not offloads
    parts_backward = strategy.schedule == "zero-bubble"
    heavy = ir.depending_on_weights(graph, context.script.slots)
    setup: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        is_gathering = node.target in (ir.accumulate, ir.join)
        if node not in heavy and (is_gathering or any(user in setup for user in node.users)):
            setup.add(node)
    barriers: dict[fx.Node, int] = {}
    for node in ir.values(graph):
        is_barrier = node.target in (ir.total, ir.join) and node in heavy
        barriers[node] = max((barriers[source] for source in node.all_input_nodes), default=0) + is_barrier
    keys = {}
    for node in work:
        role = "input_grad" if node.meta["phase"] == "weight_grad" and not parts_backward else node.meta["phase"]
        if node.target in (ir.total, ir.store) and not ir.runs_per_microbatch(node):
            role = "update" if node in heavy else "forward"
        elif node.target is ir.store:  # A rank's own rows.
            role = "forward" if _origin(ir.operand(node)).meta["phase"] not in BACKWARD else "input_grad"
        is_split = ir.runs_per_microbatch(node)
        # Whole work on the inputs alone must not wait behind whole work that needs every forward.
        is_setup = node in setup or (not is_split and node not in heavy and strategy.microbatches > 1)
        details = ("forward", 0, False) if is_serial else (role, barriers[node], is_setup)
        keys[node] = _Key(node.meta["segment"], ir.devices_of(node), is_split, *details)
    for _, loop in itertools.groupby((node for node in work if "loop" in node.meta), ir.loop_or_self):
        own = {node: keys[node] for node in loop}
        role = max((key.role for key in own.values()), key=("forward", "update", "weight_grad", "input_grad").index)
        shared = max(own.values(), key=lambda key: key.barriers)._replace(role=role, is_setup=False)
        keys |= dict.fromkeys(own, shared)
    return keys


def _is_awaited(node: fx.Node) -> bool:
    copies = (reader for reader in ir.readers_of(node) if reader.target is ir.transfer)
    return any(
        user.meta["phase"] != "update" and user.target is not ir.store
        for copy in copies
        for user in ir.readers_of(copy)
    )


def _number(groups: list[_Group]) -> None:
    """Fold each group that only feeds one later group of its kind into it, then number what is left."""
    merged: dict[_Group, _Group] = {}
    for group in sorted(groups, key=lambda group: -group.level):
        readers = {merged.get(reader, reader) for reader in group.readers}
        if len(readers) == 1 and not group.is_full:
            (reader,) = readers
            is_local = not any(_moves(user) for node in group.nodes for user in ir.readers_of(node))
            if is_local and reader.key._replace(barriers=0) == group.key._replace(barriers=0):
                merged[group] = reader
    for number, group in enumerate(groups):
        if group not in merged:
            group.level = number
    for group in groups:
        owner = merged.get(group, group)
        for node in group.nodes:
            node.meta.update(task=owner.level, role=owner.key.role, is_setup=owner.key.is_setup)
