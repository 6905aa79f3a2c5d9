"""Rebuilds the bands of a stored or edited plan. Its decisions and offsets stand, and the rest is recomputed."""

from __future__ import annotations

from collections import Counter

from msgspec import structs

from autotile.errors import CheckFailed, InputError, unknown
from autotile.ir import plan as plans
from autotile.ir.kernel import Kernel
from autotile.memory.lowering import lower_band
from autotile.memory.program import Program
from autotile.polyhedral.band import Band
from autotile.polyhedral.dependences import Analysis, common_depth
from autotile.polyhedral.footprint import Footprints
from autotile.polyhedral.graphs import strong_components
from autotile.polyhedral.legality import acyclic_band
from autotile.polyhedral.recurrence import recurrent_band
from autotile.solve.model import Model
from autotile.solve.planner import Planning, Solved, analyse
from autotile.solve.plans import best_plans
from autotile.solve.pool import Solution
from autotile.solve.search import Outcome
from autotile.targets.schema import Target


def replay(kernel: Kernel, target: Target, stored: plans.Plan) -> tuple[Planning, plans.Plan]:
    """A plan that breaks a rule is rebuilt all the same, for the checker to judge."""
    analysis = analyse(kernel, target)
    numbers = {statement.name: number for number, statement in enumerate(analysis.statements)}
    listed = Counter(name for band in stored.bands for name in band.statements)
    for name in (*listed, *numbers):
        if name not in numbers:
            raise unknown("statement", name, numbers)
        if listed[name] != 1:
            raise InputError(f"it lists the statement {name} {listed[name]} times")
    footprints, solved = Footprints(analysis.isl), []
    for index, band in enumerate(stored.bands):
        try:
            copies = {buffer.name: _positive(buffer.copies, f"the copies of {buffer.name}") for buffer in band.buffers}
            program = lower_band(analysis, footprints, target, _band(analysis, band, numbers), copies)
            solved.append(_solved(program, target, band, index == 0))
        except InputError as error:
            raise InputError(error.cause, f"bands[{index}]") from None

    # Whatever was proved of the plan held for the pins, sizes and target that it was made with.
    planning = Planning(kernel, analysis, target, tuple(solved), 0)
    return planning, best_plans(planning, 1)[0]


def _band(analysis: Analysis, band: plans.Band, numbers: dict[str, int]) -> Band:
    indices, depth = [numbers[name] for name in band.statements], len(band.outer)
    statements = [analysis.statements[index] for index in indices]
    if not statements or any(common_depth(statements[0], statement) < depth for statement in statements):
        raise InputError(f"it needs statements, all inside its outer loops {band.outer}")
    if len(set(band.order)) < len(band.order):
        raise InputError("its order names a loop twice")
    dependences = analysis.dependences(indices, depth)
    place = {index: k for k, index in enumerate(indices)}
    if any(d.kind != "reduction" and place[d.source.statement] >= place[d.sink.statement] for d in dependences):
        if len(strong_components(indices, [(d.source.statement, d.sink.statement) for d in dependences])) > 1 and (
            broken := [d for d in dependences if place[d.source.statement] > place[d.sink.statement]]
        ):
            raise CheckFailed(f"the plan fails: the order of its statements breaks {analysis.describe(broken[0])}")
        return recurrent_band(analysis, sorted(indices), depth, band.order)
    forward = [d for d in dependences if place[d.source.statement] <= place[d.sink.statement]]
    return acyclic_band(analysis, indices, depth, forward, band.order)


def _solved(program: Program, target: Target, band: plans.Band, first: bool) -> Solved:
    loops = program.band.loops
    _same("loop", [loop.name for loop in loops], list(band.tiles))
    _same("loop", [loop.name for loop in loops], [*band.order, *band.split])
    _same("buffer", [buffer.name for buffer in program.buffers], [buffer.name for buffer in band.buffers])
    tiling = []
    for k, loop in enumerate(loops):
        tiles = [min(_positive(t, f"a tile of {loop.name}"), program.whole_tile(k)) for t in band.tiles[loop.name]]
        if len(tiles) != len(program.levels) or tiles[0] < tiles[-1]:
            raise InputError(f"{loop.name} needs a tile for each of {', '.join(program.levels)}, the largest first")
        if loop.kind != "parallel" and band.split.get(loop.name, 1) > 1:
            raise InputError(f"{loop.name} is a {loop.kind} loop, and only parallel ones can be split over cores")
        if band.split.get(loop.name) == 1 and tiles[0] < loop.extent and loop.kind == "parallel":
            raise InputError(f"every tile of {loop.name} is dealt to the cores, so its split cannot be 1")
        tiling.append(tuple(tiles))
    given = {buffer.name: buffer for buffer in band.buffers}
    if hoisted := [buffer.name for buffer in band.buffers if buffer.hoist]:
        raise InputError(f"the hoist of {hoisted[0]} must be 0")
    # A lifetime can be longer than it need be. One that is too short is left so, for the checker to find.
    buffers = tuple(structs.replace(b, alloc=given[b.name].alloc, erase=given[b.name].erase) for b in program.buffers)
    program = structs.replace(program, buffers=buffers)
    if band.cores > program.cores:
        raise CheckFailed(f"the plan fails: a band uses {band.cores} cores, and there are {program.cores}")
    model = Model(program, target, tiling, _positive(band.cores, "cores"), first)
    solution = Solution(model.cycles(tuple(tiling)), tuple(tiling), [given[b.name].offset for b in buffers])
    return Solved(model, Outcome([solution], 0))


def _same(what: str, expected: list[str], given: list[str]) -> None:
    for name in (*given, *expected):
        if name not in expected:
            raise unknown(what, name, expected)
        if name not in given:
            raise InputError(f"the {what} {name} is missing")


def _positive(value: int, what: str) -> int:
    if not 1 <= value <= 1 << 41:
        raise InputError(f"{what} must be from 1 to 2^41, not {value}")
    return value
