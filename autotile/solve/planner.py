"""From a kernel to solved bands: fuse, lower, search, and cut where that fits or costs less."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from msgspec import Struct

from autotile.errors import Infeasible
from autotile.ir.kernel import Kernel
from autotile.ir.pins import Pins, TilePin
from autotile.memory.cube_match import cube_product, runs_on_target
from autotile.memory.lowering import lower_band
from autotile.memory.program import Program
from autotile.polyhedral.band import Band
from autotile.polyhedral.contraction import start_products_at_zero
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.footprint import Footprints
from autotile.polyhedral.fusion import Fusion
from autotile.solve.diagnosis import diagnose, fits
from autotile.solve.model import Model
from autotile.solve.pinning import Illegal, applies, check_pins_known, forced_tiles, pinned_tiles
from autotile.solve.search import Outcome, Solver, search
from autotile.targets.schema import Target


class Solved(Struct, frozen=True):
    model: Model
    outcome: Outcome


class Planning(Struct, frozen=True):
    """All that is known of a planned kernel. Plans and reports are made from it."""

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


def plan_kernel(kernel: Kernel, target: Target, pins: Pins, solver: Solver, top: int = 1) -> Planning:
    kernel = start_products_at_zero(kernel, lambda statement: cube_product(statement, target) is not None)
    planner = _Planner(Analysis(kernel), target, pins, solver, top)
    attempt = planner.sequence(planner.fusion.bands(), 0, math.inf, False)
    check_pins_known(pins, [band.model.program for band in attempt.bands], target)
    return Planning(planner.analysis, target, attempt.bands, int(attempt.lower_bound))


class _Planner:
    def __init__(self, analysis: Analysis, target: Target, pins: Pins, solver: Solver, top: int) -> None:
        self.analysis, self.target, self.pins, self.solver, self.top = analysis, target, pins, solver, top
        self.footprints = Footprints(analysis.isl)
        self.fusion = Fusion(analysis, partial(runs_on_target, analysis, target), pins.order)

    def sequence(self, bands: Sequence[Band], index: int, cutoff: float, several: bool) -> _Attempt:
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
            allowed = cutoff - spent - math.floor(ahead)
            attempt = self.best(band, index + len(solved), allowed, several or len(bands) > 1)
            bound += attempt.lower_bound
            if not attempt.bands:
                return _Attempt(lower_bound=bound + math.floor(ahead))
            solved += attempt.bands
            pins |= attempt.pins
            spent += attempt.cycles
        return _Attempt(tuple(solved), bound, frozenset(pins))

    def best(self, band: Band, index: int, cutoff: float, several: bool) -> _Attempt:
        """The band fused or cut, whichever takes more of the pins and then fewer cycles."""
        program = lower_band(self.analysis, self.footprints, self.target, band, self.pins.copies)
        pins = frozenset(pin for pin in self.pins.fix if applies(pin, program, index))
        illegal = None
        try:
            fused = self._solve(program, index, cutoff, pins)
        except Illegal as error:
            fused, illegal = _Attempt(), error

        pieces = self.fusion.cut(band)
        if not pieces and not fused.bands and not self._could_fit(program):
            pieces = self.fusion.halve(band)
        cut, failure = _Attempt(), None
        if pieces:
            contested = fused.bands and not any(pin.band is not None for pin in set(self.pins.fix) - pins)
            try:
                cut = self.sequence(pieces, index, fused.cycles - 1 if contested else cutoff, several)
            except Infeasible as error:
                failure = error
        if cut.bands and not pins <= cut.pins:  # a pinned loop became an outer one
            cut = _Attempt()

        options = [attempt for attempt in (fused, cut) if attempt.bands]
        if options:
            chosen = min(options, key=lambda attempt: (-len(attempt.pins), attempt.cycles))
            bounds = [a.lower_bound for a in (fused, cut) if not a.bands or a.pins == chosen.pins]
            return _Attempt(chosen.bands, min(bounds), chosen.pins)
        if cutoff < math.inf:
            return _Attempt(lower_bound=min(fused.lower_bound, cut.lower_bound))
        if failure and (illegal or not pins or not self._could_fit(program)):
            raise failure
        if illegal:
            raise illegal
        pinned = pinned_tiles(program, index, self.pins.fix)
        raise Infeasible(diagnose(self._free(program), pinned, index if several else None))

    def _solve(self, program: Program, index: int, cutoff: float, pins: frozenset[TilePin]) -> _Attempt:
        model = Model(program, self.target, pinned_tiles(program, index, self.pins.fix), self.pins.cores, index == 0)
        outcome = search(model, self.solver, self.top, cutoff)
        return _Attempt((Solved(model, outcome),) if outcome.solutions else (), outcome.lower_bound, pins)

    def _free(self, program: Program) -> Model:
        return Model(program, self.target, forced_tiles(program), self.pins.cores, True)

    def _could_fit(self, program: Program) -> bool:
        """Whether some tiles fit, pins aside."""
        model = self._free(program)
        return fits(model, model.pinned)
