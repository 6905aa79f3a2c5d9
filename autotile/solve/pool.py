"""The best tilings found so far. Whatever a search proposes is judged here, in exact arithmetic."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from autotile.memory.program import Tiling
from autotile.solve.model import Model
from autotile.solve.tableau import MARGIN, Floats


class Solution(NamedTuple):
    cycles: int
    tiling: Tiling
    offsets: list[int]


def _rank(cycles: int, tiling: Tiling) -> tuple[int, ...]:
    """Fewest cycles; then the largest tiles, from the last loop to the first."""
    return (cycles, *(-tile for tiles in reversed(tiling) for tile in tiles))


class Pool:
    def __init__(self, model: Model, size: int = 1, cutoff: float = math.inf) -> None:
        """Keeps `size` tilings, and none that takes more than `cutoff` cycles."""
        self.model, self.size, self.cutoff = model, size, cutoff
        self.solutions: list[Solution] = []
        self._seen: set[Tiling] = set()

    @property
    def limit(self) -> float:
        """What a tiling may cost and still matter, with room for rounding in floating point."""
        worst = self.solutions[-1].cycles if len(self.solutions) == self.size else self.cutoff
        return min(worst * MARGIN, np.finfo(float).max)

    def offer(self, tiling: Tiling) -> None:
        if tiling in self._seen:
            return
        self._seen.add(tiling)
        model = self.model
        cycles = model.cycles(tiling)
        place = bisect.bisect(self.solutions, _rank(cycles, tiling), key=lambda s: _rank(s.cycles, s.tiling))
        if place < self.size and cycles <= self.cutoff and (offsets := model.place(tiling)) is not None:
            self.solutions.insert(place, Solution(cycles, tiling, offsets))
            del self.solutions[self.size :]

    def offer_all(self, cycles: Floats, tiling: Callable[[tuple[int, ...]], Tiling], most: int | None = None) -> None:
        """Offer the points of a grid of costs, cheapest first, for as long as they may matter."""
        flat = cycles.ravel()
        places = np.flatnonzero(flat <= self.limit)
        for place in places[np.argsort(flat[places], kind="stable")[:most]]:
            if flat[place] > self.limit:
                break
            self.offer(tiling(tuple(map(int, np.unravel_index(place, cycles.shape)))))
