"""The bytes that a band moves to and from DDR, tails included."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from autotile.ir.formula import equal
from autotile.model.algebra import ONE, Poly, Term, Terms, Width, product, total
from autotile.model.trips import in_all
from autotile.polyhedral.band import Loop
from autotile.polyhedral.footprint import Span
from autotile.polyhedral.regions import Box
from autotile.polyhedral.traffic import elements_written, linked_spans, steps_by_one, swept
from autotile.program.program import PART, Dim, Move, Program
from autotile.program.splitting import combined_loops


class Swept(Struct, frozen=True, cache_hash=True):
    """The size of some dimensions, summed over the tiles of their loops. With no dimension, the number of tiles."""

    loops: tuple[Loop, ...]
    spans: Box
    variables: tuple[int, ...]
    levels: tuple[tuple[int, ...], ...]  # for each of those loops, the levels that lie around the transfer

    def value(self, point: Any) -> Any:
        tiles = {k: [point[k][n] for n in around] for k, around in zip(self.variables, self.levels, strict=True)}
        return swept(self.loops, self.spans, tiles)


class Visits(Struct, frozen=True, cache_hash=True):
    """How often a combined result crosses: there and back for each part, but the first finds nothing to read."""

    parts: tuple[Term, ...]
    cleared: bool = False  # if there are several parts, the first reads too

    @property
    def variables(self) -> tuple[int, ...]:
        return tuple(variable for trips in self.parts for variable in trips.variables)

    def value(self, point: Any) -> Any:
        parts = math.prod(trips.value(point) for trips in self.parts)
        return 2 * parts - (equal(parts, 1) if self.cleared else 1)


def traffic(program: Program, terms: Terms, only_rings: bool = False) -> Poly:
    rings, moved = {ring.name: ring for ring in program.rings}, []
    for move in (step for step in program.steps if isinstance(step, Move)):
        if move.ring:
            moved.append(
                _elements(program, terms, move, rings[move.buffers[1]].box) * rings[move.buffers[1]].dtype.bits
            )
        elif move.region and not only_rings:
            box = move.region.store if move.stores else move.region.load
            moved.append(_elements(program, terms, move, box or ()) * move.region.tensor.dtype.bits)
    return total(moved) * math.prod(loop.extent for loop in program.band.outer) / 8


def _level(span: Span, levels: Sequence[tuple[int, ...]]) -> int:
    return min((max(levels[k], default=0) for k in span.loops), default=0)


def _elements(program: Program, terms: Terms, move: Move, box: Box) -> Poly:
    loops = program.band.loops
    levels = [tuple(sorted(level for loop, level in move.around if loop == k)) for k in range(len(loops))]
    if not program.stages:  # a hoist may leave a gap, and the tiles within it still nest
        levels = [tuple(range(max(around, default=-1) + 1)) for around in levels]
    if program.occupancy or (program.strip and all((k, 0) in move.around for k in program.tied)):  # every tile in full
        widths = (Width(Dim(span, _level(span, levels), (1,) * len(span.loops))) for span in box)
        dealt = ((k, PART) for k in program.shared if (k, 0) not in move.around)
        runs = in_all(program, terms, (*move.around, *dealt))
        return product(map(terms, widths)) * runs * (2 if move.combines else 1)
    once = move.stores and not move.adds_to_contents
    if move.region and once and (count := elements_written(program.band, move.region)) is not None:
        if not move.combines and not move.partial:
            return ONE * count
        indexing = {k for span in move.region.box for k in span.loops}
        combined = (k for k in combined_loops(program) if k not in indexing)
        parts = tuple(
            Swept(loops, (), (k,), (levels[k],)) if loops[k].spilled else program.trips((k, PART)) for k in combined
        )
        if move.partial:
            return product(map(terms, parts)) * count
        continues = move.buffers[0] in program.cleared
        return (terms(Visits(parts, bool(program.fills) and not continues)) + int(continues)) * count

    factors = []
    for spans in linked_spans(box):
        indexed_by = tuple(sorted({k for span in spans for k in span.loops}))
        plain = len(spans) == len(indexed_by) == len(spans[0].forms) == 1 and steps_by_one(spans[0])
        if plain and loops[indexed_by[0]].extent <= spans[0].size:
            factors.append(ONE * loops[indexed_by[0]].mean_extent)
        elif any(loops[k].ragged for k in indexed_by):  # every tile in full
            level = min(max(levels[k], default=0) for k in indexed_by)
            factors.append(product([terms(Width(Dim(span, level, (1,) * len(span.loops)))) for span in spans]))
            factors.append(in_all(program, terms, ((k, level) for k, level in move.around if k in indexed_by)))
        else:
            factors.append(terms(Swept(loops, spans, indexed_by, tuple(levels[k] for k in indexed_by))))
    for k in set(range(len(loops))) - {k for span in box for k in span.loops}:
        if levels[k] and loops[k].ragged:
            factors.append(in_all(program, terms, ((k, level) for level in levels[k])))
        elif levels[k]:
            factors.append(terms(Swept(loops, (), (k,), (levels[k],))))
        elif k in program.shared:
            factors.append(terms(program.trips((k, PART))))
    return product(factors) * (2 if move.adds_to_contents or (move.combines and program.band.ragged) else 1)
