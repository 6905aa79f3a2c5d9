"""From a kernel to solved bands: fuse, lower, search, and cut where that fits or costs less."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from functools import partial
from itertools import islice, product

from msgspec import Struct, structs

from autotile.errors import Error, InputError
from autotile.ir.kernel import Kernel, Promises
from autotile.ir.plan import Addresses
from autotile.ir.space import Space
from autotile.model.model import Goal, Model
from autotile.polyhedral.band import Band
from autotile.polyhedral.fusion import nests
from autotile.program.cube_match import cube_product
from autotile.program.program import Operation, Program
from autotile.program.rewriting import VIEWS, Rewritten
from autotile.rewrite.vector_types import check_types
from autotile.search.failures import BadTiles, NothingFits, NothingToMix, after_cut, among_groupings, among_stagings
from autotile.search.joins import Joins
from autotile.search.matching import Pin, band_pins, check_all_met, check_cuts, names_band, pins_met
from autotile.search.parts import Part, Parts
from autotile.search.pool import Solution
from autotile.search.solvers import Outcome, Solver
from autotile.search.stagings import spellings, stagings
from autotile.targets.schema import Target

_MOST_NESTS = 3  # that one step of the shortest path plans together, as a product with its bias and its activation


class Planning(Struct, frozen=True):
    """All that is known of a planned kernel. Plans and reports are made from it."""

    source: Kernel  # as it was read, but for views; the analysis holds it as it was planned
    analysis: Rewritten
    target: Target
    goal: Goal
    bands: tuple[Outcome, ...]
    lower_bound: int
    advice: tuple[str, ...] = ()  # on what would make it faster
    addresses: Addresses = {}  # those that were given, and not chosen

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

    @property
    def programs(self) -> list[tuple[Program, Kernel | None]]:
        """One for each of `solutions`. A band that clears or joins comes with the small kernel that it runs."""
        return [
            (solution.model.program, beside.analysis.kernel if beside else None)
            for band in self.bands
            for solution, beside in band.solutions[0].in_order()
        ]


class _Attempt(Struct, frozen=True):
    """One way to run some statements. It has no bands if it does not fit, or costs more than it was allowed."""

    bands: tuple[Outcome, ...] = ()
    lower_bound: float = math.inf
    pins: frozenset[Pin] = frozenset()

    @property
    def figure(self) -> int:
        return sum(band.solutions[0].figure for band in self.bands)

    def __add__(self, later: _Attempt) -> _Attempt:
        return _Attempt(self.bands + later.bands, self.lower_bound + later.lower_bound, self.pins | later.pins)


def plan_kernel(
    kernel: Kernel,
    target: Target,
    space: Space,
    solver: Solver,
    top: int = 1,
    goal: Goal = "cycles",
    analysis: Rewritten | None = None,
    bands: list[Band] | None = None,
) -> Planning:
    """Return the `top` best mappings of each band, for the kernel's best staging and grouping.

    If an `analysis` is given, it is the only staging to try, and its `bands` take the place of fusion's.
    """
    space = space.with_defaults()
    if space.rules.scatters_in_order:
        kernel = structs.replace(kernel, promises=Promises(finite=kernel.promises.finite))
    without, tried = space.rules.without_rewrites, spellings(kernel, space.rules.as_written)
    forms = (form for spelling in tried for form in stagings(kernel, target, without, spelling))
    every = [analysis] if analysis else forms
    best, chosen, bound = _Attempt(), None, math.inf
    failures: list[Error] = []
    for staging in islice(every, 1 if solver == "greedy" else None):
        try:
            check_cuts(space.pins, staging.kernel)
            for statement in staging.statements if target.vector.types is not None and not bands else ():
                if not cube_product(statement, target):
                    check_types(statement, target)
            cutoff = best.figure - 1 if best.bands else math.inf
            attempt = _best_bands(Parts(staging, target, space, goal), bands, solver, top, cutoff)
        except Error as error:
            failures.append(error)
            continue
        bound = min(bound, attempt.lower_bound)
        if attempt.bands:
            best, chosen = attempt, staging
    if not chosen:
        raise among_stagings(failures)
    return Planning(chosen.source if VIEWS in chosen.rewrites else kernel, chosen, target, goal, best.bands, int(bound))


def _best_bands(plain: Parts, bands: list[Band] | None, solver: Solver, top: int, cutoff: float) -> _Attempt:
    """Return the best bands for all the statements. Raise if none fit and there is no cutoff."""
    plain.bands = bands or plain.bands
    mixed = [] if bands else _with_mixed_bands(plain, solver)
    best, failure = _Attempt(), None
    try:
        best = _best_grouping(plain, mixed, solver, top, cutoff)
    except Error as error:
        failure = error
    # Fusion takes the longest runs. Where one did not hold, no single cut of it need be good either.
    taken = [set(band.model.program.band.member) for band in best.bands]
    given_up = [band for parts in (plain, *mixed) for band in parts.bands if set(band.member) not in taken]
    free = not bands and solver != "greedy" and plain.pins.cut != () and not plain.pins.mixed
    runs = nests(plain.analysis.statements) if free and (not failure or band_pins(plain.pins)) else []
    if any(sum(not band.member.keys().isdisjoint(run) for run in runs) > 1 for band in given_up):
        with suppress(Error):
            limit = best.figure - 1 if best.bands else cutoff
            path = _checked(plain, _shortest_path(plain, runs, solver, top, limit))
            if path.bands and best.pins <= path.pins:
                return structs.replace(path, lower_bound=min(path.lower_bound, best.lower_bound))
    if failure:
        raise failure
    return best


def _checked(parts: Parts, attempt: _Attempt) -> _Attempt:
    if attempt.bands:
        check_all_met(parts.space, [band.model.program for band in attempt.bands], parts.analysis.kernel, parts.target)
    return attempt


def _shortest_path(whole: Parts, runs: Sequence[range], solver: Solver, top: int, cutoff: float) -> _Attempt:
    """Return the cheapest way through the kernel's nests, each planned alone or with a few before it."""
    wanted = band_pins(whole.pins)
    rank = partial(_rank, wanted=wanted)
    # The best way to the start of each nest. Where pins name bands, there is one for each count of bands so far.
    paths = [{0: _Attempt(lower_bound=0)}]
    for stop in range(1, len(runs) + 1):
        found: dict[int, _Attempt] = {}
        for start in (start for start in reversed(range(stop)[-_MOST_NESTS:]) if stop - start < len(runs)):
            for parts, before in product(_joining(whole, runs[start], runs[stop - 1], solver), paths[start].values()):
                limit = found[0].figure - 1 if 0 in found else cutoff
                with suppress(Error):
                    last = _Planner(parts, solver, top).sequence(parts.bands, len(before.bands), limit - before.figure)
                    if last.bands:
                        path = before + last
                        count = len(path.bands) if wanted else 0
                        found[count] = min(found.get(count, path), path, key=rank)
        paths.append(found)
    return min(paths[-1].values(), key=rank, default=_Attempt())


