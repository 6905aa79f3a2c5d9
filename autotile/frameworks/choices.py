"""Runs the planner under a framework's rules, and reads constants from its plans."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction

from msgspec import structs

from autotile.errors import Error, Infeasible, InputError
from autotile.frameworks.framework import Answer, Choice, Framework
from autotile.ir.kernel import Kernel
from autotile.ir.pins import Allowed, Pins
from autotile.memory.program import Point
from autotile.solve.common_tiles import Common, common_tiles, plan_like
from autotile.solve.model import Goal
from autotile.solve.pinning import given_tiles
from autotile.solve.planner import Planning, plan_kernel
from autotile.solve.pool import Solution
from autotile.solve.search import Solver
from autotile.solve.written import overflow
from autotile.targets.schema import Target

_MOST_BITS = 42


def best_constants(
    framework: Framework,
    kernels: Sequence[Kernel],
    target: Target,
    pins: Pins,
    solver: Solver,
    goal: Goal,
    top: int,
    powers: bool,
) -> Answer:
    """`kernels` is one kernel at each size. With `powers`, constants are powers of two."""
    variants = framework.variants(pins, target)
    # The rules depend on each band's unit and types, so the bands are settled first.
    largest = max(kernels, key=lambda kernel: sum(kernel.sizes.values()))
    like = _bands(largest, target, variants, solver, goal)
    try:
        framework.check([band.model.program for band in like.bands], target, pins)
    except InputError:
        if pins.mixed is not None or not any(band.model.program.stages for band in like.bands):
            raise
        return best_constants(framework, kernels, target, structs.replace(pins, mixed=False), solver, goal, top, powers)
    allowed = tuple(_allowed(framework, like, pins, powers))
    ranked: list[list[tuple[Solution, Choice]]] = [[] for _ in like.bands]
    commons: list[tuple[Common, list[list[Choice]]]] = []
    failure = None
    for own in (structs.replace(variant, allowed=allowed) for variant in variants):
        try:
            if len(kernels) > 1:
                common = common_tiles(kernels, target, own, solver, goal, like)
                commons.append((common, [[choice] for choice in _common_choices(common, own)]))
            else:
                for choices, more in zip(ranked, _distinct(framework, like, own, solver, top), strict=True):
                    choices += more
        except Infeasible as error:
            failure = error
    if failure and not commons and not any(ranked):
        raise Infeasible(f"with the constants that {framework.name} takes, {failure}")
    if commons:
        optima = [
            min(planning.figure for planning in own) or 1
            for own in zip(*(common.optima for common, _ in commons), strict=True)
        ]
        return Answer(kernels, target, min(commons, key=lambda own: _relative(own[0], optima))[1])
    best = (sorted(own, key=lambda pair: (pair[0].figure, pair[0].cycles))[:top] for own in ranked)
    return Answer(kernels, target, [[choice for _, choice in own] for own in best])


def _relative(common: Common, optima: Sequence[int]) -> Fraction:
    return sum(map(Fraction, (planning.figure for planning in common.plans), optima), Fraction())


def _bands(kernel: Kernel, target: Target, variants: Sequence[Pins], solver: Solver, goal: Goal) -> Planning:
    """A cut would mean rewriting the user's kernel, so there is none unless it is pinned or nothing else fits."""
    *attempts, last = [*(structs.replace(pins, cut=()) for pins in variants if pins.cut is None), *variants]
    for pins in (pins for pins in attempts if pins.mixed is None):
        with suppress(Error):  # the user's pins may name separate bands
            return plan_kernel(kernel, target, structs.replace(pins, mixed=True), solver, 1, goal)
    for pins in attempts:
        try:
            return plan_kernel(kernel, target, pins, solver, 1, goal)
        except Infeasible:
            continue
    return plan_kernel(kernel, target, last, solver, 1, goal)


def _allowed(framework: Framework, like: Planning, pins: Pins, powers: bool) -> Iterator[Allowed]:
    """Refuses a pin that is not among them."""
    for index, band in enumerate(like.bands):
        program = band.model.program
        multiples, given = framework.multiples(program, like.target), given_tiles(program, index, pins)
        for k, loop in enumerate(program.band.loops):
            step = multiples.get(k, 1)
            values: Sequence[int] = range(step, 1 << _MOST_BITS, step)
            rule = f"a multiple of {step}"
            if program.matrix and k not in (program.multiplied if program.stages else program.matrix):
                values, rule = (1,), "1, as it is not a side of the product"
            elif powers:
                values = [1 << bits for bits in range(_MOST_BITS) if (1 << bits) % step == 0]
                values, rule = tuple(values), "a power of two" + f" and {rule}" * (step > 1)
            elif step == 1:
                continue
            if not values:
                raise InputError(f"no tile of {loop.name} is {rule}")
            for level in range(len(program.levels)):
                if (k, level) in given and (size := given[k, level][1]) not in values:
                    raise InputError(f"{framework.name} cannot take the tile {size} of {loop.name}: it must be {rule}")
            yield Allowed(index, loop.name, None, values)


def _distinct(
    framework: Framework, like: Planning, pins: Pins, solver: Solver, top: int
) -> list[list[tuple[Solution, Choice]]]:
    """Each band's best. Plans may differ only in a level that is not written, so more may have to be asked for."""
    count = top
    while True:
        planning, found = plan_like(like, like.source, pins, solver, count), []
        for band in planning.bands:
            distinct: dict[object, tuple[Solution, Choice]] = {}
            for own in band.solutions:
                constants = _constants(own, own.point[: len(own.model.loops)])
                choice = Choice(own.model.program, constants, pins, (own.cycles,))
                distinct.setdefault(framework.shown(choice), (own, choice))
            found.append(list(distinct.values()))
        if all(len(own) >= top or len(b.solutions) < count for own, b in zip(found, planning.bands, strict=True)):
            return found
        count *= 4


def _constants(solution: Solution, tiles: Point) -> Point:
    assert solution.model.structure.written
    return solution.model.structure.written.constants(tiles)


def _common_choices(common: Common, pins: Pins) -> Iterator[Choice]:
    for index in range(len(common.plans[0].bands)):
        solutions = [planning.bands[index].solutions[0] for planning in common.plans]
        best = max(solutions, key=lambda own: (len(own.model.loops), own.cycles))
        if len({(own.model.program.levels, tuple(loop.name for loop in own.model.loops)) for own in solutions}) > 1:
            raise InputError("a band has other loops or another unit at some of these sizes; tile those apart")
        each = [_constants(own, own.point[: len(own.model.loops)]) for own in solutions]
        widest = tuple(tuple(map(max, zip(*levels, strict=True))) for levels in zip(*each, strict=True))
        constants = _constants(best, widest)
        for model, point in ((own.model, own.point) for own in solutions):
            copies = [1 if buffer.flexible else buffer.copies for buffer in model.program.buffers]
            if cause := overflow(model.program, point, constants, copies, model.target):
                raise Infeasible(f"the best tiles for all these sizes do not fit: {cause}; pin a smaller one")
        yield Choice(best.model.program, constants, pins, tuple(own.cycles for own in solutions))
