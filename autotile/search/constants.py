"""Rules for a back end whose tiles are constants in a source, where one beyond its extent takes all its space."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec import field

from autotile.errors import Infeasible
from autotile.ir.kernel import Kernel
from autotile.ir.pins import Pins
from autotile.ir.space import Allowed, Cap, Rules
from autotile.polyhedral.band import Band
from autotile.polyhedral.fusion import Fusion
from autotile.program.band_builder import BandBuilder
from autotile.program.program import Program
from autotile.program.units import Units


class BandRules(NamedTuple):
    """What one band's constants must keep to."""

    allowed: tuple[Allowed, ...] = ()
    caps: tuple[Cap, ...] = ()


class ConstantRules(Rules, frozen=True, kw_only=True):
    of_band: Callable[[Kernel, Program], BandRules | None]  # None if the back end cannot express the band
    copies: Callable[[BandBuilder, Mapping[str, int]], Mapping[str, int]]  # that a band gets, from those asked for
    nested: bool = False  # on the cube, an inner tile divides the outer one
    unpacked: bool = False  # a hoisted load holds one tile, and no more
    most_jobs: Mapping[int, int] = field(default_factory=dict)  # by band


def allowed_in(rules: Rules, kernel: Kernel, program: Program) -> tuple[Allowed, ...]:
    """Return the values that the back end allows for this band's constants."""
    found = rules.of_band(kernel, program) if isinstance(rules, ConstantRules) else None
    return found.allowed if found else ()


class ExpressibleFusion(Fusion):
    """Cuts a band that the back end cannot express, where that helps."""

    def __init__(self, units: Units, pins: Pins, rules: ConstantRules, built: Callable[[Band], Program]) -> None:
        super().__init__(units.analysis, units, pins.order, pins.cut or ())
        self.rules, self.built = rules, built
        self.strict = False  # whether statements fuse only into what the back end can express

    def bands(self, indices: Sequence[int], depth: int = 0) -> list[Band]:
        self.strict = False
        usual = super().bands(indices, depth)
        self.strict = True
        return [piece for band in usual for piece in self._mended(band)]

    def _runs(self, band: Band) -> bool:
        return super()._runs(band) and (not self.strict or self._expressed(band))

    def _expressed(self, band: Band) -> bool:
        try:
            return self.rules.of_band(self.analysis.kernel, self.built(band)) is not None
        except Infeasible:
            return False

    def _mended(self, band: Band) -> list[Band]:
        """Return the band, or pieces of it that can be expressed. A mixed band stays: plain ones are tried anyway."""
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
