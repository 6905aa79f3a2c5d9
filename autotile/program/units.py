"""What fusion must know of a target."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from autotile.polyhedral.band import Band
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.footprint import Footprints
from autotile.polyhedral.regions import keeps_atomics_apart, regions
from autotile.program.cube_match import cube_product, cube_products, match_cube
from autotile.program.mixed_match import match_mixed
from autotile.targets.schema import Target


class Units(Struct, frozen=True):
    analysis: Analysis
    target: Target

    def runs(self, band: Band) -> bool:
        """Whether the band can run with all its products on the cube. Fusion must not take one off it."""
        if not keeps_atomics_apart(band):
            return False
        if band.mixed:
            found = regions(self.analysis, Footprints(self.analysis.isl), band)
            return match_mixed(self.analysis, self.target, band, found) is not None
        return not cube_products(band, self.target) or match_cube(self.analysis, self.target, band) is not None

    def idles(self, band: Band) -> bool:
        """Whether it leaves a vector core unused: without stages, an epilogue runs on the first alone."""
        several = self.target.cube is not None and self.target.cube.vector_cores > 1
        return several and bool((match := match_cube(self.analysis, self.target, band)) and match.epilogue)

    def products(self, indices: Sequence[int], depth: int) -> list[int]:
        """Those of the statements that the cube takes."""
        return [index for index in indices if cube_product(self.analysis.statements[index], self.target, depth)]
