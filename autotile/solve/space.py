"""The candidate values of each variable.

At a fixed trip count, cost and memory rise with the tile, so only the smallest aligned tile for each trip
count can be best: about 2 sqrt(N) of them. The one exception is a tile whose rows suit the transfer grid.
Likewise, only the fewest parts for each length of part can be.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotile.ir.affine import Affine
from autotile.memory.program import Move, Point, Program, ceil_div, round_up
from autotile.polyhedral.graphs import Partition
from autotile.solve.algebra import Term
from autotile.solve.model import SAME, Model, Pinned

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

MAX_CANDIDATES = 1 << 16  # of one group; beyond it each loop's are thinned evenly
_MAX_HALOS = 64


class Group:
    """Variables that are chosen together, since some term depends on them all."""

    def __init__(self, columns: dict[int, Ints]) -> None:
        """In the form that terms take: `columns[variable][level]` has a value for each candidate."""
        self.columns = columns
        self._values: dict[Term, Floats] = {}

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()))[0])

    def values(self, term: Term) -> Floats:
        if term not in self._values:
            self._values[term] = np.asarray(term.value(self.columns), float) + np.zeros(len(self))
        return self._values[term]

    def keeping(self, kept: Any) -> Group:
        return Group({variable: column[:, kept] for variable, column in self.columns.items()})


def point_of(groups: Sequence[Group], choice: Sequence[int]) -> Point:
    chosen = {
        variable: tuple(column[:, candidate].tolist())
        for group, candidate in zip(groups, choice, strict=True)
        for variable, column in group.columns.items()
    }
    return tuple(chosen.get(variable, (1,)) for variable in range(max(chosen, default=-1) + 1))


def cases(model: Model) -> list[Pinned]:
    """The pins of each side of the GEMM rule: every parallel loop has equal tiles, or every reduction is whole."""
    program, pinned = model.program, model.structure.tiles
    if not program.matrix:
        return [pinned]
    equal, unsplit = list(pinned), list(pinned)
    for loop, (outer, inner, *rest) in enumerate(pinned):
        if model.loops[loop].kind == "reduced":
            unsplit[loop] = (outer or program.whole_tile(loop), inner, *rest)
        else:
            equal[loop] = (outer or inner or None, inner or SAME, *rest)
    reduced = [k for k, loop in enumerate(model.loops) if loop.kind == "reduced"]
    if any(k in program.shared or (pinned[k][0] or math.inf) < model.loops[k].extent for k in reduced):
        return [equal]
    return [unsplit] if all(pinned[k][0] for k in reduced) else [equal, unsplit]


def least_tiles(program: Program, pinned: Pinned) -> Point:
    """Each free tile at its smallest."""
    tiling = []
    for loop, pins in enumerate(pinned):
        tiles: list[int] = []
        for level, pin in enumerate(pins):
            smallest = next((own for own in pins[level:] if own), min(program.granules[loop], program.whole_tile(loop)))
            tiles.append(tiles[-1] if pin == SAME else smallest)
        tiling.append(tuple(tiles))
    return tuple(tiling)


def completed(model: Model, tiling: Point, thrifty: bool) -> Point:
    """With parts and copies. To be `thrifty` with memory is to take many parts and single copies."""
    parts = []
    for k, loop in enumerate(model.loops):
        allowed, tiles = model.structure.parts.get(k, range(1, 2)), ceil_div(loop.extent, tiling[k][0])
        parts.append((max(min(allowed[-1], tiles - 1), allowed[0]) if thrifty else allowed[0],))
    return (*tiling, *parts, *((1 if thrifty else most,) for most in model.copies.most.values()))


def least_points(model: Model) -> list[Point]:
    """If anything fits, then as a rule one of these does."""
    return [completed(model, least_tiles(model.program, pinned), True) for pinned in cases(model)]


class Space:
    """The structures of a band differ in little, so they share their candidates, and the values of terms on them."""

    def __init__(self) -> None:
        self._groups: dict[object, Group] = {}

    def groups(self, model: Model, pinned: Pinned) -> list[Group]:
        """Of the terms that the model has so far. Within each group, candidates ascend."""
        program, structure, count = model.program, model.structure, len(model.loops)
        least = least_tiles(program, pinned)
        most = _most(model, pinned, least)
        # Off the cube a tile may have any size, and few divisors are aligned.
        granules = [1 if k in structure.divided and not program.matrix else g for k, g in enumerate(program.granules)]
        linked = Partition[int]()
        for variables in {term.variables for term in model.terms.terms if len(term.variables) > 1}:
            for variable in variables:
                linked.join(variables[0] % count, variable % count)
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
                    tuple(_rows(model, k, least)),
                )
                for k in loops
            )
            if ranges not in self._groups:
                self._groups[ranges] = _joined([own.candidates(count) for own in ranges])
            groups.append(self._groups[ranges])
        for key in model.copies.most.items():
            if key not in self._groups:
                self._groups[key] = Group({key[0]: np.array([[1, key[1]]])})
            groups.append(self._groups[key])
        return groups


def _joined(groups: list[Group]) -> Group:
    while math.prod(map(len, groups)) > MAX_CANDIDATES:
        longest = max(range(len(groups)), key=lambda k: len(groups[k]))
        groups[longest] = groups[longest].keeping(np.r_[0 : len(groups[longest]) - 1 : 2, -1])
    if len(groups) == 1:
        return groups[0]
    choices = np.indices([len(group) for group in groups]).reshape(len(groups), -1)
    return Group({v: column[:, own] for g, own in zip(groups, choices, strict=True) for v, column in g.columns.items()})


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

    def candidates(self, count: int) -> Group:
        """`count` is the number of the band's loops."""
        tiles = np.array([[self.whole]], np.int64)
        for level, pin in enumerate(self.pins):
            least = next((own for own in self.pins[level:] if own), 1)
            if pin is not None:
                above, own = np.arange(tiles.shape[1]), tiles[-1] if pin == SAME else np.full_like(tiles[-1], pin)
            elif level or self.divides:
                above, own = self._within(tiles[-1], self.most[level], least)
            else:
                own = self._outermost(least)
                above = np.zeros_like(own)
            tiles = np.concatenate([tiles[:, above], own[None]])
        if self.parts is None:
            return Group({self.loop: tiles[1:], count + self.loop: np.ones_like(tiles[:1])})
        trips = ceil_div(self.extent, tiles[1])[:, None]
        parts = np.array([self.parts[0]])
        if len(self.parts) > 1:
            parts = np.arange(self.parts[0], min(self.parts[-1], trips.max(initial=0), MAX_CANDIDATES) + 1)
        fewest = (parts == ceil_div(trips, ceil_div(trips, parts))) | (parts == self.parts[0])
        rows, columns = np.nonzero(fewest & (parts <= trips))
        return Group({self.loop: tiles[1:, rows], count + self.loop: parts[None, columns]})

    def _outermost(self, least: int) -> Ints:
        blocks, most = ceil_div(self.extent, self.granule), ceil_div(self.most[0], self.granule)
        root = math.isqrt(blocks) + 1
        trips = np.concatenate(
            [ceil_div(blocks, np.arange(1, min(root, most) + 1)), np.arange(ceil_div(blocks, most), root + 1)]
        )
        tiles = ceil_div(blocks, trips) * self.granule
        found = [tiles]
        for grid, halo in self.rows:
            sizes = np.array([n for n in range(1, min(grid, 1 << 16) + 1) if grid % n == 0])
            # A halo or padding widens the row, and it is the row that must suit the grid.
            for extra in range(0, halo + 1, self.granule)[:_MAX_HALOS]:
                rows = tiles + extra
                below = sizes[np.minimum(np.searchsorted(sizes, rows), len(sizes) - 1)]
                suited = round_up(np.where(rows <= below, below, round_up(rows, grid)) - extra, self.granule)
                found.append(suited[ceil_div(self.extent, suited) == ceil_div(self.extent, tiles)])
        return np.array(sorted(set(np.clip(np.concatenate(found), least, self.whole).tolist())), np.int64)

    def _within(self, outer: Ints, most: int, least: int) -> tuple[Ints, Ints]:
        """Each tile within each outer one, with the place of that outer one."""
        blocks = ceil_div(outer, self.granule)[:, None]
        inner = np.arange(1, min(ceil_div(most, self.granule), blocks.max(initial=0), 16 * MAX_CANDIDATES) + 1)
        sizes = np.minimum(np.maximum(inner * self.granule, least), outer[:, None])
        kept = (inner <= blocks) & (np.diff(sizes, prepend=0) > 0)
        if self.divides:
            kept &= (outer[:, None] % sizes == 0) & (sizes % least == 0)
        else:
            kept &= (inner == ceil_div(blocks, ceil_div(blocks, inner))) | (sizes == least)
        rows, columns = np.nonzero(kept)
        return rows, sizes[rows, columns]


