"""Tiles as constants in a kernel's source, where one beyond its loop's extent still takes all its space."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec import Struct, structs

from autotile.ir.formula import round_up
from autotile.ir.space import Cap
from autotile.ir.timetable import BufferUsageTimetable
from autotile.model.algebra import ONE, Poly, Terms, product
from autotile.program.lifetimes import with_copies
from autotile.program.program import Point, Program, TileLoop
from autotile.program.scratch import UNBOUNDED
from autotile.targets.schema import Target


class _Constant(Struct, frozen=True, cache_hash=True):
    """A tile as it is written: the `whole` loop takes the constant `covering`."""

    variables: tuple[int]
    level: int
    whole: int
    covering: int

    def value(self, point: Any) -> Any:
        tile = point[self.variables[0]][self.level]
        return tile + (tile == self.whole) * (self.covering - self.whole)


class Written(Struct, frozen=True):
    """How one band's tiles become constants."""

    given: dict[TileLoop, int]  # the pins, as they were written
    allowed: tuple[tuple[TileLoop, Sequence[int]], ...]
    divided: frozenset[int]
    nested: bool  # on the cube, an inner constant divides the outer one
    caps: tuple[Cap, ...]
    most_jobs: int | None

    def bits(self, cap: Cap, program: Program, terms: Terms) -> Poly:
        """What a cap counts besides any buffers, for the search to prune by. `fault` has the last word."""

        def constant(k: int, level: int) -> Poly:
            whole, given = program.whole_tile(k), self.given.get((k, level))
            return ONE * given if given else terms(_Constant((k,), level, whole, self._raised((k, level), whole)))

        return sum((product([ONE * bits, *(constant(*tile) for tile in tiles)]) for bits, tiles in cap.terms), Poly())

    def constants(self, tiles: Point) -> Point:
        """The least that give these tiles."""
        found = []
        for k, levels in enumerate(tiles):
            sizes = [self.given.get((k, level)) or self._raised((k, level), tile) for level, tile in enumerate(levels)]
            if len(sizes) > 1 and (k, 0) not in self.given:
                sizes[0] = int(round_up(sizes[0], sizes[1])) if self.nested else max(sizes[:2])
            elif self.nested and (k, 1) not in self.given and levels[0] == levels[1] and sizes[0] % sizes[1]:
                sizes[1] = sizes[0]
            found.append(tuple(sizes))
        return tuple(found)

    def least(self, program: Program, tiles: Point) -> Point:
        """These tiles, each raised to the next that can be written."""
        constants = enumerate(self.constants(tiles))
        return tuple(tuple(min(size, program.whole_tile(k)) for size in levels) for k, levels in constants)

    def _raised(self, place: TileLoop, tile: int) -> int:
        lists = [values for at, values in self.allowed if at == place]
        while later := next((values for values in lists if tile not in values and tile < values[-1]), None):
            tile = later[bisect.bisect(later, tile)]
        return tile

    def most(self, program: Program, least: Point, copies: Sequence[int], target: Target) -> list[list[int]]:
        """By loop and level, a tile beyond which the constants overflow even if all else is as in `least`.

        The model's own limits do not see a constant beyond its extent, and would let countless points through.
        """
        tiles, loose = least[: len(program.band.loops)], structs.replace(self, nested=False)

        def overflows(k: int, level: int, tile: int) -> bool:
            raised = tuple(max(size, tile) if place <= level else size for place, size in enumerate(tiles[k]))
            constants = loose.constants((*tiles[:k], raised, *tiles[k + 1 :]))
            return bool(self.overflow(program, least, constants, copies, target))

        most = [[program.whole_tile(k)] * len(levels) for k, levels in enumerate(tiles)]
        if any(levels[0] > whole[0] for levels, whole in zip(loose.constants(tiles), most, strict=True)):
            for k, level in itertools.product(range(len(tiles)), range(len(program.levels))):
                sizes = range(tiles[k][level], most[k][level] + 1)
                most[k][level] = sizes[max(bisect.bisect(sizes, False, key=partial(overflows, k, level)) - 1, 0)]
        return most

    def fault(self, program: Program, point: Point, copies: Sequence[int], target: Target) -> str | None:
        """What is wrong with the constants of a point, even if its tiles fit."""
        tiles = point[: len(program.band.loops)]
        constants = self.constants(tiles)
        for k, (loop, sizes) in enumerate(zip(program.band.loops, constants, strict=True)):
            if self.nested and (sizes[0] % sizes[1] or (sizes[0] != tiles[k][0] < loop.extent)):
                return f"the inner tile {sizes[1]} of {loop.name} does not divide the outer one"
            if k in self.divided and (k, 0) not in self.given and sizes[0] > program.whole_tile(k):
                return f"the tile {sizes[0]} of {loop.name} does not divide {loop.extent}"
        return self.overflow(program, point, constants, copies, target) if constants != tiles else None

    def overflow(
        self, program: Program, point: Point, constants: Point, copies: Sequence[int], target: Target
    ) -> str | None:
        """Which memory or cap is too small for these constants."""
        peaks = _peaks(program, point, constants, copies, target)
        needs = [(name, need, sum(map(len, target.memory[name].free))) for name, need in peaks.items()]
        for cap in self.caps:
            bits = sum(each * math.prod(constants[k][level] for k, level in tiles) for each, tiles in cap.terms)
            needs.append((cap.name, int(round_up(bits, 8)) // 8 + (peaks[cap.beside] if cap.beside else 0), cap.bytes))
        for name, need, room in needs:
            if need > room:
                return f"{name} needs {need} B and has {room} B, since a constant beyond an extent takes all its space"
        return None


def _peaks(program: Program, point: Point, constants: Point, copies: Sequence[int], target: Target) -> dict[str, int]:
    """The bytes needed of each memory, if no buffer is clipped to its tensor."""
    lives = []
    for buffer in (other for other in with_copies(program, copies)[0] if not other.in_scratch):
        bits = buffer.dtype.bits
        for dim in buffer.dims:
            grows = dim.span.loops and dim.span.pieces
            span = structs.replace(dim.span, size=UNBOUNDED) if grows else dim.span
            bits *= int(structs.replace(dim, span=span).width(constants))
        if buffer.memory == target.vector.memory:  # which stores no axis for a loop of one iteration
            stored = {k for dim in buffer.dims for k in dim.span.loops}
            dropped = {k for span in buffer.box for k in span.loops} - stored
            bits *= math.prod(constants[k][buffer.dims[0].level] for k in dropped)
        bits *= math.prod(program.counts(buffer.packed, point).values())
        lives.append((buffer.name, buffer.memory, bits // 8 * buffer.copies, buffer.alloc, buffer.erase))
    return BufferUsageTimetable(lives).peak