def _joining(whole: Parts, first: range, last: range, solver: Solver) -> Iterator[Parts]:
    """Yield the groupings of the nests from one to another in which some band reaches into both. Mixed ones lead."""
    with suppress(Error):
        plain = Parts(whole.analysis, whole.target, whole.space, whole.goal, indices=range(first.start, last.stop))
        for parts in (*_with_mixed_bands(plain, solver), plain):
            if any(all(not band.member.keys().isdisjoint(end) for end in (first, last)) for band in parts.bands):
                yield parts


def _rank(attempt: _Attempt, wanted: Set[Pin]) -> tuple[int, int]:
    return -len(attempt.pins & wanted), attempt.figure


def _best_grouping(plain: Parts, mixed: list[Parts], solver: Solver, top: int, cutoff: float) -> _Attempt:
    """Return the cheaper of the plain and the mixed grouping. Raise if neither fits and there is no cutoff."""
    # Mixed bands come first, since they bound the rest, and plain ones win a tie. Greedy search has no mixed ones.
    options = mixed if mixed and plain.pins.mixed else [plain, *mixed] if solver == "greedy" else [*mixed, plain]
    best, bound = _Attempt(), math.inf
    failures: list[tuple[Parts, Error]] = []
    for parts in options:
        try:
            attempt = _checked(parts, _attempt(parts, solver, top, best.figure if best.bands else cutoff))
        except Error as error:
            failures.append((parts, error))
            continue
        bound = min(bound, attempt.lower_bound)
        best = attempt if attempt.bands and (parts is plain or solver != "greedy") else best
    if not best.bands and cutoff == math.inf:
        raise among_groupings(failures)
    return _Attempt(best.bands, bound, best.pins)


