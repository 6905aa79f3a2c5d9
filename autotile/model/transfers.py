"""What shapes the price of one transfer: its bursts, its instructions, and whether its latency shows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

from autotile.ir.affine import ZERO, iterator
from autotile.ir.formula import Number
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


class Pitch(NamedTuple):
    """Between bursts in DDR. The flags are 1 or 0, and are 0 too where the path does not mind."""

    bits: Number  # 0 if there is only one burst
    askew: Number  # it neither divides the path's grid nor is a multiple of it
    straddles: Number  # it is no multiple, between bursts of several rows


class Spacing(NamedTuple):
    """How a move's data lies at its far end."""

    pitches: tuple[Pitch, ...]  # for each way in which it can fall into bursts
    far: tuple[Number, ...]  # by dimension, 1 if a step along it is further than the path can stride, else 0
    near: tuple[Number, ...]  # the opposite


def spacing(move: Move) -> Spacing:
    path, grid = move.path, move.path.grid * 8
    strides = list(accumulate((dim.span.size for dim in move.dims[:0:-1]), mul))  # innermost first
    apart = [*strides, 0] if _merges(move) else [strides[0] if strides and not move.ring else 0]
    pitches: list[Pitch] = []
    for bits in (stride * move.dtype.bits for stride in apart):
        askew = off_grid(bits, grid) * 1 if path.ragged_pitch > 1 and bits != 0 else 0
        pitches.append(Pitch(bits, askew, (bits % grid > 0) * 1 if path.off_grid_bytes and pitches else 0))
    limit = path.max_pitch if move.region and not move.region.tensor.fractal else None
    far = tuple([(stride > limit) * 1 if limit else 0 for stride in [1, *strides][::-1]])
    return Spacing(tuple(pitches), far, tuple([1 - each for each in far]))


def _merges(move: Move) -> bool:
    return move.bursts == "merged" and not any(dim.span.gathered for dim in move.dims)


def transfer(move: Move, spacing: Spacing, terms: Terms, target: Target) -> Transfer:
    kind = id(move.path), move.dims, move.dtype.bits, move.bursts, move.ring, move.pages, move.stores, not move.region
    return terms.kept((kind, spacing), lambda: _transfer(move, spacing, terms, target))


def _transfer(move: Move, spacing: Spacing, terms: Terms, target: Target) -> Transfer:
    path, size, slow = move.path, terms.elements(move.dims) * move.dtype.bits / 8, ONE
    if move.bursts != "blocks" and path.ragged_row > 1:
        top, bottom = exact(path.ragged_row).as_integer_ratio()
        slow = terms(OffGrid(move.dims[-1], move.dtype.bits, path.grid * 8, top, bottom)) / bottom
    in_rows = path.row or path.bus_row or path.ragged_pitch > 1 or path.minds_grid or path.max_rows
    bursts = _bursts(move, terms, target) if in_rows else []
    ways = [(when, count, pitch) for (when, count), pitch in zip(bursts, spacing.pitches, strict=False)]
    rows, sent = total([when * count for when, count, _ in ways]), size + _wasted_bytes(move, ways, terms, target)
    by_rows, askew = rows * exact(path.bus_row), Poly()
    for when, count, pitch in ways:
        if pitch.askew != 0:
            off = terms.given(pitch.askew) * (exact(path.ragged_pitch) - 1)
            askew += off * when * (size + count * exact(path.bus_row))
    return Transfer(
        rows,
        _starts(move, spacing, terms) * exact(path.start),
        (rows * exact(path.row) + sent / exact(path.rate)) * slow,
        size * slow,
        total([sent, by_rows, askew]) * slow,
        by_rows,
    )


def _bursts(move: Move, terms: Terms, target: Target) -> list[tuple[Poly, Poly]]:
    """The ways in which a transfer can fall into bursts: when, and into how many."""
    dims = move.dims
    if move.bursts == "blocks":
        return []
    if move.bursts == "pieces":
        assert target.cube
        return [(ONE, terms.elements(dims) * move.dtype.bits / (8 * target.memory[target.cube.left].align))]
    if not _merges(move):
        return [(ONE, terms.elements(dims if move.bursts == "elements" or dims[-1].span.gathered else dims[:-1]))]
    # A burst runs on through every dimension that is dense, and ends in the first that is not.
    ways, dense = [], ONE
    for place in range(len(dims) - 1, 0, -1):
        ways.append((dense * terms(Dense(dims[place], False)), terms.elements(dims[:place])))
        dense *= terms(Dense(dims[place], True))
    return [*ways, (dense, ONE)]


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


def _starts(move: Move, spacing: Spacing, terms: Terms) -> Poly:
    """One instruction for each gathered index, and for each step that is further in DDR than the path can stride."""
    if not move.region:
        return ONE
    dims, far, near = move.dims, spacing.far, spacing.near
    starts = terms.elements(_indices(move))
    for place, (dim, inner) in enumerate(pairwise(dims)):
        if far[place] != 0 and not dim.span.gathered:
            steps = terms(Width(dim))
            if place + 2 < len(dims) and not inner.span.gathered:  # after a whole matrix, the rows go on at its pitch
                joined = terms(Dense(inner, True)) + terms(Dense(inner, False)) * steps
                steps = terms.given(far[place + 1]) * steps + terms.given(near[place + 1]) * joined
            starts *= terms.given(far[place]) * steps + terms.given(near[place])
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


def _wasted_bytes(move: Move, ways: Sequence[tuple[Poly, Poly, Pitch]], terms: Terms, target: Target) -> Poly:
    """The bytes that one run of a transfer moves in vain, since its bursts lie off the path's grid."""
    path, dims = move.path, move.dims
    if not any(path.waste) or move.ring or move.bursts not in ("rows", "merged"):
        return Poly()
    (when, count, pitch), *longer = ways
    block = target.memory[target.vector.memory].align * 8
    row = Wasted(dims[-1], move.dtype.bits, pitch.bits, path.grid * 8, block, *path.waste, move.stores)
    askew = (on * n * terms.given(apart.straddles) for on, n, apart in longer)
    return when * count * terms(row) + total(askew) * path.off_grid_bytes
