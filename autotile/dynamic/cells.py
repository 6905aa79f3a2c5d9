"""Cuts the ranges into cells, in each of which a few seeds come near the best of all."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotile.dynamic.sampling import Sizes, sample

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Costs = Callable[[Ints, Sequence[Sizes]], Floats]  # by candidate and size

HOPELESS = 4000  # the excess of what does not fit
_SAMPLES = 240  # in a cell
_MOST_CELLS = 64
_TOLERANCE = 15
_FAR = 100  # a candidate that is so far behind at every sample is not tried again


def loss(excess: Any) -> Any:
    """Return a sum of excesses in which the worst count most. It is an integer, so that all machines agree."""
    return (excess * (excess + 30)).sum(axis=-1)


def excess_of(costs: Floats) -> Ints:
    """Return the thousandths by which each row is over the best in its column."""
    best = np.minimum(costs.min(axis=0), np.finfo(float).max)
    return np.asarray(np.minimum((costs / best - 1) * 1000, HOPELESS), np.int64)


def cover(excess: Ints, most: int) -> tuple[list[int], Ints]:
    """Return up to `most` rows whose minimum is low in every column, and that minimum."""
    chosen: list[int] = []
    reached = np.full(excess.shape[1], HOPELESS)
    while len(chosen) < most:
        losses = loss(np.minimum(excess, reached))
        if chosen and loss(reached) - losses.min() < 4 * len(reached):
            break
        chosen.append(int(losses.argmin()))
        reached = np.minimum(reached, excess[chosen[-1]])
    for place in range(len(chosen) if len(chosen) > 1 else 0):  # choose each again, given the others
        others = excess[chosen[:place] + chosen[place + 1 :]].min(axis=0)
        chosen[place] = int(loss(np.minimum(excess, others)).argmin())
    return sorted(set(chosen)), excess[chosen].min(axis=0)


class Cell:
    def __init__(self, box: Sequence[range], shortlist: Ints, sizes: list[Sizes], costs: Floats, seeds: int) -> None:
        self.box, self.shortlist, self.sizes, self.costs, self.excess = box, shortlist, sizes, costs, excess_of(costs)
        rows, reached = cover(self.excess, seeds)
        self.picks: list[int] = shortlist[rows].tolist()
        self.worst = int(reached.max())
        self.axis, self.threshold = -1, 0
        self.halves: list[Cell] = []

    def cut(self, seeds: int) -> tuple[int, int]:
        """Return the best axis to halve, and its geometric middle, which ends the lower half. Long sides come first."""
        columns, found = np.array(self.sizes).T, []
        octaves = [(side.stop // side.start).bit_length() for side in self.box]
        for axis, side in enumerate(self.box):
            if len(side) > 1:
                threshold = min(math.isqrt(side[0] * side[-1]), side[-2])
                lower = columns[axis] <= threshold
                left = sum(loss(cover(self.excess[:, half], seeds)[1]) for half in (lower, ~lower) if half.any())
                found.append(((int(left) + 1000) // (1 + octaves[axis]), axis, threshold))
        return min(found)[1:]

    def half(self, box: Sequence[range], near: Ints, price: Costs, seeds: int) -> Cell:
        """It keeps its share of the samples, and the candidates that do well on those or come from `near` it."""
        inside = [n for n, sizes in enumerate(self.sizes) if all(map(range.__contains__, box, sizes))]
        leaders = np.argsort(self.excess, axis=0, kind="stable")[:2]
        hopeful = self.excess[:, inside].min(axis=1, initial=_FAR * (len(inside) >= _SAMPLES // 8)) < _FAR
        rows = np.flatnonzero(np.isin(self.shortlist, near) & hopeful | np.isin(self.shortlist, self.picks))
        rows = np.union1d(rows, leaders[:, inside].ravel())
        known = dict.fromkeys(self.sizes[n] for n in inside)
        fresh = [sizes for sizes in sample(box, _SAMPLES) if sizes not in known][: max(_SAMPLES - len(known), 0)]
        costs = np.hstack([self.costs[np.ix_(rows, np.array(inside, int))], price(self.shortlist[rows], fresh)])
        return Cell(box, self.shortlist[rows], [*known, *fresh], costs, seeds)


def divide(box: Sequence[range], homes: Sequence[tuple[Sizes, int]], price: Costs, seeds: int) -> Cell:
    """Return the root of a tree of cells, halving the worst served first. `homes` has each candidate's sizes."""
    origins, numbers = np.array([sizes for sizes, _ in homes]), np.array([number for _, number in homes])
    # A key that serves only where some sizes are 1 would meet too few samples, but for those that it came from.
    everyone, sizes = (
        np.unique(numbers),
        list(dict.fromkeys([*sample(box, _SAMPLES), *(s for s, _ in homes if 1 in s)])),
    )
    root = Cell(box, everyone, sizes, price(everyone, sizes), seeds)
    pending, count = [(-root.worst, 0, root)], 1
    while pending and len(pending) < _MOST_CELLS and -pending[0][0] > _TOLERANCE:
        *_, cell = heapq.heappop(pending)
        if all(len(side) == 1 for side in cell.box):
            continue
        cell.axis, cell.threshold = axis, threshold = cell.cut(seeds)
        for side in (range(cell.box[axis].start, threshold + 1), range(threshold + 1, cell.box[axis].stop)):
            half = [side if k == axis else values for k, values in enumerate(cell.box)]
            lows, highs = np.array([(values[0], values[-1]) for values in half]).T
            near = ((origins * 2 >= lows) & (origins <= highs * 2)).all(axis=1)
            cell.halves.append(child := cell.half(half, numbers[near], price, seeds))
            heapq.heappush(pending, (-child.worst, count := count + 1, child))
    return root
