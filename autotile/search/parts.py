"""The bands that a kernel can be run in, each with its structures and the ways to cut it further."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property

from autotile.errors import Error
from autotile.ir.pins import Pins
from autotile.ir.space import Space
from autotile.model.floors import Floors
from autotile.model.model import Goal, Model, Shared
from autotile.polyhedral.band import Band
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.fusion import Fusion
from autotile.program.band_builder import BandBuilder
from autotile.program.program import Program
from autotile.program.units import Units
from autotile.search.constants import ConstantRules, ExpressibleFusion
from autotile.search.fitting import least_points
from autotile.search.pinning import pinned_storage
from autotile.search.structures import Structures
from autotile.targets.schema import Target


class Parts:
    """One grouping of a kernel's statements, in a space with the back end's defaults."""

    def __init__(
        self,
        analysis: Analysis,
        target: Target,
        space: Space,
        goal: Goal,
        depth: int = 0,
    ) -> None:
        self.analysis, self.target, self.space, self.pins, self.goal = analysis, target, space, space.pins, goal
        self.everywhere = space.in_band(None)
        pins = self.everywhere.pins
        units = Units(analysis, target, bool(self.pins.split or self.pins.order or self.pins.fix))
        self.builder = units.builder
        self.fusion: Fusion
        if isinstance(space.rules, ConstantRules):
            self.fusion = ExpressibleFusion(units, pins, space.rules, lambda band: self.built(band)[1])
        else:
            self.fusion = Fusion(analysis, units, pins.order, pins.cut or ())
        self.bands = self.fusion.bands(range(len(analysis.statements)), depth)
        self.floors = Floors(analysis, target, goal)
        self.barrier = round(target.barrier) if goal == "cycles" else 0  # what a further band adds to the figure
        # What remains if every pin on tiles and structure is dropped.
        self.loosest = Space(
            Pins(order=pins.order, copies=pins.copies, in_place=pins.in_place, reuse=pins.reuse), space.needs
        )
        self._parts: dict[int, Part] = {}

    def mixing(self) -> Parts:
        """Return the grouping in which bands are mixed wherever that might gain."""
        other = copy.copy(self)
        other.fusion, other._parts = self.fusion.mixing(), {}
        other.bands = other.fusion.bands(range(len(self.analysis.statements)))
        return other

    def built(self, band: Band) -> tuple[BandBuilder, Program]:
        """Return the band's builder, and its plainest program."""
        builder = self.builder(band)
        return builder, builder.program(pinned_storage(builder, self.everywhere))

    def __getitem__(self, band: Band) -> Part:
        if id(band) not in self._parts:
            self._parts[id(band)] = Part(self, band)
        return self._parts[id(band)]

    def fit(self, space: Space) -> bool:
        return self._after(self.bands, 0, space) is not None

    def _after(self, bands: Sequence[Band], index: int, space: Space) -> int | None:
        """Return the number of the band after these, or None if they do not fit."""
        for part in (self[band] for band in bands):
            if part.fits(index, space):
                index += 1
                continue
            cuts = () if space.pins.cut == () else (part.fallback, self.fusion.apart(part.band))
            if (after := next(filter(None, (self._after(cut, index, space) for cut in cuts if cut)), None)) is None:
                return None
            index = after
        return index


class Part:
    """A band, with what is only worked out if it is asked for."""

    def __init__(self, parts: Parts, band: Band) -> None:
        self.band, self.parts, self.fusion = band, parts, parts.fusion
        builder, self.program = parts.built(band)
        # The kernel is tried in plain bands anyway, so its only mixed band need not be cut into those.
        self.alone = band.mixed and sum(other.mixed for other in parts.bands) == 1
        self._builders = {parts.everywhere.pins.order: builder}  # by the pinned order
        self.builder = builder

    def models(self, space: Space, index: int, first: bool = False) -> list[Model]:
        """Return a model for each structure that it can take as band number `index`. The `first` waits for no other."""
        space = space.in_band(index)
        if (order := space.pins.order) not in self._builders:
            self._builders[order] = self.parts.builder(self.fusion.reordered(self.band, order))
        structures = Structures(self._builders[order], self.parts.goal, space, index).all()
        kept, key = self.parts.analysis.kept, (Model, id(self._builders[order]))
        shared: Shared = kept.get(key) or kept.setdefault(key, Shared())
        return [Model(each, self.parts.target, space.pins.cores, first or not index, shared) for each in structures]

    @cached_property
    def cut(self) -> list[Band] | None:
        return None if self.alone else self.fusion.cut(self.band)

    @cached_property
    def fallback(self) -> list[Band] | None:
        """What to try if the band does not fit. It is halved only if no tiles would, whatever the pins."""
        if self.cut or self.band.mixed or not self.fusion.divisible(self.band):
            return self.cut
        return None if self.fits(0, self.parts.loosest) else self.fusion.halve(self.band)

    def cuts(self, fits: bool, mixes: bool) -> Iterator[list[Band]]:
        """Yield the other ways to run its statements. With `mixes`, a recurrence may become a mixed band."""
        pins = self.parts.pins
        if mixes and pins.mixed is not False and (band := self.fusion.stepwise(self.band)):
            yield [band]
        if pins.cut != () and (bands := self.cut if fits else self.fallback):
            yield bands

    def fits(self, index: int, space: Space) -> bool:
        names = [loop.name for loop in self.band.outer]
        if any(pin.loop in names and pin.band in (None, index) and max(pin.sizes) > 1 for pin in space.pins.fix):
            return False
        try:
            models = self.models(space, index)
        except Error:
            return False
        return any(model.place(point) is not None for model in models for point in least_points(model))
