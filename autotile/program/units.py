"""What fusion must know of a target."""

from __future__ import annotations

import math
from collections.abc import Sequence

from autotile.errors import Infeasible
from autotile.ir.size import length
from autotile.polyhedral.band import Band
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.footprint import Footprints
from autotile.polyhedral.regions import keeps_atomics_apart
from autotile.program.band_builder import BandBuilder
from autotile.program.cube_match import cube_product, cube_products, match_cube, rule_of
from autotile.targets.schema import DDR, Target


class Units:
    def __init__(self, analysis: Analysis, target: Target, pinned: bool = False) -> None:
        """`pinned` is whether a pin may ask for a sum in parts."""
        self.pinned = pinned
        self.analysis, self.target, self.footprints = analysis, target, Footprints(analysis.isl)
        self._builders: dict[int, BandBuilder] = analysis.kept.setdefault((BandBuilder, id(target)), {})  # by band's id

    def builder(self, band: Band) -> BandBuilder:
        if id(band) not in self._builders:
            self._builders[id(band)] = BandBuilder(self.analysis, self.footprints, self.target, band)
        return self._builders[id(band)]

    def runs(self, band: Band) -> bool:
        """Whether the band can run with all its products on the cube. Fusion must not take one off it."""
        if not keeps_atomics_apart(band):
            return False
        if band.mixed:
            try:
                return bool(self.builder(band))
            except Infeasible:
                return False
        return not cube_products(band, self.target) or match_cube(self.analysis, self.target, band) is not None

    def idles(self, band: Band) -> bool:
        """Whether it leaves a vector core unused: without stages, an epilogue runs on the first alone."""
        several = self.target.cube is not None and self.target.cube.vector_cores > 1
        return several and bool((match := match_cube(self.analysis, self.target, band)) and match.epilogue)

    def products(self, indices: Sequence[int], depth: int) -> list[int]:
        """Those of the statements that the cube takes."""
        return [index for index in indices if cube_product(self.analysis.statements[index], self.target, depth)]

    def keeps_whole(self, index: int, depth: int) -> bool:
        """Whether the statement is a product that cannot gain by a split sum, if another band must then finish it.

        A split saves one wave of tiles at most. It costs a barrier, and the sums are cleared, added to and read.
        """
        target, statement = self.target, self.analysis.statements[index]
        if self.pinned or statement.ragged or not (target.cube and (product := cube_product(statement, target, depth))):
            return False
        extents = {k: length(values) for k, values in enumerate(statement.ranges) if k >= depth}
        terms, results = (math.prod(extents.get(k, 1) for k in ks) for ks in (statement.reduced, statement.indexing))
        path, rule = target.path[f"{target.vector.memory}->{DDR}"], rule_of(product, target)
        rate = min(path.rate * target.vector.cores, float(target.bus_rate(path.bus)) if path.bus else math.inf)
        passing = 3 * results * statement.write.element.dtype.bits / 8 / rate
        return target.barrier + passing >= math.prod(target.cube.reference_tile) * terms / rule.macs
