"""From a kernel to solved bands: fuse, lower, search, and cut where that fits or costs less."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from msgspec import Struct

from autotile.errors import Error, Infeasible, InputError, unknown
from autotile.ir.kernel import Kernel
from autotile.ir.pins import Pins, TilePin
from autotile.ir.plan import Plan
from autotile.model.model import Goal, Model
from autotile.polyhedral.band import Band
from autotile.polyhedral.dependences import Analysis
from autotile.program.cube_match import cube_product
from autotile.program.program import Operation
from autotile.rewrite.vector_types import check_types
from autotile.search.diagnosis import advice, diagnose
from autotile.search.joins import Joins
from autotile.search.parts import Part, Parts
from autotile.search.pinning import BadTiles, check_pins_known, pins_met
from autotile.search.pool import Solution
from autotile.search.solvers import Outcome, Solver
from autotile.search.stagings import stagings
from autotile.targets.schema import Target

if TYPE_CHECKING:
    from autotile.lower.tile_program import TileProgram


class Planning(Struct, frozen=True):
    """All that is known of a planned kernel. Plans and reports are made from it."""

    source: Kernel  # as it was read; the analysis holds it as it was planned
    analysis: Analysis
    target: Target
    goal: Goal
    bands: tuple[Outcome, ...]
    lower_bound: int
    advice: tuple[str, ...] = ()  # on what would make it faster

    @property
    def notes(self) -> tuple[str, ...]:
        """For the user: where a limit or a missing instruction forced a slower way, and then the advice."""
        return (*self.analysis.isl.notes, *self._on_scalar_unit(), *self.advice)

    def _on_scalar_unit(self) -> Iterator[str]:
        steps = (step for band in self.bands for step in band.model.program.steps if isinstance(step, Operation))
        slow = (step.action.member.statement for step in steps if step.method == "scalar" and step.action)
        if names := ", ".join(dict.fromkeys(statement.name for statement in slow)):
            yield (
                f"Some of the work of {names} runs on the scalar unit, since {self.target.name} has no vector "
                "instruction for it. `autotile explain` marks those steps. A narrower type or a float may help."
            )

    @property
    def figure(self) -> int:
        """That of the goal."""
        return sum(band.solutions[0].figure for band in self.bands)

    @property
    def solutions(self) -> list[Solution]:
        """One for each band of the best plan. `bands` lacks those that only clear or join."""
        return [solution for band in self.bands for solution, _ in band.solutions[0].in_order()]

    def lowered(self, plan: Plan) -> TileProgram:
        """The tile program of the best plan, at that plan's offsets."""
        from autotile.lower.lowering import lower

        programs = [
            (solution.model.program, beside.analysis.kernel if beside else None)
            for band in self.bands
            for solution, beside in band.solutions[0].in_order()
        ]
        return lower(self.source, self.analysis.kernel, self.target, programs, plan)


class _Attempt(Struct, frozen=True):
    """One way to run some statements. It has no bands if it does not fit, or costs more than it was allowed."""

    bands: tuple[Outcome, ...] = ()
    lower_bound: float = math.inf
    pins: frozenset[object] = frozenset()

    @property
    def figure(self) -> int:
        return sum(band.solutions[0].figure for band in self.bands)


class _NothingToMix(Infeasible):
    pass


def plan_kernel(
    kernel: Kernel,
    target: Target,
    pins: Pins,
    solver: Solver,
    top: int = 1,
    goal: Goal = "cycles",
    analysis: Analysis | None = None,
    bands: list[Band] | None = None,
) -> Planning:
    """An `analysis` is the only staging to try. Its `bands` are those to start from, in place of fusion's."""
    best, chosen, bound = _Attempt(), None, math.inf
    failures: list[Error] = []
    for own in [analysis] if analysis else islice(stagings(kernel, target), 1 if solver == "greedy" else None):
        try:
            for name in sorted(set(pins.cut or ()) - own.names):
                raise unknown("statement", name, [statement.name for statement in own.statements])
            for statement in own.statements if target.vector.types is not None and not bands else ():
                if not cube_product(statement, target):
                    check_types(statement, target)
            cutoff = best.figure - 1 if best.bands else math.inf
            attempt = _best_grouping(Parts(own, target, pins, goal), bands, solver, top, cutoff)
        except Error as error:
            failures.append(error)
            continue
        bound = min(bound, attempt.lower_bound)
        if attempt.bands:
            best, chosen = attempt, own
    if not chosen:
        # The first may have failed only for want of a product on the cube.
        raise next((own for own in failures if not isinstance(own, _NothingToMix)), failures[0])
    return Planning(kernel, chosen, target, goal, best.bands, int(bound))


