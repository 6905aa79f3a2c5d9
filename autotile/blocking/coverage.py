"""Which elements a kernel reads and writes at given blocks. Blocks that change that would change its result.

The tiles of each access are listed with NumPy, never its elements. Counters and lanes that nothing ties together are
listed apart, so that a few thousand tiles stand for billions.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from autotile.blocking.boxes import Boxes, at, boxes_of
from autotile.frontends.triton.symbols import (
    Atom,
    Int,
    Point,
    atoms,
    blocks_in,
    factors,
    lane,
    of_terms,
    terms,
)
from autotile.frontends.triton.trace import Trace
from autotile.ir.graphs import Partition

SAMPLES = (131_071, 1021)  # for lengths that are read from a tensor: primes, one above any block and one below most
_MOST_TILES = 1 << 21


class TooManyTiles(Exception):
    pass


class Cover(NamedTuple):
    """Of some accesses. Two that agree in all of these are taken to touch the same elements."""

    elements: int = 0
    least: int = 0
    greatest: int = 0
    visits: int = 0  # counted only where a second visit to an element would change it

    def beside(self, other: Cover) -> Cover:
        if not (self.elements and other.elements):
            return self if self.elements else other
        ends = min(self.least, other.least), max(self.greatest, other.greatest)
        return Cover(self.elements + other.elements, *ends, self.visits + other.visits)


class Covered(NamedTuple):
    tensors: dict[tuple[str, bool, int], Cover]  # by tensor, whether it is written, and sample
    partial: frozenset[str]  # the blocks that leave a tile partly empty


class _Part(NamedTuple):
    """Counters and lanes of an access that must be listed together, with their share of its address."""

    boxes: Boxes
    counters: tuple[Atom, ...]  # outermost first
    places: tuple[int, ...]
    base: Int
    conditions: tuple[Int, ...]


class _Tiles(NamedTuple):
    starts: Any
    lengths: Any  # a row for each lane
    strides: tuple[int, ...]


class Coverage:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.boxes = [boxes_of(trace, access) for access in trace.accesses]
        loaded = {access.tensor.name for access in trace.accesses if access.kind == "load"}
        self._counted = {
            a for a in trace.accesses if a.kind != "load" and (a.kind != "store" or a.tensor.name in loaded)
        }
        # Where loops share out a range by the tile of an outer one, as around a diagonal, only their union is fixed.
        self._shared = {a.tensor.name for a in trace.accesses if any(_slides(loop.trips) for loop in a.loops)}
        self._parts = [list(self._split(boxes)) for boxes in self.boxes]
        self._known: dict[object, tuple[Cover, frozenset[str]]] = {}

    @cached_property
    def samples(self) -> Sequence[int]:
        bounds = [bound.rest for boxes in self.boxes for bound in boxes.bounds]
        bounds += [*(loop.trips for loop in self.trace.loops.values()), *(c for b in self.boxes for c in b.conditions)]
        return SAMPLES[: 1 + any(atoms(bound, "data") for bound in bounds)]

    def at(self, blocks: Mapping[str, int]) -> Covered:
        found: dict[tuple[str, bool, int], Cover] = defaultdict(Cover)
        partial: set[str] = set()
        for sample in self.samples:
            together: dict[object, list[_Part]] = defaultdict(list)
            for boxes, parts in zip(self.boxes, self._parts, strict=True):
                name, writes = boxes.access.tensor.name, boxes.access.kind != "load"
                if name in self._shared:
                    together[name, writes, frozenset(boxes.strides.items())] += parts
                    continue
                covers = [self._cover([part], blocks, sample, partial) for part in parts]
                counts, least, greatest, visits = zip(*covers, strict=True)
                cover = Cover(math.prod(counts), sum(least), sum(greatest), math.prod(visits))
                found[name, writes, sample] = found[name, writes, sample].beside(cover)
            for parts in together.values():
                access = parts[0].boxes.access
                key = access.tensor.name, access.kind != "load", sample
                found[key] = found[key].beside(self._cover(parts, blocks, sample, partial))
        return Covered({key: cover for key, cover in found.items() if cover.elements}, frozenset(partial))

    def _split(self, boxes: Boxes) -> Iterator[_Part]:
        access, loops, ties = boxes.access, self.trace.loops, Partition[Atom]()
        lanes = [lane(place) for place in boxes.strides]
        pieces = [of_terms({monomial: factor}) for monomial, factor in terms(boxes.base).items()]
        groups = [atoms(value, "counter") for value in (*pieces, *boxes.conditions)]
        groups += [atoms(rest, "counter") | {lane(place)} for place, _, rest in boxes.bounds]
        groups += [atoms(stride, "counter") | {lane(place)} for place, stride in boxes.strides.items()]
        needed = set[Atom]().union(*groups).intersection(loops)
        if access in self._counted:
            needed |= {loop.counter for loop in access.loops if loop.blocks and loop.counter not in access.joined}
        for counter in reversed(loops):
            if counter in needed:
                groups.append((outer := atoms(loops[counter].trips, "counter").intersection(loops)) | {counter})
                needed |= outer
        groups += [frozenset([*needed, *lanes])] * (access.tensor.name in self._shared)
        for first, *others in filter(None, groups):
            for other in others:
                ties.join(first, other)
        roots = list(dict.fromkeys(map(ties.find, [*(c for c in loops if c in needed), *lanes]))) or [lane(-1)]

        def root(value: Int) -> Atom:
            return next((ties.find(counter) for counter in atoms(value, "counter") if counter in needed), roots[0])

        for each in roots:
            yield _Part(
                boxes,
                tuple(counter for counter in loops if counter in needed and ties.find(counter) == each),
                tuple(place for place in sorted(boxes.strides) if ties.find(lane(place)) == each),
                sum(piece for piece in pieces if root(piece) == each),
                tuple(condition for condition in boxes.conditions if root(condition) == each),
            )

    def _cover(self, parts: Sequence[_Part], blocks: Mapping[str, int], sample: int, partial: set[str]) -> Cover:
        """Return what these touch together, and add the blocks that leave a tile partly empty to `partial`."""
        names = sorted(frozenset[str]().union(*map(self._blocks_of, parts)))
        if (key := (*map(id, parts), sample, *map(blocks.__getitem__, names))) not in self._known:
            short: set[str] = set()
            each = [self._tiles(part, at(self.trace, blocks, sample), short) for part in parts]
            starts, lengths = np.concatenate([t.starts for t in each]), np.hstack([t.lengths for t in each])
            tiles = _Tiles(starts, lengths, each[0].strides)
            visits = _volume(tiles) if parts[0].boxes.access in self._counted else 0
            merged = [row for row, place in enumerate(parts[0].places) if self._may_overlap(parts[0], place)]
            self._known[key] = _summed(tiles, merged)._replace(visits=visits), frozenset(short)
        partial |= self._known[key][1]
        return self._known[key][0]

    def _blocks_of(self, part: _Part) -> frozenset[str]:
        boxes, trips = part.boxes, (self.trace.loops[counter].trips for counter in part.counters)
        lanes = (value for place in part.places for value in (boxes.length(place), boxes.strides[place]))
        rests = (rest for place, _, rest in boxes.bounds if place in part.places)
        return blocks_in(part.base, *part.conditions, *trips, *lanes, *rests)

    def _tiles(self, part: _Part, point: Point, short: set[str]) -> _Tiles:
        boxes, count, columns = part.boxes, 1, dict[Atom, Any]()
        for counter in part.counters:
            trips = np.broadcast_to(Point({**point, **columns}, point.data)(self.trace.loops[counter].trips), count)
            if (count := int(np.sum(trips := np.maximum(trips, 0), dtype=float))) > _MOST_TILES:
                raise TooManyTiles
            columns = {outer: np.repeat(values, trips) for outer, values in columns.items()}
            columns[counter] = np.arange(count) - np.repeat(np.cumsum(trips) - trips, trips)
        point = Point({**point, **columns}, point.data)
        starts, runs = np.zeros(count, np.int64) + point(part.base), np.ones(count, bool)
        for condition in part.conditions:
            runs &= point(condition) != 0
        lengths, strides = np.zeros((len(part.places), count), np.int64), []
        for row, place in enumerate(part.places):
            low, high = 0, (whole := point(boxes.length(place)))
            for _, slope, rest in (bound for bound in boxes.bounds if bound.place == place):
                if slope > 0:
                    high = np.minimum(high, -(point(rest) // slope))
                else:
                    low = np.maximum(low, point(rest) // -slope + 1)
            lengths[row] = np.maximum(high - low, 0)
            short |= blocks_in(boxes.length(place)) if np.any(lengths[row][runs] < whole) else set()
            stride = point(boxes.strides[place])
            starts += np.minimum(stride * low, stride * (high - 1))
            strides.append(int(np.max(np.abs(stride), initial=0)))
        runs &= lengths.all(axis=0)
        return _Tiles(starts[runs], lengths[:, runs], tuple(strides))

    def _may_overlap(self, part: _Part, place: int) -> bool:
        """Whether an element that two tiles share gets the same value from both."""
        names = blocks_in(part.boxes.length(place))
        if not names or not names.isdisjoint(self.trace.reduced):
            return False
        return all(
            names <= lane_blocks for counters, lane_blocks in self._uses if not counters.isdisjoint(part.counters)
        )

    @cached_property
    def _uses(self) -> set[tuple[frozenset[Atom], frozenset[str]]]:
        """For each address, and each index that is computed with: its counters, and the blocks of its lanes."""
        values = [(boxes.base, [boxes.length(place) for place in boxes.strides]) for boxes in self.boxes]
        for tile in (tile for tile in self.trace.tiles if tile.flow and tile.op != "load"):
            operands = tile.operands[:1] if tile.access else tile.operands
            values += [(each.index, list(each.shape)) for each in operands if each.index is not None and not each.flow]
        return {(atoms(value, "counter"), blocks_in(*shape)) for value, shape in values}


def _slides(trips: Int) -> bool:
    """Whether a number of trips follows the place of a tile."""
    for term in factors(trips):
        moves = any(atom.op == "counter" or any(atoms(arg, "counter") for arg in atom.args) for atom in term)
        if moves and any(atom.op == "block" for atom in term):
            return True
    return False


def _volume(tiles: _Tiles) -> int:
    return int(tiles.lengths.prod(axis=0).sum())


def _summed(tiles: _Tiles, overlapping: Sequence[int]) -> Cover:
    """Equal tiles count once. Along the `overlapping` lanes, so do the elements that tiles share."""
    if not len(tiles.starts):
        return Cover()
    ends = tiles.starts + (np.array(tiles.strides, np.int64)[:, None] * (tiles.lengths - 1)).sum(axis=0)
    table = np.vstack([tiles.lengths, tiles.starts])
    table = table[:, np.lexsort(table)]
    table = table[:, np.append(True, (table[:, 1:] != table[:, :-1]).any(axis=0))]
    for row in sorted((row for row in overlapping if tiles.strides[row]), key=tiles.strides.__getitem__):
        table = _joined(table, row, tiles.strides[row])
    return Cover(_volume(tiles._replace(lengths=table[:-1])), int(tiles.starts.min()), int(ends.max()))


def _joined(table: Any, row: int, stride: int) -> Any:
    """Return the tiles, with those that overlap or adjoin along one lane made one. The last row has their starts."""
    first, phase = np.divmod(table[-1], stride)
    keys = np.vstack([np.delete(table[:-1], row, axis=0), phase])
    order = np.lexsort(np.vstack([first, keys]))
    table, keys, first = table[:, order], keys[:, order], first[order] - first.min()
    line = np.cumsum(np.append(0, (keys[:, 1:] != keys[:, :-1]).any(axis=0)))
    first = first + line * ((first + table[row]).max() + 1)  # so that no run reaches from one line into the next
    reach = np.maximum.accumulate(first + table[row])
    begins = np.flatnonzero(np.append(True, first[1:] > reach[:-1]))
    joined = table[:, begins]
    joined[row] = reach[np.append(begins[1:], len(first)) - 1] - first[begins]
    return joined
