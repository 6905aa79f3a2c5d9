"""What a plan does to each linalg operation: its tile loops, and the operands that are loaded in them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autotile.errors import InputError
from autotile.frontends.mlir.linalg import Structured
from autotile.ir.plan import Band, Plan
from autotile.polyhedral.band import Member
from autotile.program.cube_match import cube_product
from autotile.program.hoisting import loads
from autotile.program.program import Program, TileLoop
from autotile.search.planner import Planning

_OUTER, _JOB = -2, -1  # the levels of the loops around a band, and of the runs of tiles that go to one core


class Step(NamedTuple):
    """A tile loop. Operations that have it in common may share it."""

    band: int
    loop: TileLoop
    name: str
    size: int


class Tiling(NamedTuple):
    loaded: list[tuple[Step, int]]  # the loops around its loads, outermost first, each with the dimension that it tiles
    inner: list[tuple[Step, int]]
    hoists: dict[str, int]  # by tensor that comes from DDR: how many of `loaded` its load leaves


def tilings(operations: Sequence[Structured], planning: Planning, plan: Plan) -> list[Tiling]:
    """Return one for each operation."""
    found = [Tiling([], [], {}) for _ in operations]
    for number, ((program, _), band) in enumerate(zip(planning.programs, plan.bands_as_run, strict=True)):
        members = {member.statement.name: member for member in program.band.members}
        for k, op in enumerate(operations):
            if op.statements and (member := members.get(op.statements[-1])):
                found[k] = _tiling(op, member, number, program, band, planning)
    return found


def _tiling(op: Structured, member: Member, number: int, program: Program, band: Band, planning: Planning) -> Tiling:
    dimensions = {index.plain: k for k, index in enumerate(member.iterators) if index.terms}
    if None in dimensions or len(member.iterators) != len(op.extents):
        raise InputError("its plan changes the loops of this operation, which a script cannot", op.operation.place)
    if not set(op.statements) <= set(band.statements):  # this band does not tell in which order the rest may reduce
        dimensions = {loop: k for loop, k in dimensions.items() if k not in op.reduced}
    levels = loaded = range(len(band.levels))
    if (cube := planning.target.cube) and band.levels[0] == cube.staging:
        product = cube_product(member.statement, planning.target)
        levels, loaded = range(2) if product else levels[::2], levels[: 1 if product else None]
    steps, sizes = [], [math.inf if k in op.dynamic else extent for k, extent in enumerate(op.extents)]
    for step in _steps(number, program, band, levels):
        if (k := dimensions.get(step.loop[0])) is not None and step.size < sizes[k] and k not in op.whole:
            steps.append((step, k))
            sizes[k] = step.size
    around = [pair for pair in steps if pair[0].loop[1] <= loaded[-1]]
    hoists: dict[str, int] = {}
    for move in loads(program).values():
        assert move.region
        crossed, name = sum(step.loop in move.hoisted for step, _ in around), move.region.tensor.name
        hoists[name] = min(crossed, hoists.get(name, crossed))
    return Tiling(around, steps[len(around) :], hoists)


def _steps(number: int, program: Program, band: Band, levels: Sequence[int]) -> Iterator[Step]:
    names = program.band.names
    for k, loop in enumerate(program.band.outer, len(names)):
        yield Step(number, (k, _OUTER), loop.name, 1)
    # A core packs only its own tiles, so a load stops at the loop over the cores' runs.
    crossed = {k for move in loads(program).values() for k, level in move.hoisted if not level}
    for k in program.band.order:
        if k in crossed and (parts := band.split.get(name := names[k])):
            tile = band.tiles[name][0]
            yield Step(number, (k, _JOB), f"{name}_run", math.ceil(math.ceil(band.extents[name] / tile) / parts) * tile)
    for k, level in program.nested((k, level) for k in program.band.order for level in levels):
        yield Step(number, (k, level), f"{names[k]}_{band.levels[level]}", band.tiles[names[k]][level])
