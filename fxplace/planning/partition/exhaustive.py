"""Branch and bound, cut short after a fixed amount of work.

It settles small problems exactly, and finds the tight packings that annealing can miss.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from fxplace.planning.partition.hypergraph import Hypergraph, Indices


class ExhaustiveSearch:
    """Places the vertices one by one. Loads only grow as it does, so a partial assignment bounds its completions."""

    def __init__(self, problem: Hypergraph, incumbent: Indices | None) -> None:
        self.best = incumbent
        self._problem = problem
        self._bound = (math.inf, math.inf) if incumbent is None else problem.score(incumbent)[1:]
        self._times: list[list[float]] = problem.times.tolist()
        self._sizes: list[float] = problem.sizes.tolist()
        self._capacities: list[float] = problem.capacities.tolist()
        self._link_costs: list[float] = problem.link_costs.tolist()
        self._machine_of = [0] * problem.vertex_count
        self._hosts: list[tuple[int, ...]] = [()] * len(problem.nets)
        self._used = [0.0] * problem.machine_count
        self._population = [0] * problem.machine_count
        self._identical = _earlier_identical(problem)
        # Deciding the hardest vertices first makes a doomed branch fail early.
        burden = problem.sizes if incumbent is None else problem.times.min(axis=1)
        pinned = np.isfinite(problem.times).sum(axis=1) == 1
        self._order: list[int] = np.lexsort((-burden, ~pinned)).tolist()

    def run(self, steps: float) -> bool:
        """Visit up to `steps` partial assignments, improving `best`. True if none is left, so `best` is optimal."""
        stack = [self._place(self._order[0], [0.0] * self._problem.machine_count, 0.0)]
        while stack and steps > 0:
            steps -= 1
            state = next(stack[-1], None)
            if state is None:
                stack.pop()
            elif len(stack) < len(self._order):
                stack.append(self._place(self._order[len(stack)], *state))
            else:
                self._bound = (max(state[0]), state[1])
                self.best = np.array(self._machine_of, dtype=np.intp)
        return not stack

    def _place(self, vertex: int, loads: list[float], traffic: float) -> Iterator[tuple[list[float], float]]:
        """Put the vertex on each promising machine in turn, yielding the loads and the traffic while it is there."""
        times, nets, hosts = self._times[vertex], self._problem.nets_of[vertex], self._hosts
        earlier_hosts = [hosts[net] for net in nets]
        for finish, machine in sorted((load + times[index], index) for index, load in enumerate(loads)):
            if finish == math.inf or finish > self._bound[0]:
                break
            used, same = self._used[machine], self._identical[machine]
            if used + self._sizes[vertex] > self._capacities[machine]:
                continue
            if same is not None and not self._population[same]:
                continue
            new_loads, new_traffic = loads.copy(), traffic
            new_loads[machine] = finish
            for net, present in zip(nets, earlier_hosts, strict=True):
                hosts[net] = present if machine in present else (*present, machine)
                if present and machine not in present:
                    # A net's first machine starts to pay only when a second joins.
                    for payer in hosts[net] if len(present) == 1 else (machine,):
                        charge = self._problem.nets[net].cost * self._link_costs[payer]
                        new_loads[payer] += charge
                        new_traffic += charge
            if (max(new_loads), new_traffic) < self._bound:
                self._machine_of[vertex] = machine
                self._used[machine] += self._sizes[vertex]
                self._population[machine] += 1
                yield new_loads, new_traffic
                self._population[machine] -= 1
                self._used[machine] = used
        for net, present in zip(nets, earlier_hosts, strict=True):
            hosts[net] = present


def _earlier_identical(problem: Hypergraph) -> list[int | None]:
    """For each machine, the last identical one before it. Filling identical machines in order skips mirror images."""
    latest: dict[int, int] = {}
    identical = []
    for machine, kind in enumerate(problem.machine_kinds):
        identical.append(latest.get(kind))
        latest[kind] = machine
    return identical
