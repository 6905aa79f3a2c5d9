"""The loops that a plan deals in parts, for a kernel's author to write out."""

from __future__ import annotations

import math
from typing import NamedTuple

from autotile.memory.program import Move, Program
from autotile.memory.splitting import combined_loops
from autotile.solve.pool import Solution
from autotile.targets.schema import Target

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


def how_parts_join(program: Program, target: Target) -> str:
    """A sentence, for a band that splits a reduction."""
    stores = (step for step in program.steps if isinstance(step, Move))
    results = {store.region.tensor.name: store.combines for store in stores if store.region and store.combines}
    listed = " and ".join(f"{_RESULTS[reduction]} of {tensor}" for tensor, reduction in results.items())
    return f"The partial {listed} join by atomic stores into a cleared output."
