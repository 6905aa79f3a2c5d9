"""The loop orders and hoists that are worth a search.

Order matters only through hoisting: a load gains by leaving loops that do not index it, so those go innermost.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from msgspec import structs

from autotile.errors import Infeasible
from autotile.ir.pins import EVERY_BUFFER, Pins
from autotile.model.algebra import Several
from autotile.model.model import SAME, Goal, Structure
from autotile.program.band_builder import BandBuilder
from autotile.program.hoisting import indexing, loads, unhoistable, way_out
from autotile.program.program import Program, TileLoop

_MAX_CLASSES = 4  # of loads that lack the same loops
_MAX_CASES = 32  # of one order under pinned hoists; those that cross the innermost loops come first


class Hoists:
    def __init__(
        self, builder: BandBuilder, structure: Structure, pins: Pins, goal: Goal, cores: int, searched: bool
    ) -> None:
        """Unless hoists are `searched`, only the pinned ones are made."""
        self.structure, self.program, self.pins, self.goal, self.cores = structure, structure.program, pins, goal, cores
        self.builder, loops = builder, self.program.band.loops
        self.loads = loads(self.program)
        self.parallel = [k for k in self.program.band.order if loops[k].kind == "parallel" and self._open((k, 0))]
        self.pinned: dict[int, int] = {}
        self.free: list[int] = []
        for number, move in self.loads.items():
            assert move.region
            name = move.region.tensor.name
            key = next((key for key in (move.buffers[0], name) if key in pins.hoist), EVERY_BUFFER)
            count = pins.hoist.get(key)
            gains = any(k not in indexing(move) and self._open((k, level)) for k, level in move.around)
            if self.program.matrix and (
                goal == "cycles" or self.program.stages
            ):  # only into L1: the other memories are too small to pay
                gains &= not any(level for _, level in move.around)
            if count or (count is None and searched and gains):
                if not (reason := unhoistable(self.program, name)):
                    self.pinned |= {number: count} if count else {}
                    self.free += [] if count else [number]
                elif key != EVERY_BUFFER:
                    raise Infeasible(f"{name} cannot be hoisted: {reason}")

    def structures(self) -> Iterator[Structure]:
        if not self.free and not self.pinned:
            yield self.structure
            return
        seen: set[object] = set()
        for order in self._orders():
            program = self.builder.program(structs.replace(self.program.mapping, order=self.program.band.named(order)))
            paths = {n: way_out(program, self.loads[n]) for n in (*self.pinned, *self.free)}
            for given, several in itertools.islice(self._given(paths, list(self.pinned), {}), _MAX_CASES):
                for chosen in self._chosen(paths, order):
                    depths = {n: depth for n, depth in (given | chosen).items() if depth}
                    crossed = frozenset((n, frozenset(filter(self._open, paths[n][:d]))) for n, d in depths.items())
                    if (key := (crossed, frozenset(several.items()))) not in seen:
                        seen.add(key)
                        outermost = {n: paths[n][depth - 1] for n, depth in sorted(depths.items())}
                        yield self._structure(self._hoisted(program, outermost), several)

    def _hoisted(self, program: Program, outermost: Mapping[int, TileLoop]) -> Program:
        hoists = {self.loads[n].buffers[0]: (program.band.names[k], level) for n, (k, level) in outermost.items()}
        return self.builder.program(structs.replace(program.mapping, hoists=hoists))

    def _open(self, pair: TileLoop) -> bool:
        """Whether the loop may have several iterations."""
        k, level = pair
        above, tile = (self.program.band.loops[k].extent, *self.structure.tiles[k])[level : level + 2]
        return tile is None or (tile != SAME and tile < (above or self.program.band.loops[k].extent))

    def _orders(self) -> list[tuple[int, ...]]:
        band = self.program.band
        lacking = (frozenset(self.parallel) - indexing(self.loads[n]) for n in (*self.pinned, *self.free))
        classes = [lacked for lacked in dict.fromkeys(lacking) if lacked][:_MAX_CLASSES]
        pairs = [(a, b) for a, b in itertools.permutations(classes, 2) if not a & b and self.goal == "traffic"]
        orders = [band.order]
        for outer, inner in (*((frozenset[int](), lacked) for lacked in classes), *pairs):
            moved = (k for *_, k in sorted((k in inner, k in outer, n, k) for n, k in enumerate(self.parallel)))
            orders.append(tuple(next(moved) if k in self.parallel else k for k in band.order))

        def pinned(order: tuple[int, ...]) -> list[int]:
            return [k for k in order if band.loops[k].name in self.pins.order]

        return [order for order in dict.fromkeys(orders) if pinned(order) == pinned(band.order)]

    def _given(
        self, paths: Mapping[int, list[TileLoop]], numbers: list[int], several: dict[TileLoop, bool]
    ) -> Iterator[tuple[dict[int, int], dict[TileLoop, bool]]]:
        """A pin counts only the loops that do not stay whole, so there is a case for each choice of those."""
        if not numbers:
            yield {}, several
            return
        path = paths[numbers[0]]
        loops = [pair for pair in path if self._open(pair)]
        for counted in itertools.combinations(loops, min(self.pinned[numbers[0]], len(loops))):
            passed = loops[: loops.index(counted[-1]) + 1] if counted else []
            case = {pair: pair in counted for pair in passed}
            possible = all(counts or self.structure.tiles[k][level] is None for (k, level), counts in case.items())
            if possible and all(several.get(pair, counts) == counts for pair, counts in case.items()):
                for rest, everything in self._given(paths, numbers[1:], several | case):
                    yield {numbers[0]: path.index(counted[-1]) + 1 if counted else 0, **rest}, everything

    def _chosen(self, paths: Mapping[int, list[TileLoop]], order: tuple[int, ...]) -> Iterator[dict[int, int]]:
        """No load is hoisted; or all go as far as gains anything within the last few parallel loops."""
        yield {}
        loops = self.program.band.loops
        parallel = [k for k in order if k in self.parallel]
        ordered = all(loops[k].name in self.pins.order for k in parallel)
        packs_parallel = ordered or (self.goal == "traffic" and not self.program.matrix)
        for start, packing in itertools.product(range(len(parallel), -1, -1), (False, True)):
            depths = {}
            for number in self.free:
                indexed_by = indexing(self.loads[number])
                for depth, (k, level) in enumerate(paths[number], 1):
                    if not self._open((k, level)):
                        continue
                    dealt = k in parallel and not level
                    if dealt and k not in parallel[start:]:
                        break
                    if k not in indexed_by:
                        depths[number] = depth
                    elif not packing or (dealt and not packs_parallel):
                        break
            yield depths

    def _structure(self, program: Program, several: Mapping[TileLoop, bool]) -> Structure:
        """Of the parallel loops that loads leave, the outermost is dealt in any number of parts, the rest in one."""
        structure, loops = self.structure, program.band.loops
        parts, tiles = dict(structure.parts), list(structure.tiles)
        packed = {k for buffer in program.buffers for k, level in buffer.packed if not level}
        crossed = [k for k in program.band.order if k in program.shared - parts.keys()]
        outermost = next((k for k in crossed if self._open((k, 0))), None)
        for k in crossed:
            parts[k] = range(1, 2)
            if (k, 0) in several or (self.goal == "cycles" and (k == outermost or k in packed)):
                parts[k] = range(1, self.cores + 1)
            elif k in packed:  # the parts say how much is resident, so the tile can be the least
                parts[k] = range(1, loops[k].extent + 1)
                tiles[k] = tuple(tile or program.granules[k] for tile in tiles[k])
        forbidden = (
            Several(program.trips(pair) if counts else program.tiles(*pair), not counts)
            for pair, counts in several.items()
        )
        extreme = structure.extreme or tiles != list(structure.tiles)
        unwanted = (*structure.forbidden, *forbidden)
        return structs.replace(
            structure, program=program, tiles=tiles, parts=parts, forbidden=unwanted, extreme=extreme
        )
