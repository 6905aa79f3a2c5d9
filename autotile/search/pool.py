"""The best mappings found so far. Whatever a search proposes is judged here, in exact arithmetic."""

from __future__ import annotations

import bisect
import math
import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from autotile.model.model import Goal, Model
from autotile.polyhedral.dependences import Analysis
from autotile.program.program import Point
from autotile.search.branching import Ints
from autotile.search.groups import point_of
from autotile.search.matrices import Floats
from autotile.search.tableau import MARGIN, Tableau

Rank = tuple[float, ...]
_LAST: Rank = (math.inf,)


class Solution(NamedTuple):
    model: Model
    point: Point
    offsets: list[int]
    cycles: int
    figure: int  # that of the goal
    beside: Beside | None = None  # `cycles` and `figure` count it

    def in_order(self) -> list[tuple[Solution, Beside | None]]:
        """One for each band that runs, with its own cycles. One that only clears or joins comes with its `Beside`."""
        if not self.beside:
            return [(self, None)]
        others = self.beside.solutions
        cycles, figure = sum(other.cycles for other in others), sum(other.figure for other in others)
        alone = self._replace(cycles=self.cycles - cycles, figure=self.figure - figure)
        small = [(other, self.beside) for other in others]
        return [*small, (alone, None)] if self.beside.role == "clear" else [(alone, None), *small]

    def with_bands(self, beside: Beside | None) -> Solution:
        others = beside.solutions if beside else ()
        cycles, figure = sum(other.cycles for other in others), sum(other.figure for other in others)
        return self._replace(cycles=self.cycles + cycles, figure=self.figure + figure, beside=beside)


class Beside(NamedTuple):
    """The bands that clear the results of a split reduction before it, or join its parts after it."""

    role: Literal["clear", "join"]
    analysis: Analysis  # of the small kernel that they run
    solutions: tuple[Solution, ...]


def _preferences(point: Any, loops: int, variables: int) -> list[Any]:
    """Among equals: the largest tiles, from the last loop to the first; then the most parts and copies."""
    return [-value for variable in (*range(loops)[::-1], *range(loops, variables)) for value in point[variable]]


class Pool:
    def __init__(self, models: Sequence[Model], goal: Goal, size: int, cutoff: float) -> None:
        """Keeps the best mapping of each of `size` tilings, and none whose figure is above `cutoff`."""
        self.goal, self.size, self.cutoff = goal, size, cutoff
        self.solutions: list[Solution] = []
        self.unplaced: list[Point] = []  # that would have entered, had they fitted
        self._ranks: list[Rank] = []
        self._by_tiling: dict[Point, Rank] = {}
        self._numbers = {model: number for number, model in enumerate(models)}  # of two that tie, the first wins

    @property
    def worst(self) -> Solution | None:
        """What a newcomer must beat."""
        return self.solutions[-1] if len(self.solutions) == self.size else None

    def limit(self, model: Model, goal: Goal) -> float:
        """What a point may cost and still matter, with room for rounding in floating point.

        Under the goal of traffic, a search of cycles only settles the ties of the worst solution.
        """
        if not (worst := self.worst):
            return min(self.cutoff * MARGIN if goal == self.goal else math.inf, sys.float_info.max)
        if goal == "traffic" and self.tier(model) < self.tier(worst.model):
            return worst.figure * MARGIN  # a tie would win
        if goal == "traffic":  # ties are countless, and are left to the search of cycles
            return min((worst.figure - 1) * MARGIN, worst.figure / MARGIN)
        return (worst.cycles - (self._numbers[model] > self._numbers[worst.model])) * MARGIN

    def tier(self, model: Model) -> int:
        """Among equal traffic, cycles count only within a tier. Each extreme structure is one, after the rest."""
        return (1 + self._numbers[model]) * model.structure.extreme

    def _rank(self, model: Model, point: Point, cycles: int, figure: int) -> Rank:
        return (
            figure,
            self.tier(model),
            cycles,
            self._numbers[model],
            *_preferences(point, len(model.loops), len(point)),
        )

    def _beaten(self, rank: Rank, tiling: Point) -> bool:
        """By the same tiling's other mapping, or by enough others."""
        return rank >= self._by_tiling.get(tiling, _LAST) or (self.worst is not None and rank >= self._ranks[-1])

    def offer(self, model: Model, point: Point) -> None:
        cycles, tiling = model.cycles(point), _tiling(model, point)
        figure = model.ddr_bytes(point) if self.goal == "traffic" else cycles
        rank = self._rank(model, point, cycles, figure)
        if figure > self.cutoff or self._beaten(rank, tiling):
            return
        if (offsets := model.place(point)) is None:
            self.unplaced.append(point)
            return
        if tiling in self._by_tiling or self.worst:
            gone = bisect.bisect_left(self._ranks, self._by_tiling.get(tiling, self._ranks[-1]))
            loser = self.solutions.pop(gone)
            del self._ranks[gone], self._by_tiling[_tiling(loser.model, loser.point)]
        place = bisect.bisect(self._ranks, rank)
        self._ranks.insert(place, rank)
        self.solutions.insert(place, Solution(model, point, offsets, cycles, figure))
        self._by_tiling[tiling] = rank

    def offer_all(self, tableau: Tableau, figures: Floats, choices: Sequence[Ints]) -> None:
        """Offer points best first, for as long as they may matter. `choices` has each open group's candidates."""
        model, groups = tableau.model, tableau.groups
        kept = np.flatnonzero(figures <= self.limit(model, tableau.goal))
        chosen = np.zeros((len(groups), len(kept)), np.int64)
        chosen[: len(choices)] = [picks[kept] for picks in choices] if len(choices) else 0
        columns = {v: column[:, at] for g, at in zip(groups, chosen, strict=True) for v, column in g.columns.items()}
        least = np.ceil(figures[kept] / MARGIN)
        for at in np.lexsort([*_preferences(columns, len(model.loops), len(columns))[::-1], least]):
            point, worst = point_of(groups, chosen[:, at].tolist()), self.worst
            if least[at] > self.limit(model, tableau.goal):
                break
            if tableau.goal == "cycles":  # its rank is then known, and few need the exact model
                figure = worst.figure if worst and self.goal == "traffic" else int(least[at])
                rank = self._rank(model, point, int(least[at]), figure)
                if worst and rank >= self._ranks[-1]:
                    break
                if self._beaten(rank, _tiling(model, point)):
                    continue
            self.offer(model, point)


def _tiling(model: Model, point: Point) -> Point:
    return point[: len(model.loops)]
