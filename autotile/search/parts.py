"""The bands that a kernel can be run in, each with its structures and the ways to cut it further."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

from autotile.errors import Error, Infeasible
from autotile.ir.pins import Pins
from autotile.model.floors import Floors
from autotile.model.model import Goal, Model
from autotile.polyhedral.band import Band
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.footprint import Footprints
from autotile.polyhedral.fusion import Fusion, Parting
from autotile.program.layouts import Programs
from autotile.program.program import Layout
from autotile.program.units import Units
from autotile.search.candidates import least_points
from autotile.search.expressible import ExpressibleFusion
from autotile.search.structures import Structures
from autotile.targets.schema import Target


class Cut(NamedTuple):
    bands: Callable[[], Sequence[Band]]
    floor: float = 0  # on what they cost
    seam: bool = False  # otherwise it frees a loop that fusion keeps whole, or makes room


class Parts:
    def __init__(
        self, analysis: Analysis, target: Target, pins: Pins, goal: Goal, mixes: bool = False, depth: int = 0
    ) -> None:
        self.analysis, self.target, self.pins, self.goal = analysis, target, pins, goal
        self.footprints = Footprints(analysis.isl)
        pins = pins.in_band(None)
        units = Units(analysis, target)
        self.fusion: Fusion
        if pins.rules:
            programs = partial(Programs, analysis, self.footprints, target, pins=pins)
            self.fusion = ExpressibleFusion(units, pins, mixes, lambda band: programs(band)[Layout()])
        else:
            self.fusion = Fusion(analysis, units, pins.order, pins.cut or (), mixes)
        self.bands = self.fusion.bands(depth)
        self.barrier = target.barrier * (goal == "cycles")  # what a further band adds to the goal's figure
        # Every program is built with these pins, whatever else is tried.
        self.loosest = Pins(
            order=pins.order,
            copies=pins.copies,
            in_place=pins.in_place,
            scratch=pins.scratch,
            reuse=pins.reuse,
            queues=pins.queues,
        )
        self._parts: dict[int, Part] = {}

    def __getitem__(self, band: Band) -> Part:
        if id(band) not in self._parts:
            self._parts[id(band)] = Part(self, band)
        return self._parts[id(band)]

    def fit(self, pins: Pins) -> bool:
        return self._after(self.bands, 0, pins) is not None

    def _after(self, bands: Sequence[Band], index: int, pins: Pins) -> int | None:
        """The number of the band after these, if they fit under the pins."""
        for part in (self[band] for band in bands):
            if part.fits(index, pins):
                index += 1
            elif pins.cut != () and part.fallback and (after := self._after(part.fallback, index, pins)) is not None:
                index = after
            else:
                return None
        return index


class Part:
    """A band, with what is only worked out if it is asked for."""

    def __init__(self, parts: Parts, band: Band, index: int | None = None) -> None:
        """With an `index`, it is built under the pins for that band too."""
        self.band, self.parts, self.fusion = band, parts, parts.fusion
        programs = Programs(parts.analysis, parts.footprints, parts.target, band, parts.pins.in_band(index))
        self.program = programs[Layout()]
        # The kernel is tried in plain bands anyway, so its only mixed band need not be cut into those.
        self.alone = band.mixed and sum(own.mixed for own in parts.bands) == 1
        self._structures = Structures(programs, parts.goal)
        self._numbered: dict[int, Part] = {}

    def models(self, pins: Pins, index: int) -> list[Model]:
        part, own = self, pins.only(index)
        if own.order or own.copies:
            if index not in self._numbered:
                band = self.fusion.reordered(self.band, own.order) if own.order else self.band
                self._numbered[index] = Part(self.parts, band, index)
            part = self._numbered[index]
        structures = part._structures.under(pins.in_band(index), index)
        return [Model(structure, self.parts.target, pins.cores, index == 0) for structure in structures]

    @cached_property
    def floors(self) -> Floors:
        return Floors(self.parts.analysis, self.parts.target, self.program, self.parts.goal)

    @cached_property
    def cut(self) -> list[Band] | None:
        return None if self.alone else self.fusion.cut(self.band)

    @cached_property
    def fallback(self) -> list[Band] | None:
        """What to try if the band does not fit. It is halved only if no tiles would, whatever the pins."""
        return self.cut or (
            None if self.band.mixed or self.fits(0, self.parts.loosest) else self.fusion.halve(self.band)
        )

    def cuts(self, fits: bool, seams: bool) -> Iterator[Cut]:
        if bands := self.cut if fits else self.fallback:
            yield Cut(bands.copy)
        for parting in self.fusion.seams(self.band) if seams else ():
            floor = sum(self.floors(list(chain(*pieces))) for pieces in parting) + self.parts.barrier * (
                len(parting) - 1
            )
            yield Cut(partial(self._parted, parting), floor, seam=True)

    def _parted(self, parting: Parting) -> list[Band]:
        bands = self.fusion.fuse(parting, len(self.band.outer))
        if self.alone and not any(band.mixed for band in bands):
            raise Infeasible("no band is left mixed")
        return bands

    def fits(self, index: int, pins: Pins) -> bool:
        names = [loop.name for loop in self.band.outer]
        if any(pin.loop in names and pin.band in (None, index) and max(pin.sizes) > 1 for pin in pins.fix):
            return False
        try:
            models = self.models(pins, index)
        except Error:
            return False
        return any(model.place(point) is not None for model in models for point in least_points(model))
