"""Search for a balanced assignment by annealing clusters of vertices, coarse to fine."""

from __future__ import annotations

import math

import numpy as np

from fxplace.planning.annealing import Annealer, Energy
from fxplace.planning.hypergraph import Hypergraph, Indices, Score

P = dict(
    w=0.3,
    gap=0.01,
    hot=0.02,
    cold=0.0005,
    sweeps=20,
    starts=8,
    work=2.5e6,
    lo=0.002,
    hi=0.02,
    cap=0.5,
    fresh=0.05,
    fs=40,
)


def improve(problem: Hypergraph, start: Indices, effort: float) -> Indices:
    search = _Search(problem, start)
    budget = effort * min(P["work"], 60 * problem.vertex_count**2 * problem.machine_count / 7 * 2)
    pool = [(problem.score(start), start)]
    while search.work < budget * 0.3:
        pool.append(search.cycle(None))
    for share, keep in ((0.55, 6), (0.8, 3), (1.0, 1)):
        pool = sorted(pool, key=lambda entry: entry[0])[:keep]
        turn = 0
        while search.work < budget * share:
            index = turn % len(pool)
            turn += 1
            found = search.cycle(pool[index][1])
            if found[0] <= pool[index][0]:
                pool[index] = found
    return min(pool, key=lambda entry: entry[0])[1]


class _Search:
    def __init__(self, problem: Hypergraph, start: Indices) -> None:
        self.problem = problem
        self.rng = np.random.default_rng(int(P.get("seed", 0)))
        self.work = 0
        self.best = problem.score(start)
        self.start = start
        allowed = np.isfinite(problem.times)
        fastest = problem.times.min(axis=1)
        taken = np.where(allowed, problem.times, 0).sum(axis=0)
        ideal = (allowed * fastest[:, None]).sum(axis=0)
        self.speeds = np.divide(ideal, taken, out=np.ones_like(taken), where=ideal > 0)
        self.size_weight = 2.0

    def cycle(self, assignment: Indices | None) -> tuple[Score, Indices]:
        problem, rng = self.problem, self.rng
        fresh = assignment is None
        scale = self.best.largest_load or 1.0
        current = np.zeros(problem.vertex_count, dtype=np.intp) if assignment is None else assignment
        levels = [problem]
        maps = []
        limit = scale * P["cap"] * rng.uniform(0.3, 1)
        while levels[-1].vertex_count > 2 * problem.machine_count:
            clusters = _cluster(levels[-1], current, limit, rng)
            self.work += 12 * levels[-1].vertex_count
            if clusters.max() + 1 > 0.9 * levels[-1].vertex_count:
                break
            levels.append(levels[-1].contract(clusters))
            maps.append(clusters)
            coarse = np.empty(levels[-1].vertex_count, dtype=np.intp)
            coarse[clusters] = current
            current = coarse
        if fresh:
            current = levels[-1].times.argmin(axis=1)
        size_scale = max(problem.sizes.sum() / problem.machine_count, 1e-300)
        hot = P["fresh"] if fresh else math.exp(rng.uniform(math.log(P["lo"]), math.log(P["hi"])))
        steps = np.geomspace(hot * scale, P["cold"] * scale, len(levels) + 1)
        weights = (P["w"] * self.speeds).tolist()
        found = []
        for depth, level in enumerate(reversed(levels)):
            annealer = Annealer(level, current)
            energy = Energy(scale * (1 - P["gap"]), weights, self.size_weight * scale / size_scale)
            count = int(P["sweeps"] * level.vertex_count + P["fs"] * min(level.vertex_count, 50))
            annealer.run(energy, np.geomspace(steps[depth], steps[depth + 1] if maps else steps[-1] / 5, count), rng)
            self.work += annealer.work + 8 * level.vertex_count + 400
            current = annealer.assignment
            found.append(current)
            if annealer.best is not None:
                found.append(annealer.best)
            found = [min(found, key=level.score)]
            if maps:
                clusters = maps.pop()
                current = current[clusters]
                found = [each[clusters] for each in found]
        overfull = problem.score(current).excess_size > 0
        self.size_weight = min(max(self.size_weight * (2 if overfull else 0.8), 0.1), 1e6)
        score = problem.score(found[0])
        self.best = min(self.best, score)
        return score, found[0]


def _cluster(problem: Hypergraph, assignment: Indices, limit: float, rng: np.random.Generator) -> Indices:
    count = problem.vertex_count
    machine_of = assignment.tolist()
    times = problem.times.min(axis=1).tolist()
    sizes = problem.sizes.tolist()
    size_limit = problem.capacities.max() / 2
    allowed = [row.tobytes() for row in np.isfinite(problem.times)]
    nets, members = problem.incidence
    widths = np.bincount(nets)
    first = np.cumsum(widths) - widths
    picks = np.arange(len(nets))
    others = members[
        first[nets]
        + (picks - first[nets] + 1 + (rng.random(len(nets)) * (widths[nets] - 1)).astype(np.intp)) % widths[nets]
    ]
    t = np.array(times) + limit * 0.01
    rating = (
        problem.net_costs[nets]
        / (widths[nets] - 1)
        / (t[members] * t[others]) ** P.get("pw", 0.5)
        * rng.lognormal(0, P.get("noise", 0.5), len(nets))
    )
    order = np.argsort(-rating, kind="stable")
    parent = list(range(count))
    left = count
    for a, b in zip(members[order].tolist(), others[order].tolist(), strict=True):
        if machine_of[a] != machine_of[b] or allowed[a] != allowed[b]:
            continue
        while parent[a] != a:
            a = parent[a]
        while parent[b] != b:
            b = parent[b]
        if a != b and times[a] + times[b] <= limit and sizes[a] + sizes[b] <= size_limit:
            parent[b] = a
            times[a] += times[b]
            sizes[a] += sizes[b]
            left -= 1
            if left <= count * P.get("shrink", 0.55):
                break
    roots = np.array(parent)
    while (roots[roots] != roots).any():
        roots = roots[roots]
    return np.unique(roots, return_inverse=True)[1]