def _best_grouping(plain: Parts, bands: list[Band] | None, solver: Solver, top: int, cutoff: float) -> _Attempt:
    """In plain bands or with mixed ones. With no cutoff, a failure raises."""
    plain.bands = bands or plain.bands
    mixed = [] if bands else _with_mixed_bands(plain, solver)
    # Mixed bands come first, since they bound the rest, and plain ones win a tie. AKG's search knows only those.
    options = mixed if mixed and plain.pins.mixed else [plain, *mixed] if solver == "greedy" else [*mixed, plain]
    best, failure, bound = _Attempt(), None, math.inf
    # Plain bands may lack a third level, and then that is all that their failure says.
    deep = any(pin.level == plain.target.vector.memory or len(pin.sizes) > 2 for pin in plain.pins.fix)
    for parts in options:
        try:
            attempt = _attempt(parts, solver, top, best.figure if best.bands else cutoff)
        except Error as error:
            failure = error if not failure or (parts is plain) != deep else failure
            continue
        bound = min(bound, attempt.lower_bound)
        best = attempt if attempt.bands and (parts is plain or solver != "greedy") else best
    if not best.bands and cutoff == math.inf:
        assert failure
        raise failure
    return _Attempt(best.bands, bound)


def _with_mixed_bands(plain: Parts, solver: Solver) -> list[Parts]:
    """The same statements so grouped, if they can be."""
    analysis, target, pins = plain.analysis, plain.target, plain.pins
    if pins.mixed and solver == "greedy":
        raise InputError("the greedy solver has no mixed bands")
    products = any(cube_product(statement, target) for statement in analysis.statements)
    if pins.mixed is not False and products and (len(plain.bands) > 1 or plain.fusion.unit.idles(plain.bands[0])):
        mixed = Parts(analysis, target, pins, plain.goal, mixes=True)
        if any(band.mixed for band in mixed.bands):
            return [mixed]
    if pins.mixed:
        raise _NothingToMix("no band can be mixed: that takes a product on the cube, and vector work on its tiles")
    return []


def _attempt(parts: Parts, solver: Solver, top: int, cutoff: float) -> _Attempt:
    pins, planner = parts.pins, _Planner(parts, solver, top)
    try:
        attempt = planner.sequence(parts.bands, 0, cutoff)
        if attempt.bands and (
            unused := set(filter(_numbered, (*pins.fix, *pins.split, *pins.divide, *pins.band_keys))) - attempt.pins
        ):
            planner.wanted = set(unused)  # they may name bands that only a costlier cut has
            attempt = planner.sequence(parts.bands, 0, cutoff)
    except BadTiles as error:
        raise Infeasible(f"{error}\n  {advice(parts)}") from None
    if attempt.bands:
        check_pins_known(pins, [band.model.program for band in attempt.bands], parts.analysis.kernel, parts.target)
    return attempt


def _numbered(pin: object) -> bool:
    """Whether it names its band."""
    return "." in str(pin.key if isinstance(pin, TilePin) else pin)


class _Planner:
    def __init__(self, parts: Parts, solver: Solver, top: int) -> None:
        self.parts, self.pins, self.barrier = parts, parts.pins, parts.barrier
        self.solver, self.top = solver, top
        self.joins = Joins(parts.analysis, parts.target, parts.goal, parts.pins.cores)
        self.wanted: set[object] = set()  # pins for whose sake a band is cut even at a cost

    def sequence(self, bands: Sequence[Band], index: int, cutoff: float, whole: Part | None = None) -> _Attempt:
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
            attempt = self.best(self.parts[band], index + len(solved), cutoff - spent - ahead, seams)
            bound += attempt.lower_bound
            if not attempt.bands:
                return _Attempt(lower_bound=bound + ahead)
            solved += attempt.bands
            pins |= attempt.pins
            spent += attempt.figure
        return _Attempt(tuple(solved), bound, frozenset(pins))

    def best(self, part: Part, index: int, cutoff: float, seams: bool) -> _Attempt:
        """The band fused or cut, whichever costs less. Its `seams` are tried only if it is not itself from a cut."""
        failure: Error | None = None
        models: list[Model] = []
        best, met = _Attempt(), pins_met(self.pins, part.program, index)
        try:
            models = part.models(self.pins, index)
            met |= pins_met(self.pins, models[0].program, index)
            outcome = self.joins.search(models, self.solver, self.top, cutoff)
            best = _Attempt((outcome,) if outcome.solutions else (), outcome.lower_bound, met)
        except Error as error:
            if isinstance(error, InputError) and not any(map(_numbered, self.pins.fix)):
                raise  # a pin with a band's number may suit the band that has it after a cut
            failure = error
        # A pinned loop must not become an outer one, nor a pinned buffer vanish.
        needed = {pin for pin in met if not _numbered(pin) or part.band.recurrence}
        attempts = [best]
        for cut in part.cuts(bool(best.bands), seams) if self.pins.cut != () else ():
            limit = best.figure - 1 if best.bands and self.wanted | met <= best.pins else cutoff
            floor = cut.floor + self.barrier * (index > 0)
            if floor > limit or (cut.seam and self.solver == "greedy" and best.bands):
                attempts.append(_Attempt(lower_bound=math.floor(floor)))
                continue
            try:
                attempt = self.sequence(cut.bands(), index, limit, part)
            except Error as error:
                # A seam's failure says more only if the seam got past what the fused band was refused for.
                further = isinstance(error, BadTiles) and failure and not isinstance(failure, BadTiles)
                failure = error if further or not cut.seam else failure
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
        several = len(part.band.members) < len(self.parts.analysis.statements)
        raise failure or BadTiles(diagnose(models[0], bool(self.pins.fix), index if several else None))
