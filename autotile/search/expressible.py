"""Fusion for a framework: a band that it cannot express is cut, where that helps."""

from __future__ import annotations

from collections.abc import Callable

from autotile.errors import Infeasible
from autotile.ir.pins import Pins
from autotile.polyhedral.band import Band
from autotile.polyhedral.fusion import Fusion
from autotile.program.program import Program
from autotile.program.units import Units


class ExpressibleFusion(Fusion):
    def __init__(self, units: Units, pins: Pins, mixes: bool, lowered: Callable[[Band], Program]) -> None:
        super().__init__(units.analysis, units, pins.order, pins.cut or (), mixes)
        assert pins.rules
        self.rules, self.lowered = pins.rules, lowered
        self.strict = False  # whether statements fuse only into what the framework can express

    def bands(self, depth: int = 0) -> list[Band]:
        usual = super().bands(depth)
        self.strict = True
        return [piece for band in usual for piece in self._mended(band)]

    def _runs(self, band: Band) -> bool:
        return super()._runs(band) and (not self.strict or self._expressed(band))

    def _expressed(self, band: Band) -> bool:
        try:
            return self.rules.expresses(self.lowered(band))
        except Infeasible:
            return False

    def _mended(self, band: Band) -> list[Band]:
        """The band, or its pieces. A mixed one stays, since plain bands are tried after it anyway."""
        if band.mixed or self._expressed(band):
            return [band]
        indices, depth = list(band.member), len(band.outer)
        if band.recurrence:
            pieces = [piece for inner in self.cut(band) or () for piece in self._mended(inner)]
        else:
            pieces = self.fuse([self._pieces(indices, depth)], depth)
        # It is no help to free only a product's cast, or to run a recurrence one element at a time.
        gains = [piece for piece in pieces if piece.loops and self._expressed(piece)]
        if not band.recurrence and self.unit.products(indices, depth):
            gains = [piece for piece in gains if self.unit.products(list(piece.member), depth)]
        return pieces if gains else [band]
