"""Shrinks the problem before SCIP sees it, and finds the incumbent that SCIP starts from.

Descent over pairs of groups finds a good tiling. Probing then bounds the cost of each pair of candidates,
with the other groups' factors at their least, and drops the candidates that cannot match the incumbent.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from autotile.memory.program import Move
from autotile.solve.exhaustive import enumerate_all
from autotile.solve.model import Model
from autotile.solve.pool import Pool
from autotile.solve.space import Ints, tiling_of
from autotile.solve.tableau import Floats, Tableau

# A longer group is sampled in descent and probed in blocks, so a round costs the same at any extent.
_SIDE = 40
_MAX_SIDE = 640
_MAX_JOINED = 1 << 14
_NODE_COST = 50_000  # tilings that NumPy evaluates in the time that SCIP takes to find and cut off one


def cases(model: Model, tableau: Tableau) -> Iterator[Tableau]:
    """The space in parts on which the GEMM rule is settled: bounds that mix its two sides are weak."""
    if model.program.matrix:
        for loop in (k for k, loop in enumerate(model.loops) if loop.kind == "reduced"):
            place = next(p for p, group in enumerate(tableau.groups) if loop in group.loops)
            split = tableau.groups[place].columns()[loop][0] < model.loops[loop].extent
            if split.any():
                yield tableau.keeping(place, split)
            if split.all():
                return
            tableau = tableau.keeping(place, ~split)
    yield tableau


def presolve(model: Model, tableau: Tableau, pool: Pool) -> Tableau | None:
    """What is left to search, or None if the pool already holds all that matters of it."""
    side = _SIDE
    current = filtered(tableau, pool.limit)
    while current:
        tableau = current.compacted()
        sizes = [len(group) for group in tableau.groups if len(group) > 1]
        if len(sizes) < 2 or (len(sizes) == 2 and sizes[0] * sizes[1] <= side * side):
            enumerate_all(tableau, pool)  # probing one pair is already exact
            return None
        descend(tableau, pool)
        current = _probed(tableau, pool.limit, side)
        if current and _size(current) <= (pool.size - 1) * _NODE_COST:
            enumerate_all(current, pool)  # each runner-up would cost SCIP a node of its own
            return None
        if current and _size(current) > 0.7 * _size(tableau):
            if joined := _joined_twins(model, current, pool.limit):
                current = joined
            elif max(sizes) > side and side < _MAX_SIDE:
                side *= 4
            elif _size(current) == _size(tableau):
                return current
    return None


def _size(tableau: Tableau) -> float:
    return float(np.prod([float(len(group)) for group in tableau.groups]))


def _pairs(tableau: Tableau) -> Iterator[tuple[int, int]]:
    return itertools.combinations([p for p, group in enumerate(tableau.groups) if len(group) > 1], 2)


def filtered(tableau: Tableau, limit: float) -> Tableau | None:
    """Probing of each group alone, repeated while it drops anything."""
    while True:
        before = tableau
        for place in range(len(tableau.groups)):
            kept = tableau.cycles(tableau.weights(None, [place]), tableau.factors[place]) <= limit
            if not kept.any():
                return None
            if not kept.all():
                tableau = tableau.keeping(place, kept)
        if _size(tableau) > 0.7 * _size(before):
            return tableau


def descend(tableau: Tableau, pool: Pool) -> None:
    point, best = [0] * len(tableau.groups), np.inf
    pairs, stale = list(_pairs(tableau)), 0
    last: tuple[int, int, Ints, Ints, Floats] | None = None
    for a, b in itertools.islice(itertools.cycle(pairs), 4 * len(pairs)):
        first, second = (_sample(len(tableau.groups[p]), point[p]) for p in (a, b))
        cycles = tableau.cycles(
            tableau.weights(point, (a, b)), tableau.factors[a][:, first], tableau.factors[b][:, second]
        )
        row, column = np.unravel_index(cycles.argmin(), cycles.shape)
        stale += 1
        if cycles[row, column] < best:
            point[a], point[b], best, stale = int(first[row]), int(second[column]), cycles[row, column], 1
            last = (a, b, first, second, cycles)
        if stale >= len(pairs):
            break
    if last:
        a, b, first, second, cycles = last

        def tiling(at: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
            point[a], point[b] = int(first[at[0]]), int(second[at[1]])
            return tiling_of(tableau.groups, point)

        pool.offer_all(cycles, tiling, most=pool.size + 64)  # spares, in case the best cannot be placed


def _sample(count: int, current: int) -> Ints:
    """All of a short group; of a long one, an even spread and the neighbours of the current candidate."""
    if count <= _SIDE:
        return np.arange(count)
    near = np.clip(np.arange(current - _SIDE // 8, current + _SIDE // 8), 0, count - 1)
    spread = _SIDE - len(near)
    return np.array(sorted({*near.tolist(), *(k * (count - 1) // (spread - 1) for k in range(spread))}))


def _probed(tableau: Tableau, limit: float, side: int) -> Tableau | None:
    current = filtered(tableau, limit)
    for a, b in _pairs(current) if current else ():
        assert current
        (first, widths), (second, heights) = (_blocks(current.factors[p], side) for p in (a, b))
        alive = current.cycles(current.weights(None, (a, b)), first, second) <= limit
        if not alive.any():
            return None
        for place, kept in ((a, alive.any(axis=1).repeat(widths)), (b, alive.any(axis=0).repeat(heights))):
            if not kept.all():
                current = current.keeping(place, kept)
    return current


def _blocks(factor: Floats, side: int) -> tuple[Floats, Ints | int]:
    """The least factors of runs of neighbouring candidates, and the length of each run."""
    count = factor.shape[1]
    if count <= side:
        return factor, 1
    edges = np.arange(side + 1) * count // side
    return np.minimum.reduceat(factor, edges[:-1], axis=1), np.diff(edges)


def _joined_twins(model: Model, tableau: Tableau, limit: float) -> Tableau | None:
    """Make one group of two whose loops index the same tensors, broadcast operands aside.

    Such loops trade tile sizes at almost no cost. The many near ties would each cost SCIP a node.
    """
    moves = [step for step in model.program.steps if isinstance(step, Move)]
    tensors = {frozenset(k for dim in move.dims for k in dim.span.loops) for move in moves}
    indexed = [loops for loops in tensors if not any(loops < others for others in tensors)]

    def role(place: int) -> set[tuple[bool, ...]]:
        return {tuple(loop in loops for loops in indexed) for loop in tableau.groups[place].loops}

    twins = [(len(tableau.groups[a]) * len(tableau.groups[b]), a, b) for a, b in _pairs(tableau) if role(a) == role(b)]
    if not twins or min(twins)[0] > _MAX_JOINED:
        return None
    _, a, b = min(twins)
    alive = tableau.cycles(tableau.weights(None, (a, b)), tableau.factors[a], tableau.factors[b]) <= limit
    return tableau.joining(a, b, *np.nonzero(alive)) if alive.any() else None
