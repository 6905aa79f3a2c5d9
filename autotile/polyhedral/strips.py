"""Finds the triangle or strip outside which a band's tiles have no work, and counts the tiles within it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any, NamedTuple

import islpy as isl
from msgspec import Struct

from autotile.errors import TooHard
from autotile.ir.affine import ZERO, Affine, constant, extremum, iterator
from autotile.ir.expr import Expr, apply, combined
from autotile.ir.formula import ceil_div, clipped, equal, floor_sum, larger, smaller
from autotile.ir.isl import IN, inequalities
from autotile.ir.kernel import relation_text
from autotile.ir.size import evaluate, least, most, symbols_in
from autotile.polyhedral.band import Band, Member
from autotile.polyhedral.dependences import Analysis, Reference

_MAX_AREA = 1 << 56  # times the largest coefficient, so that sums of tiles do not overflow 64 bits


class Line(NamedTuple):
    """`(slope * x + offset) // divisor`."""

    slope: int
    offset: int
    divisor: int = 1

    def at(self, x: Any) -> Any:
        return (x * self.slope + self.offset) // self.divisor

    def is_below(self, other: Line, x: int) -> bool:
        """Whether it is no higher there before rounding, at any size."""
        mine, others = ((line.slope * x + line.offset) for line in (self, other))
        return bool(least(others * self.divisor - mine * other.divisor) >= 0)

    def summed(self, count: Any, top: Any) -> Any:
        """Return the sum of its values over `range(count)`, each held between 0 and `top`."""
        slope, offset, divisor = self
        offset, slope = offset + smaller(slope, 0) * (count - 1), larger(slope, -slope)  # if it falls, from its end
        level = equal(slope, 0) * count * clipped(offset // divisor, 0, top)
        count, slope = count * (slope > 0), larger(slope, 1)
        start = clipped(-(offset // slope), 0, count)
        rising = clipped(-((offset - top * divisor) // slope), start, count) - start
        within = floor_sum(slope, larger(offset + slope * start, 0), divisor, larger(rising, 0))
        return level + (count - start - rising) * top + smaller(within, count * top)

    def in_tiles(self, outer: Any, inner: Any, highest: bool) -> Line:
        """Return the line from the number of an outer tile to the lowest or highest inner tile that this one meets."""
        corner = (outer - 1) * (highest == (self.slope > 0))
        return Line(self.slope * outer, self.slope * corner + self.offset, self.divisor * inner)


class Strip(Struct, frozen=True, cache_hash=True):
    """At each value of one loop, another has work only from `first` to `last`. Both count from 0.

    Every tile of the outer loop keeps at least one of the inner, so an accumulator always meets a product.
    """

    loops: tuple[int, int]  # the outer, and the inner
    extents: tuple[int, int]
    first: Line
    last: Line

    @property
    def share(self) -> float:
        """Of the box that it fills. Over ranges, that is the largest box, and a window has a middling width."""
        sizes = {s.name: math.isqrt(math.prod(s.ends)) for s in symbols_in([self.first.offset, self.last.offset])}
        sizes |= {s.name: s.ends[1] for s in symbols_in(self.extents)}
        strip = self.with_sizes(partial(evaluate, sizes=sizes))
        return int(strip.tiles(1, 1)) / strip.extents[0] / strip.extents[1]

    def with_sizes(self, value: Callable[[Any], Any]) -> Strip:
        """Return it with the `value` of each number that may be a size."""
        first, last = (line._replace(offset=value(line.offset)) for line in (self.first, self.last))
        return Strip(self.loops, (value(self.extents[0]), value(self.extents[1])), first, last)

    def _lines(self, outer: Any, inner: Any) -> tuple[Line, Line]:
        return self.first.in_tiles(outer, inner, False), self.last.in_tiles(outer, inner, True)

    def tiles(self, outer: Any, inner: Any) -> Any:
        """Return how many tiles of these sizes have work. The sizes are integers, arrays or formulas."""
        rows, columns = map(ceil_div, self.extents, (outer, inner))
        first, last = (line.summed(rows, columns - 1) for line in self._lines(outer, inner))
        return larger(last - first, 0) + rows

    def longest(self, outer: Any, inner: Any) -> Any:
        """Return the most tiles with work in the first, the middle or the last row of tiles."""
        rows, columns = map(ceil_div, self.extents, (outer, inner))

        def length(row: Any) -> Any:
            first, last = (clipped(line.at(row), 0, columns - 1) for line in self._lines(outer, inner))
            return last - first + 1

        return reduce(larger, map(length, (0, rows // 2, rows - 1)))

    def _whole(self, outer: Any, inner: Any) -> tuple[Line, Line]:
        """Return the lines for [start, stop) of the tiles that lie wholly within it."""
        first, last = self.first.in_tiles(outer, inner, True), self.last.in_tiles(outer, inner, False)
        start = first._replace(offset=first.offset + first.divisor - self.first.divisor)
        return start, last._replace(offset=last.offset + self.last.divisor)

    def partial(self, outer: Any, inner: Any) -> Any:
        """Return how many tiles an edge passes through, at most."""
        rows, columns = map(ceil_div, self.extents, (outer, inner))
        first, last = (line.summed(rows, columns - 1) for line in self._lines(outer, inner))
        start, stop = (line.summed(rows, columns) for line in self._whole(outer, inner))
        crossed = (start - first) * bool(self.first.slope) + (last + rows - stop) * bool(self.last.slope)
        return clipped(crossed, 1, larger(last - first, 0) + rows)

    def is_partial(self, tile: Sequence[Affine], outer: int, inner: int) -> Expr:
        """Return the condition that an edge passes through the tile with these numbers."""
        ends = zip(("lt", "ge"), self._whole(outer, inner), strict=True)
        return combined("or", (apply(op, tile[1], line.at(tile[0])) for op, line in ends if line.slope))

    def constraints(self, band: Band) -> list[str]:
        """Return it in isl's syntax, over the band's iterators."""
        x, y = (iterator(k) - band.loops[k].start for k in self.loops)
        return [f"{self.first.at(x).text()} <= {y.text()} <= {self.last.at(x).text()}"]

    def edges(self, band: Band) -> list[str]:
        """Return its slanted edges for a person, in the names of the band's loops."""
        (x, y), start = self.loops, band.loops[self.loops[1]].start
        lines = ((sign, line) for sign, line in ((">=", self.first), ("<=", self.last)) if line.slope)
        ends = ((sign, line.at(iterator(x) - band.loops[x].start) + start) for sign, line in lines)
        return [f"{band.names[y]} {sign} {end.text(band.names)}" for sign, end in ends]

    def bounds(self, row: Affine, outer: int, inner: int) -> tuple[Affine, Affine]:
        """Return [start, stop) of the inner tiles with work, for the outer tile whose number is `row`."""
        rows, columns = map(ceil_div, self.extents, (outer, inner))

        def clamped(line: Line) -> Affine:
            value, ends = line.at(row), (line.at(0), line.at(rows - 1))
            value = extremum("max", [value, ZERO]) if any(least(end) < 0 for end in ends) else value
            beyond = any(most(end - columns) >= 0 for end in ends)
            return extremum("min", [value, constant(columns - 1)]) if beyond else value

        first, last = map(clamped, self._lines(outer, inner))
        return first, last + 1