def _with_mixed_bands(plain: Parts, solver: Solver) -> list[Parts]:
    """Return the grouping with mixed bands, if the statements have one."""
    analysis, target, pins = plain.analysis, plain.target, plain.pins
    if pins.mixed and solver == "greedy":
        raise InputError("the greedy solver has no mixed bands")
    products = any(cube_product(analysis.statements[index], target) for index in plain.indices)
    if pins.mixed is not False and products and (len(plain.bands) > 1 or plain.fusion.unit.idles(plain.bands[0])):
        mixed = Parts(analysis, target, plain.space, plain.goal, mixes=True, indices=plain.indices)
        if any(band.mixed for band in mixed.bands):
            return [mixed]
    if pins.mixed:
        raise NothingToMix("no band can be mixed: that takes a product on the cube, and vector work on its tiles")
    return []


def _attempt(parts: Parts, solver: Solver, top: int, cutoff: float) -> _Attempt:
    planner = _Planner(parts, solver, top)
    try:
        attempt = planner.sequence(parts.bands, 0, cutoff)
        if attempt.bands and (unused := band_pins(parts.pins) - attempt.pins):
            planner.wanted = unused  # they may name bands that only a costlier cut has
            attempt = planner.sequence(parts.bands, 0, cutoff)
    except BadTiles as error:
        error.parts = parts
        raise
    return attempt


class _Planner:
    def __init__(self, parts: Parts, solver: Solver, top: int) -> None:
        self.parts, self.pins, self.barrier = parts, parts.pins, parts.barrier
        self.solver, self.top = solver, top
        self.joins = Joins(parts.analysis, parts.target, parts.goal, parts.pins.cores)
        self.wanted: set[Pin] = set()  # pins for whose sake a band is cut even at a cost

    def sequence(self, bands: Sequence[Band], index: int, cutoff: float, whole: Part | None = None) -> _Attempt:
        """Bands in a row from number `index` on, perhaps cut from `whole`. With no cutoff, a failure raises."""
        solved: list[Outcome] = []
        pins: set[Pin] = set()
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
            models = part.models(self.parts.space, index)
            met |= pins_met(self.pins, models[0].program, index)
            outcome = self.joins.search(models, self.solver, self.top, cutoff)
            best = _Attempt((outcome,) if outcome.solutions else (), outcome.lower_bound, met)
        except Error as error:
            if isinstance(error, InputError) and not any(map(names_band, self.pins.fix)):
                raise  # a pin with a band's number may suit the band that has it after a cut
            failure = error
        # A pinned loop must not become an outer one, nor a pinned buffer vanish.
        needed = {pin for pin in met if not names_band(pin) or part.band.recurrence}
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
                failure = after_cut(failure, error, cut.seam)
                continue
            if not attempt.bands or needed <= attempt.pins:
                attempts.append(attempt)
                found = (option for option in (best, attempt) if option.bands)
                best = min(found, key=partial(_rank, wanted=self.wanted | met), default=best)

        if best.bands:
            bounds = [a.lower_bound for a in attempts if not a.bands or a.figure >= best.figure]
            return _Attempt(best.bands, min(bounds), best.pins)
        if cutoff < math.inf:
            return _Attempt(lower_bound=min(attempt.lower_bound for attempt in attempts))
        several = len(part.band.members) < len(self.parts.analysis.statements)
        raise failure or NothingFits(models[0], index if several else None)
