"""The oracle: every candidate tiling is evaluated, and nothing is pruned."""

from __future__ import annotations

import itertools

from autotile.solve.pool import Pool
from autotile.solve.space import tiling_of
from autotile.solve.tableau import Tableau

_SLICE = 1 << 15  # tilings evaluated at once


def enumerate_all(tableau: Tableau, pool: Pool) -> None:
    """The two largest groups form a grid, which is evaluated for each choice of the others."""
    sizes = [len(group) for group in tableau.groups]
    if len(sizes) < 2:
        cycles = tableau.cycles(tableau.weights(None, [0]), *tableau.factors)
        pool.offer_all(cycles, lambda at: tiling_of(tableau.groups, at[: len(sizes)]))
        return
    a, b = sorted(range(len(sizes)), key=sizes.__getitem__)[-2:]
    height = max(_SLICE // sizes[b], 1)
    choices = [
        range(0, size, height) if place == a else range(1 if place == b else size) for place, size in enumerate(sizes)
    ]
    for corner in itertools.product(*choices):
        first = tableau.factors[a][:, corner[a] : corner[a] + height]
        cycles = tableau.cycles(tableau.weights(corner, (a, b)), first, tableau.factors[b])

        def tiling(at: tuple[int, ...], corner: tuple[int, ...] = corner) -> tuple[tuple[int, ...], ...]:
            point = list(corner)
            point[a], point[b] = corner[a] + at[0], at[1]
            return tiling_of(tableau.groups, point)

        pool.offer_all(cycles, tiling)
