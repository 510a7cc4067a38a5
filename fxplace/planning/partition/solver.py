"""Share a graph's nodes among machines so that the busiest has the least to do.

Nodes carry `time` (seconds on each machine; inf where the node is not allowed), `size` (bytes, default 0) and
`group` (optional; the nodes of one group share a machine). Edges carry `cost` (default 0). A machine's load is its
nodes' time, plus its `link_cost` times `cost` once for each distinct source of an edge that enters or leaves it.
If those edges of one source differ in cost, the dearest counts.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import networkx as nx
import numpy as np

from fxplace.planning.partition.contiguous import split_contiguously
from fxplace.planning.partition.exhaustive import ExhaustiveSearch
from fxplace.planning.partition.hypergraph import Hypergraph, Indices, merge_nets, sum_by
from fxplace.planning.partition.multilevel import improve
from fxplace.planning.partition.seeding import splits_along_the_flow

_EXHAUSTIVE_STEPS = 15_000
# With more assignments than this, those steps rarely settle anything.
_EXHAUSTIBLE = 10**10


@dataclass(frozen=True)
class Machine:
    """Somewhere to run nodes. Its speed is in the nodes' `time`."""

    capacity: float = math.inf  # bytes
    link_cost: float = 1.0  # multiplies the `cost` of values that enter or leave it


class Infeasible(Exception):
    """No assignment was found that fits the capacities and pins."""


def balance(
    graph: nx.DiGraph[Any], machines: Sequence[Machine], *, effort: float = 1.0, contiguous: bool = False
) -> dict[Hashable, int]:
    """Give each node a machine, minimising the largest load and then the traffic, within the capacities.

    With `contiguous`, each machine in turn gets a run, perhaps empty, of the groups in the order in which they first
    appear among the nodes. Otherwise a search improves on that split, for an amount of work that grows with `effort`
    and with the graph. The same arguments always give the same result.
    """
    vertex_of = _number_groups(graph)
    problem = _hypergraph(graph, machines, vertex_of)
    if not vertex_of:
        return {}
    _require_a_home_for_each(problem, vertex_of)
    assignment = split_contiguously(problem)
    if not contiguous:
        assignment = _search(problem, [assignment, *splits_along_the_flow(graph, problem, vertex_of)], effort)
    if assignment is None:
        raise Infeasible(
            f"Found no {'contiguous split' if contiguous else 'assignment'} that keeps to the pins and fits "
            f"{problem.sizes.sum():,.0f} bytes into capacities of "
            f"{', '.join(f'{machine.capacity:,.0f}' for machine in machines)}."
        )
    return {node: int(assignment[vertex]) for node, vertex in vertex_of.items()}


def loads(graph: nx.DiGraph[Any], machines: Sequence[Machine], assignment: Mapping[Any, int]) -> list[float]:
    """Each machine's load under `assignment`, whether or not that keeps to the groups and capacities."""
    problem = _hypergraph(graph, machines, {node: index for index, node in enumerate(graph)})
    return [float(load) for load in problem.loads(np.array([assignment[node] for node in graph], dtype=np.intp))]


def _search(problem: Hypergraph, splits: Sequence[Indices | None], effort: float) -> Indices | None:
    """Improve on the splits that exist: exactly if the problem is small, else by annealing."""
    if problem.sizes.sum() > problem.capacities.sum():
        return None
    starts = [split for split in splits if split is not None]
    if not starts or math.prod(np.isfinite(problem.times).sum(axis=1).tolist()) <= _EXHAUSTIBLE:
        exhaustive = ExhaustiveSearch(problem, min(starts, key=problem.score, default=None))
        if exhaustive.run(max(effort, 1.0) * _EXHAUSTIVE_STEPS):
            return exhaustive.best
        starts.append(problem.times.argmin(axis=1) if exhaustive.best is None else exhaustive.best)
    best = improve(problem, starts, effort)
    return None if problem.score(best).excess_size else best


def _number_groups(graph: nx.DiGraph[Any]) -> dict[Hashable, int]:
    """Each node's vertex: groups and ungrouped nodes are numbered as they first appear."""
    numbers: dict[tuple[str, Hashable], int] = {}
    groups = {node: attributes.get("group") for node, attributes in graph.nodes(data=True)}
    return {
        node: numbers.setdefault(("node", node) if group is None else ("group", group), len(numbers))
        for node, group in groups.items()
    }


def _hypergraph(graph: nx.DiGraph[Any], machines: Sequence[Machine], vertex_of: Mapping[Hashable, int]) -> Hypergraph:
    nodes = list(graph.nodes(data=True))
    node_times = np.array([attributes["time"] for _, attributes in nodes], dtype=np.float64).reshape(-1, len(machines))
    node_sizes = np.array([attributes.get("size", 0) for _, attributes in nodes], dtype=np.float64)
    vertices = np.array([vertex_of[node] for node in graph], dtype=np.intp)
    count = int(vertices.max(initial=-1)) + 1
    return Hypergraph(
        times=np.stack([sum_by(vertices, column, count) for column in node_times.T], axis=1),
        sizes=sum_by(vertices, node_sizes, count),
        nets=merge_nets(_values(graph, vertex_of)),
        capacities=np.array([machine.capacity for machine in machines], dtype=np.float64),
        link_costs=np.array([machine.link_cost for machine in machines], dtype=np.float64),
    )


def _values(graph: nx.DiGraph[Any], vertex_of: Mapping[Hashable, int]) -> Iterator[tuple[list[int], float]]:
    """The vertices that make or read each value, with its cost.

    Edges of unequal cost become nested nets, one for each step up in cost, so a machine pays for its dearest edge.
    """
    for source, edges in graph.adjacency():
        readers = [(vertex_of[target], edge.get("cost", 0.0)) for target, edge in edges.items()]
        paid = 0.0
        for step in sorted({cost for _, cost in readers}):
            yield [vertex_of[source], *(reader for reader, cost in readers if cost >= step)], step - paid
            paid = step


def _require_a_home_for_each(problem: Hypergraph, vertex_of: Mapping[Hashable, int]) -> None:
    allowed = np.isfinite(problem.times)
    homes = (allowed & (problem.sizes[:, None] <= problem.capacities)).sum(axis=1)
    for node, vertex in vertex_of.items():
        if homes[vertex]:
            continue
        if not allowed[vertex].any():
            raise Infeasible(f"No machine is allowed to run node {node!r} and the rest of its group.")
        raise Infeasible(
            f"Node {node!r} and the rest of its group take {problem.sizes[vertex]:,.0f} bytes, but the largest "
            f"machine allowed to run them holds {problem.capacities[allowed[vertex]].max():,.0f}."
        )
