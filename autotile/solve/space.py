"""The candidate tiles of each loop.

At a fixed trip count, cost and memory rise with the tile, so only the smallest aligned tile for each trip
count can be best: about 2 sqrt(N) of them. The one exception is a tile whose rows suit the transfer grid.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from autotile.memory.program import Program, Tiling, ceil_div, round_up
from autotile.polyhedral.graphs import Partition
from autotile.solve.algebra import Ragged
from autotile.solve.model import Model, Pinned

Ints = NDArray[np.int64]

MAX_CANDIDATES = 1 << 16  # of one group; beyond it each loop's are thinned evenly
_MAX_HALOS = 64


class Group(Struct, frozen=True):
    """Loops that are chosen together, since some term depends on them all."""

    loops: tuple[int, ...]
    tiles: Ints  # by candidate, loop and level

    def __len__(self) -> int:
        return len(self.tiles)

    def columns(self) -> dict[int, Ints]:
        """In the form that terms take: `columns[loop][level]` has a tile for each candidate."""
        return {loop: self.tiles[:, place].T for place, loop in enumerate(self.loops)}

    def joined(self, other: Group, own: Ints, others: Ints) -> Group:
        return Group(self.loops + other.loops, np.concatenate([self.tiles[own], other.tiles[others]], axis=1))


def tiling_of(groups: Sequence[Group], point: Sequence[int]) -> Tiling:
    chosen = {
        loop: tuple(tiles)
        for group, candidate in zip(groups, point, strict=True)
        for loop, tiles in zip(group.loops, group.tiles[candidate].tolist(), strict=True)
    }
    return tuple(chosen[loop] for loop in range(len(chosen)))


def _least(program: Program, pinned: Pinned) -> Tiling:
    """Each free tile at its smallest."""
    tiling = []
    for loop, pins in enumerate(pinned):
        tiles = [min(program.granules[loop], program.whole_tile(loop))]
        for pin in reversed(pins):
            tiles.insert(0, pin or tiles[0])
        tiling.append(tuple(tiles[:-1]))
    return tuple(tiling)


def least_tilings(program: Program, pinned: Pinned) -> list[Tiling]:
    """If any tiling fits under the pins, one of these does. On the cube, one for each side of the GEMM rule."""
    if not program.matrix:
        return [_least(program, pinned)]
    equal, unsplit = list(pinned), list(pinned)
    for loop, (outer, inner) in enumerate(pinned):
        if program.band.loops[loop].kind == "reduced":
            unsplit[loop] = (outer or program.whole_tile(loop), inner)
        else:
            equal[loop] = (outer, inner or outer)
    return [_least(program, equal), _least(program, unsplit)]


def candidate_groups(model: Model) -> list[Group]:
    """Within each group, candidates ascend."""
    least = _least(model.program, model.pinned)
    linked = Partition[int]()
    for term in model.terms.terms:
        for loop in term.loops:
            linked.join(term.loops[0], loop)
    groups = []
    for loops in linked.groups(range(len(model.loops))):
        singles = [_candidates(model, loop, least) for loop in loops]
        while math.prod(map(len, singles)) > MAX_CANDIDATES:
            longest = max(range(len(singles)), key=lambda k: len(singles[k]))
            singles[longest] = np.concatenate([singles[longest][:-1:2], singles[longest][-1:]])
        choices = np.indices([len(single) for single in singles]).reshape(len(singles), -1)
        groups.append(Group(tuple(loops), np.stack([s[c] for s, c in zip(singles, choices, strict=True)], axis=1)))
    return groups


def _candidates(model: Model, loop: int, least: Tiling) -> Ints:
    """By candidate and level."""
    pins, granule, whole = model.pinned[loop], model.program.granules[loop], model.program.whole_tile(loop)
    if all(pins):
        return np.array([least[loop]], np.int64)
    extent = model.loops[loop].extent
    outer = np.array([least[loop][0]], np.int64)
    if not pins[0]:
        most = _most(model, loop, 0, least)
        outer = _smallest_per_trip_count(ceil_div(extent, granule), ceil_div(most, granule)) * granule
        outer = np.concatenate([outer, _efficient(model, loop, outer, least)])
        outer = np.clip(outer, least[loop][0], whole)
        outer = np.array(sorted(set(outer.tolist())), np.int64)
    if len(pins) == 1:
        return outer[:, None]
    if pins[1]:
        return np.stack([outer, np.full_like(outer, pins[1])], axis=1)
    blocks = outer[:, None] // granule
    inner = np.arange(1, min(ceil_div(_most(model, loop, 1, least), granule), blocks.max()) + 1)
    rows, columns = np.nonzero(inner == ceil_div(blocks, ceil_div(blocks, inner)))
    return np.stack([outer[rows], inner[columns] * granule], axis=1)


def _smallest_per_trip_count(blocks: int, most: int) -> Ints:
    """Each distinct ceil(blocks / trips) of at most `most`."""
    root = math.isqrt(blocks) + 1
    small = ceil_div(blocks, np.arange(1, min(root, most) + 1))
    tiles: Ints = ceil_div(blocks, np.concatenate([small, np.arange(ceil_div(blocks, most), root + 1)]))
    return tiles


def _efficient(model: Model, loop: int, tiles: Ints, least: Tiling) -> Ints:
    """For each of the tiles, the next whose rows suit the grid, if it has the same trip count."""
    extent, granule = model.loops[loop].extent, model.program.granules[loop]
    found = [tiles[:0]]
    for term in model.terms.terms:
        if isinstance(term, Ragged) and loop in term.loops:
            grid = term.grid_bits // math.gcd(term.grid_bits, term.bits)
            sizes = np.array([n for n in range(1, min(grid, 1 << 16) + 1) if grid % n == 0])
            # A halo or padding widens the row, and it is the row that must suit the grid.
            widest = [(own[0] if k == loop else model.program.whole_tile(k),) * 2 for k, own in enumerate(least)]
            for extra in range(0, int(term.dim.width(widest)) - least[loop][0] + 1, granule)[:_MAX_HALOS]:
                rows = tiles + extra
                below = sizes[np.minimum(np.searchsorted(sizes, rows), len(sizes) - 1)]
                suited = round_up(np.where(rows <= below, below, round_up(rows, grid)) - extra, granule)
                found.append(suited[ceil_div(extent, suited) == ceil_div(extent, tiles)])
    return np.concatenate(found)


def _most(model: Model, loop: int, level: int, least: Tiling) -> int:
    """A tile beyond which none fits, even with all other loops at their least."""
    granule, whole = model.program.granules[loop], model.program.whole_tile(loop)
    if whole <= 64 * granule:
        return whole
    sizes = granule << np.arange(ceil_div(whole, granule).bit_length())
    tiles: list[object] = list(least)
    tiles[loop] = [np.maximum(sizes, own) if place <= level else own for place, own in enumerate(least[loop])]
    fits = np.ones(len(sizes), bool)
    for limit in model.limits:
        if limit.kind == "capacity":
            fits &= model.terms.approximate(limit.poly, tiles) <= limit.bound * (1 + 1e-9)
    return whole if fits.all() else int(sizes[fits.argmin()])
