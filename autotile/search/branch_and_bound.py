"""The default search: branch and bound on one tableau, vectorised.

A box takes a run of neighbouring candidates from each group, and each factor at its least bounds all its points.
Boxes that can match the incumbent are cut into smaller ones, hundreds at a time, until they are points.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from operator import imul
from typing import NamedTuple

import numpy as np

from autotile.search.branching import Ints
from autotile.search.matrices import Floats, multiplied
from autotile.search.pool import Pool
from autotile.search.tableau import Factor, Tableau

_DIVE, _BATCH = 256, 1500  # boxes made at once: on the way to a first point, and after
_AT_ONCE = 1 << 14  # monomials of boxes. More leave the cache, and take fresh pages from the system each time
_FEW = 256  # so few boxes are cut again at once: bounding them would cost more than it saves


class _Boxes(NamedTuple):
    cuts: int  # made so far
    runs: Ints  # by group and box, the number of the run
    bounds: Floats

    def keeping(self, kept: Ints) -> _Boxes:
        return _Boxes(self.cuts, self.runs[:, kept], self.bounds[kept])


class _Depth:
    """Bounds the boxes that have had the same cuts. The monomials that are 0 in all of them are left out."""

    def __init__(self, rows: Floats, factors: Sequence[Factor]) -> None:
        common = np.ones(rows.shape[1])  # of the groups that are still one run
        for factor in factors:
            if factor.table.shape[1] == 1:
                common *= factor.table.take(factor.index)
        (live,) = common.nonzero()
        self.rows = rows.take(live, axis=1) * common.take(live)
        self.varying = [(k, f.table, f.index.take(live)) for k, f in enumerate(factors) if f.table.shape[1] > 1]
        self.spread: dict[int, Floats] = {}  # by group, its factors with a row for each run

    def values(self, runs: Ints) -> Floats:
        """Of each row of the tableau, for each box."""
        step, found = max(_AT_ONCE // self.rows.shape[1], 1), []
        for start in range(0, runs.shape[1], step):
            factors = (
                self._factors(k, table, index, runs[k, start : start + step]) for k, table, index in self.varying
            )
            found.append(multiplied(self.rows, reduce(imul, factors).T))
        return found[0] if len(found) == 1 else np.concatenate(found, axis=1)

    def _factors(self, place: int, table: Floats, index: Ints, runs: Ints) -> Floats:
        if place not in self.spread:
            if table.shape[1] * len(index) > 2 * _AT_ONCE:
                return table.take(runs, axis=1).T.take(index, axis=1)
            self.spread[place] = table.T.take(index, axis=1)
        return self.spread[place].take(runs, axis=0)


class BranchAndBound:
    def __init__(self, tableau: Tableau, pool: Pool) -> None:
        self.tableau, self.pool = tableau, pool
        cuts = ((place, cut) for place, group in enumerate(tableau.groups) for cut in group.cuts)
        # A group that only takes up space is left to the end: until then it is at its least.
        priced = tableau.rows[: 3 * tableau.lanes].any(axis=0)
        idle = [not factor.index[priced].any() for factor in tableau.factors]
        self.cuts = sorted(cuts, key=lambda item: (idle[item[0]], item[1].turn))
        self.factors = [[factor.least() for factor in tableau.factors]]  # after each cut
        self.depths: dict[int, _Depth] = {}
        self.stack = [_Boxes(0, np.zeros((len(tableau.factors), 1), np.int64), np.zeros(1))]
        self.boxes = 0  # bounded so far
        self.floor = math.inf  # of the boxes that are done with

    @property
    def bound(self) -> float:
        """On all points."""
        return float(min([self.floor, *(boxes.bounds.min() for boxes in self.stack)]))

    def start(self) -> None:
        """Make the first cuts, for a bound that tells how promising the tableau is."""
        while len(self.stack) == 1 and self.stack[0].cuts < len(self.cuts) and self.boxes < _FEW:
            self._step(_BATCH)

    def run(self, budget: int) -> None:
        """Until `budget` boxes are bounded in all. It first follows the best few down to points."""
        width = _BATCH if self.pool.worst and self.pool.worst.model is self.tableau.model else _DIVE
        while self.stack and self.boxes < budget:
            width = width if self._step(width) else _BATCH

    def dive(self) -> None:
        """Follow the best few boxes down to points, once. It is SCIP's heuristic, and proves nothing for it."""
        while self.stack and self._step(_DIVE):
            pass

    def finished(self) -> bool:
        """Whether no box is left that could matter."""
        limit = self.pool.limit(self.tableau.model, self.tableau.goal)
        return all(boxes.bounds.min() > limit for boxes in self.stack)

    def _step(self, width: int) -> bool:
        """Cut the best of the newest boxes. False if they were points, or hopeless."""
        tableau, boxes = self.tableau, self.stack.pop()
        hopeful = boxes.bounds <= self.pool.limit(tableau.model, tableau.goal)
        alive, done = np.flatnonzero(hopeful), boxes.cuts == len(self.cuts)
        self.floor = boxes.bounds.min(where=done or ~hopeful, initial=self.floor)
        if len(alive) and done:
            self.pool.offer_all(tableau, boxes.bounds, list(boxes.runs))
        if not len(alive) or done:
            return False
        width = math.ceil(width / self.cuts[boxes.cuts][1].fan)
        if len(alive) > width:
            alive = alive[np.argsort(boxes.bounds[alive], kind="stable")]
            self.stack.append(boxes.keeping(alive[width:]))
        runs, made = boxes.runs[:, alive[:width]], boxes.cuts
        while made == boxes.cuts or (made < len(self.cuts) and runs.shape[1] * self.cuts[made][1].fan <= 2 * _FEW):
            runs, made = self._cut(runs, made), made + 1
        if made not in self.depths:
            self.depths[made] = _Depth(tableau.rows, self.factors[made])
        self.stack.append(_Boxes(made, runs, tableau.combined(self.depths[made].values(runs))))
        self.boxes += runs.shape[1]
        return True

    def _cut(self, runs: Ints, made: int) -> Ints:
        place, cut = self.cuts[made]
        if len(self.factors) == made + 1:
            self.factors.append(list(self.factors[made]))
            self.factors[-1][place] = self.tableau.factors[place].least(cut.starts)
        first = cut.first[runs[place]]
        counts = cut.first[runs[place] + 1] - first
        children = runs.repeat(counts, axis=1)
        children[place] = np.arange(children.shape[1]) + (first - counts.cumsum() + counts).repeat(counts)
        return children
