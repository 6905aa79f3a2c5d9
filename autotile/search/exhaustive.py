"""The oracle: every candidate of every loop is tried with every other."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from autotile.search.branching import Ints
from autotile.search.matrices import Floats
from autotile.search.pool import Pool
from autotile.search.tableau import Factor, Tableau

_SLICE = 1 << 13  # points evaluated at once


def enumerate_all(tableau: Tableau, pool: Pool) -> None:
    """A tiling's copies are enumerated unless it would lose even with the speed of several in the space of one."""
    sizes, factors = tableau.sizes, tableau.factors
    first_copies = 2 * len(tableau.model.loops)
    copies = [place for place in range(len(sizes)) if min(tableau.groups[place].columns) >= first_copies]
    loops = sorted((place for place in range(len(sizes)) if place not in copies), key=sizes.__getitem__)
    hopeful = math.prod([factors[place].least().at([0]) for place in copies], start=tableau.ones())
    shape = [sizes[place] for place in loops[:-1]]
    last = factors[loops[-1]].everywhere() if loops else tableau.ones()
    count, step = math.prod(shape), max(_SLICE // last.shape[1], 1)
    for start in range(0, count, step):
        heads = np.unravel_index(np.arange(start, min(start + step, count)), shape) if shape else ()
        others = math.prod([factors[place].at(head) for place, head in zip(loops, heads, strict=False)], start=hopeful)
        for found in _cheapest_first(tableau.across(others, last), pool, tableau):
            head, tail = np.divmod(found, last.shape[1])
            tiles = dict(zip(loops, [*(column[head] for column in heads), tail], strict=False))
            grid = np.indices([len(found), *(sizes[place] for place in copies)]).reshape(len(copies) + 1, -1)
            choices = [tiles[p][grid[0]] if p in tiles else grid[1 + copies.index(p)] for p in range(len(sizes))]
            monomials = math.prod(
                itertools.starmap(Factor.at, zip(factors, choices, strict=True)), start=tableau.ones()
            )
            pool.offer_all(tableau, tableau.figures(monomials), choices)


def _cheapest_first(bounds: Floats, pool: Pool, tableau: Tableau) -> Iterator[Ints]:
    """In batches, for as long as they may matter."""
    left = np.flatnonzero(bounds <= pool.limit(tableau.model, tableau.goal))
    left = left[np.argsort(bounds[left], kind="stable")]
    for start in range(0, len(left), 64):
        if bounds[left[start]] <= pool.limit(tableau.model, tableau.goal):
            yield left[start : start + 64]
