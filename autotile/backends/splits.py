"""The loops that a plan deals in parts, for a kernel's author to write out."""

from __future__ import annotations

import math
from typing import NamedTuple

from autotile.ir.expr import Const
from autotile.ir.kernel import Statement
from autotile.program.program import Program
from autotile.program.splitting import combined_loops, joining_of, split_reductions
from autotile.search.pool import Solution

_RESULTS = {"add": "sums", "mul": "products", "max": "maxima", "min": "minima"}


class Split(NamedTuple):
    loop: int
    name: str
    parts: int
    tiles: int  # in the longest part. They are consecutive
    length: int  # of that part, in iterations
    joins: bool  # the loop is a reduction


def splits(solution: Solution) -> list[Split]:
    program, point, found = solution.model.program, solution.point, []
    combined = combined_loops(program)
    for k, level in program.jobs():
        loop, parts = program.band.loops[k], int(program.trips((k, level)).value(point))
        if k in program.shared or (k in combined and parts > 1):
            tiles = int(program.trips((k, 0)).value(point)) if k in program.shared else 1
            found.append(Split(k, loop.name, parts, tiles, min(tiles * point[k][0], loop.extent), k in combined))
    return found


def job_grid(solution: Solution) -> int:
    """The programs, if each job has one. A grid is set before the data is read, so a ragged loop counts in full."""
    program = solution.model.program
    return math.prod(program.counts(program.jobs(), solution.point).values())


def how_parts_join(program: Program) -> str:
    """A sentence, for a band that splits a reduction."""
    results = {name: member.statement.reduction or "" for name, member in split_reductions(program).items()}
    listed = " and ".join(f"{_RESULTS[reduction]} of {tensor}" for tensor, reduction in results.items())
    if joining_of(program) == "join":
        rescaled = ", each sum rescaled to the greatest maximum" if program.band.online else ""
        return f"The partial {listed} go to a workspace, a slice for each part. A second kernel joins them{rescaled}."
    if program.cleared and not program.fills:
        return f"The partial {listed} join by atomic stores onto what the output holds."
    fills = (member.statement for member in program.band.members if not member.statement.reduction)
    starts = " and ".join(_start(fill) for fill in fills if fill.write.tensor in results)
    return f"The partial {listed} join by atomic stores, so first fill {starts}."


def _start(fill: Statement) -> str:
    assert isinstance(fill.value, Const)  # or the reduction could not be split
    return f"{fill.write.tensor} with {fill.value.value:g}"
