"""Counts the elements that a tiling moves between DDR and a region, tails included."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from autotile.ir.affine import Affine
from autotile.ir.expr import iterators
from autotile.polyhedral.band import Band
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.footprint import Span
from autotile.polyhedral.graphs import Partition
from autotile.polyhedral.regions import Box, Region

_MAX_POINTS = 1 << 22  # that are visited to count through a division exactly

_Tiles = Sequence[Sequence[int]]  # per loop, from the outermost level down to that of the transfer


def elements_moved(analysis: Analysis, band: Band, region: Region, tiles: _Tiles, stores: bool) -> tuple[int, bool]:
    """The count of its loads or its stores, and whether it is exact rather than an upper bound."""
    exact = True
    for reference in region.references:
        member, access = band.member[reference.statement], analysis.access(reference)
        unskewed = all(index.plain is not None or not index.terms for index in member.iterators)
        exact &= member.statement.rectangular and access.domain == member.statement.domain
        exact &= unskewed and member.statement.guard is None
        exact &= all(r.stop - r.start == o.extent for r, o in zip(member.statement.ranges, band.outer, strict=False))
        exact &= not band.recurrence or _fills(band, member.statement.ranges, member.iterators)
    if stores:
        count, certain = _stored(band, region, region.store or (), tiles)
    else:
        count, certain = _boxes(band, region.load or (), region.depth, tiles)
    return count * math.prod(loop.extent for loop in band.outer), exact and certain


def _fills(band: Band, ranges: Sequence[range], places: Sequence[Affine]) -> bool:
    """Whether a statement runs in every tile, and over all of it."""
    own = {index.plain: len(r) for index, r in zip(places, ranges, strict=True)}
    return all(own.get(k, loop.extent if loop.whole else 1) == loop.extent for k, loop in enumerate(band.loops))


def _parts(band: Band, loop: int, tiles: _Tiles) -> list[tuple[int, int]]:
    """The sizes that a loop's tiles really have, and how many have each."""
    parts = [(band.loops[loop].extent, 1)]
    for tile in tiles[loop]:
        parts = [p for size, times in parts for p in ((tile, size // tile * times), (size % tile, times)) if all(p)]
    return parts


def _stored(band: Band, region: Region, box: Box, tiles: _Tiles) -> tuple[int, bool]:
    bound, certain = _boxes(band, box, region.depth, tiles)
    if band.recurrence or any(span.gathered or not span.pieces for span in box):
        loops = [loop for span in box for loop in span.loops]
        dense = all(span.gathered or _steps_by_one(span) for span in box) and len(loops) == len(set(loops))
        return bound, certain and dense and len(region.writes) == 1
    # On no cycle, a write reaches a new element for each value of the loops in its subscripts.
    count = sum(
        math.prod(band.loops[k].extent for k in {k for s in form for k in iterators(s)} if k < len(band.loops))
        for form in region.writes
    )
    return count, len(region.writes) == 1 or not _overwrites(band, region)


def _steps_by_one(span: Span) -> bool:
    form = span.forms[0]
    return isinstance(form, Affine) and form.linear and all(abs(c) == 1 for _, c in form.terms)


def _overwrites(band: Band, region: Region) -> bool:
    """Whether two of the region's writes may meet. Every write that is shadowed has a dependence to show it."""
    writes = {r for r in region.references if band.member[r.statement].statement.accesses[r.access].writes}
    return any(d.source != d.sink and d.source in writes and d.sink in writes for d in band.dependences)


def _boxes(band: Band, box: Box, depth: int, tiles: _Tiles) -> tuple[int, bool]:
    """The sizes of the box summed over all tiles. Dimensions that share no loop are summed apart."""
    linked = Partition[int]()
    for dim, span in enumerate(box):
        for loop in span.loops:
            linked.join(-1 - dim, loop)
    indexing = {loop for span in box for loop in span.loops}
    repeating = (loop for loop in band.enclosing(depth) if loop not in indexing)
    count = math.prod(sum(times for _, times in _parts(band, loop, tiles)) for loop in repeating)
    exact = True
    for dims in linked.groups(-1 - dim for dim in range(len(box))):
        spans = [box[-1 - dim] for dim in dims]
        loops = sorted({loop for span in spans for loop in span.loops})
        visited = None if all(map(_regular, spans)) else _visit(band, spans, loops, tiles)
        exact &= visited is not None or all(map(_regular, spans))
        count *= visited or _by_tile_size(band, spans, loops, tiles)
    return count, exact


def _regular(span: Span) -> bool:
    """Whether its width depends on a tile's sizes alone, and not on where the tile starts."""
    terms = {form.terms if isinstance(form, Affine) and form.linear else None for form in span.forms}
    return span.gathered or (len(terms) == 1 and None not in terms)


def _by_tile_size(band: Band, spans: Sequence[Span], loops: Sequence[int], tiles: _Tiles) -> int:
    total = 0
    for choice in itertools.product(*(_parts(band, loop, tiles) for loop in loops)):
        sizes = {loop: size for loop, (size, _) in zip(loops, choice, strict=True)}
        total += math.prod(times for _, times in choice) * math.prod(int(span.width(sizes)) for span in spans)
    return total


def _visit(band: Band, spans: Sequence[Span], loops: Sequence[int], tiles: _Tiles) -> int | None:
    forms = [[f for f in span.forms if isinstance(f, Affine) and f.iterators <= set(loops)] for span in spans]
    extents = [band.loops[loop].extent for loop in loops]
    if math.prod(extents) > _MAX_POINTS or any(len(f) < len(s.forms) for f, s in zip(forms, spans, strict=True)):
        return None
    axes = np.ix_(*(np.arange(extent) + band.loops[loop].start for loop, extent in zip(loops, extents, strict=True)))
    points = dict(zip(loops, axes, strict=True))
    widths = []
    for subscripts in forms:
        values = [np.broadcast_to(form.evaluate(points), extents) for form in subscripts]
        low, high = reduce(np.minimum, values), reduce(np.maximum, values)
        for axis, loop in enumerate(loops):
            starts = np.flatnonzero(reduce(np.mod, tiles[loop], np.arange(extents[axis])) == 0)
            low, high = np.minimum.reduceat(low, starts, axis), np.maximum.reduceat(high, starts, axis)
        widths.append(high - low + 1)
    return int(np.sum(math.prod(widths)))