def _may_leave_tiles_empty(analysis: Analysis, band: Band) -> bool:
    """A quick test: whether a member has instances that do not fill its box, or writes what is read only in part."""
    statements = [member.statement for member in band.members]
    narrowed = (analysis.isl.box(a.domain) for s in statements for a in s.accesses if a.domain != s.domain)
    if any(not s.rectangular or s.support for s in statements) or any(box and not box[1] for box in narrowed):
        return True
    written = {statement.write.tensor for statement in statements}
    return not all(reads_boxes(analysis, index, name) for name in written for index in analysis.readers[name])


def reads_boxes(analysis: Analysis, index: int, tensor: str) -> bool:
    """Whether each access of a statement to a tensor runs throughout a box of its loops."""
    statement = analysis.statements[index]
    domains = {access.domain for access in statement.accesses if access.tensor == tensor}
    boxes = (analysis.isl.box(domain) for domain in domains - {statement.domain})
    return (statement.rectangular or statement.domain not in domains) and all(box and box[1] for box in boxes)


def find_strip(analysis: Analysis, band: Band) -> Strip | None:
    """Return the narrowest strip over two of the band's loops, or None if every tile may have work."""
    if band.recurrence or band.ragged or not _may_leave_tiles_empty(analysis, band):
        return None
    loops = band.loops
    tiled = [k for k in band.order if loops[k].extent > 1 and not loops[k].whole and not loops[k].spilled]
    found: list[Strip] = []
    with suppress(TooHard), analysis.isl.limited():
        found += filter(None, (_strip(analysis, band, pair) for pair in itertools.combinations(tiled, 2)))
    return min(found, key=lambda strip: strip.share, default=None)


