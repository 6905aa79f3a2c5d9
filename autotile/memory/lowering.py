"""Chooses a band's unit and lowers it to a Program."""

from __future__ import annotations

from autotile.errors import Infeasible
from autotile.ir.pins import Pins
from autotile.memory.assembly import Assembly
from autotile.memory.cube import CubeLowering
from autotile.memory.cube_match import match_cube
from autotile.memory.granules import set_granules
from autotile.memory.program import Layout, Program
from autotile.memory.splitting import split
from autotile.memory.vector import VectorLowering
from autotile.polyhedral.band import Band
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.footprint import Footprints
from autotile.targets.schema import Target


def lower_band(
    analysis: Analysis, footprints: Footprints, target: Target, band: Band, pins: Pins, layout: Layout
) -> Program:
    assembly = Assembly(analysis, footprints, target, band, layout)
    if layout.cube and (match := match_cube(analysis, target, band)):
        return CubeLowering(assembly, match).program(pins)
    if layout.levels > 1:
        _check_levels(assembly)
    set_granules(assembly)
    VectorLowering(assembly, layout.held, layout.levels - 1).lower(band.members)
    outer = [f"outer{number}" if number else "outer" for number in range(layout.levels - 1)]
    return split(assembly.program((*outer, target.vector.memory), target.vector.cores, pins), (), target)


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
