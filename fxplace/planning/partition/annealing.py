"""Simulated annealing by moves and swaps, each priced in constant time.

Moving a vertex changes only the loads of the two machines involved, each by an amount that depends on where the
vertex's neighbours are. Those amounts are kept in a table, so only an accepted move has to visit any net.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fxplace.planning.partition.hypergraph import Floats, Hypergraph, Indices


class Energy(NamedTuple):
    """A stand-in for the largest load, which most moves leave unchanged and so cannot guide."""

    target: float  # load above this counts in full
    load_weights: list[float]  # all load counts a little, which keeps traffic down
    size_weight: float  # seconds charged for a byte over capacity


class Annealer:
    """An assignment in motion. It may overfill a machine on the way, but never breaks a pin."""

    def __init__(self, problem: Hypergraph, assignment: Indices) -> None:
        self.problem = problem
        self.work = 0
        counts = problem.net_counts(assignment)
        self._machine_of: list[int] = assignment.tolist()
        self._loads: list[float] = problem.loads(assignment).tolist()
        self._room: list[float] = (problem.capacities - problem.used_sizes(assignment)).tolist()
        self._link_costs: list[float] = problem.link_costs.tolist()
        self._sizes: list[float] = problem.sizes.tolist()
        self._counts: list[list[int]] = counts.tolist()
        self._added_load: list[list[float]] = _added_loads(problem, assignment, counts).tolist()
        self._pairs: list[list[tuple[int, float]]] = [[] for _ in self._sizes]
        self._wide_nets: list[list[tuple[tuple[int, ...], float, list[int]]]] = [[] for _ in self._sizes]
        for (vertices, cost), count in zip(problem.nets, self._counts, strict=True):
            if len(vertices) == 2:
                self._pairs[vertices[0]].append((vertices[1], 2 * cost))
                self._pairs[vertices[1]].append((vertices[0], 2 * cost))
            else:
                for vertex in vertices:
                    self._wide_nets[vertex].append((vertices, cost, count))
        self._net_sets = [set(nets) for nets in problem.nets_of]
        self.best: Indices | None = None
        self.best_load = math.inf

    @property
    def assignment(self) -> Indices:
        return np.array(self._machine_of, dtype=np.intp)

    def run(self, energy: Energy, temperatures: Floats, rng: np.random.Generator) -> None:
        """Try one move at each temperature, noting in `best` the lowest largest load that fits."""
        machine_of, loads, room, sizes, added = self._machine_of, self._loads, self._room, self._sizes, self._added_load
        net_sets = self._net_sets
        target, weights, size_weight = energy
        count = len(temperatures)
        vertices, guides = self._draw_pairs(count, rng)
        partners = rng.integers(len(sizes), size=count).tolist()
        allowances = (temperatures * rng.standard_exponential(count)).tolist()
        self.work += count
        # The hot loop: calls to min and max would double its cost.
        for vertex, guide, partner, allowance in zip(vertices, guides, partners, allowances, strict=True):
            source = machine_of[vertex]
            if guide < 0:
                destination = ~guide
            else:
                destination = machine_of[guide]
                if destination == source:
                    destination = machine_of[partner]
            if destination == source:
                continue
            source_load, destination_load = loads[source], loads[destination]
            if source_load > target:
                allowance += source_load - target
            if destination_load > target:
                allowance += destination_load - target
            source_room, destination_room = room[source], room[destination]
            if source_room < 0:
                allowance -= source_room * size_weight
            if destination_room < 0:
                allowance -= destination_room * size_weight
            row = added[vertex]
            relief, burden, size = row[source], row[destination], sizes[vertex]
            swapping = overlap_unpriced = False
            # Price the move; failing that, a swap with the partner; and if that looks good, the nets the two share.
            while True:
                rise = burden * weights[destination] - relief * weights[source]
                if source_load - relief > target:
                    rise += source_load - relief - target
                if destination_load + burden > target:
                    rise += destination_load + burden - target
                if size > destination_room:
                    rise += (size - destination_room) * size_weight
                if -size > source_room:
                    rise -= (size + source_room) * size_weight
                if not rise < allowance:
                    if swapping or machine_of[partner] != destination:
                        break
                    swapping, overlap_unpriced = True, not net_sets[vertex].isdisjoint(net_sets[partner])
                    row = added[partner]
                    relief -= row[source]
                    burden -= row[destination]
                    size -= sizes[partner]
                elif overlap_unpriced:
                    overlap_unpriced = False
                    relief -= self._false_saving(vertex, partner, source)
                    burden += self._false_saving(vertex, partner, destination)
                else:
                    if swapping:
                        self._move(partner, source)
                    self._move(vertex, destination)
                    if loads[source] < self.best_load > loads[destination]:
                        self._note_if_best()
                    break

    def _false_saving(self, vertex: int, partner: int, machine: int) -> float:
        """What the table credits to `machine` for nets that hold both vertices, which a swap leaves as they were."""
        saving = 0.0
        for net in sorted(self._net_sets[vertex] & self._net_sets[partner]):
            members, cost = self.problem.nets[net]
            present = 1 if len(members) == 2 else self._counts[net][machine]
            saving += cost * ((present == 1) + (present == len(members) - 1))
        self.work += 2
        return saving * self._link_costs[machine]

    def _note_if_best(self) -> None:
        largest = max(self._loads)
        if largest < self.best_load and min(self._room) >= 0:
            self.best_load = largest
            self.best = self.assignment

    def _draw_pairs(self, count: int, rng: np.random.Generator) -> tuple[list[int], list[int]]:
        """Vertices to move, each with a neighbour to join or the complement of a machine to go to."""
        vertices = rng.integers(self.problem.vertex_count, size=count)
        guides = ~rng.integers(self.problem.machine_count, size=count)
        nets, members = self.problem.incidence
        if len(nets):
            guided = count * 3 // 4
            picks = rng.integers(len(nets), size=guided)
            slots = rng.permutation(count)[:guided]
            vertices[slots], guides[slots] = members[picks], self.problem.draw_neighbours(picks, rng)
        return vertices.tolist(), guides.tolist()

    def _move(self, vertex: int, destination: int) -> None:
        machine_of, added = self._machine_of, self._added_load
        source = machine_of[vertex]
        machine_of[vertex] = destination
        self._loads[source] -= added[vertex][source]
        self._loads[destination] += added[vertex][destination]
        self._room[source] += self._sizes[vertex]
        self._room[destination] -= self._sizes[vertex]
        source_link, destination_link = self._link_costs[source], self._link_costs[destination]
        for neighbour, swing in self._pairs[vertex]:
            row = added[neighbour]
            row[source] += swing * source_link
            row[destination] -= swing * destination_link
        work = 2 + len(self._pairs[vertex]) // 4
        for members, cost, counts in self._wide_nets[vertex]:
            counts[source] -= 1
            left, met, others = counts[source], counts[destination], len(members) - 1
            counts[destination] += 1
            work += 1
            if 1 < left < others - 1 and 1 < met < others - 1:
                continue
            work += others // 3
            for neighbour in members:
                if neighbour != vertex:
                    home = machine_of[neighbour]
                    # Counted among the vertices other than these two.
                    on_source, on_destination = left - (home == source), met - (home == destination)
                    if on_source == 0 or on_source == others - 1:
                        added[neighbour][source] += cost * source_link
                    if on_destination == 0 or on_destination == others - 1:
                        added[neighbour][destination] -= cost * destination_link
        self.work += work


def _added_loads(problem: Hypergraph, assignment: Indices, counts: Indices) -> Floats:
    """By vertex and machine: how much more the machine carries with the vertex than without."""
    nets, vertices = problem.incidence
    others_there = counts[nets]
    others_there[np.arange(len(nets)), assignment[vertices]] -= 1
    others = others_there.sum(axis=1, keepdims=True)
    charges = ((others_there == 0) * 1.0 - (others_there == others)) * problem.net_costs[nets, None]
    traffic = np.zeros_like(problem.times)
    np.add.at(traffic, vertices, charges)
    return problem.times + traffic * problem.link_costs
