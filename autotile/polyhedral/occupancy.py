"""How many of a recurrence's tiles hold an instance. In a skewed or triangular band, few of its bounding box's do.

With tiles of 1 along some loops and the others whole, the count is that of a projection of the instances. Between
those extremes it is taken to be linear in each loop's trips, which is exact for a box.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any

import islpy as isl
import numpy as np
from msgspec import Struct

from autotile.ir.affine import Affine, constant, iterator
from autotile.ir.formula import ceil_div
from autotile.ir.isl import IN, SET, Isl, box_text, inequalities, set_text
from autotile.ir.kernel import relation_text
from autotile.polyhedral.band import Band, Member

_SAMPLES = 4096  # rows of a set, from which its points are counted


class Occupancy(Struct, frozen=True, cache_hash=True):
    loops: tuple[int, ...]
    extents: tuple[int, ...]
    counts: tuple[float, ...]  # in one run of the band, for each subset of the loops, the last one fastest

    def tiles(self, sizes: Sequence[Any]) -> Any:
        """Return the count for a tile of each of the loops: integers or arrays."""
        values: Sequence[Any] = self.counts
        for extent, size in zip(self.extents[::-1], sizes[::-1], strict=True):
            share = (ceil_div(extent, size) - 1) / (extent - 1)
            values = [whole + (single - whole) * share for whole, single in zip(values[::2], values[1::2], strict=True)]
        return values[0]


def is_irregular(band: Band) -> bool:
    """Whether it is a recurrence whose statements may leave tiles of its box empty."""

    def plain(member: Member) -> bool:
        rows = [row.plain for row in member.schedule if row]
        return member.statement.rectangular and None not in rows and len(set(rows)) == len(rows)

    return band.recurrence and not band.ragged and not all(map(plain, band.members))


def in_sequence(band: Band) -> tuple[int, ...]:
    """Return the loops whose tiles must run in order."""
    return tuple(
        k for k, loop in enumerate(band.loops) if loop.kind == "sequential" and loop.extent > 1 and not loop.whole
    )


class Occupancies:
    def __init__(self, context: Isl, band: Band) -> None:
        self.isl, self.band, self.count = context, band, len(band.loops)
        self._known: dict[object, float] = {}

    def _points(self, member: Member) -> isl.Set:
        """Return its instances in the band's loops, and then the outer ones."""
        rows = [row or constant(loop.start) for row, loop in zip(member.schedule, self.band.loops, strict=True)]
        relation = relation_text(len(member.statement.loops), [*rows, *map(iterator, range(len(self.band.outer)))])
        return self.isl.set(member.statement.domain).apply(self.isl.map(relation))

    def of_band(self, equal: Sequence[Affine] = ()) -> Occupancy:
        """With `equal`, only the tiles count in which those expressions of the loops may be 0."""
        points = reduce(isl.Set.union, map(self._points, self.band.members))
        if equal:
            loops = [range(loop.start, loop.start + loop.extent) for loop in (*self.band.loops, *self.band.outer)]
            points = self.isl.set(box_text(loops)).intersect(
                self.isl.set(set_text(len(loops), (f"{e.text()} = 0" for e in equal)))
            )
        return self._of(points, ())

    def of_member(self, member: Member) -> Occupancy:
        """Count each tile once for each step of the loops along which the statement is serial."""
        return self._of(self._points(member), [k for k in member.serial if self.band.loops[k].kind == "sequential"])

    def _of(self, points: isl.Set, single: Collection[int]) -> Occupancy:
        loops = tuple(k for k in in_sequence(self.band) if k not in single)
        always = {*single, *range(self.count, self.count + len(self.band.outer))}
        hull, runs = _convex(points), math.prod(loop.extent for loop in self.band.outer)
        counts = []
        for chosen in itertools.product((False, True), repeat=len(loops)):
            kept = frozenset(always.union(itertools.compress(loops, chosen)))
            if (key := (str(hull), kept)) not in self._known:
                self._known[key] = _count(_projected(hull, kept))
            counts.append(self._known[key] / runs)
        return Occupancy(loops, tuple(self.band.loops[k].extent for k in loops), tuple(counts))


def _convex(points: isl.Set) -> isl.Set:
    return isl.Set.from_basic_set(points.remove_divs().coalesce().simple_hull())


def _projected(points: isl.Set, kept: Collection[int]) -> isl.Set:
    for k in reversed(range(points.dim(SET))):
        points = points if k in kept else points.project_out(SET, k, 1)
    return _convex(points)


def _count(points: isl.Set) -> float:
    """Return about how many points a convex set has. Each loop is sampled evenly within its own bounds."""
    if points.is_empty():
        return 0
    depth, columns, weights = points.dim(SET), list[Any](), np.ones(1)
    samples = max(round(_SAMPLES ** (1 / max(depth - 1, 1))), 2)
    for k in range(depth):
        (sides,) = inequalities(_projected(points, range(k + 1)), IN)
        rests = [(c, side.evaluate([*columns, 0])) for side in sides if (c := dict(side.terms).get(k))]
        start = reduce(np.maximum, (-(rest // c) for c, rest in rests if c > 0)) + np.zeros(len(weights), np.int64)
        length = np.maximum(reduce(np.minimum, (rest // -c + 1 for c, rest in rests if c < 0)) - start, 0)
        if k == depth - 1:
            return math.fsum(weights * length)
        taken = np.minimum(length, samples)
        row = np.repeat(np.arange(len(taken)), taken)
        place = np.arange(len(row)) - (taken.cumsum() - taken)[row]
        columns = [*(column[row] for column in columns), start[row] + (2 * place + 1) * length[row] // (2 * taken[row])]
        weights = weights[row] * length[row] / taken[row]
    return 1
