"""From a kernel to solved bands: fuse, lower, search, and cut where that fits or costs less."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, partial

from msgspec import Struct

from autotile.errors import Error, Infeasible
from autotile.ir.kernel import Kernel
from autotile.ir.pins import Pins, TilePin
from autotile.memory.cube_match import cube_product, runs_on_target
from autotile.memory.lowering import lower_band
from autotile.polyhedral.band import Band
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.footprint import Footprints
from autotile.polyhedral.fusion import Fusion
from autotile.polyhedral.isolation import start_products_at_zero
from autotile.solve.diagnosis import diagnose, nearest_pins
from autotile.solve.model import Model
from autotile.solve.pinning import Illegal, applies, check_pins_known, forced_tiles, pinned_tiles
from autotile.solve.search import Outcome, Solver, search
from autotile.solve.space import least_tilings
from autotile.targets.schema import Target


class Solved(Struct, frozen=True):
    model: Model
    outcome: Outcome


class Planning(Struct, frozen=True):
    """All that is known of a planned kernel. Plans and reports are made from it."""

    source: Kernel  # as it was read; the analysis holds it as it was planned
    analysis: Analysis
    target: Target
    bands: tuple[Solved, ...]
    lower_bound: int


class _Attempt(Struct, frozen=True):
    """One way to run some statements. It has no bands if it does not fit, or costs more than it was allowed."""

    bands: tuple[Solved, ...] = ()
    lower_bound: float = math.inf
    pins: frozenset[TilePin] = frozenset()

    @property
    def cycles(self) -> int:
        return sum(band.outcome.solutions[0].cycles for band in self.bands)


def analyse(kernel: Kernel, target: Target) -> Analysis:
    return Analysis(start_products_at_zero(kernel, lambda statement: cube_product(statement, target) is not None))


def plan_kernel(kernel: Kernel, target: Target, pins: Pins, solver: Solver, top: int = 1) -> Planning:
    planner = _Planner(analyse(kernel, target), target, pins, solver, top)
    try:
        attempt = planner.sequence(planner.bands, 0, math.inf)
        if unused := {pin for pin in pins.fix if pin.band is not None} - attempt.pins:
            planner.wanted = unused  # they may name bands that only a costlier cut has
            attempt = planner.sequence(planner.bands, 0, math.inf)
    except Infeasible as error:
        raise Infeasible(f"{error}\n  {planner.advice()}") from None
    check_pins_known(pins, [band.model.program for band in attempt.bands], target)
    return Planning(kernel, planner.analysis, target, attempt.bands, int(attempt.lower_bound))


class _Planner:
    def __init__(self, analysis: Analysis, target: Target, pins: Pins, solver: Solver, top: int) -> None:
        self.analysis, self.target, self.pins, self.solver, self.top = analysis, target, pins, solver, top
        self.footprints = Footprints(analysis.isl)
        self.fusion = Fusion(analysis, partial(runs_on_target, analysis, target), pins.order)
        self.bands = self.fusion.bands()
        self.wanted: set[TilePin] = set()  # pins for whose sake a band is cut even at a cost
        self._parts: dict[int, _Part] = {}

    def part(self, band: Band) -> _Part:
        if id(band) not in self._parts:
            self._parts[id(band)] = _Part(self, band)
        return self._parts[id(band)]

    def sequence(self, bands: Sequence[Band], index: int, cutoff: float) -> _Attempt:
        """Bands one after another, the first being number `index`. With no cutoff, a failure raises."""
        solved: list[Solved] = []
        pins: set[TilePin] = set()
        bound: float = 0  # stays an exact integer while it is finite
        spent = 0
        barriers = [self.target.barrier * math.prod(loop.extent for loop in band.outer) for band in bands]
        ahead = sum(barriers)
        if (least := math.floor(ahead - self.target.barrier * (index == 0))) > cutoff:
            return _Attempt(lower_bound=least)
        for band, barrier in zip(bands, barriers, strict=True):
            ahead -= barrier
            attempt = self.best(self.part(band), index + len(solved), cutoff - spent - math.floor(ahead))
            bound += attempt.lower_bound
            if not attempt.bands:
                return _Attempt(lower_bound=bound + math.floor(ahead))
            solved += attempt.bands
            pins |= attempt.pins
            spent += attempt.cycles
        return _Attempt(tuple(solved), bound, frozenset(pins))

    def best(self, part: _Part, index: int, cutoff: float) -> _Attempt:
        """The band fused or cut, whichever takes fewer cycles."""
        program = part.program
        pins = frozenset(pin for pin in self.pins.fix if applies(pin, program, index))
        fused = cut = _Attempt()
        failure: Infeasible | None = None
        try:
            pinned = pinned_tiles(program, index, self.pins.fix)
            model = Model(program, self.target, pinned, self.pins.cores, index == 0)
            outcome = search(model, self.solver, self.top, cutoff)
            fused = _Attempt((Solved(model, outcome),) if outcome.solutions else (), outcome.lower_bound, pins)
        except Illegal as error:
            failure = error
        if pieces := part.cut if fused.bands else part.fallback:
            try:
                cut = self.sequence(pieces, index, fused.cycles - 1 if fused.bands and self.wanted <= pins else cutoff)
            except Infeasible as error:
                failure = error
        if cut.bands and not {pin for pin in pins if pin.band is None or part.band.recurrence} <= cut.pins:
            cut = _Attempt()  # a pinned loop became an outer one

        if options := [attempt for attempt in (fused, cut) if attempt.bands]:
            chosen = min(options, key=lambda a: (-len(a.pins & (self.wanted | pins)), a.cycles))
            bounds = [a.lower_bound for a in (fused, cut) if not a.bands or a.cycles >= chosen.cycles]
            return _Attempt(chosen.bands, min(bounds), chosen.pins)
        if cutoff < math.inf:
            return _Attempt(lower_bound=min(fused.lower_bound, cut.lower_bound))
        several = len(part.band.members) < len(self.analysis.statements)
        raise failure or Infeasible(diagnose(part.free, pinned, several))

    def advice(self) -> str:
        pins = self.pins.fix
        programs = [self.part(band).program for band in self.bands]
        found = [(loop.name, g) for p in programs for loop, g in zip(p.band.loops, p.granules, strict=True)]
        granules = [max((granule for name, granule in found if name == pin.loop), default=1) for pin in pins]
        if nearest := nearest_pins(pins, granules, lambda tried: self._fit(self.bands, 0, tried) is not None):
            options = (f"--fix {pin.key}={','.join(map(str, pin.sizes))}" for pin in nearest)
            return f"the nearest tiles that fit: {' '.join(options)}"
        if pins and self._fit(self.bands, 0, ()) is not None:
            return "no smaller pins fit either, but the kernel does without them"
        return "no tiles are small enough"

    def _fit(self, bands: Sequence[Band], index: int, pins: Sequence[TilePin]) -> int | None:
        """The number of the band after these, if they fit under the pins."""
        for part in map(self.part, bands):
            if part.fits(index, pins):
                index += 1
            elif part.fallback and (after := self._fit(part.fallback, index, pins)) is not None:
                index = after
            else:
                return None
        return index


class _Part:
    """A band, with what is only worked out if it is asked for."""

    def __init__(self, planner: _Planner, band: Band) -> None:
        self.band, self.fusion, self.target = band, planner.fusion, planner.target
        self.program = lower_band(planner.analysis, planner.footprints, planner.target, band, planner.pins.copies)

    @cached_property
    def free(self) -> Model:
        """Without the user's pins."""
        return Model(self.program, self.target, forced_tiles(self.program), None, True)

    @cached_property
    def cut(self) -> list[Band] | None:
        return self.fusion.cut(self.band)

    @cached_property
    def fallback(self) -> list[Band] | None:
        """What to try if the band does not fit. It is halved only if no tiles would, whatever the pins."""
        return self.cut or (None if self.fits(0, ()) else self.fusion.halve(self.band))

    def fits(self, index: int, pins: Sequence[TilePin]) -> bool:
        try:
            pinned = pinned_tiles(self.program, index, pins)
        except Error:
            return False
        names = [loop.name for loop in self.band.outer]
        tiled_outer = any(pin.loop in names and pin.band in (None, index) and max(pin.sizes) > 1 for pin in pins)
        return not tiled_outer and any(self.free.place(t) is not None for t in least_tilings(self.program, pinned))
