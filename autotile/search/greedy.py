"""The baseline: AKG's default search (TraverseSolver), on our bands and buffers.

It plans with half of each memory and has no cost model. Every axis starts whole. In the order of a fixed
score, each drops to its minimum until something fits; that axis then grows as far as it can, and the
search ends. docs/internals/search.md lists where this differs from AKG itself.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from autotile.ir.formula import ceil_div
from autotile.model.model import Model
from autotile.program.program import Move, Point, Shape
from autotile.search.fitting import completed

_MAX_SCAN = 1 << 18
# AKG's own constants: elements worth a core, and elements below which a tile is not shrunk for more cores.
_PER_CORE, _PER_TILE, _MAX_REPEATS = 8192, 256, 255


class _Axis(Struct):
    """In units of `unit` elements: blocks on the cube."""

    loop: int
    extent: int
    unit: int = 1
    minimum: int = 1
    modulus: int = 1
    divides: bool = False
    block: int = 1  # a smaller remainder is not accepted


def greedy_point(model: Model) -> Point | None:
    """As AKG does after an overflow in a later pass, a tiling that cannot be placed is retried with less room."""
    for retry in range(24):
        for point in _dealings(model, completed(model, _Traversal(model, 0.5 * 0.8**retry).run(), thrifty=False)):
            if model.place(point) is not None:
                return point
    return None


def _dealings(model: Model, point: Point) -> Iterator[Point]:
    """Where tiles are dealt in runs so that stores fill whole blocks, with the most parts first."""
    if not (gathered := model.structure.gathered):
        yield point
        return
    loop = max(sorted(gathered), key=lambda k: model.program.tiles(k).value(point))
    place = len(model.loops) + loop
    for parts in reversed(model.structure.parts[loop]):
        yield (*point[:place], (parts,), *point[place + 1 :])


class _Traversal:
    def __init__(self, model: Model, share: float) -> None:
        self.model, self.program, self.share = model, model.program, share
        self.loops, self.pinned = model.loops, model.structure.tiles
        self.axes = [self._axis(loop) for loop in self._order()]
        self.tiles = [[pin or self.program.whole_tile(k) for pin in pins] for k, pins in enumerate(self.pinned)]
        self.bits: dict[str, Counter[Shape]] = {name: Counter() for name in model.target.memory}
        reduced = {
            a.tensor for m in self.program.band.members if m.statement.reduction for a in m.statement.accesses[:-1]
        }
        for buffer in self.program.buffers:
            doubled = buffer.tensor in reduced and not self.program.matrix
            self.bits[buffer.memory][buffer.dims] += buffer.dtype.bits * (1 + doubled)

    def run(self) -> Point:
        """AKG has no more levels than the cube's two, so any further tile is as that above it."""
        self._search()
        for k, parts in self.model.structure.parts.items():
            if parts[0] > 1 and not self.pinned[k][0]:  # each part needs a tile
                granule = self.program.granules[k]
                most = max(ceil_div(self.loops[k].extent, granule) // parts[0], 1) * granule
                self.tiles[k] = [min(tile, most) for tile in self.tiles[k]]
        for tiles, pins in zip(self.tiles, self.pinned, strict=True):
            for level in range(1 + bool(self.program.matrix), len(tiles)):
                tiles[level] = pins[level] or tiles[level - 1]
        return tuple(map(tuple, self.tiles))

    def _search(self) -> None:
        cube, vector = self.model.target.cube, self.model.target.vector.memory
        if not self.program.matrix or not cube:
            self._traverse(0, [vector], [])
            return
        for k, pins in enumerate(self.pinned):
            if k not in self.program.matrix:
                self.tiles[k][0] = pins[0] or 1
        self._traverse(0, [cube.staging], [vector])
        for tiles, pins in zip(self.tiles, self.pinned, strict=True):
            tiles[1] = pins[1] or tiles[0]
        self._traverse(1, [cube.left, cube.right, cube.accumulator], [])
        if any(loop.kind == "reduced" and t[0] < loop.extent for loop, t in zip(self.loops, self.tiles, strict=True)):
            for loop, tiles, pins in zip(self.loops, self.tiles, self.pinned, strict=True):
                tiles[0] = pins[0] or tiles[loop.kind == "parallel"]

    def _axis(self, loop: int) -> _Axis:
        program, target = self.program, self.model.target
        granule, extent = program.granules[loop], self.loops[loop].extent
        if program.matrix:
            # AKG holds a remainder in blocks against the accumulator's elements in 32 B.
            result = next(b for b in program.buffers if target.cube and b.memory == target.cube.accumulator)
            block = target.memory[result.memory].align * 8 // result.dtype.bits
            return _Axis(loop, ceil_div(extent, granule), granule, divides=loop != program.matrix[2], block=block)
        axis = _Axis(loop, extent, minimum=min(granule, extent), block=granule)
        align = target.memory[target.vector.memory].align
        results = {
            (r.tensor.dtype.bits, _last_loops(r.box), self._accumulates(r.references))
            for r in program.regions
            if r.writes
        }
        for bits, last, accumulates in results:
            if loop in last and accumulates and extent >= (block := align * 8 // bits):
                axis.minimum, axis.divides = max(axis.minimum, block), True
            elif loop in last and not accumulates and granule > 1:
                axis.modulus = granule * (target.vector.repeat_bytes or align) // align
                axis.minimum = max(axis.minimum, min(axis.modulus, extent))
        return axis

    def _accumulates(self, references: Sequence[tuple[int, int]]) -> bool:
        statements = [(self.program.band.member[index].statement, access) for index, access in references]
        return any(s.reduction and s.accesses[access].writes for s, access in statements)

    def _order(self) -> list[int]:
        """Lowest score first: the axes that matter least to keep large."""
        program = self.program
        transfers = [step.dims for step in program.steps if isinstance(step, Move) and step.region]
        if program.matrix:
            # On fractal matrices the scores put n first, then the axis along the left matrix's rows.
            m, n, k = program.matrix
            return [n, k, m] if k in transfers[0][-1].span.loops else [n, m, k]
        places = np.zeros(len(self.loops))
        for dims, weight in [*((buffer.dims, 1) for buffer in program.buffers), *((dims, 2) for dims in transfers)]:
            for place, dim in enumerate(dims, 1):
                places[list(dim.span.loops)] += weight * place
        axes = [k for k in program.band.order if self.loops[k].extent > 1]
        depth = [place * (self.loops[k].kind == "reduced") for place, k in enumerate(axes, 1)]
        serial = [self.loops[k].kind != "parallel" for k in axes]
        score = 2 * _rescaled(depth) + _rescaled(serial) + 3 * _rescaled(places[axes])
        return [axes[place] for place in np.argsort(np.round(score, 9), kind="stable")]

    def _fits(self, level: int, memories: Sequence[str], axis: _Axis, sizes: Any) -> Any:
        """AKG's sizes: a buffer is the tensor over floor(extent / tile), and none is ever released."""
        tiles = []
        for k, levels in enumerate(self.tiles):
            whole, granule = (
                self.program.whole_tile(k),
                self.program.granules[k] if self.program.matrix else 1,
            )
            tile = sizes * axis.unit if k == axis.loop else levels[level]
            tiles.append([ceil_div(whole // granule, whole // tile) * granule] * len(levels))
        fits = np.ones(np.shape(sizes), bool)
        for name in memories:
            bits = sum(
                math.prod((dim.width(tiles) for dim in dims), start=float(n)) for dims, n in self.bits[name].items()
            )
            fits &= bits / 8 <= sum(map(len, self.model.target.memory[name].free)) * self.share
        return fits

    def _traverse(self, level: int, memories: Sequence[str], stopping: Sequence[str]) -> None:
        for place, axis in enumerate(self.axes):
            pins, tiles = self.pinned[axis.loop], self.tiles[axis.loop]
            if pins[level]:
                continue
            most = tiles[level] // axis.unit
            least = min(max(axis.minimum, max(pin or 0 for pin in pins) // axis.unit), most)
            tiles[level] = least * axis.unit
            if not self._fits(level, memories, axis, least):
                continue
            sizes = np.arange(least, min(most, least + _MAX_SCAN) + 1)
            if axis.divides:
                sizes = sizes[most % sizes == 0]
            if axis.modulus <= most and not (axis.divides and most % axis.modulus):
                sizes = sizes[sizes % axis.modulus == 0]
            sizes = sizes[np.logical_and.accumulate(self._fits(level, stopping, axis, sizes))]
            sizes = sizes[self._fits(level, memories, axis, sizes)]
            if len(sizes):
                tile = int(sizes[(most % sizes == 0) | (most % sizes >= axis.block)].max(initial=least))
                if not self.program.matrix and self.loops[axis.loop].kind == "parallel":
                    tile = self._for_cores(axis, self.axes[:place], tile)
                tiles[level] = tile * axis.unit
                return

    def _for_cores(self, axis: _Axis, earlier: Sequence[_Axis], tile: int) -> int:
        """AKG's multicore rule: shrink the scanned axis so that more cores have work."""
        cores, points = self.model.cores, math.prod(loop.extent for loop in self.loops)
        crosswise = any(loop.kind == "reduced" for loop in self.loops[:-1])
        crosswise |= len({_last_loops(r.box) for r in self.program.regions if len(r.box) >= len(self.loops)} - {()}) > 1
        if points < cores * _PER_TILE * _MAX_REPEATS and not crosswise:
            cores = min(points // _PER_CORE, cores)
            cores -= cores % 2 * (cores > 2)
        if cores <= 1:
            return tile
        for other in (a for a in earlier if self.loops[a.loop].kind != "reduced"):
            blocks = other.extent // self.tiles[other.loop][0]
            if 2 * blocks > cores:
                cores = ceil_div(blocks, ceil_div(blocks, cores))
                break
            cores //= blocks
        rest = math.prod(tiles[0] for k, tiles in enumerate(self.tiles) if k != axis.loop)
        high, low = max(axis.extent // cores, 1), max(_PER_TILE // rest, 1)
        if tile * rest < max(self.program.granules) or tile <= low or low >= 32 * high:
            return tile
        if tile >= high:
            proposal = high if low < 2 * high else low
        else:
            root = math.isqrt(high)
            proposal = next((t for t in range(tile, root, -1) if high % t == 0), min(tile, root))
        respects = proposal >= axis.minimum and (proposal % axis.modulus == 0 or axis.modulus % proposal == 0)
        divides = axis.extent % proposal == 0 or axis.extent % tile != 0
        return proposal if respects and divides and 3 * proposal > tile else tile


def _last_loops(box: Sequence[Any]) -> tuple[int, ...]:
    return next((span.loops for span in reversed(box) if span.size > 1), ())


def _rescaled(scores: Any) -> Any:
    """Linearly onto [1, the number of axes]."""
    scores = np.asarray(scores, float)
    spread = np.ptp(scores) if len(scores) else 0
    return 1 + (scores - scores.min()) * (len(scores) - 1) / spread if spread else np.ones(len(scores))