def _strip(analysis: Analysis, band: Band, pair: tuple[int, int]) -> Strip | None:
    inside = {m.index: m for m in band.members if set(pair) <= set(band.enclosing(band.depth(m.slot)))}
    shadows = []
    for member in inside.values():
        if (needed := _needed(analysis, member, pair, () if band.outer else inside)) is not None:
            rows = [row - band.loops[k].start for k in pair if (row := member.schedule[k])]
            if len(rows) < 2:
                return None
            shadows.append(needed.apply(analysis.isl.map(relation_text(len(member.statement.loops), rows))))
    if not shadows or (shadow := reduce(isl.Set.union, shadows)).is_empty():
        return None
    (sides,) = inequalities(isl.Set.from_basic_set(shadow.remove_divs().coalesce().simple_hull()), IN)
    extents = band.loops[pair[0]].extent, band.loops[pair[1]].extent
    area = max(map(most, extents)) ** 2
    slanted = [side for side in sides if len(side.terms) == 2]
    slanted = [side for side in slanted if max(abs(c) for _, c in side.terms) * area < _MAX_AREA]
    strips = [Strip(pair, extents, *lines) for lines in _between(slanted, extents)]
    best = min(strips, key=lambda strip: strip.share) if slanted else strips[0]
    return best if best is not strips[0] else None


def _between(sides: Sequence[Affine], extents: tuple[int, int]) -> Iterator[tuple[Line, Line]]:
    """Yield each pair of a lower and an upper edge that do not cross. Those of the whole box come first."""
    lower, upper = [Line(0, 0)], [Line(0, extents[1] - 1)]
    for side in sides:  # a x + b y + c >= 0
        (_, a), (_, b) = side.terms
        lower += [Line(-a, b - 1 - side.const, b)] if b > 0 else []
        upper += [Line(a, side.const, -b)] if b < 0 else []
    for first, last in itertools.product(lower, upper):
        # An edge of the box is where the other is clamped, so it never crosses that.
        if not (first.slope and last.slope) or all(first.is_below(last, x) for x in (0, extents[0] - 1)):
            yield first, last


def _needed(analysis: Analysis, member: Member, pair: tuple[int, int], inside: Collection[int]) -> isl.Set | None:
    """Return the instances that must run. None means only those that the other members of the same tile read."""
    statement, tensor = member.statement, member.statement.write.tensor
    needed = analysis.isl.set(statement.support or statement.domain)
    if analysis.kernel.tensors[tensor].role != "temporary" or not statement.write.element.is_affine:
        return needed
    across = any((row := member.schedule[k]) and row.plain in statement.reduced for k in pair)
    reads = [
        analysis.relation(Reference(index, number)).range()
        for index in analysis.readers[tensor]
        if across or index not in inside
        for number, access in enumerate(analysis.statements[index].accesses)
        if access.tensor == tensor and access.reads and not (index == member.index and access.writes)
    ]
    if not reads:
        return None
    writes = analysis.relation(Reference(member.index, len(statement.accesses) - 1))
    return needed.intersect(writes.intersect_range(reduce(isl.Set.union, reads)).domain())
