"""Gives the programs of a mapping their addresses and their modelled cycles, as the search does for its own."""

from __future__ import annotations

from autotile.ir.plan import Addresses
from autotile.model.model import Goal, Model, Structure
from autotile.program.addresses import place_regardless
from autotile.program.build import Built, BuiltBand, check_same, naming_band
from autotile.program.splitting import joining_of
from autotile.search.joins import Joins
from autotile.search.planner import Planning
from autotile.search.pool import Beside, Solution
from autotile.search.solvers import Outcome
from autotile.targets.schema import Target


def place(built: Built, goal: Goal = "cycles", addresses: Addresses | None = None) -> Planning:
    """Return the bands as solved. Given addresses stand, right or wrong. Nothing is claimed of optimality."""
    target, given, solved = built.target, addresses or {}, []
    for index, band in enumerate(built.bands):
        with naming_band("bands", index):
            solution = solution_of(band, target, goal, index == 0 or band.program.mapping.independent, given)
            if band.small and (role := joining_of(band.program)):
                small = (solution_of(other, target, goal, n == 0, given) for n, other in enumerate(band.beside))
                solution = solution.with_bands(Beside(role, band.small, tuple(small)))
            else:  # any bands that it needs beside it are searched for
                solution = Joins(built.analysis, target, goal, band.program.mapping.cores).completed(solution)
        solved.append(Outcome([solution], 0))
    return Planning(built.source, built.analysis, target, goal, tuple(solved), 0, addresses=given)


def solution_of(band: BuiltBand, target: Target, goal: Goal, first: bool, addresses: Addresses) -> Solution:
    """`first` is whether the band waits for no other."""
    program, point = band.program, band.point
    count = len(program.band.loops)
    parts = {k: range(point[count + k][0], point[count + k][0] + 1) for k in program.shared}
    model = Model(Structure(program, point[:count], parts), target, program.mapping.cores, first)
    if (given := addresses.get(frozenset(program.mapping.statements))) is None:
        offsets = place_regardless(program, point, model.copies.at(point), target)
    else:
        check_same("buffer", given, [buffer.name for buffer in program.buffers])
        offsets = [given[buffer.name].offset for buffer in program.buffers]
    cycles = model.cycles(point)
    return Solution(model, point, offsets, cycles, model.ddr_bytes(point) if goal == "traffic" else cycles)
