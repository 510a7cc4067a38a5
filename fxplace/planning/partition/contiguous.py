"""The best split of a hypergraph's vertices into consecutive runs, one a machine.

A split is held as its boundaries: machine `m` runs the vertices from `boundaries[m]` up to `boundaries[m + 1]`.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fxplace.planning.partition.hypergraph import Floats, Hypergraph, Indices, sum_by

# The most (machine, start, end) triples that one pass prices. Past it, only some boundaries are tried.
_MAX_RUNS = 5_000_000
_THINNED_RUNS = 1_000_000
# Differences of running totals are inexact, so loads this close count as equal.
_SLACK = 1 + 1e-9


def split_contiguously(problem: Hypergraph) -> Indices | None:
    """Minimise the largest load, then the traffic. None if no split fits.

    The result is exact unless the load bound rules out too few runs, which takes thousands of vertices and a load
    far above the average time. Then the boundaries are chosen from a sample, and from around the best so far.
    """
    everywhere = np.arange(problem.vertex_count + 1)
    runs = _Runs(problem, everywhere)
    boundaries = runs.split_by_time_alone()
    if boundaries is None:
        return None
    for reach in (0, 1):
        bound = problem.score(_assignment(boundaries)).largest_load
        count = runs.count(bound)
        if count <= _MAX_RUNS:
            return _assignment(runs.best_split(bound))
        stride = math.ceil(math.sqrt(count / _THINNED_RUNS))
        radius = reach * min(stride, 128 // problem.machine_count + 1)
        nearby = np.clip(boundaries[:, None] + np.arange(-radius, radius + 1), 0, problem.vertex_count)
        sample = np.union1d(_narrowest_places(problem, stride), nearby)
        boundaries = sample[_Runs(problem, sample).best_split(bound)]
    return _assignment(boundaries)


def _assignment(boundaries: Indices) -> Indices:
    return np.repeat(np.arange(len(boundaries) - 1), np.diff(boundaries))


def _narrowest_places(problem: Hypergraph, stride: int) -> Indices:
    """Of every `stride` boundaries, the one that the least cost crosses."""
    count = problem.vertex_count + 1
    first = np.array([net.vertices[0] for net in problem.nets], dtype=np.intp)
    last = np.array([net.vertices[-1] for net in problem.nets], dtype=np.intp)
    crossing = np.cumsum(sum_by(first + 1, problem.net_costs, count) - sum_by(last + 1, problem.net_costs, count))
    windows = np.pad(crossing, (0, -count % stride), constant_values=np.inf).reshape(-1, stride)
    places: Indices = np.arange(0, count, stride) + windows.argmin(axis=1)
    return places


def _running_total(values: Floats) -> Floats:
    return np.concatenate([np.zeros((*values.shape[:-1], 1)), np.cumsum(values, axis=-1)], axis=-1)


def _looking_back(values: Floats, width: int) -> Floats:
    """A view in which `[end, length]` is `values[end - length]`, or 0 before the beginning."""
    backwards = np.concatenate([values[::-1], np.zeros(width - 1)])
    return sliding_window_view(backwards, width)[::-1]


class _Runs:
    """Prices the runs that start and end at `places`. Boundaries here are indices into `places`."""

    def __init__(self, problem: Hypergraph, places: Indices) -> None:
        self.problem = problem
        self.places = places
        self.last = len(places) - 1
        times = np.ascontiguousarray(problem.times.T)
        barred = np.isinf(times)
        self.time_before = _running_total(np.where(barred, 0.0, times)).take(places, axis=1)
        size_before = _running_total(problem.sizes)[places]
        barred_before = _running_total(barred.astype(np.float64))[:, places]
        # By machine and end: the first start that capacity and pins allow.
        self.first_fitting = [
            np.maximum(np.searchsorted(size_before, size_before - capacity), np.searchsorted(bars, bars))
            for capacity, bars in zip(problem.capacities, barred_before, strict=True)
        ]

    def split_by_time_alone(self) -> Indices | None:
        """A quick split that ignores traffic, to bound the search. It exists whenever any split does."""
        boundaries = self._fill_from_the_end(math.inf)
        if boundaries[0] > 0:
            return None
        low, high = 0.0, float(self.time_before[:, -1].max())
        for _ in range(24):
            middle = (low + high) / 2
            attempt = self._fill_from_the_end(middle)
            if attempt[0] == 0:
                boundaries, high = attempt, middle
            else:
                low = middle
        return np.array(boundaries, dtype=np.intp)

    def count(self, bound: float) -> int:
        """How many runs `best_split` would price."""
        return sum((ends.stop - ends.start) * (int(longest.max()) + 1) for ends, longest in self._windows(bound))

    def best_split(self, bound: float) -> Indices:
        """The best split, given that one exists with no load above `bound`."""
        windows = list(self._windows(bound))
        cut_costs = self._cut_costs(max(int(longest.max()) for _, longest in windows) + 1)
        nothing_placed = np.full(self.last + 1, np.inf)
        nothing_placed[0] = 0.0

        tables = []
        largest = nothing_placed
        for machine, (ends, longest) in enumerate(windows):
            width = int(longest.max()) + 1
            time_before = self.time_before[machine]
            loads = time_before[ends, None] - _looking_back(time_before, width)[ends]
            loads += self.problem.link_costs[machine] * cut_costs[ends, :width]
            loads[np.arange(width) > longest[:, None]] = np.inf
            tables.append(loads)
            reached = np.maximum(loads, _looking_back(largest, width)[ends]).min(axis=1)
            largest = np.full(self.last + 1, np.inf)
            largest[ends] = reached

        # Traffic needs a pass of its own: the best split's prefix need not be the best split of that prefix.
        lengths = np.zeros((len(windows), self.last + 1), dtype=np.intp)
        traffic = nothing_placed
        for machine, ((ends, _), loads) in enumerate(zip(windows, tables, strict=True)):
            width = loads.shape[1]
            totals = self.problem.link_costs[machine] * cut_costs[ends, :width]
            totals += _looking_back(traffic, width)[ends]
            totals[loads > largest[-1] * _SLACK] = np.inf
            lengths[machine, ends] = totals.argmin(axis=1)
            traffic = np.full(self.last + 1, np.inf)
            traffic[ends] = totals[np.arange(len(totals)), lengths[machine, ends]]

        boundaries = [self.last]
        for length in lengths[::-1]:
            boundaries.append(boundaries[-1] - int(length[boundaries[-1]]))
        return np.array(boundaries[::-1], dtype=np.intp)

    def _fill_from_the_end(self, bound: float) -> list[int]:
        """The boundaries if each machine, from the last, takes all it can within `bound` seconds."""
        boundaries = [self.last]
        for time_before, first_fitting in zip(self.time_before[::-1], self.first_fitting[::-1], strict=True):
            end = boundaries[-1]
            boundaries.append(int(max(first_fitting[end], time_before.searchsorted(time_before[end] - bound))))
        return boundaries[::-1]

    def _windows(self, bound: float) -> Iterator[tuple[slice, Indices]]:
        """For each machine: where its run can end within `bound`, and the longest run to each such end."""
        bound = bound * _SLACK + 1e-12 * float(self.time_before[:, -1].max())
        earliest = self._fill_from_the_end(bound)
        latest = 0
        for machine, time_before in enumerate(self.time_before):
            starts = np.maximum(self.first_fitting[machine], np.searchsorted(time_before, time_before - bound))
            latest = bisect_right(starts, latest) - 1
            ends = slice(earliest[machine + 1], latest + 1)
            yield ends, np.arange(ends.start, ends.stop) - starts[ends]

    def _cut_costs(self, width: int) -> Floats:
        """By end and length: the cost of the nets that have vertices both in that run and outside it.

        A net is charged for each vertex in the run and refunded for each pair of successive ones, which leaves one
        charge. That is refunded too if the run holds its first and last vertex.
        """
        nets, vertices = self.problem.incidence
        segments = np.searchsorted(self.places, vertices, side="right") - 1
        costs = self.problem.net_costs
        successive = np.flatnonzero(nets[1:] == nets[:-1])
        every_net = np.arange(len(costs))
        firsts = segments[np.concatenate([successive, np.searchsorted(nets, every_net)])]
        lasts = segments[np.concatenate([successive + 1, np.searchsorted(nets, every_net, side="right") - 1])]
        refunds = np.concatenate([costs[nets[successive]], costs])

        # First, what the last segment of each run adds to the rest of the run.
        spans = lasts - firsts + 1
        short = spans < width
        table = sum_by(((lasts + 1) * width + spans)[short], -refunds[short], (self.last + 1) * width)
        table = table.reshape(-1, width)
        table[1:, 1:2] += sum_by(segments, costs[nets], self.last)[:, None]
        np.cumsum(table, axis=1, out=table)
        for end in range(1, self.last + 1):
            table[end, 1:] += table[end - 1, :-1]
        return np.maximum(table, 0.0, out=table)
