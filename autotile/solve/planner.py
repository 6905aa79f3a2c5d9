"""From a kernel to solved bands: fuse, lower, search, and cut where that fits or costs less."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain

from msgspec import Struct, structs

from autotile.errors import Error, Infeasible, unknown
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.pins import Pins, TilePin
from autotile.memory.cube_match import Units, cube_product
from autotile.memory.lowering import Programs
from autotile.memory.program import Layout
from autotile.polyhedral.band import Band
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.footprint import Footprints
from autotile.polyhedral.fusion import Fusion
from autotile.polyhedral.isolation import start_products_at_zero
from autotile.polyhedral.operands import break_even, stage_operands
from autotile.solve.diagnosis import diagnose, nearest_pins
from autotile.solve.floors import Floors
from autotile.solve.model import Goal, Model
from autotile.solve.pinning import BadTiles, check_pins_known, pins_met
from autotile.solve.search import Outcome, Solver, search
from autotile.solve.space import least_points
from autotile.solve.structures import Structures
from autotile.targets.schema import Target


class Planning(Struct, frozen=True):
    """All that is known of a planned kernel. Plans and reports are made from it."""

    source: Kernel  # as it was read; the analysis holds it as it was planned
    analysis: Analysis
    target: Target
    goal: Goal
    bands: tuple[Outcome, ...]
    lower_bound: int


class _Attempt(Struct, frozen=True):
    """One way to run some statements. It has no bands if it does not fit, or costs more than it was allowed."""

    bands: tuple[Outcome, ...] = ()
    lower_bound: float = math.inf
    pins: frozenset[object] = frozenset()

    @property
    def figure(self) -> int:
        return sum(band.solutions[0].figure for band in self.bands)


def analyse(kernel: Kernel, target: Target, only: Collection[str] | None = None) -> Analysis:
    """With its products in the form that the cube takes. With `only`, just those statements are, and none is staged."""

    def wanted(statement: Statement) -> bool:
        return (only is None or statement.name in only) and cube_product(statement, target) is not None

    if only is None:
        kernel = stage_operands(kernel, wanted, break_even(target))
    return Analysis(start_products_at_zero(kernel, wanted))


def plan_kernel(
    kernel: Kernel, target: Target, pins: Pins, solver: Solver, top: int = 1, goal: Goal = "cycles"
) -> Planning:
    analysis = analyse(kernel, target)
    names = [statement.name for statement in analysis.statements]
    for name in sorted(set(pins.cut or ()).difference(names)):
        raise unknown("statement", name, names)
    planner = _Planner(analysis, target, pins, solver, top, goal)
    try:
        attempt = planner.sequence(planner.bands, 0, math.inf)
        if unused := {pin for pin in pins.fix if pin.band is not None} - attempt.pins:
            planner.wanted = set(unused)  # they may name bands that only a costlier cut has
            attempt = planner.sequence(planner.bands, 0, math.inf)
    except BadTiles as error:
        raise Infeasible(f"{error}\n  {planner.advice()}") from None
    programs = [band.model.program for band in attempt.bands]
    check_pins_known(pins, programs, analysis.kernel, target)
    return Planning(kernel, analysis, target, goal, attempt.bands, int(attempt.lower_bound))


class _Planner:
    def __init__(self, analysis: Analysis, target: Target, pins: Pins, solver: Solver, top: int, goal: Goal) -> None:
        self.analysis, self.target, self.pins = analysis, target, pins
        self.solver, self.top, self.goal = solver, top, goal
        self.footprints = Footprints(analysis.isl)
        self.fusion = Fusion(analysis, Units(analysis, target), pins.order, pins.cut or ())
        self.bands = self.fusion.bands()
        self.barrier = target.barrier * (goal == "cycles")
        self.wanted: set[object] = set()  # pins for whose sake a band is cut even at a cost
        self._parts: dict[int, _Part] = {}

    def part(self, band: Band) -> _Part:
        if id(band) not in self._parts:
            self._parts[id(band)] = _Part(self, band)
        return self._parts[id(band)]

    def sequence(self, bands: Sequence[Band], index: int, cutoff: float, whole: _Part | None = None) -> _Attempt:
        """Bands in a row from number `index` on, perhaps cut from `whole`. With no cutoff, a failure raises."""
        solved: list[Outcome] = []
        pins: set[object] = set()
        bound: float = 0  # stays an exact integer while it is finite
        spent = 0
        floors = [math.floor(self.barrier * math.prod(loop.extent for loop in band.outer)) for band in bands]
        if whole and not whole.band.recurrence and cutoff < math.inf:
            floors = [floor + whole.floors(band.member.keys()) for floor, band in zip(floors, bands, strict=True)]
        ahead = sum(floors)
        if (least := math.floor(ahead - self.barrier * (index == 0))) > cutoff:
            return _Attempt(lower_bound=least)
        for band, floor in zip(bands, floors, strict=True):
            ahead -= floor
            seams = whole is None or whole.band.recurrence
            attempt = self.best(self.part(band), index + len(solved), cutoff - spent - ahead, seams)
            bound += attempt.lower_bound
            if not attempt.bands:
                return _Attempt(lower_bound=bound + ahead)
            solved += attempt.bands
            pins |= attempt.pins
            spent += attempt.figure
        return _Attempt(tuple(solved), bound, frozenset(pins))

    def best(self, part: _Part, index: int, cutoff: float, seams: bool) -> _Attempt:
        """The band fused or cut, whichever costs less. Its `seams` are tried only if it is not itself from a cut."""
        failure: Error | None = None
        models: list[Model] = []
        best, met = _Attempt(), pins_met(self.pins, part.programs[Layout()], index)
        try:
            models = part.models(self.pins, index)
            met |= pins_met(self.pins, models[0].program, index)
            outcome = search(models, self.solver, self.goal, self.top, cutoff)
            best = _Attempt((outcome,) if outcome.solutions else (), outcome.lower_bound, met)
        except Infeasible as error:
            failure = error
        # A pinned loop must not become an outer one, nor a pinned buffer vanish.
        needed = {pin for pin in met if not isinstance(pin, TilePin) or pin.band is None or part.band.recurrence}
        attempts = [best]
        for floor, cut in part.cuts(bool(best.bands), seams) if self.pins.cut != () else ():
            limit = best.figure - 1 if best.bands and self.wanted | met <= best.pins else cutoff
            floor += self.barrier * (index > 0)
            if floor > limit or (floor >= 0 and self.solver == "greedy" and best.bands):
                attempts.append(_Attempt(lower_bound=math.floor(floor)))
                continue
            try:
                attempt = self.sequence(cut(), index, limit, part)
            except Error as error:
                # A seam's failure says more only if the seam got past what the fused band was refused for.
                further = isinstance(error, BadTiles) and failure and not isinstance(failure, BadTiles)
                failure = error if floor < 0 or further else failure
                continue
            if not attempt.bands or needed <= attempt.pins:
                attempts.append(attempt)
                found = (own for own in (best, attempt) if own.bands)
                best = min(found, key=lambda a: (-len(a.pins & (self.wanted | met)), a.figure), default=best)

        if best.bands:
            bounds = [a.lower_bound for a in attempts if not a.bands or a.figure >= best.figure]
            return _Attempt(best.bands, min(bounds), best.pins)
        if cutoff < math.inf:
            return _Attempt(lower_bound=min(attempt.lower_bound for attempt in attempts))
        several = len(part.band.members) < len(self.analysis.statements)
        raise failure or BadTiles(diagnose(models[0], bool(self.pins.fix), several))

    def advice(self) -> str:
        pins = self.pins.fix
        programs = [self.part(band).programs[Layout()] for band in self.bands]
        found = [(loop.name, g) for p in programs for loop, g in zip(p.band.loops, p.granules, strict=True)]
        granules = [max((granule for name, granule in found if name == pin.loop), default=1) for pin in pins]

        def fits(tried: Sequence[TilePin]) -> bool:
            return self._fit(self.bands, 0, structs.replace(self.pins, fix=tuple(tried))) is not None

        if pins and (nearest := nearest_pins(pins, granules, fits)):
            options = (f"--fix {pin.key}={','.join(map(str, pin.sizes))}" for pin in nearest)
            return f"the nearest tiles that fit: {' '.join(options)}"
        if pins and fits(()):
            return "no smaller pins fit either, but the kernel does without them"
        if self._fit(self.bands, 0, _loosened(self.pins)) is not None:
            return "no tiles fit with the other pins, but the kernel does without them"
        return "no tiles are small enough"

    def _fit(self, bands: Sequence[Band], index: int, pins: Pins) -> int | None:
        """The number of the band after these, if they fit under the pins."""
        for part in map(self.part, bands):
            if part.fits(index, pins):
                index += 1
            elif pins.cut != () and part.fallback and (after := self._fit(part.fallback, index, pins)) is not None:
                index = after
            else:
                return None
        return index


def _loosened(pins: Pins) -> Pins:
    """Only those that every program of a band is built with."""
    return Pins(order=pins.order, copies=pins.copies, in_place=pins.in_place)


class _Part:
    """A band, with what is only worked out if it is asked for."""

    def __init__(self, planner: _Planner, band: Band) -> None:
        self.band, self.planner, self.fusion = band, planner, planner.fusion
        self.programs = Programs(planner.analysis, planner.footprints, planner.target, band, planner.pins)
        self.structures = Structures(self.programs, planner.goal)

    def models(self, pins: Pins, index: int) -> list[Model]:
        return [Model(own, self.planner.target, pins.cores, index == 0) for own in self.structures.under(pins, index)]

    @cached_property
    def floors(self) -> Floors:
        planner = self.planner
        return Floors(planner.analysis, planner.target, self.programs[Layout()], planner.goal)

    @cached_property
    def cut(self) -> list[Band] | None:
        return self.fusion.cut(self.band)

    @cached_property
    def fallback(self) -> list[Band] | None:
        """What to try if the band does not fit. It is halved only if no tiles would, whatever the pins."""
        return self.cut or (None if self.fits(0, _loosened(self.planner.pins)) else self.fusion.halve(self.band))

    def cuts(self, fits: bool, seams: bool) -> Iterator[tuple[float, Callable[[], Sequence[Band]]]]:
        """Each with a lower bound, which is negative for the band's own cut; and a way to build it."""
        if bands := self.cut if fits else self.fallback:
            yield -math.inf, lambda: bands
        for parting in self.fusion.seams(self.band) if seams else ():
            floor = sum(self.floors(list(chain(*pieces))) for pieces in parting)
            yield (
                floor + self.planner.barrier * (len(parting) - 1),
                partial(self.fusion.fuse, parting, len(self.band.outer)),
            )

    def fits(self, index: int, pins: Pins) -> bool:
        names = [loop.name for loop in self.band.outer]
        if any(pin.loop in names and pin.band in (None, index) and max(pin.sizes) > 1 for pin in pins.fix):
            return False
        try:
            models = self.models(pins, index)
        except Error:
            return False
        return any(model.place(point) is not None for model in models for point in least_points(model))
