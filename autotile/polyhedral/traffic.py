"""Helpers for counting the elements that a tiling moves to and from DDR, tail tiles included."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from autotile.ir.affine import Affine
from autotile.ir.expr import iterators
from autotile.ir.graphs import Partition
from autotile.ir.kernel import Access, Statement
from autotile.ir.size import length
from autotile.polyhedral.band import Band, Loop
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.footprint import Span
from autotile.polyhedral.regions import Box, Region

_MAX_POINTS = 1 << 22  # the most points to enumerate for an exact count through a division


def counted_exactly(analysis: Analysis, band: Band, region: Region, stores: bool) -> bool:
    """Return whether the region's loads, or its stores, are counted exactly. Otherwise the count is an upper bound."""
    if band.ragged or band.stretched:
        return False
    for reference in region.references:
        member, access = band.member[reference.statement], analysis.access(reference)
        statement = member.statement
        if not (
            statement.rectangular
            and access.domain == statement.domain
            and statement.guard is None
            and all(index.plain is not None or not index.terms for index in member.iterators)
            and all(r.stop - r.start == o.extent for r, o in zip(statement.ranges, band.outer, strict=False))
            and (not band.recurrence or _fills(band, statement.ranges, member.iterators))
        ):
            return False
    box = (region.store if stores else region.load) or ()
    if stores and elements_written(band, region) is not None:
        return len(region.writes) == 1 or not _overwrites(band, region)
    if stores:
        loops = [loop for span in box for loop in span.loops]
        dense = all(span.gathered or steps_by_one(span) for span in box) and len(loops) == len(set(loops))
        if not dense or len(region.writes) > 1:
            return False
    return all(all(map(_regular, spans)) or _can_visit(band.loops, spans) for spans in linked_spans(box))


def elements_written(band: Band, region: Region) -> int | None:
    """Return how many elements the region's writes reach, or None if the loops' extents alone do not tell."""
    if band.recurrence or band.ragged or band.stepwise:
        return None
    if any(span.gathered or not span.pieces for span in region.store or ()):
        return None
    return sum(
        math.prod(band.loops[k].extent for k in {k for s in form for k in iterators(s)} if k < len(band.loops))
        for form in region.writes
    )


def distinct_elements(statement: Statement, access: Access) -> int:
    """Return how many elements an exact access touches, by enumeration, or 0 if its domain is too large or no box."""
    used = sorted(iterators(access.element))
    count = math.prod(length(statement.ranges[k]) for k in used)
    if not statement.rectangular or access.domain != statement.domain or count > _MAX_POINTS:
        return 0
    axes = (np.arange(statement.ranges[k].start, statement.ranges[k].stop) for k in used)
    points = dict(zip(used, np.ix_(*axes), strict=True))
    flat = np.zeros((), np.int64)
    for values in (index.evaluate(points) for index in access.subscripts if isinstance(index, Affine)):
        flat = flat * (np.max(values) + 1) + values
    return 1 + int(np.count_nonzero(np.diff(np.sort(flat, axis=None))))


def linked_spans(box: Box) -> list[Box]:
    """Group the dimensions that share loops. Each group can be summed over the tiles separately."""
    linked = Partition[int]()
    for dim, span in enumerate(box):
        for loop in span.loops:
            linked.join(-1 - dim, loop)
    return [tuple(box[-1 - dim] for dim in dims) for dims in linked.groups(-1 - dim for dim in range(len(box)))]


def swept(loops: Sequence[Loop], spans: Box, tiles: Mapping[int, Sequence[Any]]) -> Any:
    """Return the size of `spans` summed over all tiles. `tiles` has integers or arrays, outermost level first."""
    if not all(map(_regular, spans)) and _can_visit(loops, spans):
        return _visit(loops, spans, tiles)
    total = 0
    for choice in itertools.product(*(_sizes(loops[k].extent, levels) for k, levels in tiles.items())):
        sizes = {loop: size for loop, (size, _) in zip(tiles, choice, strict=True)}
        total = total + math.prod([*(times for _, times in choice), *(span.width(sizes) for span in spans)])
    return total


def steps_by_one(span: Span) -> bool:
    form = span.forms[0]
    return isinstance(form, Affine) and form.linear and all(abs(c) == 1 for _, c in form.terms)


def _fills(band: Band, ranges: Sequence[range], places: Sequence[Affine]) -> bool:
    """Whether a statement runs in every tile, and over all of it."""
    extents = {index.plain: length(r) for index, r in zip(places, ranges, strict=True)}
    return all(extents.get(k, loop.extent if loop.whole else 1) == loop.extent for k, loop in enumerate(band.loops))


def _sizes(extent: int, tiles: Sequence[Any]) -> list[tuple[Any, Any]]:
    """The sizes that a loop's tiles really have, and how many have each. In arrays the counts are floats."""
    sizes: list[tuple[Any, Any]] = [(extent, 1.0 if any(np.ndim(tile) for tile in tiles) else 1)]
    for tile in tiles:
        whole = [(tile, size // tile * times) for size, times in sizes]
        sizes = whole + [((size - 1) % tile + 1, (size % tile > 0) * times) for size, times in sizes]
    return sizes


def _overwrites(band: Band, region: Region) -> bool:
    """Whether two of the region's writes may meet. Every write that is shadowed has a dependence to show it."""
    writes = {r for r in region.references if band.member[r.statement].statement.accesses[r.access].writes}
    return any(d.source != d.sink and d.source in writes and d.sink in writes for d in band.dependences)


def _regular(span: Span) -> bool:
    """Whether its width depends on a tile's sizes alone, and not on where the tile starts."""
    terms = {form.terms if isinstance(form, Affine) and form.linear else None for form in span.forms}
    return span.gathered or (len(terms) == 1 and None not in terms)


def _can_visit(loops: Sequence[Loop], spans: Box) -> bool:
    used = {k for span in spans for k in span.loops}
    affine = all(isinstance(form, Affine) and form.iterators <= used for span in spans for form in span.forms)
    return affine and math.prod(loops[k].extent for k in used) <= _MAX_POINTS


def _visit(loops: Sequence[Loop], spans: Box, tiles: Mapping[int, Sequence[Any]]) -> Any:
    extents = [loops[k].extent for k in tiles]
    points = dict(zip(tiles, np.ix_(*(np.arange(loops[k].extent) + loops[k].start for k in tiles)), strict=True))
    ends = []
    for span in spans:
        values = [np.broadcast_to(form.evaluate(points), extents) for form in span.forms if isinstance(form, Affine)]
        ends.append((reduce(np.minimum, values), reduce(np.maximum, values)))

    def count(*flat: int) -> int:
        sizes, boxes = iter(flat), ends
        for axis, levels in enumerate(tiles.values()):
            starts = np.flatnonzero(reduce(np.mod, itertools.islice(sizes, len(levels)), np.arange(extents[axis])) == 0)
            boxes = [(np.minimum.reduceat(a, starts, axis), np.maximum.reduceat(b, starts, axis)) for a, b in boxes]
        return int(np.sum(math.prod(high - low + 1 for low, high in boxes)))

    flat = [tile for levels in tiles.values() for tile in levels]
    return np.vectorize(count, otypes=[np.int64])(*flat) if any(map(np.ndim, flat)) else count(*flat)
