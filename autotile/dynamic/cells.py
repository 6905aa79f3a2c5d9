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
Excess = Callable[[Ints, Sequence[Sizes]], Ints]  # by candidate and size: thousandths over the best of those

HOPELESS = 4000  # the excess of what does not fit
_SAMPLES = 240  # in a cell
_MOST_CELLS = 64
_TOLERANCE = 15


def loss(excess: Any) -> Any:
    """Return a sum of excesses in which the worst count most. It is an integer, so that all machines agree."""
    return (excess * (excess + 30)).sum(axis=-1)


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
    def __init__(self, box: Sequence[range], shortlist: Ints, excess: Excess, seeds: int) -> None:
        self.box, self.shortlist = box, shortlist
        self.sizes = sample(box, _SAMPLES)
        self.excess = excess(shortlist, self.sizes)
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


def divide(box: Sequence[range], homes: Sequence[tuple[Sizes, int]], excess: Excess, seeds: int) -> Cell:
    """Return the root of a tree of cells, halving the worst served first. `homes` has each candidate's sizes."""
    origins, numbers = np.array([sizes for sizes, _ in homes]), np.array([number for _, number in homes])
    root = Cell(box, np.unique(numbers), excess, seeds)
    pending, count = [(-root.worst, 0, root)], 1
    while pending and len(pending) < _MOST_CELLS and -pending[0][0] > _TOLERANCE:
        *_, cell = heapq.heappop(pending)
        if all(len(side) == 1 for side in cell.box):
            continue
        cell.axis, cell.threshold = axis, threshold = cell.cut(seeds)
        # Each half keeps the candidates that are among the best anywhere in the cell, and those from sizes near it.
        leaders = cell.shortlist[np.argsort(cell.excess, axis=0, kind="stable")[:2].ravel()]
        for side in (range(cell.box[axis].start, threshold + 1), range(threshold + 1, cell.box[axis].stop)):
            half = [side if k == axis else values for k, values in enumerate(cell.box)]
            lows, highs = np.array([(values[0], values[-1]) for values in half]).T
            near = ((origins * 2 >= lows) & (origins <= highs * 2)).all(axis=1)
            child = Cell(half, np.unique(np.concatenate([leaders, numbers[near], cell.picks])), excess, seeds)
            cell.halves.append(child)
            heapq.heappush(pending, (-child.worst, count := count + 1, child))
    return root
