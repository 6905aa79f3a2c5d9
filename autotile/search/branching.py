"""The order in which branch and bound decides the variables, and the runs of candidates that this gives each group."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotile.model.model import Model

Ints = NDArray[np.int64]
Urgencies = tuple[tuple[int, tuple[int, ...]], ...]  # of some variables, each by level

_FAN = 4  # a variable with many values is narrowed down to one in so many at a time


class Cut(NamedTuple):
    """Parts the runs of a group's candidates into shorter ones."""

    turn: tuple[int, int]  # of all the groups' cuts, the lowest is made first
    starts: Ints  # of each new run, its first candidate
    first: Ints  # of each old run, its first new one; and last, their number
    fan: float  # new runs for an old one


def urgencies(model: Model, variables: Iterable[int]) -> Urgencies:
    tiles = model.structure.tiles
    levels = ((variable, len(tiles[variable]) if variable < len(tiles) else 1) for variable in variables)
    return tuple((v, tuple(_urgency(model, v, level) for level in range(count))) for v, count in levels)


def _urgency(model: Model, variable: int, level: int) -> int:
    """Lowest first. What moves the cost most is decided early, so that the bounds soon bite.

    The order changes only the time. It was tuned on shipped kernels, by the count of boxes that they bound.
    """
    count, cube = len(model.loops), model.target.cube
    if not model.program.matrix or not cube:
        if count <= variable < 2 * count:  # where the tile is settled, its parts stand in for it
            return 0 if variable - count in model.terms.settled else 2
        return 0 if variable < count else 3
    if variable >= 2 * count:
        memory = model.copies.memory[variable]
        if model.program.stages and memory == model.target.vector.memory:
            return 2
        return {cube.accumulator: 6, cube.staging: 7, cube.left: 8, cube.right: 8}.get(memory, 9)
    if variable >= count:
        return 4
    if any(stage.matrix and variable in stage.matrix[:2] for stage in model.program.stages):
        return (2, 3, 2)[level]
    return (*((0, 1) if model.loops[variable].kind == "parallel" else (5, 8)), 10)[level]


def arranged(columns: Mapping[int, Ints], first: Urgencies) -> tuple[Ints, list[Cut]]:
    """An order for the candidates in which the cuts make runs of neighbours, and those cuts."""
    keys, by_variable = [], dict(first)
    for variable, column in columns.items():
        for values, urgency in zip(column, by_variable[variable], strict=True):
            if len(distinct := sorted(set(values.tolist()))) > 1:
                ranks, steps = np.searchsorted(distinct, values), [1]
                while steps[-1] * _FAN * 2 <= len(distinct):
                    steps.append(steps[-1] * _FAN)
                keys += [((urgency, -step), ranks // step) for step in steps]
    keys.sort(key=lambda key: key[0])
    count = len(next(iter(columns.values()))[0])
    order = np.lexsort([ranks for _, ranks in reversed(keys)]) if keys else np.arange(count)
    begins, edges, cuts = np.zeros(count + 1, bool), np.array([0, count]), []
    begins[edges] = True
    for turn, ranks in keys:
        ranked = ranks[order]
        begins[1:-1] |= ranked[1:] != ranked[:-1]
        if len(finer := begins.nonzero()[0]) > len(edges):
            cuts.append(Cut(turn, finer[:-1], finer.searchsorted(edges), (len(finer) - 1) / (len(edges) - 1)))
            edges = finer
    return order, cuts
