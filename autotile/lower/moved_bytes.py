"""A close upper bound on what a skewed or triangular recurrence moves, from the tiles that its loops really visit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from autotile.ir.affine import Affine
from autotile.ir.formula import ceil_div
from autotile.ir.isl import Isl
from autotile.lower.loops import TileLoops
from autotile.lower.wavefronts import with_wave_loop
from autotile.polyhedral.band import Band, Member
from autotile.polyhedral.footprint import Span
from autotile.program.program import Move, Point, Program

_MOST_TILES = 1 << 21  # that are listed. Beyond that, the inner loops count at their longest


def moved_bytes(program: Program, point: Point, cores: int) -> int:
    context = Isl()
    ends, times = _tiles(TileLoops(context, with_wave_loop(context, program, point), point, cores), program.band)
    bits = 0
    for move in (step for step in program.steps if isinstance(step, Move)):
        if move.region:
            box = (move.region.store if move.stores else move.region.load) or ()
            widths = (_width(span, ends, point) for span in box)
            count: float = math.ceil(np.sum(math.prod(widths, start=times)))
            if move.stores:
                count = min(count, sum(_visits(program.band, route.member, point) for route in move.routes))
            bits += int(count) * move.dtype.bits
    return int(ceil_div(bits, 8))


def _tiles(loops: TileLoops, band: Band) -> tuple[list[tuple[Any, Any] | None], Any]:
    """Return the first and last value of each loop in each tile, and for how many tiles each of those stands."""
    cores = 1 if loops.takes_turns else loops.cores
    ranges = [(Affine((), loop.start), Affine((), loop.start + loop.extent)) for loop in loops.band.outer]
    ranges += [(Affine(), Affine((), cores)), *((header.start, header.stop) for header in loops.headers())]
    longest = [*(loop.extent for loop in loops.band.outer), cores, *(loops.counts[pair] + 1 for pair in loops.levels)]
    columns, times = list[Any](), np.ones(1)
    for start, stop in ranges:
        first = start.evaluate(columns) + np.zeros(len(times), np.int64)
        counts = np.maximum(stop.evaluate(columns) - first, 0)
        if counts.sum(dtype=float) > _MOST_TILES:
            times = times * counts * math.prod(longest[len(columns) + 1 :])
            break
        row = np.repeat(np.arange(len(counts)), counts)
        columns = [*(column[row] for column in columns), (first - counts.cumsum() + counts)[row] + np.arange(len(row))]
        times = times[row]
    ends: list[tuple[Any, Any] | None] = []
    for k, loop in enumerate(band.loops):
        place = loops.first + loops.levels.index((k, 0)) if (k, 0) in loops.levels else -1
        low = loop.start + loops.tiling[k][0] * (columns[place] if 0 <= place < len(columns) else 0)
        ends.append(
            (low, np.minimum(low + loops.tiling[k][0], loop.start + loop.extent) - 1) if place < len(columns) else None
        )
    return ends + [(columns[k], columns[k]) if k < len(columns) else None for k in range(len(band.outer))], times


def _width(span: Span, ends: Sequence[tuple[Any, Any] | None], point: Point) -> Any:
    """Return a dimension's width in each tile, cut to the tensor."""
    lows, highs = [], []
    for form in span.forms:
        known = {k: pair for k in getattr(form, "iterators", ()) if (pair := ends[k])}
        if (
            span.gathered
            or not span.pieces
            or not isinstance(form, Affine)
            or not form.linear
            or len(known) < len(form.terms)
        ):
            return span.width([tiles[0] for tiles in point])
        steps = {k: dict(form.terms)[k] for k in known}
        lows.append(form.evaluate({k: known[k][step < 0] for k, step in steps.items()}))
        highs.append(form.evaluate({k: known[k][step > 0] for k, step in steps.items()}))
    return np.maximum(np.minimum(reduce(np.maximum, highs) + 1, span.size) - np.maximum(reduce(np.minimum, lows), 0), 0)


def _visits(band: Band, member: Member, point: Point) -> float:
    """Bound the pairs of an element and a tile that writes it. The tile changes only where a loop crosses an edge."""
    statement = member.statement
    if not all(
        isinstance(index, Affine) and (index.plain is not None or not index.terms)
        for index in statement.write.subscripts
    ):
        return math.inf
    count = 1
    free = [k for k in range(len(band.outer), len(statement.loops)) if k not in statement.write.element.iterators]
    if len(free) > 1:
        return math.inf
    for k in free:
        steps = (
            (abs(dict(row.terms).get(k, 0)), loop, tiles[0])
            for row, loop, tiles in zip(member.schedule, band.loops, point, strict=False)
            if row
        )
        count += sum(
            ceil_div(step * (len(statement.ranges[k]) - 1), tile) for step, loop, tile in steps if tile < loop.extent
        )
    return count * math.prod(len(values) for k, values in enumerate(statement.ranges) if k not in free)
