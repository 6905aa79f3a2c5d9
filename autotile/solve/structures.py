"""The structures that a band can take under the pins: layouts, splits, orders and hoists. The plainest comes first."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from msgspec import structs

from autotile.errors import Error, Infeasible
from autotile.ir.pins import Pins
from autotile.memory.granules import dense_rows
from autotile.memory.lowering import Programs
from autotile.memory.program import Layout, Program, ceil_div
from autotile.memory.splitting import split, why_not_split
from autotile.solve.algebra import Several
from autotile.solve.hoists import Hoists
from autotile.solve.model import SAME, Goal, Structure
from autotile.solve.pinning import pinned_levels, pinned_tiles
from autotile.targets.schema import DDR


class Structures:
    def __init__(self, programs: Programs, goal: Goal) -> None:
        self.programs, self.goal = programs, goal
        self.analysis, self.target, self.band = programs.analysis, programs.target, programs.band

    def plain(self, pins: Pins, index: int) -> Program:
        levels, held = pinned_levels(self.band, index, pins.fix, self.target)
        return self.programs[Layout(levels=levels, held=held, transposed=frozenset(pins.transpose))]

    def under(self, pins: Pins, index: int) -> list[Structure]:
        """`index` is the band's number. If the pins allow none, the error is that of the plainest."""
        found: list[Structure] = []
        errors: list[Error] = []
        for layout in self._layouts(self.plain(pins, index), pins):
            try:
                program = self.programs[layout]
                divided = frozenset(k for k, loop in enumerate(self.band.loops) if pins.divides(index, loop.name))
                found += self._dealt(Structure(program, pinned_tiles(program, index, pins), {}, divided), pins, index)
            except Error as error:
                errors.append(error)
        if not found:
            raise errors[0] if errors else Infeasible("the pinned hoists contradict each other")
        if self.goal == "traffic" and not (self.target.cube or pins.fix or pins.hoist or pins.split or pins.divide):
            found += self._streaming(found[0].program, pins)
        return found

    def _layouts(self, plain: Program, pins: Pins) -> Iterator[Layout]:
        cube, layout = self.target.cube, plain.layout
        if not plain.matrix or not cube:
            dense = list(dense_rows(plain, self.target)) if pins.dense is not False and layout.levels == 1 else []
            yield from (structs.replace(layout, dense=run) for run in [*[()] * (not pins.dense or not dense), *dense])
            return
        operands = {b.tensor: b.memory for b in plain.buffers if b.memory in (cube.left, cube.right)}
        able = [name for name, memory in operands.items() if self.target.between(DDR, memory) and self._in_blocks(name)]
        bypasses = [frozenset(own) for n in range(min(len(able), 2) + 1) for own in itertools.combinations(able, n)]
        if pins.bypass is not None:
            bypasses = [frozenset(pins.bypass) & frozenset(operands)]
        merges = (self._merges(loop, side, pins) for loop, side in zip(plain.matrix, plain.sides, strict=False))
        for rows, columns, bypass in itertools.product(*merges, bypasses):
            yield structs.replace(layout, merged=(rows, columns), bypass=bypass)

    def _in_blocks(self, name: str) -> bool:
        """Any other operand would skip the staging memory in pieces of one block's row, which does not pay."""
        assert self.target.cube
        tensor, piece = self.analysis.kernel.tensors[name], self.target.memory[self.target.cube.left].align
        return tensor.fractal or tensor.shape[-1] * tensor.dtype.bits <= 8 * piece

    def _merges(self, loop: int, side: tuple[int, ...], pins: Pins) -> list[bool]:
        """Several loops can form one side of the product. That is tried where its own loop is short."""
        assert self.target.cube
        loops = self.band.loops
        pinned = any(pin.loop == loops[k].name for pin in pins.fix for k in side)
        short = loops[loop].extent < max(self.target.cube.reference_tile)
        return [False, True] if (short or pinned) and any(k != loop and loops[k].extent > 1 for k in side) else [False]

    def _dealt(self, structure: Structure, pins: Pins, index: int) -> list[Structure]:
        """With the pinned splits; then with the longest reduction split too; and each with its hoists."""
        program, loops = structure.program, self.band.loops
        cores = min(program.cores, pins.cores or program.cores)
        given = {k: count for k, loop in enumerate(loops) if (count := pins.parts(index, loop.name))}
        parts = {}
        for k, count in given.items():
            most = ceil_div(loops[k].extent, structure.tiles[k][0] or program.granules[k])
            if count > 1 and (reason := why_not_split(self.analysis, program, k)):
                raise Infeasible(f"{loops[k].name} cannot be split: {reason}")
            if count > most:
                raise Infeasible(
                    f"{loops[k].name} cannot be split in {count} parts: it has at most {most} tile{'s' * (most > 1)}"
                )
            if count > 1 or loops[k].kind == "parallel":
                parts[k] = range(count, count + 1)
        reduction = any(loops[k].kind == "reduced" for k in parts)
        found = list(self._hoisted(structure, parts, pins, cores, not reduction or self.goal == "traffic"))

        free = [k for k in self.band.stepped if k not in given and (structure.tiles[k][0] or 0) < loops[k].extent]
        if not free or reduction or not pins.split_reductions or (program.layout.bypass and pins.bypass is None):
            return found
        k = max(free, key=lambda k: loops[k].extent)
        if (cores == 1 if self.goal == "cycles" else program.matrix) or why_not_split(self.analysis, program, k):
            return found
        if self.goal == "cycles":
            return found + list(self._hoisted(structure, parts | {k: range(2, cores + 1)}, pins, cores, False))
        # Spilling partial results pays only if it lets an operand stay resident, a part at a time.
        tiles = list(structure.tiles)
        tiles[k] = tuple(tile or program.granules[k] for tile in tiles[k])
        parts[k] = range(2, loops[k].extent + 1)
        spilling = self._hoisted(structs.replace(structure, tiles=tiles, extreme=True), parts, pins, cores, True)
        return found + [own for own in spilling if any((k, 0) in buffer.packed for buffer in own.program.buffers)]

    def _hoisted(
        self, structure: Structure, parts: dict[int, range], pins: Pins, cores: int, searched: bool
    ) -> Iterator[Structure]:
        if parts:
            structure = structs.replace(structure, program=split(structure.program, parts, self.target), parts=parts)
        return Hoists(structure, pins, self.goal, cores, searched).structures()

    def _streaming(self, plain: Program, pins: Pins) -> Iterator[Structure]:
        """A reduction's results fill the memory, and along one of their loops the operands pass element by element."""
        loops = self.band.loops
        parallel = [k for k, loop in enumerate(loops) if loop.kind == "parallel" and loop.extent > 1 and not loop.whole]
        if len(parallel) != 2 or not self.band.stepped:
            return
        try:
            program = self.programs[structs.replace(plain.layout, levels=2, held=0)]
        except Infeasible:
            return
        reduced = self.band.stepped[-1]
        for streamed in parallel:
            tiles = [
                (1, 1) if k == reduced else (outer, 1 if k == streamed else outer or SAME)
                for k, (outer, _) in enumerate(pinned_tiles(program, 0, pins))
            ]
            structure = Structure(program, tiles, forbidden=(Several(program.tiles(streamed, 1), False),), extreme=True)
            yield from itertools.islice(Hoists(structure, pins, self.goal, 1, True).structures(), 1, 2)
