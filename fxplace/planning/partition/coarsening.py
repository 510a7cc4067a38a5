"""Gather tightly joined vertices into clusters, so that a search can move many at once."""

from __future__ import annotations

import numpy as np

from fxplace.planning.partition.hypergraph import Hypergraph, Indices

# Each level keeps about this share of the vertices of the level below.
_SHRINKAGE = 0.55


def find_clusters(problem: Hypergraph, assignment: Indices, time_limit: float, rng: np.random.Generator) -> Indices:
    """Number each vertex's cluster, merging along dear nets first, differently on each call.

    A cluster lies on one machine of `assignment`, and its vertices are allowed on the same machines.
    """
    least_times = problem.times.min(axis=1)
    nets, vertices = problem.incidence
    neighbours = problem.draw_neighbours(np.arange(len(nets)), rng)
    # Preferring light vertices keeps clusters alike in weight, which makes them easier to balance.
    weights = least_times / time_limit + 0.01
    pull = problem.net_costs[nets] / (np.bincount(nets)[nets] - 1)
    pull *= rng.lognormal(sigma=0.5, size=len(nets)) / (weights[vertices] * weights[neighbours]) ** rng.uniform(0, 0.5)
    allowed = np.isfinite(problem.times)
    alike = (assignment[vertices] == assignment[neighbours]) & (allowed[vertices] == allowed[neighbours]).all(axis=1)
    order = np.argsort(-pull, kind="stable")
    order = order[alike[order]]

    times: list[float] = least_times.tolist()
    sizes: list[float] = problem.sizes.tolist()
    size_limit = float(problem.capacities.max()) / 2
    parents = list(range(problem.vertex_count))
    remaining = problem.vertex_count
    for vertex, neighbour in zip(vertices[order].tolist(), neighbours[order].tolist(), strict=True):
        kept, merged = _root(parents, vertex), _root(parents, neighbour)
        if kept == merged or times[kept] + times[merged] > time_limit or sizes[kept] + sizes[merged] > size_limit:
            continue
        parents[merged] = kept
        times[kept] += times[merged]
        sizes[kept] += sizes[merged]
        remaining -= 1
        if remaining <= problem.vertex_count * _SHRINKAGE:
            break
    roots = np.array([_root(parents, vertex) for vertex in range(problem.vertex_count)], dtype=np.intp)
    return np.unique(roots, return_inverse=True)[1]


def _root(parents: list[int], vertex: int) -> int:
    while parents[vertex] != vertex:
        parents[vertex] = parents[parents[vertex]]
        vertex = parents[vertex]
    return vertex
