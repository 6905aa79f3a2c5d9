"""Runs the planner under a framework's rules, and reads constants from its plans."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from autotile.backends.framework import Answer, Choice, Framework, splits, statements
from autotile.backends.rules import FrameworkRules
from autotile.dynamic.common_tiles import common_tiles, plan_like
from autotile.errors import Error, Infeasible, InputError
from autotile.ir.kernel import Kernel
from autotile.ir.pins import Pins
from autotile.ir.space import Space
from autotile.model.model import Goal
from autotile.program.program import Point
from autotile.report.diagnosis import explained
from autotile.search.planner import Planning, plan_kernel
from autotile.search.pool import Solution
from autotile.search.solvers import Solver
from autotile.targets.schema import Target

_WORTH_A_CUT = Fraction(9, 10)  # a cut for the sake of a split must bring the figure below this share

_Choices = list[list[Choice]]  # by band. One that the framework cannot express has none


def best_constants(
    framework: Framework,
    kernels: Sequence[Kernel],
    target: Target,
    space: Space,
    solver: Solver,
    goal: Goal,
    top: int,
    powers: bool,
) -> Answer:
    """`kernels` is one kernel at each size. With `powers`, constants are powers of two."""
    target = framework.within_reach(target)
    rules = FrameworkRules(framework, target, powers)
    variants = rules.spaces(space)
    largest = max(kernels, key=lambda kernel: sum(kernel.sizes.values()))
    try:
        # Every setting and size must share the bands, so those are settled first.
        like = _bands(largest, rules, variants, solver, goal)
        search = _Search(like, rules.framework, _printed(like, rules, space.pins), solver)
        choices = search.for_all_sizes(kernels, variants) if len(kernels) > 1 else search.for_one_size(variants, top)
    except Infeasible as error:
        raise Infeasible(f"with the constants that {framework.name} takes, {explained(error)}") from None
    return Answer(kernels, target, like.analysis.kernel, [band.model.program for band in like.bands], choices)


def _bands(kernel: Kernel, rules: FrameworkRules, variants: Sequence[Space], solver: Solver, goal: Goal) -> Planning:
    """Return the plan whose bands all settings take. It is cut only if that is pinned, needed, or frees a split."""

    def plan(space: Space) -> Planning:
        planning = plan_kernel(kernel, rules.target, space, solver, 1, goal)
        if variants[0].pins.mixed is None and not _mixed_are_expressed(planning, rules):
            return plan_kernel(kernel, rules.target, space.pinning(mixed=False), solver, 1, goal)
        return planning

    uncut = [space.pinning(cut=()) for space in variants if space.pins.cut is None]
    fused = _first_plan([*uncut, *variants], plan)
    idles = any(band.model.jobs(band.solutions[0].point) < band.model.cores for band in fused.bands)
    cheaper = []
    if idles and uncut and variants[0].with_defaults().pins.split_reductions:
        for space in variants:
            with suppress(Error):
                cut = plan(space)
                _printed(cut, rules, space.pins)  # the user's options may suit only the fused bands
                joins = any(split.joins for band in cut.bands for split in splits(band.solutions[0]))
                if joins and cut.figure < fused.figure * _WORTH_A_CUT:
                    cheaper.append(cut)
    return min(cheaper, key=attrgetter("figure"), default=fused)


def _first_plan(settings: Sequence[Space], plan: Callable[[Space], Planning]) -> Planning:
    """Return the plan under the first setting that fits, trying mixed bands before plain ones."""
    *attempts, last = settings
    for space in (space for space in attempts if space.pins.mixed is None):
        with suppress(Error):  # the user's pins may name separate bands
            return plan(space.pinning(mixed=True))
    for space in attempts:
        with suppress(Infeasible):
            return plan(space)
    return plan(last)


def _mixed_are_expressed(planning: Planning, rules: FrameworkRules) -> bool:
    return all(rules.expresses(band.model.program) for band in planning.bands if band.model.program.stages)


def _printed(like: Planning, rules: FrameworkRules, pins: Pins) -> list[int]:
    """The bands that can be expressed. Refuses a kernel with none worth printing, and pins that break a rule."""
    framework, programs = rules.framework, [band.model.program for band in like.bands]
    printed = {index: program for index, program in enumerate(programs) if rules.expresses(program)}
    left = [program for program in programs if not rules.expresses(program)]
    source = {statement.name for statement in like.source.statements}
    # The others may only stage an operand for the band that is left.
    useful = (p for p in printed.values() if any(member.statement.name in source for member in p.band.members))
    if left and not any(map(framework.has_constants, useful)):
        cause = framework.why_not(left[0], like.target)
        raise InputError(f"{framework.name} cannot express the band of {statements(left[0])}: {cause}")
    framework.check(printed, pins)
    for index, program in printed.items():
        rules.check_pins(program, index, pins)
    return list(printed)


class _Search(NamedTuple):
    """Finds constants for the bands of one plan, under each of a framework's settings."""

    like: Planning
    framework: Framework
    printed: Collection[int]  # the bands that the framework can express
    solver: Solver

    def for_one_size(self, variants: Sequence[Space], top: int) -> _Choices:
        if top > 1 and variants[0].with_defaults().pins.split_reductions:
            # A band's choices are constants of one kernel, so they all split as its best does.
            parts = {
                f"{index}.{split.name}": split.parts
                for index, band in enumerate(self._ranked(variants, 1))
                for choice in band
                for split in splits(choice.solutions[0])
                if choice.program.band.loops[split.loop].kind == "reduced"
            }
            variants = [space.pinning(split=space.pins.split | parts, split_reductions=False) for space in variants]
        return self._ranked(variants, top)

    def _ranked(self, settings: Sequence[Space], count: int) -> _Choices:
        found = self._each_setting(partial(self._distinct, count), settings)
        merged = [[choice for choices in band for choice in choices] for band in zip(*found, strict=True)]
        within = [[choice for choice in band if not self.framework.loops_over_jobs(choice)] or band for band in merged]
        return [sorted(band, key=lambda c: (c.solutions[0].figure, c.solutions[0].cycles))[:count] for band in within]

    def for_all_sizes(self, kernels: Sequence[Kernel], variants: Sequence[Space]) -> _Choices:
        optima: list[list[int]] = []  # of each search, at each size

        def search(space: Space) -> _Choices:
            common = common_tiles(kernels, self.like.target, space, self.solver, self.like.goal, self.like)
            optima.append([planning.figure for planning in common.optima])
            bands = zip(*([band.solutions[0] for band in planning.bands] for planning in common.plans), strict=True)
            pins = space.with_defaults().pins
            return [[_common_choice(each, pins)] if index in self.printed else [] for index, each in enumerate(bands)]

        def rank(bands: _Choices) -> tuple[int, Fraction]:
            choices = [choice for band in bands for choice in band]
            figures = (sum(choice.solutions[size].figure for choice in choices) for size in range(len(kernels)))
            least = (min(each) or 1 for each in zip(*optima, strict=True))
            return sum(map(self.framework.loops_over_jobs, choices)), sum(map(Fraction, figures, least), Fraction())

        return min(self._each_setting(search, variants), key=rank)

    def _each_setting(self, search: Callable[[Space], _Choices], settings: Sequence[Space]) -> list[_Choices]:
        """Return what the search finds under each setting that fits. Raise if none does."""
        found, unlimited, failures = [], [], []
        for space in settings:
            try:
                unlimited.append(search(space))
            except Infeasible as error:
                failures.append(error)
                continue
            found.append(self._within_grid(unlimited[-1], search, space))
        if not found:
            raise failures[-1]
        over = self.framework.loops_over_jobs
        least = [
            min((choice.figure for choices in band for choice in choices if over(choice)), default=0)
            for band in zip(*unlimited, strict=True)
        ]
        return [[[c._replace(unlimited=least[n]) for c in band] for n, band in enumerate(bands)] for bands in found]

    def _within_grid(self, found: _Choices, search: Callable[[Space], _Choices], space: Space) -> _Choices:
        """Search again for each band with more jobs than a grid has programs. If nothing fits, it keeps its jobs."""
        limited: dict[int, int | None] = {}
        for index in range(len(found)):
            if any(map(self.framework.loops_over_jobs, found[index])):
                stricter = limited | {index: self.framework.most_programs}
                with suppress(Infeasible):
                    found, limited = search(space.ruling(most_jobs=stricter)), stricter
        return found

    def _distinct(self, top: int, space: Space) -> _Choices:
        """Return each band's best choices. Plans that differ only in a level that is not written count once."""
        count, pins = top, space.with_defaults().pins
        while True:
            planning = plan_like(self.like, self.like.source, space, self.solver, count)
            found: _Choices = [[] for _ in planning.bands]
            for index in self.printed:
                distinct: dict[object, Choice] = {}
                for solution in planning.bands[index].solutions:
                    choice = Choice(solution.model.program, _constants(solution, solution.point), pins, (solution,))
                    distinct.setdefault(self.framework.shown(choice), choice)
                found[index] = list(distinct.values())
            if all(len(found[index]) >= top or len(planning.bands[index].solutions) < count for index in self.printed):
                return found
            count *= 4


def _constants(solution: Solution, point: Point) -> Point:
    assert solution.model.structure.written
    return solution.model.structure.written.constants(point[: len(solution.model.loops)])


def _common_choice(solutions: Sequence[Solution], pins: Pins) -> Choice:
    """Return the constants that serve one band's solutions at all the sizes."""
    best = max(solutions, key=lambda solution: (len(solution.model.loops), solution.cycles))
    if len({(s.model.program.levels, tuple(loop.name for loop in s.model.loops)) for s in solutions}) > 1:
        raise InputError("a band has other loops or another unit at some of these sizes; tile those apart")
    each = [_constants(solution, solution.point) for solution in solutions]
    widest = tuple(tuple(map(max, zip(*levels, strict=True))) for levels in zip(*each, strict=True))
    constants = _constants(best, widest)
    for model, point in ((solution.model, solution.point) for solution in solutions):
        assert model.structure.written
        copies = [1 if buffer.flexible else buffer.copies for buffer in model.program.buffers]
        if cause := model.structure.written.overflow(model.program, point, constants, copies, model.target):
            raise Infeasible(f"the best tiles for all these sizes do not fit: {cause}; pin a smaller one")
    return Choice(best.model.program, constants, pins, tuple(solutions))
