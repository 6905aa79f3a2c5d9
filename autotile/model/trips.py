"""How often steps run, as the cost model counts it. A ragged loop runs as often as its sample says."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from autotile.ir.formula import Number, ceil_div, clipped, larger, smaller
from autotile.model.algebra import ONE, Given, Poly, Terms, Values, product
from autotile.polyhedral.band import Lengths
from autotile.polyhedral.occupancy import Occupancy
from autotile.polyhedral.strips import Strip
from autotile.program.program import PART, Point, Program, TileLoop, Trips


class AllGroups(Struct, frozen=True, cache_hash=True):
    """The tiles of a ragged loop, summed over its groups."""

    variables: tuple[int]
    lengths: Lengths

    def value(self, point: Any) -> Any:
        tile = point[self.variables[0]][0]
        return larger(sum(ceil_div(length, tile) * count for length, count in self.lengths.counts), 1)


_FINE = 1 << 10  # a mean is counted in so many parts of a tile


class InStrip(Struct, frozen=True, cache_hash=True):
    """A strip's tiles: all of them; or, in parts of a tile, the mean of a row, or the longest row's excess over it."""

    strip: Strip
    which: Literal["all", "mean", "excess"] = "all"
    partial: bool = False  # only those that an edge passes through

    @property
    def variables(self) -> tuple[int, ...]:
        return self.strip.loops

    def value(self, point: Any) -> Any:
        outer, inner = (point[k][0] for k in self.variables)
        if not np.ndim(outer) and not np.ndim(inner):
            return self.at(outer, inner)
        # Candidates that differ only in their inner tiles share a value, and so do the structures of a band.
        (rows, row), (columns, column) = (np.unique(tiles, return_inverse=True) for tiles in (outer, inner))
        table = _table(self, tuple(rows.tolist()), tuple(columns.tolist()))
        return table[row.reshape(np.shape(outer)), column.reshape(np.shape(inner))]

    def at(self, outer: Any, inner: Any) -> Any:
        tiles = (self.strip.partial if self.partial else self.strip.tiles)(outer, inner)
        if self.which == "all":
            return tiles
        mean = ceil_div(tiles * _FINE, ceil_div(self.strip.extents[0], outer))
        return mean if self.which == "mean" else larger(self.strip.longest(outer, inner) * _FINE - mean, 0)


@lru_cache(maxsize=64)
def _table(term: InStrip, outer: tuple[int, ...], inner: tuple[int, ...]) -> Any:
    return term.at(np.array(outer)[:, None], np.array(inner))


class Occupied(Struct, frozen=True, cache_hash=True):
    """The tiles of a recurrence that have work, in parts of a tile."""

    occupancy: Occupancy

    @property
    def variables(self) -> tuple[int, ...]:
        return self.occupancy.loops

    def value(self, point: Any) -> Any:
        return ceil_div(self.occupancy.tiles([point[k][0] for k in self.variables], _FINE), 1)


class Fronts(Struct, frozen=True, cache_hash=True):
    """Of a band in wavefronts: their number; the cores that start, summed over them; or its jobs, with idle turns."""

    occupancy: Occupancy
    parallel: tuple[Trips, ...]
    cores: Number
    which: Literal["count", "starts", "jobs"]

    @property
    def variables(self) -> tuple[int, ...]:
        return (*self.occupancy.loops, *(trips.loop for trips in self.parallel))

    def value(self, point: Any) -> Any:
        sizes = [point[k][0] for k in self.occupancy.loops]
        trips = list(map(ceil_div, self.occupancy.extents, sizes))
        count, across = sum(trips) - len(trips) + 1, math.prod(each.value(point) for each in self.parallel)
        if self.which == "jobs":  # the last round of a front is half full on average
            jobs = ceil_div(self.occupancy.tiles(sizes, _FINE), 1) * across + count * self.cores * (_FINE // 2)
            return larger(ceil_div(jobs, self.cores * _FINE), count) * self.cores
        return count * (front_cores(trips, across, self.cores) if self.which == "starts" else 1)


def front_cores(trips: Sequence[Any], across: Any, cores: Number) -> Any:
    """Return the cores that the widest front of a box of tiles could keep busy. `across` is the parallel tiles."""
    *useful, across = (smaller(count, cores) for count in (*trips, across))
    return clipped(math.prod(useful) // reduce(larger, useful, 1) * across, 1, cores)


def fronts(program: Program, cores: Number, which: Literal["count", "starts", "jobs"]) -> Fronts:
    assert program.occupancy
    parallel = (program.tiles(k) for k, loop in enumerate(program.band.loops) if loop.kind == "parallel")
    return Fronts(program.occupancy, tuple(parallel), cores, which)


def occupied(terms: Terms, occupancy: Occupancy) -> Poly:
    return terms(Occupied(occupancy)) / _FINE


def uneven(program: Program, terms: Terms, per_job: Poly) -> Poly:
    """What the busiest core takes beyond the mean of the jobs. It has the longest, and then they all take turns."""
    if not program.strip:
        return Poly()
    return per_job.replacing(*(terms(InStrip(program.strip, which)) for which in ("mean", "excess")))


def _with_work(
    program: Program, terms: Terms, loops: Iterable[TileLoop], partial: bool = False
) -> tuple[Poly, list[TileLoop]]:
    """Return the tiles with work of a strip or a recurrence, if all its loops are among these, and the other loops."""
    loops, tied = list(loops), {(k, 0) for k in (program.occupancy.loops if program.occupancy else program.tied)}
    if program.occupancy and tied and tied.issubset(loops):
        return occupied(terms, program.occupancy), [pair for pair in loops if pair not in tied]
    if not program.strip or not tied.issubset(loops):
        return ONE, loops
    return terms(InStrip(program.strip, partial=partial)), [pair for pair in loops if pair not in tied]


def in_all(program: Program, terms: Terms, loops: Iterable[TileLoop]) -> Poly:
    """The iterations of these loops on all cores. Those of a ragged loop are the mean over its groups."""

    def count(k: int, level: int) -> Poly:
        if level == 0 and (lengths := program.band.loops[k].lengths):
            return terms(AllGroups((k,), lengths)) * terms(Given((1,), lengths.groups))
        return terms(program.trips((k, level)) if level == PART else program.tiles(k, level))

    working, others = _with_work(program, terms, loops)
    return working * product([count(*pair) for pair in others])


def job_count(program: Program, point: Point, cores: int) -> int:
    if program.layout.wavefronts:
        return int(fronts(program, cores, "jobs").value(point))
    if not program.takes_turns:
        return math.prod(program.counts(program.jobs, point).values())
    terms = Terms()
    return math.ceil(in_all(program, terms, program.jobs).exact(Values(terms, point)))


def working_cores(program: Program, point: Any, jobs: Any, cores: Number) -> Any:
    """Return the cores that a band of so many jobs starts. With a ragged loop, as many as any spread could use."""
    if not program.takes_turns:
        return ceil_div(jobs, ceil_div(jobs, cores))
    counts = [(program.band.loops[k].kind == "parallel", program.trips((k, n)).value(point)) for k, n in program.jobs]
    if program.layout.wavefronts:
        across = math.prod(n for parallel, n in counts if parallel)
        return front_cores([n for parallel, n in counts if not parallel], across, cores)
    return smaller(jobs if program.strip else math.prod(n for _, n in counts), cores)


def in_job(
    program: Program, terms: Terms, loops: Iterable[TileLoop], turns: int | None, cores: int, masks: bool
) -> Poly:
    """Their iterations in one job, on the busier of the `cores` that take `turns` at one loop's pieces.

    That job is the longest of a ragged loop, and the mean one of a strip. With `masks`, only the strip's
    partial tiles count, unless each is a job.
    """
    dealt = program.jobs

    def count(pair: TileLoop) -> Poly:
        ragged = program.band.loops[pair[0]].ragged
        if ragged and pair[1] == 0 and not any(k in {pair[0], *ragged.groups} for k, _ in dealt):
            return in_all(program, terms, [pair])  # one job runs every group
        if program.strip and pair == (program.tied[1], 0):
            return terms(InStrip(program.strip, "mean", masks)) / _FINE
        trips = program.trips(pair, sampled=True)
        return terms(replace(trips, sharing=cores) if trips.sharing and trips.loop == turns else trips)

    working, others = _with_work(program, terms, (pair for pair in loops if pair not in dealt), masks)
    return working * product(map(count, others))


def expected_extents(program: Program, loops: Iterable[int]) -> list[Any]:
    """Of all the band's loops, for the size of a box over these. One that lacks the groups has all their rows."""
    spanned = set(loops)

    def extent(k: int) -> Any:
        loop = program.band.loops[k]
        if not loop.ragged or not loop.lengths:
            return loop.extent
        apart = math.prod(program.band.loops[g].extent for g in loop.ragged.groups & spanned)
        rows = ceil_div(loop.lengths.total, apart if loop.ragged.start else loop.lengths.groups)
        return smaller(larger(rows, 1), loop.extent)

    return [extent(k) for k in range(len(program.band.loops))]