def _rows(model: Model, loop: int, least: Point) -> Iterator[tuple[int, int]]:
    program = model.program
    for step in program.steps if any(path.ragged_row > 1 for path in model.target.path.values()) else ():
        ragged = isinstance(step, Move) and step.path.ragged_row > 1 and step.bursts != "blocks"
        if isinstance(step, Move) and ragged and loop in (row := step.dims[-1]).span.loops:
            widest = [own if k == loop else (program.whole_tile(k),) * len(own) for k, own in enumerate(least)]
            grid = 8 * step.path.grid // math.gcd(8 * step.path.grid, step.dtype.bits)
            yield grid, int(row.width(widest)) - least[loop][0]


def _most(model: Model, pinned: Pinned, least: Point) -> list[tuple[int, ...]]:
    """By loop and level, a power of two beyond which one buffer alone would overflow."""
    program = model.program
    most = [[program.whole_tile(k)] * len(pins) for k, pins in enumerate(pinned)]
    for memory, bits, dims in {(b.memory, b.dtype.bits, b.dims) for b in program.buffers}:
        widths = [int(dim.width(least)) for dim in dims]
        room = model.target.memory[memory].bytes * 8 // bits
        for dim, width in zip(dims, widths, strict=True):
            fitting = 1 << (room // (math.prod(widths) // width)).bit_length()
            steady = dim.span.gathered or all(isinstance(form, Affine) and form.linear for form in dim.span.forms)
            for k in dim.span.loops if steady and fitting < dim.span.size else ():
                level = dim.level
                while pinned[k][level] == SAME:
                    level -= 1
                most[k][level] = min(most[k][level], max(fitting, least[k][level]))
    return [tuple(own) for own in most]
