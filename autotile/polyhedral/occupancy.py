"""How many of a recurrence's tiles hold an instance. In a skewed or triangular band, few of its bounding box's do.

With tiles of 1 along some loops and the others whole, the count is that of a projection of the instances. Between
those extremes it is taken to be linear in each loop's trips, which is exact for a box.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from typing import Any

import islpy as isl
import numpy as np
from msgspec import Struct

from autotile.ir.affine import Affine, constant, iterator
from autotile.ir.formula import Formula, ceil_div, larger, smaller
from autotile.ir.isl import IN, SET, Isl, box_text, inequalities, set_text
from autotile.ir.kernel import relation_text
from autotile.ir.size import between
from autotile.polyhedral.band import Band, Member

_SAMPLES = 4096  # rows of a set, from which its points are counted
_AT_LAUNCH = 9  # and in a tiling function


class Polytope(Struct, frozen=True, cache_hash=True):
    """A convex set. For each loop it has expressions that are at least 0, which bound it by the loops before it."""

    sides: tuple[tuple[Affine, ...], ...]

    @staticmethod
    def of(points: isl.Set) -> Polytope:
        each = (inequalities(_projected(points, range(k + 1)), IN)[0] for k in range(points.dim(SET)))
        return Polytope(tuple(tuple(side for side in sides if k in side.iterators) for k, sides in enumerate(each)))

    def _bounds(self, outer: Sequence[Any], value: Callable[[Any], Any]) -> tuple[Any, Any]:
        """Return the start and the length of the loop that follows these values of those before it."""
        sides = (Affine(side.terms, value(side.const)) for side in self.sides[len(outer)])
        rests = [(dict(side.terms)[len(outer)], side.evaluate([*outer, 0])) for side in sides]
        start = reduce(larger, (-(rest // c) for c, rest in rests if c > 0))
        return start, larger(reduce(smaller, (rest // -c + 1 for c, rest in rests if c < 0)) - start, 0)

    def count(self) -> float:
        """Return about how many points it has. Each loop is sampled evenly within its own bounds."""
        depth, columns, weights = len(self.sides), list[Any](), np.ones(1)
        samples = max(round(_SAMPLES ** (1 / max(depth - 1, 1))), 2)
        for k in range(depth):
            start, length = (end + np.zeros(len(weights), np.int64) for end in self._bounds(columns, int))
            if k == depth - 1:
                return math.fsum(weights * length)
            taken = np.minimum(length, samples)
            row = np.repeat(np.arange(len(taken)), taken)
            place = np.arange(len(row)) - (taken.cumsum() - taken)[row]
            values = start[row] + (2 * place + 1) * length[row] // (2 * taken[row])
            columns, weights = [*(column[row] for column in columns), values], weights[row] * length[row] / taken[row]
        return 1.0

    def formula(self, value: Callable[[Any], Any], outer: Sequence[Any] = ()) -> Any:
        """Return that count for a launch, from fewer samples. `value` turns a size into a formula."""
        if len(outer) == len(self.sides):
            return 1
        start, length = self._bounds(outer, value)
        if all(len(outer) not in side.iterators for sides in self.sides[len(outer) + 1 :] for side in sides):
            return length * self.formula(value, [*outer, 0])
        samples = max(round(_AT_LAUNCH ** (1 / (len(self.sides) - 1))), 2)
        places = (start + length * (2 * place + 1) // (2 * samples) for place in range(samples))
        return ceil_div(sum(self.formula(value, [*outer, place]) for place in places) * length, samples)


class Occupancy(Struct, frozen=True, cache_hash=True):
    loops: tuple[int, ...]
    extents: tuple[int, ...]
    # In all runs of the band, for each subset of the loops, the last one fastest. Over ranges, each is a Polytope.
    counts: tuple[Any, ...]
    runs: int

    def tiles(self, sizes: Sequence[Any], unit: int = 1) -> Any:
        """Return the count in one run, times `unit`, for a tile of each of the loops: integers, arrays or formulas."""
        values = [_portion(count * unit, 1, self.runs) for count in self.counts]
        for extent, size in zip(self.extents[::-1], sizes[::-1], strict=True):
            steps, most = ceil_div(extent, size) - 1, larger(extent - 1, 1)
            rest, pairs = larger(most - steps, 0), zip(values[::2], values[1::2], strict=True)
            values = [_portion(few, rest, most) + _portion(many, steps, most) for few, many in pairs]
        return values[0]

    def with_sizes(self, value: Callable[[Any], Any]) -> Occupancy:
        """Return it with the `value` of each number that may be a size."""
        counts = (count.formula(value) if isinstance(count, Polytope) else round(count) for count in self.counts)
        return Occupancy(self.loops, tuple(map(value, self.extents)), tuple(counts), value(self.runs))


def _portion(value: Any, part: Any, whole: Any) -> Any:
    """Return `value * part / whole`. At launch that is in integers, none of which exceeds the value by much."""
    if isinstance(value, int | Formula):
        return value // whole * part + value % whole * part // whole
    return value * (part / whole)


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
        self._known: dict[object, Any] = {}

    def _points(self, member: Member) -> isl.Set:
        """Return its instances in the band's loops, and then the outer ones."""
        rows = [row or constant(loop.start) for row, loop in zip(member.schedule, self.band.loops, strict=True)]
        relation = relation_text(len(member.statement.loops), [*rows, *map(iterator, range(len(self.band.outer)))])
        return self.isl.set(member.statement.domain).apply(self.isl.map(relation))

    def of_band(self, equal: Sequence[Affine] = ()) -> Occupancy:
        """With `equal`, only the tiles count in which those expressions of the loops may be 0."""
        points = reduce(isl.Set.union, map(self._points, self.band.members))
        if equal:
            loops = [between(loop.start, loop.start + loop.extent) for loop in (*self.band.loops, *self.band.outer)]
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
                self._known[key] = 0.0 if hull.is_empty() else self._count(Polytope.of(_projected(hull, kept)))
            counts.append(self._known[key])
        return Occupancy(loops, tuple(self.band.loops[k].extent for k in loops), tuple(counts), runs)

    def _count(self, points: Polytope) -> float | Polytope:
        return points if self.isl.symbols else points.count()


def _convex(points: isl.Set) -> isl.Set:
    return isl.Set.from_basic_set(points.remove_divs().coalesce().simple_hull())


def _projected(points: isl.Set, kept: Collection[int]) -> isl.Set:
    for k in reversed(range(points.dim(SET))):
        points = points if k in kept else points.project_out(SET, k, 1)
    return _convex(points)
