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

_DIVE, _BATCH = 128, 1500  # boxes made at once: on the way to a first point, and after
_AT_ONCE = 1 << 14  # monomials of boxes. More leave the cache, and take fresh pages from the system each time
_FEW = 256  # so few boxes are cut again at once: bounding them would cost more than it saves


class _Boxes(NamedTuple):
    """In the order of their bounds."""

    cuts: int  # made so far
    runs: Ints  # by group and box, the number of the run
    bounds: Floats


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
        self.factors: dict[tuple[int, int], Factor] = {}  # by group and number of runs
        self.depths: dict[int, _Depth] = {}
        self.stack = [_Boxes(0, np.zeros((len(tableau.factors), 1), np.int64), np.zeros(1))]
        self.boxes = 0  # bounded so far
        self.floor = math.inf  # of the boxes that are done with

    @property
    def bound(self) -> float:
        """On all points."""
        return float(min([self.floor, *(boxes.bounds[0] for boxes in self.stack)]))

    def start(self) -> None:
        """Make the first cuts, for a bound that tells how promising the tableau is."""
        while self.stack and self.stack[-1].cuts < len(self.cuts) and self.boxes < _FEW:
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
        return all(boxes.bounds[0] > limit for boxes in self.stack)

    def _step(self, width: int) -> bool:
        """Cut the best of the newest boxes. False if they were points, or hopeless."""
        tableau, (made, runs, bounds) = self.tableau, self.stack.pop()
        alive = int(bounds.searchsorted(self.pool.limit(tableau.model, tableau.goal), "right"))
        if not alive or made == len(self.cuts):
            self.floor = min(self.floor, bounds[0])
            if alive:
                self.pool.offer_all(tableau, bounds[:alive], list(runs[:, :alive]))
            return False
        count = min(math.ceil(width / self.cuts[made][1].fan), alive)
        if count < len(bounds):
            self.stack.append(_Boxes(made, runs[:, count:], bounds[count:]))
        runs, made = self._cut(runs[:, :count], made)
        if made not in self.depths:
            self.depths[made] = self._depth(made)
        bounds = tableau.combined(self.depths[made].values(runs))
        order = bounds.argsort(kind="stable")
        self.stack.append(_Boxes(made, runs.take(order, axis=1), bounds.take(order)))
        self.boxes += len(order)
        return True

    def _cut(self, runs: Ints, made: int) -> tuple[Ints, int]:
        """Make one cut, and more while the boxes stay few. Return those, and the number of cuts that they have had."""
        count, firsts = float(runs.shape[1]), dict[int, Ints]()
        for place, cut in self.cuts[made:]:
            if (count := count * cut.fan) > 2 * _FEW and firsts:
                break
            firsts[place], made = cut.first.take(firsts[place]) if place in firsts else cut.first, made + 1
        for place, first in firsts.items():
            ends = first[1:].take(runs[place])
            counts = ends - first.take(runs[place])
            runs = runs.repeat(counts, axis=1)
            np.add(np.arange(runs.shape[1]), (ends - counts.cumsum()).repeat(counts), out=runs[place])
        return runs, made

    def _depth(self, made: int) -> _Depth:
        last, factors = dict(self.cuts[:made]), []
        for place, factor in enumerate(self.tableau.factors):
            starts = last[place].starts if place in last else None
            if (key := (place, 1 if starts is None else len(starts))) not in self.factors:
                self.factors[key] = factor.least(starts)
            factors.append(self.factors[key])
        return _Depth(self.tableau.rows, factors)
