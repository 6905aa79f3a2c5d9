"""What a band would cost at other tile sizes, by its own model, with every other decision kept."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import NamedTuple

from autotile.ir.formula import ceil_div
from autotile.ir.plan import Band
from autotile.model.model import Goal
from autotile.program.program import Point
from autotile.report.margins import free_model
from autotile.search.pool import Solution

_BELOW, _ABOVE = 32, 16  # how many times smaller and larger than the plan's a tile is tried


class Sample(NamedTuple):
    cost: int  # the goal's figure
    full: tuple[str, ...]  # the memories that overflow
    refused: bool  # it breaks a rule of the target other than a capacity

    @property
    def fits(self) -> bool:
        return not self.full and not self.refused


class Landscape:
    """Tiles are those of the outermost level. Pins do not hold here, so that their price can be seen."""

    def __init__(self, solution: Solution, band: Band, goal: Goal) -> None:
        self.model = free_model(solution, band)
        self.program = self.model.program
        self.point, self.goal = solution.point, goal
        self._samples: dict[Point, Sample] = {}

    @property
    def loops(self) -> list[int]:
        """The loops that have a choice of tiles: the sides of a product first, then those with most choice."""
        program = self.program
        fixed = {*program.dense[1:], *program.band.groups}
        free = (k for k in program.band.order if not self.model.loops[k].whole and k not in fixed)
        choices = {k: ceil_div(program.whole_tile(k), program.granules[k]) for k in free}
        sides = (program.matrix or ())[:2]
        return sorted((k for k in choices if choices[k] > 1), key=lambda k: (k not in sides, -choices[k]))

    @property
    def tried(self) -> Collection[Sample]:
        return self._samples.values()

    def chosen(self, loop: int) -> int:
        return self.point[loop][0]

    def sizes(self, loop: int, count: int, smallest: int, largest: int) -> list[int]:
        """Return at most `count` tiles: the plan's, and others that are spread evenly in the logarithm."""
        granule, whole, chosen = self.program.granules[loop], self.program.whole_tile(loop), self.chosen(loop)
        least, most = ceil_div(smallest or 1, granule), ceil_div(min(largest, whole), granule)
        steps = [least]
        while steps[-1] < most:
            ratio = (most / steps[-1]) ** (1 / max(count - 1 - len(steps), 1))
            steps.append(min(max(round(steps[-1] * ratio), steps[-1] + 1), most))
        return sorted({chosen, *(min(step * granule, whole) for step in steps)})

    def along(self, loop: int, count: int) -> dict[int, Sample]:
        """Return samples by tile. Between one that fits and one that does not, bisection finds the wall."""
        granule, chosen = self.program.granules[loop], self.chosen(loop)
        tiles = self.sizes(loop, count, chosen // _BELOW, chosen * _ABOVE)
        # The cost often dips at a power of two, which even spacing would miss.
        powers = (granule << n for n in range(tiles[-1].bit_length()))
        tiles = sorted({*tiles, *(tile for tile in powers if tiles[0] < tile < tiles[-1])})
        for low, high in list(pairwise(tiles)):
            fits = self.at({loop: low}).fits
            while fits != self.at({loop: high}).fits and (middle := ((low + high) // 2 // granule) * granule) > low:
                low, high = (middle, high) if self.at({loop: middle}).fits == fits else (low, middle)
            tiles += [low, high]
        return {tile: self.at({loop: tile}) for tile in sorted(set(tiles))}

    def at(self, tiles: Mapping[int, int]) -> Sample:
        point, model = self._moved(tiles), self.model
        if point not in self._samples:
            broken = [limit for limit, _ in model.broken(point)]
            full = tuple(dict.fromkeys(limit.name for limit in broken if limit.kind == "capacity"))
            cost = model.ddr_bytes(point) if self.goal == "traffic" else model.cycles(point)
            self._samples[point] = Sample(cost, full, any(limit.kind != "capacity" for limit in broken))
        return self._samples[point]

    def _moved(self, tiles: Mapping[int, int]) -> Point:
        """An inner tile that equalled the one above it follows it. Any other stays, unless it would be larger."""
        point, program = list(self.point), self.program
        for k, tile in tiles.items():
            levels = [tile]
            for level, (above, inner) in enumerate(pairwise(point[k]), 1):
                single = level == 1 and program.matrix and k not in program.multiplied  # one product a point
                levels.append(levels[-1] if inner == above and not single else min(inner, levels[-1]))
            parts = len(self.model.loops) + k
            point[k] = tuple(levels)
            point[parts] = (min(point[parts][0], ceil_div(self.model.loops[k].extent, tile)),)
        return tuple(point)
