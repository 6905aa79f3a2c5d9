"""Builds the Program of one band from its mapping. No Program is made in any other way."""

from __future__ import annotations

from functools import cached_property

from msgspec import structs

from autotile.errors import Infeasible, InputError
from autotile.ir.affine import Affine
from autotile.ir.mapping import BandMapping
from autotile.polyhedral.band import Band
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.footprint import Footprints
from autotile.polyhedral.occupancy import Occupancies, is_irregular
from autotile.polyhedral.regions import regions, scattering_loops
from autotile.polyhedral.strips import Strip, find_strip
from autotile.program.assembly import Assembly
from autotile.program.cube import CubeLowering
from autotile.program.cube_match import match_cube
from autotile.program.granules import set_granules
from autotile.program.hoisting import hoisted, loads, way_out
from autotile.program.mixed import MixedLowering
from autotile.program.mixed_match import match_mixed
from autotile.program.program import Operation, Program
from autotile.program.splitting import split
from autotile.program.vector import VectorLowering
from autotile.targets.schema import Target


class BandBuilder:
    """Caches each partly built Program, since the mappings that a search tries differ only in the last steps."""

    def __init__(self, analysis: Analysis, footprints: Footprints, target: Target, band: Band) -> None:
        self.analysis, self.footprints, self.target, self.band = analysis, footprints, target, band
        statements = tuple(member.statement.name for member in band.members)
        self.plain = BandMapping(statements, band.named(band.order), len(band.outer), band.mixed)
        self._regions = regions(analysis, footprints, band)
        self._match = match_cube(analysis, target, band)
        self._mixed = match_mixed(analysis, target, band, self._regions) if band.mixed else None
        if band.mixed and not self._mixed:
            raise Infeasible("the cube and the vector unit cannot share these statements in this order")
        self.suits_cube = bool(self._match or self._mixed)
        self._programs: dict[BandMapping, Program] = {}

    @cached_property
    def strip(self) -> Strip | None:
        return find_strip(self.analysis, self.band)

    def program(self, mapping: BandMapping) -> Program:
        """Return the Program of a legal mapping, whose order differs from the band's only in its parallel loops."""
        if (program := self._programs.get(mapping)) is None:
            program = self._programs[mapping] = structs.replace(self._built(mapping), mapping=mapping)
        return program

    def _built(self, mapping: BandMapping) -> Program:
        """Read from the bottom up: lay out the buffers, deal loops in parts, order the loops, and hoist loads."""
        if mapping.hoists:
            return _with_hoists(self.program(structs.replace(mapping, hoists={})), mapping)
        if mapping.order != self.plain.order:
            program = self.program(structs.replace(mapping, order=self.plain.order))
            return structs.replace(program, band=structs.replace(self.band, order=self.band.numbered(mapping.order)))
        if mapping.parts:
            program = self.program(structs.replace(mapping, parts={}))
            return split(program, self.band.numbered(mapping.parts), self.target)
        return self._laid_out(mapping)

    def _laid_out(self, mapping: BandMapping) -> Program:
        vector, layout = self.target.vector, mapping.layout
        single = scattering_loops(self.band, self._regions) if layout.rowwise else frozenset()
        usual = not single and not layout.apart
        found = self._regions if usual else regions(self.analysis, self.footprints, self.band, single, layout.apart)
        strip = self.strip if layout.skips else None
        assembly = Assembly(self.analysis, self.footprints, self.target, self.band, found, mapping, single, strip)
        if self._mixed:
            return MixedLowering(assembly, self._mixed).program()
        if layout.cube and self._match:
            return CubeLowering(assembly, self._match).program()
        if layout.levels > 1:
            _check_levels(assembly)
        set_granules(assembly)
        VectorLowering(assembly, layout.held, layout.levels - 1).lower(self.band.members)
        outer = [f"outer{number + 1}" if number else "outer" for number in range(layout.levels - 1)]
        program = split(assembly.program((*outer, vector.memory), vector.cores), (), self.target)
        return self._with_occupancy(program) if layout.wavefronts or is_irregular(self.band) else program

    @cached_property
    def _occupancies(self) -> Occupancies:
        return Occupancies(self.analysis.isl, self.band)

    def _with_occupancy(self, program: Program) -> Program:
        steps, boxes = list(program.steps), {buffer.name: buffer.box for buffer in program.buffers}
        for number, step in enumerate(steps):
            if isinstance(step, Operation) and step.mirrors:  # it has work only where the two buffers meet
                ends = zip(*([span.forms[0] for span in boxes[name]] for name in step.buffers), strict=True)
                gaps = [Affine((a - b).terms) for a, b in ends if isinstance(a, Affine) and isinstance(b, Affine)]
                steps[number] = structs.replace(step, occupancy=self._occupancies.of_band(gaps))
            elif isinstance(step, Operation) and step.member:
                steps[number] = structs.replace(step, occupancy=self._occupancies.of_member(step.member))
        return structs.replace(program, steps=tuple(steps), occupancy=self._occupancies.of_band())


def _with_hoists(program: Program, mapping: BandMapping) -> Program:
    depths = {}
    for number, move in loads(program).items():
        if (buffer := move.buffers[0]) in mapping.hoists:
            path = [(program.band.loops[k].name, level) for k, level in way_out(program, move)]
            if (outermost := mapping.hoists[buffer]) not in path:
                raise InputError(f"the load of {buffer} cannot leave level {outermost[1]} of {outermost[0]}")
            depths[number] = path.index(outermost) + 1
    return hoisted(program, depths)


def _check_levels(assembly: Assembly) -> None:
    band, layout = assembly.band, assembly.layout
    if band.recurrence or any(span.gathered for region in assembly.regions for span in region.box):
        raise Infeasible(f"a {'recurrence' if band.recurrence else 'gather'} takes one level of tiles")
    for member in band.members if layout.held < layout.levels - 1 else ():
        for loop, row in zip(band.loops, member.schedule, strict=True):
            if member.slot == len(band.stepped) and row is None and loop.extent > 1 and not loop.whole:
                raise Infeasible(
                    f"the reduction cannot be tiled outside the inner tiles of {loop.name}: "
                    f"{member.statement.name} would run again for each of them"
                )
