"""Chooses a band's unit and lowers it to a Program."""

from __future__ import annotations

from autotile.errors import Infeasible
from autotile.ir.pins import Pins
from autotile.polyhedral.band import Band
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.footprint import Footprints
from autotile.polyhedral.regions import regions, scattering_loops
from autotile.program.assembly import Assembly
from autotile.program.cube import CubeLowering
from autotile.program.cube_match import match_cube
from autotile.program.granules import set_granules
from autotile.program.mixed import MixedLowering
from autotile.program.mixed_match import match_mixed
from autotile.program.program import Layout, Program
from autotile.program.splitting import split
from autotile.program.vector import VectorLowering
from autotile.targets.schema import Target


class Programs:
    """Those of one band, by layout. Of the pins they take the copies, the scratch, and what may share bytes."""

    def __init__(self, analysis: Analysis, footprints: Footprints, target: Target, band: Band, pins: Pins) -> None:
        self.analysis, self.footprints, self.target, self.band, self.pins = analysis, footprints, target, band, pins
        self._regions = regions(analysis, footprints, band)
        self._match = match_cube(analysis, target, band)
        self._mixed = match_mixed(analysis, target, band, self._regions) if band.mixed else None
        if band.mixed and not self._mixed:
            raise Infeasible("the cube and the vector unit cannot share these statements in this order")
        self._programs: dict[Layout, Program] = {}

    def __getitem__(self, layout: Layout) -> Program:
        if layout not in self._programs:
            self._programs[layout] = self._lower(layout)
        return self._programs[layout]

    def _lower(self, layout: Layout) -> Program:
        vector = self.target.vector
        single = scattering_loops(self.band, self._regions) if layout.rowwise else frozenset()
        found = self._regions
        if single or layout.fetched:
            found = regions(self.analysis, self.footprints, self.band, single, layout.fetched)
        assembly = Assembly(self.analysis, self.footprints, self.target, self.band, found, layout, single)
        if self._mixed:
            return MixedLowering(assembly, self._mixed).program(self.pins)
        if layout.cube and self._match:
            return CubeLowering(assembly, self._match).program(self.pins)
        if layout.levels > 1:
            _check_levels(assembly)
        set_granules(assembly)
        VectorLowering(assembly, layout.held, layout.levels - 1).lower(self.band.members)
        outer = [f"outer{number + 1}" if number else "outer" for number in range(layout.levels - 1)]
        return split(assembly.program((*outer, vector.memory), vector.cores, self.pins), (), self.target)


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
