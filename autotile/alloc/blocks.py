"""What the allocator is given, and the independent groups into which it falls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple


class Piece(NamedTuple):
    """A block's bytes [low, high) during [start, end)."""

    start: int
    end: int
    low: int = 0
    high: int = 0


class Block(NamedTuple):
    """`size` bytes during the steps [alloc, erase)."""

    size: int
    alloc: int
    erase: int
    align: int = 1
    pin: int | None = None
    hint: int | None = None
    gaps: tuple[Piece, ...] = ()  # periods in which it occupies only these bytes; sorted, disjoint, within its life

    def pieces(self) -> list[Piece]:
        pieces, time = [], self.alloc
        for gap in self.gaps:
            pieces += [Piece(time, gap.start, 0, self.size), gap]
            time = gap.end
        pieces.append(Piece(time, self.erase, 0, self.size))
        return [piece for piece in pieces if piece.start < piece.end and piece.low < piece.high]


@dataclass
class Budget:
    """A limit on the search in steps, not seconds, so that the answer is the same on every machine."""

    steps: int
    spent: int = 0
    refuted: bool = False  # set once it is proved that there is no placement

    @property
    def left(self) -> int:
        return self.steps - self.spent


class Group(NamedTuple):
    """Blocks that can collide only with each other. Time is counted in sections: maximal sets of live pieces."""

    members: list[int]
    blocks: list[Block]
    shapes: list[list[Piece]]
    grain: int  # every offset is a multiple of it, so the pieces are rounded up to it
    loads: list[int]  # the bytes that are live in each section


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def groups(blocks: Sequence[Block]) -> list[Group]:
    shapes = [block.pieces() for block in blocks]
    runs: list[list[int]] = []
    reach = 0
    for start, k in sorted((shape[0].start, k) for k, shape in enumerate(shapes) if shape):
        if not runs or start >= reach:
            runs.append([])
            reach = start
        runs[-1].append(k)
        reach = max(reach, shapes[k][-1].end)
    runs += ([k] for k, shape in enumerate(shapes) if not shape)
    return [_group(run, [blocks[k] for k in run], [shapes[k] for k in run]) for run in runs]


def _group(members: list[int], blocks: list[Block], shapes: list[list[Piece]]) -> Group:
    pieces = [piece for shape in shapes for piece in shape]
    starts, ends = {piece.start for piece in pieces}, {piece.end for piece in pieces}
    section, count, grown = {}, 0, False
    for time in sorted(starts | ends):
        if grown and time in ends:
            count, grown = count + 1, False
        section[time] = count
        grown = grown or time in starts
    # Two windows may share a grain if one of them starts above its block's offset.
    grain = 1 if any(piece.low for piece in pieces) else math.gcd(*(block.align for block in blocks))
    changes = [0] * (count + 1)
    for shape in shapes:
        for k, (start, end, low, high) in enumerate(shape):
            piece = shape[k] = Piece(section[start], section[end], low, round_up(high, grain))
            changes[piece.start] += piece.high - low
            changes[piece.end] -= piece.high - low
    return Group(members, blocks, shapes, grain, list(accumulate(changes[:-1])))


def peak_live(blocks: Sequence[Block]) -> tuple[int, int]:
    """The most bytes that are occupied at once, and the first time at which they are."""
    changes: dict[int, int] = {}
    for block in blocks:
        for start, end, low, high in block.pieces():
            changes[start] = changes.get(start, 0) + high - low
            changes[end] = changes.get(end, 0) - high + low
    times = sorted(changes)
    loads = accumulate(changes[time] for time in times)
    return max(zip(loads, times, strict=True), key=lambda pair: pair[0], default=(0, 0))
