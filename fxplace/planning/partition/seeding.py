"""Starting points for the search: contiguous splits that do not depend on the order the nodes came in."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import networkx as nx
import numpy as np

from fxplace.planning.partition.contiguous import split_contiguously
from fxplace.planning.partition.hypergraph import Hypergraph, Indices

_MOST_ROTATIONS = 8


def splits_along_the_flow(
    graph: nx.DiGraph[Any], problem: Hypergraph, vertex_of: Mapping[Hashable, int]
) -> Iterator[Indices]:
    """The best splits along the flow of data, with different machines taking the first run.

    It matters where an odd machine comes: a slow one with free links is best spent on the dearest cut.
    """
    if not nx.is_directed_acyclic_graph(graph):
        return
    positions = np.argsort(_line_up(vertex_of[node] for node in _flow_order(graph)))
    ordered = problem.contract(positions)
    count, kinds = problem.machine_count, problem.machine_kinds
    shifts = range(0, count, -(-count // _MOST_ROTATIONS))
    for shift in {tuple(kinds[shift:] + kinds[:shift]): shift for shift in reversed(shifts)}.values():
        machines = np.roll(np.arange(count), -shift)
        split = split_contiguously(
            replace(
                ordered,
                times=ordered.times[:, machines],
                capacities=ordered.capacities[machines],
                link_costs=ordered.link_costs[machines],
            )
        )
        if split is not None:
            yield machines[split[positions]]


def _line_up(visits: Iterable[int]) -> list[int]:
    """Each vertex once, right after the one that was visited before its first visit.

    The backward pass revisits the forward's vertices, so one of its own lands among them and not at the far end.
    """
    following = {-1: -1}
    previous = -1
    for vertex in visits:
        if vertex not in following:
            following[vertex], following[previous] = following[previous], vertex
        previous = vertex
    line = [following[-1]]
    while following[line[-1]] != -1:
        line.append(following[line[-1]])
    return line


def _flow_order(graph: nx.DiGraph[Any]) -> list[Hashable]:
    """The nodes along the longest path, with each branch, side input and side output next to where it joins."""
    deepest_first = [node for generation in nx.topological_generations(graph) for node in generation][::-1]
    inputs: nx.DiGraph[Any] = nx.DiGraph()
    inputs.add_nodes_from(deepest_first)
    inputs.add_edges_from((reader, node) for node in deepest_first for reader in graph.successors(node))
    order = list(nx.dfs_postorder_nodes(inputs))

    # What does not feed the deepest node has come last. Move it beside the nearest node that does.
    reached = order[: order.index(deepest_first[0]) + 1]
    attached_at = {node: position for position, node in enumerate(reached)}
    for node in reached:
        for neighbour in nx.all_neighbors(graph, node):
            if neighbour not in attached_at:
                attached_at[neighbour] = attached_at[node]
                reached.append(neighbour)
    return sorted(order, key=lambda node: attached_at.get(node, len(order)))
