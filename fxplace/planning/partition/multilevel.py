"""Search for a balanced assignment by annealing clusters of vertices, coarse to fine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fxplace.planning.partition.annealing import Annealer, Energy
from fxplace.planning.partition.coarsening import find_clusters
from fxplace.planning.partition.hypergraph import Floats, Hypergraph, Indices, Score

# Work is counted in moves tried, and everything else by what it costs in those.
_LEAST_WORK = 60_000
_MOST_WORK = 2_500_000

# Fresh starts get the first share of the work. Then ever fewer of the best are refined: (until share, how many).
_FRESH_SHARE = 0.15
_ROUNDS = ((0.55, 8), (0.85, 3), (1.0, 1))

# Graphs ruled by traffic want heat and a distant target, and those ruled by packing want neither, so each run draws
# its settings from these ranges. All but the last are fractions of the best load so far.
_REHEAT = (0.003, 0.05)
_TARGET_GAP = (0.004, 0.08)
_CLUSTER_TIME = (0.15, 0.7)
_LOAD_WEIGHT = (0.03, 0.3)
_FRESH_HEAT = 0.06
_COOLING = 8
_FINAL_QUENCH = 5


class _Candidate(NamedTuple):
    score: Score
    assignment: Indices


def improve(problem: Hypergraph, starts: Sequence[Indices], effort: float) -> Indices:
    """The best assignment found, which is no worse than any of `starts`. Like them, it may be over capacity."""
    budget = effort * min(max(20 * problem.vertex_count**2 * problem.machine_count, _LEAST_WORK), _MOST_WORK)
    pool = [_Candidate(problem.score(start), start) for start in starts]
    search = _Annealing(problem, min(candidate.score for candidate in pool))
    while search.work < budget * _FRESH_SHARE:
        pool.append(search.anneal(None))
    for share, survivors in _ROUNDS:
        pool = sorted(pool, key=_score)[:survivors]
        while search.work < budget * share:
            candidate = pool.pop(0)
            pool.append(min(search.anneal(candidate.assignment), candidate, key=_score))
    return min(pool, key=_score).assignment


def _score(candidate: _Candidate) -> Score:
    return candidate.score


class _Annealing:
    """What successive annealing runs share: random numbers, the work done, and what they learn about scale."""

    def __init__(self, problem: Hypergraph, best: Score) -> None:
        self.work = 0
        self._problem = problem
        self._rng = np.random.default_rng(0)
        self._best = best
        self._speeds = _relative_speeds(problem)
        self._mean_size = float(problem.sizes.sum()) / problem.machine_count or 1.0
        self._size_penalty = 0.5

    def anneal(self, start: Indices | None) -> _Candidate:
        """Coarsen, then cool while refining. Begins afresh without a `start`."""
        scale = self._best.largest_load or 1.0
        levels, clusterings, current = self._coarsen(start, scale * self._draw(_CLUSTER_TIME))
        energy = Energy(
            target=scale * (1 - self._draw(_TARGET_GAP)),
            load_weights=(self._draw(_LOAD_WEIGHT) * self._speeds).tolist(),
            size_weight=self._size_penalty * scale / self._mean_size,
        )
        heat = scale * (_FRESH_HEAT if start is None else self._draw(_REHEAT))
        # With few vertices to a machine every move is a large one, and needs more heat to happen at all.
        graininess = max(1.0, 15 * self._problem.machine_count / self._problem.vertex_count)
        temperatures = np.geomspace(heat * graininess, heat / _COOLING, len(levels) + 1)
        temperatures[-1] /= _FINAL_QUENCH

        found: list[Indices] = []
        for level, (hot, cold) in zip(reversed(levels), pairwise(temperatures), strict=True):
            annealer = Annealer(level, current)
            moves = 20 * level.vertex_count + 40 * min(level.vertex_count, 50)
            annealer.run(energy, np.geomspace(hot, cold, moves), self._rng)
            self.work += annealer.work + (8 + level.machine_count // 4) * level.vertex_count + 400
            current = annealer.assignment
            found += [current] if annealer.best is None else [current, annealer.best]
            if clusterings:
                clusters = clusterings.pop()
                current, found = current[clusters], [min(found, key=level.score)[clusters]]

        # The gentlest penalty that keeps runs within capacity leaves them the most freedom.
        overfull = self._problem.score(current).excess_size > 0
        self._size_penalty = min(max(self._size_penalty * (2 if overfull else 0.8), 0.1), 1e6)
        best = min((_Candidate(self._problem.score(each), each) for each in found), key=_score)
        self._best = min(self._best, best.score)
        return best

    def _coarsen(self, start: Indices | None, time_limit: float) -> tuple[list[Hypergraph], list[Indices], Indices]:
        """Ever smaller problems, the clusters that lead from each to the next, and a start on the smallest."""
        levels, clusterings = [self._problem], []
        current = np.zeros(self._problem.vertex_count, dtype=np.intp) if start is None else start
        while (level := levels[-1]).vertex_count > max(12, 2 * level.machine_count):
            clusters = find_clusters(level, current, time_limit, self._rng)
            self.work += 12 * level.vertex_count
            if clusters.max() + 1 > 0.9 * level.vertex_count:
                break
            levels.append(level.contract(clusters))
            clusterings.append(clusters)
            current = current[np.unique(clusters, return_index=True)[1]]
        return levels, clusterings, level.times.argmin(axis=1) if start is None else current

    def _draw(self, bounds: tuple[float, float]) -> float:
        return math.exp(self._rng.uniform(math.log(bounds[0]), math.log(bounds[1])))


def _relative_speeds(problem: Hypergraph) -> Floats:
    """Each machine's speed on the vertices it may run, where 1 is as fast as any machine runs each.

    Weighting load by this makes work count alike everywhere, so that slow machines are not shunned.
    """
    allowed = np.isfinite(problem.times)
    taken = np.where(allowed, problem.times, 0.0).sum(axis=0)
    ideal = (allowed * problem.times.min(axis=1, keepdims=True)).sum(axis=0)
    speeds: Floats = np.divide(ideal, taken, out=np.ones_like(taken), where=ideal > 0)
    return speeds
