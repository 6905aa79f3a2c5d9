"""Finds the incumbent, and shrinks the problem before SCIP sees it.

A box takes a run of neighbouring candidates from each group, and each factor at its least bounds all its points.
Boxes that can match the incumbent are cut into smaller ones, thousands at a time, until they are points.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from autotile.solve.pool import Pool
from autotile.solve.space import Floats, Ints
from autotile.solve.tableau import Factor, Tableau

_FAN = 4  # runs that one is cut into
_DIVE, _BATCH = 24, 512  # boxes cut at once: until an incumbent is found, and after


class _Cut(NamedTuple):
    """Cuts each run of one group into `fan`, after which all groups have runs of these lengths and least factors."""

    place: int
    fan: int
    runs: tuple[int, ...]


class _Boxes(NamedTuple):
    cuts: int  # made so far
    runs: Ints  # by group and box, the number of the run
    bounds: Floats

    def keeping(self, kept: Ints) -> _Boxes:
        return _Boxes(self.cuts, self.runs[:, kept], self.bounds[kept])


def presolve(tableau: Tableau, pool: Pool, budget: int) -> tuple[Tableau | None, float, int]:
    """What is left to search after `budget` boxes, if anything; a lower bound on all points; and the boxes used."""
    sizes = tableau.sizes
    cuts = _schedule(tableau)
    tables: dict[tuple[int, int], Factor] = {}

    def least(place: int, run: int) -> Factor:
        if (place, run) not in tables:
            tables[place, run] = tableau.factors[place].least(run)
        return tables[place, run]

    stack = [_Boxes(0, np.zeros((len(sizes), 1), np.int64), np.array([tableau.least()]))]
    used, width, floor = 0, _DIVE, math.inf
    while stack and used < budget:
        boxes = stack.pop()
        hopeful = boxes.bounds <= pool.limit(tableau.model, tableau.goal)
        alive = np.flatnonzero(hopeful)
        floor = boxes.bounds.min(where=boxes.cuts == len(cuts) or ~hopeful, initial=floor)
        if not len(alive):
            width = _BATCH
            continue
        if boxes.cuts == len(cuts):
            pool.offer_all(tableau, boxes.bounds, list(boxes.runs))
            width = _BATCH
            continue
        if len(alive) > width:
            alive = alive[np.argsort(boxes.bounds[alive], kind="stable")]
            stack.append(boxes.keeping(alive[width:]))
        runs, cut = boxes.runs[:, alive[:width]], cuts[boxes.cuts]
        others = [least(place, run).at(runs[place]) for place, run in enumerate(cut.runs) if place != cut.place]
        finer = least(cut.place, cut.runs[cut.place])
        numbers = runs[cut.place][:, None] * cut.fan + np.arange(cut.fan)
        parents, _ = inside = np.nonzero(numbers < finer.table.shape[1])
        children = runs[:, parents]
        children[cut.place] = numbers[inside]
        monomials = finer.at(children[cut.place])
        if others:
            monomials *= math.prod(others[1:], start=others[0])[:, parents]
        stack.append(_Boxes(boxes.cuts + 1, children, tableau.figures(monomials)))
        used += len(parents)

    limit = pool.limit(tableau.model, tableau.goal)
    left = [boxes.keeping(np.flatnonzero(boxes.bounds <= limit)) for boxes in stack]
    if not any(len(boxes.bounds) for boxes in left):
        return None, min([floor, *(boxes.bounds.min() for boxes in stack)]), used
    for place, size in enumerate(sizes):
        kept = np.zeros(size, bool)
        for boxes in left:
            run = cuts[boxes.cuts - 1].runs[place] if boxes.cuts else size
            kept |= np.isin(np.arange(size) // run, boxes.runs[place])
        tableau = tableau.keeping(place, kept)
    return tableau, 0, used


def _schedule(tableau: Tableau) -> list[_Cut]:
    """Always cut the group whose runs are longest."""
    sizes = tableau.sizes
    runs = [1 << (size - 1).bit_length() for size in sizes]
    weights = [W if size == 2 else 1 for size in sizes]
    cuts = []
    while any(run > 1 for run in runs):
        place = max((p for p, run in enumerate(runs) if run > 1), key=lambda p: runs[p] * weights[p])
        fan = min(_FAN, runs[place])
        runs[place] //= fan
        cuts.append(_Cut(place, fan, tuple(runs)))
    return cuts


W = 4
