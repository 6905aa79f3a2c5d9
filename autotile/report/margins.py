"""What one step up in each tile of a plan would overflow, or else what it would cost."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction

from msgspec import Struct, structs

from autotile.ir.formula import ceil_div
from autotile.ir.plan import Band
from autotile.model.limits import Limit
from autotile.model.model import Model, Structure
from autotile.program.program import InPlace, Point, Program
from autotile.search.pool import Solution


class StepUp(Struct, frozen=True):
    loop: int
    tiles: tuple[int, ...]  # by level
    broken: tuple[tuple[Limit, Fraction], ...]  # each with the value that it would have
    cycles: int | None = None  # none if it does not fit
    ddr_bytes: int | None = None


def done_in_place(program: Program, band: Band) -> tuple[InPlace, ...]:
    return tuple(reuse for reuse in program.in_place if band.on_chip[reuse.operand].erase == reuse.step)


def free_model(solution: Solution, band: Band) -> Model:
    """Return the band's model with every tile free.

    The solver's model holds pinned tiles as constants, and has limits that only tell its structures apart.
    """
    model = solution.model
    program = structs.replace(model.program, in_place=done_in_place(model.program, band))
    free = Structure(program, [(None,) * len(program.levels)] * len(model.loops))
    return Model(free, model.target, model.cores, model.first)


def steps_up(solution: Solution, band: Band) -> Iterator[StepUp]:
    """Yield what the next larger tile of each loop and level would do, with every other decision kept."""
    model = free_model(solution, band)
    program = model.program
    for k in program.band.order:
        points = (_raised(model, solution.point, k, level, len(band.levels)) for level in range(len(band.levels)))
        for point in dict.fromkeys(filter(None, points)):
            worst = sorted(model.broken(point), key=lambda pair: pair[1])
            broken = tuple({limit.name: (limit, value) for limit, value in worst}.values())
            fits = model.place(point) is not None
            figures = (model.cycles(point), model.ddr_bytes(point)) if fits else (None, None)
            yield StepUp(k, point[k][: len(band.levels)], broken, *figures)


def _raised(model: Model, point: Point, k: int, level: int, levels: int) -> Point | None:
    """Return the point with one more granule in a tile and the levels tied to it, or None if it cannot grow."""
    program, old = model.program, point[k]
    tile = min((old[level] // program.granules[k] + 1) * program.granules[k], program.whole_tile(k))
    pieces = {j for stage in program.stages if not stage.matrix for j in stage.loops}
    # Such a loop has no level on the vector unit.
    reduced = k not in pieces if program.stages else model.loops[k].kind == "reduced"
    if k in program.band.groups | program.band.stepwise | program.single or (level == 1 and k in program.equal):
        return None
    if k in program.equal and k not in program.multiplied:  # one product covers one value of it
        return None
    if tile <= old[level] or (program.matrix and level and (k not in program.multiplied or (level > 1 and reduced))):
        return None

    def following(last: int) -> Point:
        """Inner levels down to `last` follow if they were equal. So does any that the plan does not list."""
        tiles = [max(t, tile) if n <= level or (n <= last and t == old[level]) else t for n, t in enumerate(old)]
        if k in program.equal:
            tiles[1] = tiles[0]
        tiles[levels:] = [tiles[levels - 1]] * (len(old) - levels)
        if program.matrix and reduced:
            tiles[2:] = [tiles[1]] * (len(old) - 2)
        changed = [*point[:k], tuple(tiles), *point[k + 1 :]]
        place = len(model.loops) + k
        changed[place] = (min(point[place][0], ceil_div(model.loops[k].extent, tiles[0])),)
        return tuple(changed)

    alone = following(level)
    return following(1) if any(limit.kind == "partial sums" for limit, _ in model.broken(alone)) else alone
