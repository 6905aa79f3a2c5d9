"""The structures that a band can take under the pins: layouts, splits, orders and hoists. The plainest comes first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

from msgspec import structs

from autotile.errors import Error, Infeasible
from autotile.ir.formula import ceil_div
from autotile.ir.mapping import Layout
from autotile.ir.space import Space
from autotile.model.algebra import Several
from autotile.model.block_stores import store_cuts
from autotile.model.model import SAME, Goal, Structure
from autotile.polyhedral.occupancy import in_sequence
from autotile.polyhedral.regions import scattering_loops, separable
from autotile.program.band_builder import BandBuilder
from autotile.program.granules import dense_rows
from autotile.program.paths import check_paths, skippable
from autotile.program.program import Program
from autotile.program.splitting import why_not_split
from autotile.search.constants import ConstantRules
from autotile.search.hoists import Hoists
from autotile.search.pinning import pinned_mapping, pinned_tiles, ruled_tiles
from autotile.targets.schema import DDR

_MAX_SPLIT, _FEW_PARTS = 3, 4  # reduced loops whose split is tried, and the parts that all but the longest must allow
# A band is short if moving its tensors once takes under so many times the start of all cores. Beyond that, fewer
# cores gain under 1%. A product needs most of its cores however little it moves.
_SHORT_VECTOR, _SHORT_CUBE = 64, 8


class Structures:
    def __init__(self, builder: BandBuilder, goal: Goal, space: Space, index: int) -> None:
        """`index` is the band's number, and the space has the pins that hold there."""
        self.builder, self.goal, self.space, self.pins, self.index = builder, goal, space, space.pins, index
        self.analysis, self.target, self.band = builder.analysis, builder.target, builder.band
        self.plain = builder.program(pinned_mapping(builder, space, index))

    def all(self) -> list[Structure]:
        """Return every structure. If the pins allow none, raise the error of the layout that allows most."""
        pins, index, held = self.pins, self.index, self.plain.layout.held
        divided = frozenset(k for k, loop in enumerate(self.band.loops) if pins.divides(index, loop.name))
        found: list[Structure] = []
        errors: dict[int, Error] = {}
        layouts = list(self._cube_layouts() if self.plain.matrix else self._vector_layouts())
        if pins.skip_tiles and not self.space.rules.as_written and self.builder.strip:
            layouts += [structs.replace(layout, skips=True) for layout in layouts]
        layouts = self._with_deep_tiles(layouts) if self.band.recurrence else layouts
        for layout in layouts:
            try:
                program = self._laid_out(layout)
                check_paths(program, self.target)
                tiles = pinned_tiles(program, index, self.space)
                # A plan shows where results are held only by the level at which it splits a reduction.
                opened = [k for k in self.band.stepped if layout.held < held and tiles[k][layout.held] is None]
                if opened or layout.held == held:
                    forbidden = tuple(Several(program.tiles(k, layout.held), False) for k in opened[:1])
                    allowed, written = ruled_tiles(self.analysis.kernel, program, index, self.space)
                    # A loop that must go one value at a time does so whatever its granule.
                    single = {k for (k, _), values in allowed if written and values == (1,) and program.granules[k] > 1}
                    tiles = [(1,) * len(levels) if k in single else levels for k, levels in enumerate(tiles)]
                    found += self._dealt(Structure(program, tiles, {}, divided, forbidden, False, allowed, written))
            except Error as error:
                errors.setdefault(sum(layout.merged), error)
        if not found:
            raise errors[max(errors)] if errors else Infeasible("the pinned hoists contradict each other")
        found = list(map(self._as_written, found)) if found[0].written else found
        narrowed = pins.fix or pins.hoist or pins.split or pins.divide or self.space.rules.allowed or found[0].written
        if self.goal == "traffic" and not self.target.cube and not narrowed:
            found += self._streaming(found[0].program.layout)
        # A bypass must not do away with a buffer that a pin names.
        named = [sum(b.name in pins.copies or b.name in pins.hoist for b in s.program.buffers) for s in found]
        return [structure for structure, count in zip(found, named, strict=True) if count == max(named)]

    def _as_written(self, structure: Structure) -> Structure:
        """Return the structure under the back end's rules for its hoisted loads and its parts."""
        program, rules = structure.program, self.space.rules
        if not (program.mapping.hoists or program.mapping.parts) or not isinstance(rules, ConstantRules):
            return structure
        packed = {pair for buffer in program.buffers for pair in buffer.packed if rules.unpacked}
        forbidden = (*structure.forbidden, *(Several(program.trips(pair)) for pair in sorted(packed)))
        written = ruled_tiles(self.analysis.kernel, program, self.index, self.space)[1]
        return structs.replace(structure, forbidden=forbidden, written=written)

    def _laid_out(self, layout: Layout) -> Program:
        return self.builder.program(structs.replace(self.plain.mapping, layout=layout))

    def _vector_layouts(self) -> Iterator[Layout]:
        plain, layout, pins = self.plain, self.plain.layout, self.pins
        dense = list(dense_rows(plain, self.target)) if pins.dense is not False and layout.levels == 1 else []
        if not (dense and pins.dense):
            yield layout
            yield from [structs.replace(layout, folded=True)] if plain.foldable else []
        yield from (structs.replace(layout, dense_row=self.band.named(run)) for run in dense)
        if scattering_loops(self.band, plain.regions):
            yield structs.replace(layout, rowwise=True)
        yield from (structs.replace(layout, held=level) for level in range(layout.held if self.band.stepped else 0))

    def _with_deep_tiles(self, layouts: list[Layout]) -> list[Layout]:
        """Return a recurrence's layouts, then those with distant references apart, and then those in wavefronts."""
        rules, pins, store = self.space.rules, self.pins, self.target.between(self.target.vector.memory, DDR)
        if rules.as_written or isinstance(rules, ConstantRules) or self.band.ragged:
            return layouts
        if separable(self.band):
            layouts = layouts + [structs.replace(layout, apart=True) for layout in layouts]
        # Neighbouring tiles store into the same rows, which takes stores of single elements.
        shares = self.goal == "cycles" and store and store.block == 1 and min(self.plain.cores, pins.cores or 2) > 1
        fronts = shares and len(in_sequence(self.band)) > 1 and not pins.split
        return layouts + [structs.replace(layout, wavefronts=True) for layout in layouts if fronts]

    def _cube_layouts(self) -> Iterator[Layout]:
        cube, plain, pins = self.target.cube, self.plain, self.pins
        assert cube and plain.matrix
        if plain.stages:
            yield plain.layout
            return
        operands = skippable(plain, self.target)
        able = [name for name, memory in operands.items() if self.target.between(DDR, memory) and self._in_blocks(name)]
        bypasses = [tuple(sorted(names)) for count in range(3) for names in itertools.combinations(able, count)]
        if pins.bypass is not None:
            bypasses = [tuple(sorted(operands.keys() & pins.bypass))]
        merges = (self._merges(loop, side) for loop, side in zip(plain.matrix, plain.sides, strict=False))
        for rows, columns, bypass in itertools.product(*merges, bypasses):
            yield structs.replace(plain.layout, merged=(rows, columns), bypass=bypass)

    def _in_blocks(self, name: str) -> bool:
        """Any other operand would skip the staging memory in pieces of one block's row, which does not pay."""
        assert self.target.cube
        tensor, piece = self.analysis.kernel.tensors[name], self.target.memory[self.target.cube.left].align
        return tensor.fractal or tensor.shape[-1] * tensor.dtype.bits <= 8 * piece

    def _merges(self, loop: int, side: tuple[int, ...]) -> list[bool]:
        """Return whether the loops that could form one side of the product may, or must not."""
        loops = self.band.loops
        several = any(k != loop and loops[k].extent > 1 for k in side)
        return [False, True] if several and not any(loops[k].ragged for k in side) else [False]

    def _dealt(self, structure: Structure) -> list[Structure]:
        """With the pinned splits; then with a reduction split too; and each with its hoists."""
        program, loops, pins = structure.program, self.band.loops, self.pins
        cores = min(program.cores, pins.cores or program.cores)
        given = {k: count for k, loop in enumerate(loops) if (count := pins.parts(self.index, loop.name))}
        parts = {}
        for k, count in given.items():
            most = _most_tiles(structure, k)
            if (count > 1 or k in program.tied) and (reason := why_not_split(self.analysis, program, k)):
                raise Infeasible(f"{loops[k].name} cannot be split: {reason}")
            if count > most:
                raise Infeasible(
                    f"{loops[k].name} cannot be split in {count} parts: it has at most {most} tile{'s' * (most > 1)}"
                )
            if count > 1 or loops[k].kind == "parallel":
                parts[k] = range(count, count + 1)
        reduction = any(loops[k].kind == "reduced" for k in parts)
        found = list(self._hoisted(structure, parts, cores, not reduction or self.goal == "traffic"))
        short = _short_stores(structure, cores)
        if unpinned := {k: counts for k, counts in short.items() if k not in parts and k not in program.tied}:
            in_parts = structs.replace(structure, gathered=frozenset(unpinned))
            found += self._hoisted(in_parts, unpinned | parts, cores, False)

        if not parts and (dealt := self._in_runs(structure, cores)):
            found += self._hoisted(structure, dealt, cores, False)
        pays = cores > 1 if self.goal == "cycles" else not program.matrix
        if reduction or not pays or not pins.split_reductions or (program.layout.bypass and pins.bypass is None):
            return found
        most_parts = {k: _most_tiles(structure, k) for k in self.band.stepped if k not in given}
        for rank, k in enumerate(sorted(most_parts, key=lambda k: -most_parts[k])[:_MAX_SPLIT]):
            if most_parts[k] >= (_FEW_PARTS if rank else 2) and not why_not_split(self.analysis, program, k):
                found += self._split_reduction(structure, parts, k, cores)
        return found

    def _in_runs(self, structure: Structure, cores: int) -> dict[int, range]:
        """Each core takes time to start, so a short band may gain by fewer of them, each with a run of tiles."""
        program, target, rules = structure.program, self.target, self.space.rules
        able = rules.deals_runs or not rules.as_written
        if self.goal != "cycles" or program.takes_turns or not able or DDR not in target.bus_gbps:
            return {}
        bits = sum(math.prod(region.tensor.shape) * region.tensor.dtype.bits for region in program.regions)
        short = (_SHORT_CUBE if program.matrix else _SHORT_VECTOR) * target.core_start * cores
        if not self.pins.split_reductions or bits // 8 / target.bus_rate(DDR) > short:
            return {}
        parallel = (k for k, loop in enumerate(self.band.loops) if loop.kind == "parallel" and not loop.spilled)
        return {k: range(1, cores + 1) for k in parallel if _most_tiles(structure, k) > 1}

    def _split_reduction(
        self, structure: Structure, parts: dict[int, range], loop: int, cores: int
    ) -> Iterable[Structure]:
        if self.goal == "cycles":
            return self._hoisted(structure, parts | {loop: range(2, cores + 1)}, cores, False)
        # Spilling partial results pays only if it lets an operand stay resident, a part at a time.
        tiles = list(structure.tiles)
        tiles[loop] = tuple(tile or structure.program.granules[loop] for tile in tiles[loop])
        parts = parts | {loop: range(2, self.band.loops[loop].extent + 1)}
        spilling = self._hoisted(structs.replace(structure, tiles=tiles, extreme=True), parts, cores, True)
        return (option for option in spilling if any((loop, 0) in buffer.packed for buffer in option.program.buffers))

    def _hoisted(
        self, structure: Structure, parts: dict[int, range], cores: int, searched: bool
    ) -> Iterator[Structure]:
        if parts:
            mapping = structs.replace(structure.program.mapping, parts=dict.fromkeys(self.band.named(parts)))
            structure = structs.replace(structure, program=self.builder.program(mapping), parts=parts)
        return Hoists(self.builder, structure, self.pins, self.goal, cores, searched).structures()

    def _streaming(self, layout: Layout) -> Iterator[Structure]:
        """A reduction's results fill the memory, and along one of their loops the operands pass element by element."""
        loops = self.band.loops
        parallel = [k for k, loop in enumerate(loops) if loop.kind == "parallel" and loop.extent > 1 and not loop.whole]
        if len(parallel) != 2 or not self.band.stepped:
            return
        try:
            program = self._laid_out(structs.replace(layout, levels=2, held=0))
        except Infeasible:
            return
        reduced = self.band.stepped[-1]
        for streamed in parallel:
            tiles = [
                (1, 1) if k == reduced else (outer, 1 if k == streamed else outer or SAME)
                for k, (outer, _) in enumerate(pinned_tiles(program, self.index, self.space))
            ]
            structure = Structure(program, tiles, forbidden=(Several(program.tiles(streamed, 1), False),), extreme=True)
            yield from itertools.islice(
                Hoists(self.builder, structure, self.pins, self.goal, 1, True).structures(), 1, 2
            )


def _short_stores(structure: Structure, cores: int) -> dict[int, range]:
    """The loops of which one tile may be less than a block of a result, each with its possible parts."""
    program, found = structure.program, {}
    for cut in (cut for _, cuts in store_cuts(program) for cut in cuts if cores > 1):
        loop, tile = program.band.loops[cut.loop], structure.tiles[cut.loop][0]
        granule = 1 if cut.loop in structure.divided and not program.matrix else program.granules[cut.loop]
        if loop.kind == "parallel" and (tile or 0) < loop.extent and cut.may_be_short(tile or granule):
            found[cut.loop] = range(1, 2) if not cut.step or loop.ragged else range(1, cores + 1)
    return found


def _most_tiles(structure: Structure, loop: int) -> int:
    program = structure.program
    return int(ceil_div(program.band.loops[loop].extent, structure.tiles[loop][0] or program.granules[loop]))
