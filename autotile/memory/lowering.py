"""Chooses a band's unit and lowers it to a Program."""

from __future__ import annotations

from collections.abc import Mapping

from autotile.memory.assembly import Assembly
from autotile.memory.cube import CubeLowering
from autotile.memory.cube_match import match_cube
from autotile.memory.granules import set_granules
from autotile.memory.program import Program
from autotile.memory.vector import VectorLowering
from autotile.polyhedral.band import Band
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.footprint import Footprints
from autotile.targets.schema import Target


def lower_band(
    analysis: Analysis, footprints: Footprints, target: Target, band: Band, copies: Mapping[str, int]
) -> Program:
    assembly = Assembly(analysis, footprints, target, band)
    if match := match_cube(analysis, target, band):
        return CubeLowering(assembly, match).program(copies)
    set_granules(assembly)
    VectorLowering(assembly).lower(band.members)
    return assembly.program((target.vector.memory,), target.vector.cores, copies)
