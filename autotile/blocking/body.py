"""The operations of a trace that take room or time, once the compiler has dropped and merged what it can."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from autotile.frontends.triton.symbols import Int, atoms, slopes
from autotile.frontends.triton.trace import Loop, Tile, Trace

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}  # as the second operand


class Walk(NamedTuple):
    """How an access goes through its tensor. Dimensions are numbered from the first, and those of 1 are left out."""

    strides: dict[int, Int]
    computed: frozenset[int]  # those whose addresses are not evenly spaced
    carried: bool  # a loop advances its pointers

    @property
    def row(self) -> int | None:
        """The dimension along which its elements adjoin."""
        return next((k for k in reversed(self.strides) if self.strides[k] == 1 and k not in self.computed), None)

    @property
    def transposed(self) -> bool:
        return self.row is not None and self.row != max(self.strides)

    @property
    def by_element(self) -> bool:
        return bool(self.computed) and (self.row is None or self.transposed)

    @property
    def spaced(self) -> bool:
        return not self.computed and self.row is None and any(stride != 0 for stride in self.strides.values())


def _walk(tile: Tile) -> Walk:
    assert tile.access
    shape, address, offset = tile.access.shape, tile.access.address, tile.operands[tile.op == "store"]
    last, steps = len(shape) - 1, dict(slopes(address))
    inner = (each for atom in atoms(address) for arg in atom.args for each in atoms(arg, "lane"))
    strides = {k: steps.get(last - k, 0) for k, length in enumerate(shape) if length != 1}
    carried = offset.op == "add" and len(offset.operands) == 1
    return Walk(strides, frozenset(last - each.key for each in inner).intersection(strides), carried)


def in_loop(tile: Tile) -> bool:
    return any(not loop.of_grid and not loop.unrolled and loop.trips != 1 for loop in tile.loops)


def lengths(tile: Tile) -> tuple[Int, ...]:
    return tuple(length for length in tile.shape if length != 1)


def is_transposition(tile: Tile) -> bool:
    order = [axis for axis in tile.axes if axis is not None and tile.operands[0].shape[axis] != 1]
    return tile.op == "view" and order != sorted(order)


class Body:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.walks = {tile.access: _walk(tile) for tile in trace.tiles if tile.access}
        self._same: dict[Tile, Tile | None] = {}
        seen: dict[object, Tile] = {}
        for tile in trace.tiles:
            self._same[tile] = self._merged(tile, seen)
        live = self._live()
        self.tiles = [tile for tile in trace.tiles if tile in live]
        self.numbers = {tile: number for number, tile in enumerate(self.tiles)}
        self._ends = {loop: number for tile, number in self.numbers.items() for loop in tile.loops}
        self.readers: dict[Tile, list[Tile]] = defaultdict(list)
        for tile in self.tiles:
            for operand in filter(None, self.operands(tile)):
                self.readers[operand].append(tile)
        self.products = [tile for tile in self.tiles if tile.op == "dot"]
        self.accumulated = self._accumulated()
        self.staged = self._staged()

    def operands(self, tile: Tile) -> list[Tile | None]:
        """Return the tiles that it reads as values, with None for a scalar. A regular address is no value."""
        if not tile.access:
            return [self._same[each] for each in tile.operands]
        value, (offset, *mask) = tile.operands[: tile.op == "store"], tile.operands[tile.op == "store" :]
        # Addresses are worked out one at a time, from whatever data they need.
        data = (self.trace.data[atom.key] for atom in atoms(offset.index or 0, "data") if atom.args)
        indices = sorted((each for each in data if each in self._same), key=lambda each: each.place.line)
        return [self._same[each] for each in (*value, *indices, *(mask if self.masks(tile) else ()))]

    def masks(self, tile: Tile) -> bool:
        """Whether the mask of an access is computed for each element, and not turned into the bounds of a transfer."""
        assert tile.access
        mask = tile.operands[1 + (tile.op == "store") :]
        return bool(mask and lengths(mask[0]) and (mask[0].flow or self.walks[tile.access].computed))

    def until(self, loops: Sequence[Loop], reader: Tile) -> int:
        """Return the last step that needs a value which is made inside these loops, for one of its readers."""
        around = (loop for loop in reader.loops if not loop.of_grid and loop not in loops)
        return next((self._ends[loop] for loop in around), self.numbers[reader])

    def _merged(self, tile: Tile, seen: dict[object, Tile]) -> Tile | None:
        """Return the tile that holds its value, or None if one number does."""
        if tile.access or tile.op == "carried":
            return tile if lengths(tile) else None
        operands = [self._same[each] for each in tile.operands]
        if not lengths(tile) and not tile.op.startswith("reduce"):
            return None
        if tile.op != "dot" and operands and not any(map(_has_lanes, operands)) and not tile.op.startswith("reduce"):
            return None
        if tile.op == "view" and not is_transposition(tile):
            return operands[0]
        if tile.op in _NEUTRAL and len(operands) == 2 and tile.operands[1].value == _NEUTRAL[tile.op]:
            return operands[0]
        scalars = (each.value if each.value is not None else each for each in tile.operands)
        values = tuple(operand or scalar for operand, scalar in zip(operands, scalars, strict=True))
        key = tile.dtype, tile.shape, tile.index if not tile.flow else (tile.op, tile.axes, values)
        if not (first := seen.get(key)) or tile.loops[: len(first.loops)] != first.loops:
            first = seen[key] = tile
        return first

    def _live(self) -> set[Tile]:
        """A scalar takes no room, but the tiles that it is computed from do."""
        wanted = [tile for tile in self.trace.tiles if tile.access and (tile.op == "store" or not lengths(tile))]
        wanted += [tile for tile in self.trace.data.values() if tile in self._same and not lengths(tile)]
        reached = set(wanted)
        while wanted:
            tile = wanted.pop()
            scalars = (each for each in tile.operands if not self._same[each] or not lengths(each))
            more = {*filter(None, self.operands(tile)), *scalars} - reached
            wanted += more
            reached |= more
        return {tile for tile in reached if tile.access or self._same[tile] is tile}

    def _accumulated(self) -> set[Tile]:
        """Return the tiles that lie in the cube's accumulator, and the stores that go straight from there."""
        if not self.products:
            return set()
        kinds = ("dot", "add", "carried", "result", "cast", "store")
        found = {tile for tile in self.tiles if tile.op in kinds and lengths(tile)}

        def stays(tile: Tile) -> bool:
            operands = list(filter(None, self.operands(tile)))
            if tile.op == "dot":
                return True
            if not operands or not found.issuperset(operands):
                return False
            if tile.op == "add":
                adds = any(each.op == "dot" for each in operands) and all(each.op != "cast" for each in operands)
                return adds and all(len(self.readers[each]) == 1 for each in operands if each.op != "carried")
            if tile.op == "store":
                return tile.access is not None and tile.access.kind == "store" and not self.walks[tile.access].computed
            if tile.op == "cast":
                return tile.dtype.bits == 16 and all(
                    each.op == "store" and each in found for each in self.readers[tile]
                )
            return tile.op == "result" or found.issuperset(self.readers[tile])

        while leaving := {tile for tile in found if not stays(tile)}:
            found -= leaving
        return found

    def _staged(self) -> set[Tile]:
        """Return the loads that only products read, which pass the vector unit by, and their transpositions."""
        found: set[Tile] = set()
        for tile in reversed(self.tiles):
            walk = self.walks[tile.access] if tile.op == "load" and tile.access else None
            plain = walk and not (walk.computed or walk.spaced or self.masks(tile))
            readers = self.readers[tile]
            if (plain or is_transposition(tile)) and readers and all(r.op == "dot" or r in found for r in readers):
                found.add(tile)
        return found

    def source(self, operand: Tile) -> Tile | None:
        """Return the tile that a product's operand is read from, before any transposition."""
        found = self._same[operand]
        return self.source(found.operands[0]) if found and found in self.staged and found.op == "view" else found


def _has_lanes(tile: Tile | None) -> bool:
    return tile is not None and bool(lengths(tile))
