"""Solves bands in a row, each fused or cut, and remembers what each kind of band costs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence, Set
from functools import partial

from msgspec import Struct, structs

from autotile.errors import Error, InputError
from autotile.ir.residence import Residence
from autotile.model.model import Model
from autotile.polyhedral.band import Band
from autotile.polyhedral.likeness import Likeness
from autotile.search.failures import NothingFits
from autotile.search.fences import Running
from autotile.search.joins import Joins
from autotile.search.matching import Pin, band_pins, names_band, pins_met
from autotile.search.parts import Part, Parts
from autotile.search.solvers import Outcome, Solver


class Start(Struct, frozen=True):
    """What a band finds when it begins."""

    index: int = 0  # its number
    running: Running = Running()

    def after(self, band: Band, waited: bool) -> Start:
        return Start(self.index + 1, (Running() if waited else self.running).with_band(band))


class Attempt(Struct, frozen=True):
    """One way to run some statements. It has no bands if it does not fit, or costs more than it was allowed."""

    bands: tuple[Outcome, ...] = ()
    lower_bound: float = math.inf
    pins: frozenset[Pin] = frozenset()

    @property
    def figure(self) -> int:
        return sum(band.solutions[0].figure for band in self.bands)

    def __add__(self, later: Attempt) -> Attempt:
        return Attempt(self.bands + later.bands, self.lower_bound + later.lower_bound, self.pins | later.pins)

    def end(self, start: Start) -> Start:
        for band in self.bands:
            start = start.after(band.model.program.band, not band.model.first)
        return start


def rank(attempt: Attempt, wanted: Set[Pin]) -> tuple[int, int]:
    return -len(attempt.pins & wanted), attempt.figure


class Experience:
    """What the forms of one kernel have shown of each kind of band, under one target, space and goal."""

    def __init__(self) -> None:
        self.forms: dict[Hashable, int] = {}
        self.winners: dict[Residence, dict[Hashable, int]] = defaultdict(dict)  # the best structure's place
        self.attempts: dict[Residence, dict[Hashable, Attempt | Error]] = defaultdict(dict)
        self._bounds: dict[Hashable, dict[Residence, float]] = defaultdict(dict)

    def bound(self, kind: Hashable, now: Residence) -> float:
        """A larger working set only makes a band slower."""
        known = self._bounds.get(kind, {}).items()
        return max((n for (size, cold), n in known if size <= now.working_set and cold == now.cold_inputs), default=0)

    def learn(self, kind: Hashable, now: Residence, bound: float) -> None:
        self._bounds[kind][now] = bound


Improver = Callable[["Attempts", Sequence[Band], int, Start, Attempt, float], Attempt]


class Attempts:
    """The attempts at one form of a kernel. `improved` looks for better cuts than those of some bands."""

    def __init__(
        self, plain: Parts, solver: Solver, top: int, improved: Improver | None, experience: Experience
    ) -> None:
        self.plain, self.pins, self.barrier = plain, plain.pins, plain.barrier
        self.solver, self.top, self.improved, self.experience = solver, top, improved, experience
        self.joins = Joins(plain.analysis, plain.target, plain.goal, plain.pins.cores)
        self.wanted: set[Pin] = set()  # pins for whose sake a band is cut even at a cost
        self.likeness = Likeness(plain.analysis, bool(plain.pins.names or plain.space.needs.queues), experience.forms)
        self.numbered = bool(band_pins(plain.pins))
        residence = plain.analysis.residence
        self._winners, self._known = experience.winners[residence], experience.attempts[residence]
        self._solved: dict[Hashable, Attempt] = {}  # by kind and statements

    def waits(self, start: Start, statements: Sequence[int], mixed: bool, depth: int) -> bool:
        """Whether a band of these statements needs a barrier before it."""
        members = [self.plain.analysis.statements[index] for index in statements]
        always = self.plain.space.rules.launches_bands or depth > 0
        return start.index > 0 and (always or start.running.clashes(members, mixed))

    def known(self, kind: Hashable, cutoff: float) -> Attempt | None:
        """Return what a band of this kind gives within the cutoff, if that is known. Its statements may be others."""
        found = self._known.get(kind)
        if isinstance(found, Error):
            return Attempt()
        if found and found.bands and found.figure > cutoff:
            return Attempt(lower_bound=found.lower_bound)
        return found if found and (found.bands or found.lower_bound > cutoff) else None

    def remember(self, kind: Hashable, found: Attempt | Error) -> None:
        self._known[kind] = found

    def fused(self, part: Part, start: Start, cutoff: float) -> Attempt:
        """Return the band as one. Raises if the pins allow it no structure."""
        if not self.waits(start, list(part.band.member), part.band.mixed, len(part.band.outer)):
            return self._at_once(part, start.index, cutoff)
        attempt = self._at_once(part, start.index, cutoff - self.barrier)
        bands = tuple(_after_barrier(band, self.barrier) for band in attempt.bands)
        return Attempt(bands, attempt.lower_bound + self.barrier, attempt.pins)

    def _at_once(self, part: Part, index: int, cutoff: float) -> Attempt:
        """Return the band as one, if it waits for no other."""
        band, statements = part.band, list(part.band.member)
        kind = self.likeness(statements), len(band.outer), band.way, band.order, index * self.numbered
        known = None if isinstance(self._known.get(kind), Error) else self.known(kind, cutoff)
        if known and known.bands and (solved := self._solved.get((kind, *statements))) and solved.bands:
            return solved
        if known and not known.bands and cutoff < math.inf:
            return known
        try:
            models = part.models(self.plain.space, index, first=True)
            met = pins_met(self.pins, part.program, index) | pins_met(self.pins, models[0].program, index)
            winner = self._winners.get(kind) if self.top == 1 else None
            tried = models if winner is None else [models[winner]]
            outcome = self._copied(known.bands[0], *tried) if known and known.bands and winner is not None else None
            outcome = outcome or self.joins.search(tried, self.solver, self.top, cutoff)
            if outcome.solutions and outcome.lower_bound == outcome.solutions[0].figure and self.solver != "greedy":
                self._winners[kind] = next(n for n, m in enumerate(models) if m.structure is outcome.model.structure)
        except Error as error:
            self.remember(kind, error)
            raise
        self.remember(kind, attempt := Attempt((outcome,) if outcome.solutions else (), outcome.lower_bound, met))
        self._solved[kind, *statements] = attempt
        return attempt

    def _copied(self, solved: Outcome, model: Model) -> Outcome | None:
        """Return the answer for a band of the same kind as this model's, if their buffers agree one by one."""
        (alone,) = (each for each, beside in solved.solutions[0].in_order() if not beside)
        if _outline(model) != _outline(solved.model):
            return None
        solution = self.joins.completed(alone._replace(model=model, beside=None))
        return Outcome([solution], solved.lower_bound) if solution.figure == solved.solutions[0].figure else None

    def sequence(self, parts: Parts, bands: Sequence[Band], start: Start, cutoff: float) -> Attempt:
        """Return bands in a row. With no cutoff, a failure raises."""
        floors = [self._floor(band) if cutoff < math.inf else 0 for band in bands]
        found, ahead = Attempt(lower_bound=0), sum(floors)
        if (least := ahead + self.barrier * self._barriers(bands, start)) > cutoff:
            return Attempt(lower_bound=least)
        spent = 0
        for band, floor in zip(bands, floors, strict=True):
            ahead -= floor
            attempt = self.best(parts[band], start, cutoff - spent - ahead)
            if not attempt.bands:
                return Attempt(lower_bound=found.lower_bound + attempt.lower_bound + ahead)
            found, start, spent = found + attempt, attempt.end(start), spent + attempt.figure
        return found

    def _floor(self, band: Band) -> int:
        runs = math.prod(loop.extent for loop in band.outer)
        return self.barrier * (runs - 1) + (0 if band.recurrence else self.plain.floors(band.member))

    def _barriers(self, bands: Sequence[Band], start: Start) -> int:
        count = 0
        for band in bands:
            waits = self.waits(start, list(band.member), band.mixed, len(band.outer))
            count, start = count + waits, start.after(band, waits)
        return count

    def best(self, part: Part, start: Start, cutoff: float) -> Attempt:
        """Return the band fused, or cut in its natural way, whichever costs less."""
        failure: Error | None = None
        best, met = Attempt(), pins_met(self.pins, part.program, start.index)
        try:
            best = self.fused(part, start, cutoff)
            met |= best.pins
        except Error as error:
            if isinstance(error, InputError) and not any(map(names_band, self.pins.fix)):
                raise  # a pin with a band's number may suit the band that has it after a cut
            failure = error
        # A pinned loop must not become an outer one, nor a pinned buffer vanish.
        needed = {pin for pin in met if not names_band(pin) or part.band.recurrence}
        attempts = [best]
        for bands in part.cuts(bool(best.bands), self.solver != "greedy"):
            limit = best.figure - 1 if best.bands and self.wanted | met <= best.pins else cutoff
            attempt = Attempt()
            try:
                attempt = self.sequence(part.parts, bands, start, limit)
            except Error as error:
                failure = failure if bands[0].stepwise else error
            if self.improved and len(bands[0].outer) > len(part.band.outer):
                attempt = self.improved(self, bands, len(bands[0].outer), start, attempt, limit)
            if not attempt.bands or needed <= attempt.pins:
                attempts.append(attempt)
                found = (option for option in (best, attempt) if option.bands)
                best = min(found, key=partial(rank, wanted=self.wanted | met), default=best)
        if best.bands:
            bounds = [a.lower_bound for a in attempts if not a.bands or a.figure >= best.figure]
            return Attempt(best.bands, min(bounds), best.pins)
        if cutoff < math.inf:
            return Attempt(lower_bound=min(attempt.lower_bound for attempt in attempts))
        several = len(part.band.members) < len(self.plain.analysis.statements)
        raise failure or NothingFits(part.models(self.plain.space, start.index)[0], start.index if several else None)


def _after_barrier(outcome: Outcome, added: int) -> Outcome:
    """Return the solutions of a first band for one that waits. That has `added` so much to the goal's figure."""
    solutions = []
    for solution in outcome.solutions:
        model = solution.model.after_barrier()
        cycles = solution.cycles + model.barrier - solution.model.barrier
        solutions.append(solution._replace(model=model, cycles=cycles, figure=solution.figure + added))
    return structs.replace(outcome, solutions=solutions, lower_bound=outcome.lower_bound + added)


def _outline(model: Model) -> object:
    program, variables = model.program, model.copies.variable
    buffers = [(structs.replace(b, name="", tensor=""), variables.get(b.name)) for b in program.buffers]
    return buffers, [(step.pipe, step.around) for step in program.steps], program.in_place, program.strip
