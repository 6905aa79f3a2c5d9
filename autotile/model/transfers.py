"""What shapes the price of one transfer: its bursts, its instructions, and whether its latency shows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from autotile.ir.affine import ZERO, iterator
from autotile.model.algebra import (
    ONE,
    Dense,
    OffGrid,
    Poly,
    Terms,
    Wasted,
    Width,
    off_grid,
    total,
)
from autotile.polyhedral.footprint import Piece, Span
from autotile.program.program import Dim, Move, Program, TileLoop
from autotile.program.scratch import UNBOUNDED
from autotile.targets.schema import Target, exact


class Transfer(NamedTuple):
    """What one run of a move takes, wherever it stands in the loops."""

    rows: Poly
    starting: Poly  # cycles
    moving: Poly  # cycles on its pipe
    missed: Poly  # the bytes that wait if they miss the cache
    on_bus: Poly  # the bytes that it counts for there
    by_rows: Poly  # of those, the ones that its rows add


def transfer(move: Move, terms: Terms, target: Target) -> Transfer:
    far = move.region and move.region.tensor.fractal
    kind = id(move.path), move.dims, move.dtype.bits, move.bursts, move.ring, move.pages, move.stores, far
    return terms.kept(kind, lambda: _transfer(move, terms, target))


def _transfer(move: Move, terms: Terms, target: Target) -> Transfer:
    path, size, slow = move.path, terms.elements(move.dims) * move.dtype.bits / 8, ONE
    if move.bursts != "blocks" and path.ragged_row > 1:
        top, bottom = exact(path.ragged_row).as_integer_ratio()
        slow = terms(OffGrid(move.dims[-1], move.dtype.bits, path.grid * 8, top, bottom)) / bottom
    in_rows = path.row or path.bus_row or path.ragged_pitch > 1 or path.minds_grid or path.max_rows
    ways = _bursts(move, terms, target) if in_rows else []
    rows, sent = total([when * count for when, count, _ in ways]), size + _wasted_bytes(move, ways, terms, target)
    by_rows, askew = rows * exact(path.bus_row), Poly()
    for when, count, pitch in ways if path.ragged_pitch > 1 else ():
        if pitch != 0:
            off = terms.given(off_grid(pitch, path.grid * 8)) * (exact(path.ragged_pitch) - 1)
            askew += off * when * (size + count * exact(path.bus_row))
    return Transfer(
        rows,
        _starts(move, terms) * exact(path.start),
        (rows * exact(path.row) + sent / exact(path.rate)) * slow,
        size * slow,
        total([sent, by_rows, askew]) * slow,
        by_rows,
    )


def _bursts(move: Move, terms: Terms, target: Target) -> list[tuple[Poly, Poly, int]]:
    """The ways in which a transfer can fall into bursts: when, into how many, and how many bits apart in DDR."""
    dims, bits = move.dims, move.dtype.bits
    pitch = dims[-1].span.size * bits * (len(dims) > 1 and not move.ring)
    if move.bursts == "blocks":
        return []
    if move.bursts == "pieces":
        assert target.cube
        return [(ONE, terms.elements(dims) * bits / (8 * target.memory[target.cube.left].align), pitch)]
    if move.bursts != "merged" or any(dim.span.gathered for dim in dims):
        return [
            (ONE, terms.elements(dims if move.bursts == "elements" or dims[-1].span.gathered else dims[:-1]), pitch)
        ]
    # A burst runs on through every dimension that is dense, and ends in the first that is not.
    ways, dense = [], ONE
    for place in range(len(dims) - 1, 0, -1):
        bits *= dims[place].span.size
        ways.append((dense * terms(Dense(dims[place], False)), terms.elements(dims[:place]), bits))
        dense *= terms(Dense(dims[place], True))
    return [*ways, (dense, ONE, 0)]


def awaited_transfers(program: Program) -> dict[int, frozenset[TileLoop]]:
    """Return the transfers whose latency shows: the first of each path in each loop. The others follow it at once.

    Each comes with the loops that lie between it and the next such transfer within, if there is one.
    """
    first: dict[tuple[int, frozenset[TileLoop]], int] = {}
    for number, step in enumerate(program.steps):
        if isinstance(step, Move) and step.path.latency:
            first.setdefault((id(step.path), step.around), number)
    return {
        number: min(
            (inner - around for way, inner in first if way == path and inner > around), key=len, default=frozenset()
        )
        for (path, around), number in first.items()
    }


def _starts(move: Move, terms: Terms) -> Poly:
    """One instruction for each gathered index, and for each step that is further in DDR than the path can stride."""
    if not move.region:
        return ONE
    dims, limit = move.dims, move.path.max_pitch
    starts = terms.elements(_indices(move))
    if not limit or move.region.tensor.fractal:
        return starts
    far = [(math.prod(dim.span.size for dim in dims[place + 1 :]) > limit) * 1 for place in range(len(dims))]
    for place, (dim, inner) in enumerate(pairwise(dims)):
        if far[place] != 0 and not dim.span.gathered:
            steps = terms(Width(dim))
            if place + 2 < len(dims) and not inner.span.gathered:  # after a whole matrix, the rows go on at its pitch
                joined = terms(Dense(inner, True)) + terms(Dense(inner, False)) * steps
                steps = terms.given(far[place + 1]) * steps + terms.given(1 - far[place + 1]) * joined
            starts *= terms.given(far[place]) * steps + terms.given(1 - far[place])
    return starts


def _indices(move: Move) -> Iterator[Dim]:
    """Yield dimensions whose elements are the gathered indices. A page's rows share one."""
    for dim in (dim for dim in move.dims if dim.span.gathered):
        if not move.pages:
            yield dim
            continue
        for k in dim.span.loops:
            rows = move.pages.rows if k == move.pages.loop else 1
            yield Dim(Span(UNBOUNDED, (ZERO,), (k,), (Piece((), (iterator(0) + rows - 1) // rows),)), dim.level, (1,))


def _wasted_bytes(move: Move, ways: Sequence[tuple[Poly, Poly, int]], terms: Terms, target: Target) -> Poly:
    """The bytes that one run of a transfer moves in vain, since its bursts lie off the path's grid."""
    path, dims = move.path, move.dims
    if not any(path.waste) or move.ring or move.bursts not in ("rows", "merged"):
        return Poly()
    (when, count, pitch), *longer = ways
    block = target.memory[target.vector.memory].align * 8
    row = Wasted(dims[-1], move.dtype.bits, pitch, path.grid * 8, block, *path.waste, move.stores)
    askew = (on * n * terms.given(apart % (path.grid * 8) > 0) for on, n, apart in longer)
    return when * count * terms(row) + total(askew) * path.off_grid_bytes
