"""How often steps run, as the cost model counts it. A ragged loop runs as often as its sample says."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from autotile.ir.formula import ceil_div, larger
from autotile.model.algebra import Poly, Terms, product
from autotile.polyhedral.band import Lengths
from autotile.program.program import PART, Point, Program, TileLoop


class AllGroups(Struct, frozen=True, cache_hash=True):
    """The tiles of a ragged loop, summed over its groups."""

    variables: tuple[int]
    lengths: Lengths

    def value(self, point: Any) -> Any:
        tile = point[self.variables[0]][0]
        return larger(sum(ceil_div(length, tile) * count for length, count in self.lengths.counts), 1)


def in_all(program: Program, terms: Terms, loops: Iterable[TileLoop]) -> Poly:
    """The iterations of these loops on all cores. Those of a ragged loop are the mean over its groups."""

    def count(k: int, level: int) -> Poly:
        if level == 0 and (lengths := program.band.loops[k].lengths):
            return terms(AllGroups((k,), lengths)) / lengths.groups
        return terms(program.trips((k, level)) if level == PART else program.tiles(k, level))

    return product([count(*pair) for pair in loops])


def job_count(program: Program, point: Point) -> int:
    if not program.band.ragged:
        return math.prod(program.counts(program.jobs(), point).values())
    return math.ceil(in_all(program, Terms(dict(enumerate(point))), program.jobs()).exact({}))


def in_job(program: Program, terms: Terms, loops: Iterable[TileLoop], turns: int | None, cores: int) -> Poly:
    """Their iterations in the longest job, on the busier of the `cores` that take `turns` at one loop's pieces."""
    dealt = program.jobs()

    def count(pair: TileLoop) -> Poly:
        ragged = program.band.loops[pair[0]].ragged
        if ragged and pair[1] == 0 and not any(k in {pair[0], *ragged.groups} for k, _ in dealt):
            return in_all(program, terms, [pair])  # one job runs every group
        trips = program.trips(pair, sampled=True)
        return terms(replace(trips, sharing=cores) if trips.sharing and trips.loop == turns else trips)

    return product([count(pair) for pair in loops if pair not in dealt])


def expected_extents(program: Program, loops: Iterable[int]) -> list[Any]:
    """Of all the band's loops, for the size of a box over these. One that lacks the groups has all their rows."""
    spanned = set(loops)

    def extent(k: int) -> Any:
        loop = program.band.loops[k]
        if not loop.ragged or not loop.lengths:
            return loop.extent
        apart = math.prod(program.band.loops[g].extent for g in loop.ragged.groups & spanned)
        rows = ceil_div(loop.lengths.total, apart) if loop.ragged.start else math.ceil(loop.mean_extent)
        return min(max(rows, 1), loop.extent)

    return [extent(k) for k in range(len(program.band.loops))]
