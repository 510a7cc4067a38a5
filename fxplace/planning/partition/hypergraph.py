"""The balancing problem as arrays: vertices that move as one, and the nets that join them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]


class Net(NamedTuple):
    """One value. If its producer and readers span several machines, each of those pays `cost`."""

    vertices: tuple[int, ...]
    cost: float


class Score(NamedTuple):
    """How good an assignment is. Scores compare in order of importance, and less is better."""

    excess_size: float
    largest_load: float
    traffic: float


def merge_nets(nets: Iterable[tuple[Iterable[int], float]]) -> list[Net]:
    """Add up nets that join the same vertices, and drop those that can never cost anything."""
    costs: dict[tuple[int, ...], float] = {}
    for members, cost in nets:
        vertices = tuple(sorted(set(members)))
        if len(vertices) > 1 and cost > 0:
            costs[vertices] = costs.get(vertices, 0.0) + cost
    return [Net(vertices, cost) for vertices, cost in costs.items()]


@dataclass(frozen=True, eq=False)
class Hypergraph:
    """Work to share out. An assignment is an array that gives each vertex's machine."""

    times: Floats  # by vertex and machine; inf where the vertex is not allowed
    sizes: Floats
    nets: Sequence[Net]
    capacities: Floats
    link_costs: Floats

    @property
    def vertex_count(self) -> int:
        return len(self.sizes)

    @property
    def machine_count(self) -> int:
        return len(self.capacities)

    @cached_property
    def machine_kinds(self) -> list[int]:
        """A number for each machine, equal for those that are interchangeable."""
        kinds: dict[tuple[float, float, bytes], int] = {}
        return [
            kinds.setdefault((capacity, link_cost, times.tobytes()), len(kinds))
            for capacity, link_cost, times in zip(self.capacities, self.link_costs, self.times.T, strict=True)
        ]

    @cached_property
    def net_costs(self) -> Floats:
        return np.array([net.cost for net in self.nets], dtype=np.float64)

    @cached_property
    def incidence(self) -> tuple[Indices, Indices]:
        """Every (net, vertex) pair as two parallel arrays, in ascending order."""
        nets = [index for index, net in enumerate(self.nets) for _ in net.vertices]
        vertices = [vertex for net in self.nets for vertex in net.vertices]
        return np.array(nets, dtype=np.intp), np.array(vertices, dtype=np.intp)

    @cached_property
    def nets_of(self) -> list[list[int]]:
        """The indices of each vertex's nets."""
        found: list[list[int]] = [[] for _ in range(self.vertex_count)]
        for index, net in enumerate(self.nets):
            for vertex in net.vertices:
                found[vertex].append(index)
        return found

    def draw_neighbours(self, pairs: Indices, rng: np.random.Generator) -> Indices:
        """For each index into `incidence`, another vertex of the same net."""
        nets, vertices = self.incidence
        widths = np.bincount(nets)
        first, width = (np.cumsum(widths) - widths)[nets[pairs]], widths[nets[pairs]]
        steps = 1 + (rng.random(len(pairs)) * (width - 1)).astype(np.intp)
        neighbours: Indices = vertices[first + (pairs - first + steps) % width]
        return neighbours

    def contract(self, clusters: Indices) -> Hypergraph:
        """Merge the vertices that share a number in `clusters`, which counts from 0 without gaps."""
        count = int(clusters.max(initial=-1)) + 1
        times = np.zeros((count, self.machine_count))
        np.add.at(times, clusters, self.times)
        cluster_of: list[int] = clusters.tolist()
        nets = merge_nets(([cluster_of[vertex] for vertex in vertices], cost) for vertices, cost in self.nets)
        return Hypergraph(times, sum_by(clusters, self.sizes, count), nets, self.capacities, self.link_costs)

    def net_counts(self, assignment: Indices) -> Indices:
        """How many vertices each net has on each machine."""
        nets, vertices = self.incidence
        cells = nets * self.machine_count + assignment[vertices]
        return np.bincount(cells, minlength=len(self.nets) * self.machine_count).reshape(-1, self.machine_count)

    def traffic(self, assignment: Indices) -> Floats:
        """What each machine pays for the values that enter or leave it."""
        present = self.net_counts(assignment) > 0
        cut = present.sum(axis=1) > 1
        paid: Floats = (present[cut] * self.net_costs[cut, None]).sum(axis=0)
        return paid * self.link_costs

    def compute_times(self, assignment: Indices) -> Floats:
        return sum_by(assignment, self.times[np.arange(self.vertex_count), assignment], self.machine_count)

    def loads(self, assignment: Indices) -> Floats:
        return self.compute_times(assignment) + self.traffic(assignment)

    def used_sizes(self, assignment: Indices) -> Floats:
        return sum_by(assignment, self.sizes, self.machine_count)

    def score(self, assignment: Indices) -> Score:
        traffic = self.traffic(assignment)
        excess = np.maximum(self.used_sizes(assignment) - self.capacities, 0).sum()
        largest = (self.compute_times(assignment) + traffic).max()
        return Score(float(excess), float(largest), float(traffic.sum()))


def sum_by(labels: Indices, values: Floats, count: int) -> Floats:
    """The total of `values` under each label below `count`."""
    return np.bincount(labels, values, minlength=count).astype(np.float64, copy=False)
