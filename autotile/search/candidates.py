"""The candidate values of each variable.

At a fixed trip count, cost and memory rise with the tile, so only the smallest aligned tile for each trip
count can be best: about 2 sqrt(N) of them. The one exception is a tile whose rows suit the transfer grid.
Likewise, only the fewest parts for each length of part can be.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby, product
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from autotile.ir.formula import ceil_div, round_up
from autotile.ir.graphs import Partition
from autotile.model.algebra import Term
from autotile.model.model import SAME, Model, Pinned
from autotile.polyhedral.band import Lengths
from autotile.program.program import Move, Point, Shape
from autotile.recent import Recent
from autotile.search.branching import Ints, Urgencies, urgencies
from autotile.search.fitting import completed, grows, least_tiles
from autotile.search.groups import MAX_LISTED, Grid, Group

MAX_CANDIDATES = 1 << 16  # of one group; beyond it each loop's are thinned evenly
_MAX_HALOS = 64

# Other bands, and the same band at other sizes, mostly have some loop in common. A group takes 100 B for a candidate.
_MADE = Recent[Group | Grid](most=1 << 16, weight=lambda group: 32 + group.held)


class Candidates:
    """The structures of a band differ in little, so they share their candidates, and the values of terms on them."""

    def __init__(self) -> None:
        self._groups: dict[object, Group | Grid] = {}
        self._widths: dict[tuple[Shape, Point], list[int]] = {}

    def groups(self, model: Model, pinned: Pinned, terms: Mapping[int, Term]) -> list[Group | Grid]:
        """Variables that one of these terms links are in one group."""
        program, structure, count = model.program, model.structure, len(model.loops)
        least = least_tiles(program, pinned)
        most = self._most(model, pinned, least)
        # Off the cube a tile may have any size, and few divisors are aligned.
        granules = [1 if k in structure.divided and not program.matrix else g for k, g in enumerate(program.granules)]
        linked = Partition[int]()
        for variables in {term.variables for term in terms.values() if len(term.variables) > 1}:
            for variable in variables:
                linked.join(variables[0] % count, variable % count)
        moves = (step for step in program.steps if isinstance(step, Move))
        ragged = [move for move in moves if (move.path.minds_grid or move.path.block > 1) and move.bursts != "blocks"]
        groups = []
        for loops in linked.groups(range(count)):
            ranges = tuple(
                _Loop(
                    k,
                    model.loops[k].extent,
                    program.whole_tile(k),
                    granules[k],
                    pinned[k],
                    most[k],
                    k in structure.divided,
                    structure.parts.get(k),
                    tuple(_rows(model, ragged, k, least)),
                    tuple((level, values) for (loop, level), values in structure.allowed if loop == k),
                    bool(structure.written and structure.written.nested) and pinned[k][1] != SAME,
                    model.loops[k].lengths,
                    k in program.tied,
                )
                for k in loops
            )
            first = urgencies(model, [*loops, *(count + k for k in loops)])
            groups.append(self._group(_of_loops, ranges, count, first))
        for _, together in groupby(urgencies(model, model.copies.most), itemgetter(1)):
            first = tuple(together)
            groups.append(self._group(_of_copies, tuple(model.copies.most[v] for v, _ in first), first))
        return groups

    def _group(self, make: Callable[..., Group | Grid], *given: Hashable) -> Group | Grid:
        if (group := self._groups.get(given)) is None:
            group = self._groups[given] = _MADE.get(given, partial(make, *given)).anew()
        return group

    def _most(self, model: Model, pinned: Pinned, least: Point) -> list[tuple[int, ...]]:
        """By loop and level, a tile beyond which one buffer alone would overflow."""
        program = model.program
        most = [[program.whole_tile(k)] * len(pins) for k, pins in enumerate(pinned)]
        if written := model.structure.written:
            most = written.most(program, point := completed(model, least, True), model.copies.at(point), model.target)
        for memory, bits, dims in {(b.memory, b.dtype.bits, b.dims) for b in program.buffers}:
            if (widths := self._widths.get((dims, least))) is None:
                widths = self._widths[dims, least] = [int(dim.width(least)) for dim in dims]
            room = model.target.memory[memory].bytes * 8 // bits
            for dim, width in zip(dims, widths, strict=True):
                fitting = room // (math.prod(widths) // width)
                for k in dim.span.loops if fitting < dim.span.size and grows(dim.span) else ():
                    level = dim.level
                    while pinned[k][level] == SAME:
                        level -= 1
                    most[k][level] = min(most[k][level], max(fitting, least[k][level]))
        return [tuple(tiles) for tiles in most]


def _of_copies(most: Sequence[int], first: Urgencies) -> Group:
    columns = np.array(list(product(*((1, count) for count in most)))).T
    return Group({variable: column[None] for (variable, _), column in zip(first, columns, strict=True)}).arranged(first)


def _of_loops(loops: Sequence[_Loop], count: int, first: Urgencies) -> Group | Grid:
    groups = [loop.candidates(count) for loop in loops]
    while math.prod(map(len, groups)) > MAX_CANDIDATES:
        longest = max(range(len(groups)), key=lambda k: len(groups[k]))
        groups[longest] = groups[longest].keeping(np.r_[0 : len(groups[longest]) - 1 : 2, -1])
    if len(groups) == 1:
        return groups[0].arranged(first)
    grid = Grid(sorted(groups, key=len, reverse=True), first)
    return grid if len(grid) > MAX_LISTED else grid.listed(np.unravel_index(np.arange(len(grid)), grid.shape))


class _Loop(NamedTuple):
    """All that decides one loop's candidates."""

    loop: int
    extent: int
    whole: int
    granule: int
    pins: tuple[int | None, ...]
    most: tuple[int, ...]  # by level
    divides: bool
    parts: range | None
    rows: tuple[tuple[int, int], ...]  # of transfers along it: the grid in elements, and the widest halo
    allowed: tuple[tuple[int, Sequence[int]], ...]  # levels, and the values that they may take
    nested: bool  # the second tile divides the first, so the smallest for a trip count may not do
    lengths: Lengths | None  # of a ragged loop, whose trip counts are not those of its extent
    tied: bool  # a strip's edge meets fewer tiles where those of its two loops divide one another

    def candidates(self, count: int) -> Group:
        """`count` is the number of the band's loops."""
        tiles = np.array([[self.whole]], np.int64)
        for level, pin in enumerate(self.pins):
            least = next(filter(None, self.pins[level:]), 1)
            if pin is not None:
                above, chosen = np.arange(tiles.shape[1]), tiles[-1] if pin == SAME else np.full_like(tiles[-1], pin)
            elif self.nested and level < 2 and not self.divides:
                sizes = np.arange(round_up(least, self.granule), self.most[level] + 1, self.granule)
                above, columns = np.nonzero(sizes <= tiles[-1][:, None])
                chosen = sizes[columns]
            elif level or self.divides:
                above, chosen = self._within(tiles[-1], self.most[level], least, halving=level > 1)
            else:
                chosen = self._outermost(least)
                above = np.zeros_like(chosen)
            tiles = np.concatenate([tiles[:, above], chosen[None]])
            tiles = self._allowed(tiles, level) if self.allowed else tiles
            if self.nested and level == 1:
                tiles = tiles[:, (tiles[1] % tiles[2] == 0) | (tiles[1] == self.whole)]
        if self.parts is None:
            return Group({self.loop: tiles[1:], count + self.loop: np.ones_like(tiles[:1])})
        trips = ceil_div(self.extent, tiles[1])[:, None]
        parts = np.array([self.parts[0]])
        if len(self.parts) > 1:
            parts = np.arange(self.parts[0], min(self.parts[-1], trips.max(initial=0), MAX_CANDIDATES) + 1)
        fewest = (parts == ceil_div(trips, ceil_div(trips, parts))) | (parts == self.parts[0])
        rows, columns = np.nonzero(fewest & (parts <= trips))
        return Group({self.loop: tiles[1:, rows], count + self.loop: parts[None, columns]})

    def _allowed(self, tiles: Ints, level: int) -> Ints:
        """A free tile rises to the next that is allowed, here and at the levels within. `tiles[0]` is the whole."""
        if self.pins[level] is None and not self.divides:
            options = [tiles]
            for values in (values for at, values in self.allowed if at >= level):
                sizes, places = np.unique(tiles[-1], return_inverse=True)
                raised = [values[min(bisect.bisect_left(values, tile), len(values) - 1)] for tile in sizes.tolist()]
                last = np.minimum(round_up(np.array(raised, np.int64)[places], self.granule), tiles[-2])
                options.append(np.vstack([tiles[:-1], last]))
            tiles = np.concatenate(options, axis=1)
            tiles = tiles[:, np.lexsort(tiles[::-1])]  # np.unique takes many times as long
            tiles = tiles[:, np.diff(tiles, axis=1, prepend=0).any(axis=0)]
        kept = tiles[-1] >= (next(filter(None, self.pins[level:]), 1) if self.pins[level] is None else 1)
        for values in (values for at, values in self.allowed if at == level):
            sizes, places = np.unique(tiles[-1], return_inverse=True)
            kept &= np.array([n in values or n == self.whole <= values[-1] for n in sizes.tolist()], bool)[places]
        return tiles[:, kept]

    def _outermost(self, least: int) -> Ints:
        if self.lengths:
            sampled = (self._replace(extent=max(length, 1), lengths=None) for length, _ in self.lengths.counts)
            return np.array(sorted({self.whole}.union(*(loop._outermost(least).tolist() for loop in sampled))))
        blocks, most = ceil_div(self.extent, self.granule), ceil_div(self.most[0], self.granule)
        root = math.isqrt(blocks) + 1
        trips = np.concatenate(
            [ceil_div(blocks, np.arange(1, min(root, most) + 1)), np.arange(ceil_div(blocks, most), root + 1)]
        )
        tiles = ceil_div(blocks, trips) * self.granule
        found = [tiles, self.granule << np.arange(most.bit_length())] if self.tied else [tiles]
        for grid, halo in self.rows:
            sizes = np.array([n for n in range(1, min(grid, 1 << 16) + 1) if grid % n == 0])
            # A halo or padding widens the row, and it is the row that must suit the grid.
            for extra in range(0, halo + 1, self.granule)[:_MAX_HALOS]:
                rows = tiles + extra
                below = sizes[np.minimum(np.searchsorted(sizes, rows), len(sizes) - 1)]
                suited = round_up(np.where(rows <= below, below, round_up(rows, grid)) - extra, self.granule)
                found.append(suited[ceil_div(self.extent, suited) == ceil_div(self.extent, tiles)])
        return np.array(sorted(set(np.clip(np.concatenate(found), least, self.whole).tolist())), np.int64)

    def _within(self, outer: Ints, most: int, least: int, halving: bool) -> tuple[Ints, Ints]:
        """Each tile within each outer one, with the place of that outer one. With `halving`, in 1, 2, 4... trips."""
        blocks = ceil_div(outer, self.granule)[:, None]
        inner = np.arange(1, min(ceil_div(most, self.granule), blocks.max(initial=0), 16 * MAX_CANDIDATES) + 1)
        sizes = np.minimum(np.maximum(inner * self.granule, least), outer[:, None])
        kept = (inner <= blocks) & (np.diff(sizes, prepend=0) > 0)
        if self.divides:
            kept &= (outer[:, None] % sizes == 0) & (sizes % least == 0)
        else:
            trips = ceil_div(blocks, inner)
            trips = 1 << np.ceil(np.log2(trips)).astype(np.int64) if halving else trips
            kept &= (inner == ceil_div(blocks, trips)) | (sizes == least)
        rows, columns = np.nonzero(kept)
        return rows, sizes[rows, columns]


def _rows(model: Model, moves: Sequence[Move], loop: int, least: Point) -> Iterator[tuple[int, int]]:
    program = model.program
    for step in moves:
        if loop in (row := step.dims[-1]).span.loops:
            widest = [tiles if k == loop else (program.whole_tile(k),) * len(tiles) for k, tiles in enumerate(least)]
            bits = 8 * (step.path.grid if step.path.minds_grid else step.path.block)
            grid = bits // math.gcd(bits, step.dtype.bits)
            yield grid, int(row.width(widest)) - least[loop][0]
