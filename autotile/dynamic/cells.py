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
    """The worst size counts for more than the mean. In whole numbers, so that every machine chooses alike."""
    return (excess * (excess + 30)).sum(axis=-1)


def cover(excess: Ints, most: int) -> tuple[list[int], Ints]:
    """A few rows whose least is low in every column, and that least."""
    chosen: list[int] = []
    reached = np.full(excess.shape[1], HOPELESS)
    while len(chosen) < most:
        losses = loss(np.minimum(excess, reached))
        if chosen and loss(reached) - losses.min() < 4 * len(reached):
            break
        chosen.append(int(losses.argmin()))
        reached = np.minimum(reached, excess[chosen[-1]])
    for place in range(len(chosen) if len(chosen) > 1 else 0):  # an early choice was a compromise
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
        """The axis and the greatest size of the lower half, in the geometric middle. Long sides are preferred."""
        columns, found = np.array(self.sizes).T, []
        octaves = [(own.stop // own.start).bit_length() for own in self.box]
        for axis, own in enumerate(self.box):
            if len(own) > 1:
                threshold = min(math.isqrt(own[0] * own[-1]), own[-2])
                lower = columns[axis] <= threshold
                left = sum(loss(cover(self.excess[:, half], seeds)[1]) for half in (lower, ~lower) if half.any())
                found.append(((int(left) + 1000) // (1 + octaves[axis]), axis, threshold))
        return min(found)[1:]


def divide(box: Sequence[range], homes: Sequence[tuple[Sizes, int]], excess: Excess, seeds: int) -> Cell:
    """The cell that is served worst is halved first. `homes` has the sizes that each candidate came from."""
    origins, numbers = np.array([sizes for sizes, _ in homes]), np.array([number for _, number in homes])
    root = Cell(box, np.unique(numbers), excess, seeds)
    pending, count = [(-root.worst, 0, root)], 1
    while pending and len(pending) < _MOST_CELLS and -pending[0][0] > _TOLERANCE:
        *_, cell = heapq.heappop(pending)
        if all(len(own) == 1 for own in cell.box):
            continue
        cell.axis, cell.threshold = axis, threshold = cell.cut(seeds)
        # What is among the best anywhere in the whole stays in the running, with all that was born nearby.
        leaders = cell.shortlist[np.argsort(cell.excess, axis=0, kind="stable")[:2].ravel()]
        for side in (range(cell.box[axis].start, threshold + 1), range(threshold + 1, cell.box[axis].stop)):
            half = [side if k == axis else own for k, own in enumerate(cell.box)]
            near = ((origins * 2 >= [own[0] for own in half]) & (origins <= [2 * own[-1] for own in half])).all(axis=1)
            own = Cell(half, np.unique(np.concatenate([leaders, numbers[near], cell.picks])), excess, seeds)
            cell.halves.append(own)
            heapq.heappush(pending, (-own.worst, count := count + 1, own))
    return root
