"""From a kernel to solved bands: fuse, lower, search, and cut where that fits or costs less."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from msgspec import Struct, structs

from autotile.errors import Error, Infeasible, InputError
from autotile.ir.kernel import Kernel, Promises
from autotile.ir.plan import Addresses
from autotile.ir.space import Space
from autotile.model.model import Goal
from autotile.model.roofline import roofline
from autotile.polyhedral.band import Band
from autotile.program.cube_match import cube_product
from autotile.program.program import Operation, Program
from autotile.program.respelling import RESPELLINGS
from autotile.program.rewriting import Rewritten
from autotile.rewrite.vector_types import check_types
from autotile.search.attempts import Attempt, Attempts, Experience, Start
from autotile.search.cuts import with_best_cuts
from autotile.search.failures import BadTiles, NothingToMix, among_groupings, among_stagings
from autotile.search.matching import band_pins, check_all_met, check_cuts
from autotile.search.parts import Parts
from autotile.search.pool import Solution
from autotile.search.solvers import Outcome, Solver
from autotile.search.stagings import forms_to_plan
from autotile.targets.schema import Target

_NOTHING_TO_MIX = "no band can be mixed: that takes a product on the cube, and vector work on its tiles"
_WORTH_NEW_NAMES = 0.95  # the share of the cost below which a plan may have other loops than the source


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


def plan_kernel(
    kernel: Kernel,
    target: Target,
    space: Space,
    solver: Solver,
    top: int = 1,
    goal: Goal = "cycles",
    analysis: Rewritten | None = None,
    bands: list[Band] | None = None,
    experience: Experience | None = None,
    most: float = math.inf,
) -> Planning:
    """Return the `top` best mappings of each band, for the kernel's best staging and grouping.

    If an `analysis` is given, it is the only staging to try, and its `bands` take the place of fusion's.
    Searches that differ only in the kernel's promises may share an `experience`. A plan must cost at `most` so much.
    """
    space = space.with_defaults()
    if space.rules.scatters_in_order:
        kernel = structs.replace(kernel, promises=Promises(finite=kernel.promises.finite))
    every = [analysis] if analysis else forms_to_plan(kernel, target, space)
    best, chosen, bound = Attempt(), None, math.inf
    failures, experience = list[Error](), experience or Experience()
    for staging in islice(every, 1 if solver == "greedy" else None):
        try:
            check_cuts(space.pins, staging.kernel)
            for statement in staging.statements if target.vector.types is not None and not bands else ():
                if not cube_product(statement, target):
                    check_types(statement, target)
            new_names = renames(staging) and chosen is not None and not renames(chosen)
            cutoff = cutoff_to_beat(best.figure, new_names) if best.bands else most
            attempt = _best_bands(Parts(staging, target, space, goal), bands, solver, top, cutoff, experience)
        except Error as error:
            failures.append(error)
            continue
        bound = min(bound, attempt.lower_bound) if attempt.bands or not new_names else bound
        if attempt.bands:
            best, chosen = attempt, staging
    if not chosen:
        raise among_stagings(failures) if most == math.inf else Infeasible(f"no plan costs at most {most:,}")
    if solver == "greedy":  # it tries one form and no cuts, so its bound says nothing of the others
        roof = roofline(chosen.source, target)
        bound = min(bound, roof.floor if goal == "cycles" else math.floor(roof.read_bytes + roof.written_bytes))
    return Planning(chosen.source, chosen, target, goal, best.bands, int(bound))


def cutoff_to_beat(figure: float, new_names: bool) -> float:
    """Return the most that another spelling may cost, to take the place of a plan with this figure."""
    return figure if figure == math.inf else math.floor(figure * (_WORTH_NEW_NAMES if new_names else 1)) - 1


def renames(form: Rewritten) -> bool:
    """Whether it lacks some of the source's loops."""
    return any(RESPELLINGS[name].renames for name in form.rewrites if name in RESPELLINGS)


