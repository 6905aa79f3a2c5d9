"""Cuts the ranges into cells, in each of which a few seeds come near the best of all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autotile.dynamic.arrays import Ints
from autotile.dynamic.covering import cover, excess_of, loss
from autotile.dynamic.pool import Pool
from autotile.dynamic.sampling import Sizes, sample
from autotile.search.matrices import Floats

_MOST_CELLS, _MOST_CELLS_IF_EMPTY = 64, 16  # the second is for a case of sizes at 0
_SAMPLES = 480  # in a cell
_FEW_SAMPLES = 30  # fewer rule no candidate out
_MOST_HOMES = 160  # of those samples, the sizes that candidates came from. Those are the hard ones
_TOLERANCE = 15  # thousandths. A cell that is served so well at every sample stays whole
_FEW_SEEDS = 0.5  # times a recipe's tries, in a cell that is served well
_MANY_SEEDS = 15  # in one that never is
_NEAR = 4  # a half may keep the candidates that came from up to so many times beyond it
_FAR = 100  # thousandths. A candidate that is so far behind at every sample is not tried again
_MOST_HOPEFUL = 400  # of the candidates that a half keeps without their leading at any sample


class Cell:
    """`costs` has a row for each candidate on the `shortlist`, and a column for each of the `sizes`."""

    def __init__(self, box: Sequence[range], shortlist: Ints, sizes: list[Sizes], costs: Floats, seeds: int) -> None:
        self.box, self.shortlist, self.sizes, self.costs, self.excess = box, shortlist, sizes, costs, excess_of(costs)
        self.losses = loss(self.excess)
        self.axis, self.threshold = -1, 0
        self.halves: list[Cell] = []
        self.pick(seeds)

    def pick(self, seeds: int) -> None:
        """Choose up to so many candidates for a launch to follow."""
        rows, reached = cover(self.losses, seeds)
        self.picks: list[int] = self.shortlist[rows].tolist()
        self.worst = int(reached.max())

    def halved(self, pool: Pool, seeds: int) -> list[_Half]:
        """Choose the cut, at the geometric middle of the side that gains most by it. Long sides come first."""
        columns, cuts = np.array(self.sizes).T, []
        for axis, side in enumerate(self.box):
            if len(side) > 1:
                threshold = min(math.isqrt(side[0] * side[-1]), side[-2])
                lower, octaves = columns[axis] <= threshold, (side.stop // side.start).bit_length()
                left = sum(cover(self.losses[:, half], seeds)[1].sum() for half in (lower, ~lower) if half.any())
                cuts.append(((int(left) + 1000) // (1 + octaves), axis, threshold))
        _, self.axis, self.threshold = min(cuts)
        before, side, after = self.box[: self.axis], self.box[self.axis], self.box[self.axis + 1 :]
        sides = range(side.start, self.threshold + 1), range(self.threshold + 1, side.stop)
        return [self._half([*before, side, *after], pool) for side in sides]

    def _half(self, box: Sequence[range], pool: Pool) -> _Half:
        """It keeps its share of the samples, and the candidates that do well on those or come from within it."""
        inside = np.flatnonzero(_within(np.array(self.sizes), box))
        homes = _thinned(np.flatnonzero(_within(pool.origins, box)))
        natives = np.flatnonzero(np.isin(self.shortlist, [*self.picks, *pool.everywhere, *pool.numbers[homes]]))
        rows = np.union1d(self._promising(inside, pool.numbers[_within(pool.origins, box, _NEAR)]), natives)
        known = dict.fromkeys(self.sizes[n] for n in inside)
        sizes = known | dict.fromkeys(pool.homes[n][0] for n in homes)
        sizes |= dict.fromkeys(sample(box, max(_samples(pool) - len(sizes), 0)))
        costs = self.costs[np.ix_(rows, inside)]
        return _Half(self, box, self.shortlist[rows], list(known), costs, list(sizes)[len(known) :])

    def _promising(self, columns: Ints, near: Ints) -> Ints:
        """Return the rows that lead in one of these columns, and those of the `near` candidates that come close."""
        excess = self.excess[:, columns]
        leaders = np.argsort(excess, axis=0, kind="stable")[:2].ravel()
        closest = excess.min(axis=1, initial=_FAR)
        judged = len(columns) >= _FEW_SAMPLES
        rows = np.flatnonzero(np.isin(self.shortlist, near) & (closest < _FAR + (not judged)))
        return np.union1d(leaders, rows[np.argsort(closest[rows], kind="stable")[:_MOST_HOPEFUL]])


class _Half(NamedTuple):
    """A cell whose `fresh` sizes are yet to be priced."""

    parent: Cell
    box: Sequence[range]
    shortlist: Ints
    known: list[Sizes]
    costs: Floats
    fresh: list[Sizes]


def divide(pool: Pool, tries: int) -> list[Cell]:
    """Return a tree of cells, the root first. The worst served are halved first."""
    # A key that serves only where some sizes are 1 would meet too few samples, but for those that it came from.
    homes = list(dict.fromkeys(home for home, _ in pool.homes))
    with_ones = (home for home in homes if 1 in home)
    sizes = list(dict.fromkeys([*sample(pool.box, _samples(pool)), *_thinned(homes), *with_ones]))
    everyone, seeds = np.arange(len(pool.candidates)), int(tries * _FEW_SEEDS)
    tree = [Cell(pool.box, everyone, sizes, pool.costs([(everyone, sizes)])[0], seeds)]
    while True:
        leaves = sorted((cell for cell in tree if not cell.halves), key=lambda cell: -cell.worst)
        poor = [cell for cell in leaves if cell.worst > loss(_TOLERANCE) and any(len(side) > 1 for side in cell.box)]
        room = (_MOST_CELLS_IF_EMPTY if pool.has_zeros else _MOST_CELLS) - len(leaves)
        halves = [half for cell in poor[: min(len(leaves) // 3 + 1, room)] for half in cell.halved(pool, seeds)]
        if not halves:
            break
        for half, costs in zip(halves, pool.costs([(half.shortlist, half.fresh) for half in halves]), strict=True):
            tree.append(Cell(half.box, half.shortlist, half.known + half.fresh, np.hstack([half.costs, costs]), seeds))
            half.parent.halves.append(tree[-1])
    for cell in poor:
        cell.pick(_MANY_SEEDS)
    return tree


def _samples(pool: Pool) -> int:
    """Half as many on the cube, where each takes longer to price, and for a case of sizes at 0."""
    on_cube = any(pool.pricers[form].recipe.program.matrix for form in pool.seeds)
    return _SAMPLES // 2 if on_cube or pool.has_zeros else _SAMPLES


def _within(points: Any, box: Sequence[range], margin: int = 1) -> Any:
    """Return, for each point, whether it is in the box, or at most so many times beyond it."""
    lows, highs = np.array([(side[0], side[-1]) for side in box]).T
    return ((points * margin >= lows) & (points <= highs * margin)).all(axis=1)


def _thinned(homes: Any) -> Any:
    return homes[:: len(homes) // _MOST_HOMES + 1]