def _best_bands(
    plain: Parts, bands: list[Band] | None, solver: Solver, top: int, cutoff: float, experience: Experience
) -> Attempt:
    """Return the best bands for all the statements. Raise if none fit and there is no cutoff."""
    plain.bands = bands or plain.bands
    mixed = [] if bands else _with_mixed_bands(plain, solver)
    searched = not bands and solver != "greedy" and plain.pins.cut != ()
    attempts = Attempts(plain, solver, top, with_best_cuts if searched else None, experience)
    fused = (*mixed, plain)[0]
    with suppress(Error):
        for part in (fused[band] for band in fused.bands):
            plain.floors.learn(part.program, part.builder.strip)
    seed, failure = Attempt(), None
    try:  # fusion's bands give the path a cutoff, and show which pins can be met
        if not searched or cutoff == math.inf or plain.pins.fix or plain.pins.names or plain.pins.mixed:
            seed = _best_grouping(attempts, mixed, cutoff)
    except Error as error:
        failure = error
    if searched and not (isinstance(failure, InputError) and not band_pins(plain.pins)):
        with suppress(Error):
            proposed = [band for parts in (*mixed, plain) for band in parts.bands]
            if (path := _checked(plain, with_best_cuts(attempts, proposed, 0, Start(), seed, cutoff))).bands:
                return path
    if failure:
        raise failure
    return seed


def _checked(parts: Parts, attempt: Attempt) -> Attempt:
    if attempt.bands:
        check_all_met(parts.space, [band.model.program for band in attempt.bands], parts.analysis.kernel, parts.target)
        if parts.pins.mixed and not any(band.model.program.stages for band in attempt.bands):
            raise NothingToMix(_NOTHING_TO_MIX)
    return attempt


def _best_grouping(attempts: Attempts, mixed: list[Parts], cutoff: float) -> Attempt:
    """Return the cheaper of the plain and the mixed grouping. Raise if neither fits and there is no cutoff."""
    plain, solver = attempts.plain, attempts.solver
    # Mixed bands come first, since they bound the rest, and plain ones win a tie. Greedy search has no mixed ones.
    options = mixed if mixed and plain.pins.mixed else [plain, *mixed] if solver == "greedy" else [*mixed, plain]
    best, bound = Attempt(), math.inf
    failures: list[tuple[Parts, Error]] = []
    for parts in options:
        try:
            attempt = _checked(parts, _attempt(attempts, parts, best.figure if best.bands else cutoff))
        except Error as error:
            failures.append((parts, error))
            continue
        bound = min(bound, attempt.lower_bound)
        best = attempt if attempt.bands and (parts is plain or solver != "greedy") else best
        if best.bands and attempts.improved:  # the plain bands are then steps of a path
            break
    if not best.bands and cutoff == math.inf:
        raise among_groupings(failures)
    return Attempt(best.bands, bound, best.pins)


def _with_mixed_bands(plain: Parts, solver: Solver) -> list[Parts]:
    """Return the grouping with mixed bands, if the statements have one."""
    analysis, target, pins = plain.analysis, plain.target, plain.pins
    if pins.mixed and solver == "greedy":
        raise InputError("the greedy solver has no mixed bands")
    products = any(cube_product(statement, target) for statement in analysis.statements)
    if pins.mixed is not False and products and (len(plain.bands) > 1 or plain.fusion.unit.idles(plain.bands[0])):
        mixed = plain.mixing()
        if any(band.mixed for band in mixed.bands):
            return [mixed]
    if pins.mixed and not any(band.recurrence for band in plain.bands):  # which is mixed only once it is cut
        raise NothingToMix(_NOTHING_TO_MIX)
    return []


def _attempt(attempts: Attempts, parts: Parts, cutoff: float) -> Attempt:
    try:
        attempt = attempts.sequence(parts, parts.bands, Start(), cutoff)
        if attempt.bands and (unused := band_pins(parts.pins) - attempt.pins):
            attempts.wanted = unused  # they may name bands that only a costlier cut has
            attempt = attempts.sequence(parts, parts.bands, Start(), cutoff)
    except BadTiles as error:
        error.parts = parts
        raise
    finally:
        attempts.wanted = set()
    return attempt
