"""Rebuilds the bands of a stored or edited plan. Its decisions and offsets stand, and the rest is recomputed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from msgspec import structs

from autotile.errors import CheckFailed, Infeasible, InputError, unknown
from autotile.files import bare
from autotile.ir import plan as plans
from autotile.ir.formula import ceil_div
from autotile.ir.kernel import Kernel
from autotile.ir.pins import Pins, scratch_terms
from autotile.memory.granules import dense_rows
from autotile.memory.hoisting import hoisted, loads, unhoistable, way_out
from autotile.memory.lowering import Programs
from autotile.memory.program import Layout, Point, Program
from autotile.memory.splitting import split, why_not_split
from autotile.memory.units import Units
from autotile.polyhedral.band import Band
from autotile.polyhedral.dependences import Analysis, common_depth
from autotile.polyhedral.footprint import Footprints
from autotile.polyhedral.fusion import components
from autotile.polyhedral.legality import acyclic_band
from autotile.polyhedral.notation import schedule_text
from autotile.polyhedral.ragged import follows_data
from autotile.polyhedral.recurrence import recurrent_band
from autotile.polyhedral.regions import scattering_loops
from autotile.solve.model import Model, Structure
from autotile.solve.pinning import held_level
from autotile.solve.planner import Planning
from autotile.solve.plans import best_plans
from autotile.solve.pool import Solution
from autotile.solve.search import Outcome
from autotile.solve.stagings import analyse, staged_as
from autotile.solve.trips import job_count
from autotile.targets.schema import DDR, Target


def replay(kernel: Kernel, target: Target, stored: plans.Plan) -> tuple[Planning, plans.Plan]:
    """A plan that breaks a rule is rebuilt all the same, for the checker to judge."""
    listed = Counter(name for band in stored.bands for name in band.statements)
    kernel = structs.replace(kernel, distinct=bool(stored.distinct))
    analysis = staged_as(listed, kernel, target)
    if not analysis:  # a plan may keep products on the vector unit, as the source has them
        on_cube = {name for band in stored.bands if len(band.levels) > 1 for name in band.statements}
        plainer = analyse(
            kernel, target, on_cube | {name.removesuffix("_zero") for name in listed if name.endswith("_zero")}
        )
        analysis = plainer if listed.keys() == plainer.names else analyse(kernel, target)
    known = dict.fromkeys(statement.name for statement in analysis.statements)
    for name in (*listed, *known):
        if name not in known:
            raise unknown("statement", name, known)
        if listed[name] != 1:
            raise InputError(f"it lists the statement {name} {listed[name]} times")
    footprints, solved = Footprints(analysis.isl), []
    for index, band in enumerate(stored.bands):
        try:
            fused = band_of(
                analysis, target, band.statements, len(band.outer), band.order, band.schedule, bool(band.stages)
            )
            if not follows_data(analysis, fused):
                raise InputError("its statements do not agree on the bounds of a ragged loop")
            program = _program(analysis, footprints, target, fused, band)
            solved.append(Outcome([_solution(analysis, program, target, band, index == 0)], 0))
        except InputError as error:
            raise InputError(error.cause, f"bands[{index}]") from None
        except Infeasible as error:
            raise CheckFailed(f"the plan fails: band {index}: {error}") from None

    # Whatever was proved of the plan held for the pins, sizes and target that it was made with.
    traffic = bare(stored.goal).lower() == "traffic"
    planning = Planning(kernel, analysis, target, "traffic" if traffic else "cycles", tuple(solved), 0)
    plan = best_plans(planning, 1)[0]
    return planning, structs.replace(plan, bands=list(map(_as_given, plan.bands, stored.bands)))


def _as_given(band: plans.Band, stored: plans.Band) -> plans.Band:
    """A lifetime can be longer than it need be. One that is too short is left so, for the checker to find."""
    given = {buffer.name: buffer for buffer in stored.on_chip}
    buffers, in_scratch = (
        [structs.replace(b, alloc=given[b.name].alloc, erase=given[b.name].erase) for b in own]
        for own in (band.buffers, band.in_scratch)
    )
    band = structs.replace(band, buffers=buffers, in_scratch=in_scratch)
    return structs.replace(band, peak={name: band.timetable.peak[name] for name in band.peak})


def band_of(
    analysis: Analysis,
    target: Target,
    names: Sequence[str],
    depth: int,
    order: Sequence[str],
    schedule: str = "",
    mixed: bool = False,
) -> Band:
    """Of the named statements, inside `depth` outer loops."""
    numbers = {statement.name: number for number, statement in enumerate(analysis.statements)}
    indices = [numbers[name] for name in names]
    statements = [analysis.statements[index] for index in indices]
    if not statements or any(common_depth(statements[0], statement) < depth for statement in statements):
        raise InputError(f"it needs statements, all inside its {depth} outer loops")
    if len(set(order)) < len(order):
        raise InputError("its order names a loop twice")
    dependences = analysis.dependences(indices, depth)
    place = {index: k for k, index in enumerate(indices)}
    if any(d.kind != "reduction" and place[d.source.statement] >= place[d.sink.statement] for d in dependences):
        edges = [(d.source.statement, d.sink.statement) for d in dependences]
        if len(components(analysis.statements, indices, edges, depth)) > 1 and (
            broken := [d for d in dependences if place[d.source.statement] > place[d.sink.statement]]
        ):
            raise CheckFailed(f"the plan fails: the order of its statements breaks {analysis.describe(broken[0])}")
        return recurrent_band(analysis, sorted(indices), depth, order)
    forward = [d for d in dependences if place[d.source.statement] <= place[d.sink.statement]]
    products = Units(analysis, target).products(indices, depth)
    # Some stored plans have their loops matched in the order in which they list their statements.
    usual, listed = (
        acyclic_band(analysis, indices, depth, forward, order, not products, own, products * mixed)
        for own in ((), indices)
    )
    return listed if schedule_text(usual) != schedule == schedule_text(listed) else usual


def _program(analysis: Analysis, footprints: Footprints, target: Target, band: Band, stored: plans.Band) -> Program:
    """With the layout that the plan's levels, tiles and buffers show."""
    names = [loop.name for loop in band.loops]
    _same("loop", names, list(stored.tiles))
    _same("loop", names, [*stored.order, *stored.split, *stored.dense, *stored.merged, *stored.single])
    copies = {b.name: _positive(b.copies, f"the copies of {b.name}") for b in stored.on_chip}
    queues = tuple(buffer.tensor for buffer in stored.buffers if stored.in_scratch)
    pins = Pins(copies=copies, scratch=scratch_terms(stored.scratch), queues=queues)
    spelled = {name.upper(): name for name in target.memory} | {name: name for name in target.memory}
    cube = target.cube
    memories = {(b.tensor, spelled.get(b.memory) or spelled.get(bare(b.memory).upper())) for b in stored.on_chip}
    levels = 1 if cube else max(min(map(len, stored.tiles.values()), default=1), 1)
    layout = Layout(
        cube=any(memory != target.vector.memory for _, memory in memories),
        levels=levels,
        held=min(held_level(band, dict(stored.tiles), levels), levels - 1),
        transposed=frozenset(buffer.tensor for buffer in stored.on_chip if buffer.transposed),
    )
    programs = Programs(analysis, footprints, target, band, pins)
    plain = programs[layout]
    loaded = (name for name, flow in stored.flows.items() if flow[:1] == [DDR] and not plain.matrix)
    layout = structs.replace(
        layout, fetched=frozenset(name for name in loaded if plain.flows.get(name, [DDR])[0] != DDR)
    )
    dense = tuple(map(names.index, stored.dense))
    if dense and dense not in dense_rows(plain, target, gainful=False):
        raise InputError(f"{', '.join(stored.dense)} cannot form a dense row")
    layout = structs.replace(layout, dense=dense, folded=plain.foldable and len(stored.on_chip) > len(plain.buffers))
    if stored.single and set(map(names.index, stored.single)) != scattering_loops(band, plain.regions):
        raise InputError(f"`single` lists {', '.join(stored.single)}, which are not the loops of a scatter that adds")
    layout = structs.replace(layout, rowwise=bool(stored.single))
    if cube and plain.matrix and not band.mixed:

        def merged(loop: int, side: tuple[int, ...]) -> bool:
            """A plan may say so, or have tiles that allow nothing else."""
            if names[loop] in stored.merged:
                return True
            tiles = {k: stored.tiles[names[k]] for k in side}
            unaligned = len(side) > 1 and any(tile % plain.granules[loop] for tile in tiles[loop])
            return unaligned or any(
                max(tiles[k][1:], default=1) > 1 and band.loops[k].extent > 1 for k in side if k != loop
            )

        operands = {tensor for tensor, memory in memories if memory in (cube.left, cube.right)}
        bypass = frozenset(tensor for tensor in operands if (tensor, cube.staging) not in memories)
        rows, columns = map(merged, plain.matrix, plain.sides)
        layout = structs.replace(layout, merged=(rows, columns), bypass=bypass)
    return programs[layout]


def _solution(analysis: Analysis, program: Program, target: Target, band: plans.Band, first: bool) -> Solution:
    loops = program.band.loops
    _same("buffer", [buffer.name for buffer in program.buffers], [buffer.name for buffer in band.on_chip])
    tiling, parts, shared = [], [], []
    for k, loop in enumerate(loops):
        tiles = [min(_positive(t, f"a tile of {loop.name}"), program.whole_tile(k)) for t in band.tiles[loop.name]]
        tiles += tiles[-1:] * (bool(program.matrix) and len(tiles) == 2 < len(program.levels))
        if len(tiles) != len(program.levels) or tiles != sorted(tiles, reverse=True):
            raise InputError(f"{loop.name} needs a tile for each of {', '.join(program.levels)}, the largest first")
        if k in program.layout.dense[1:] and tiles[0] < loop.extent:
            raise InputError(f"{loop.name} lies within a dense row, so it must stay whole")
        if k in program.equal and tiles[0] != tiles[1]:
            raise InputError(f"in this mixed band {loop.name} needs equal tiles in {' and '.join(program.levels[:2])}")
        if k in program.band.groups and tiles[0] > 1:
            raise InputError(f"the tile of {loop.name} must be 1: a ragged bound depends on it")
        if k in program.single and tiles[0] > 1:
            raise InputError(f"the tile of {loop.name} must be 1 while `single` lists it")
        trips = ceil_div(loop.extent, tiles[0])
        count = min(_positive(band.split.get(loop.name, 1), f"the split of {loop.name}"), trips)
        if count > 1 and loop.kind != "parallel" and (reason := why_not_split(analysis, program, k)):
            raise InputError(f"{loop.name} is a {loop.kind} loop, and cannot be split over cores: {reason}")
        if loop.ragged:  # its tiles are dealt one by one, unless it is given parts
            shared += [k] * (loop.name in band.split and (loop.kind == "parallel" or count > 1))
        else:
            shared += [k] * (count != (trips if loop.kind == "parallel" else 1))
        tiling.append(tuple(tiles))
        parts.append((count,))
    point = (*tiling, *parts)
    program = _hoisted(split(program, shared, target), band, point)
    if band.cores > program.cores:
        raise CheckFailed(f"the plan fails: a band uses {band.cores} cores, and there are {program.cores}")
    # Cache misses are priced by the cores that were allowed, which may be more than the waves leave in use.
    jobs, used = job_count(program, point), _positive(band.cores, "cores")
    allowed = min(_positive(band.max_cores or program.cores, "max_cores"), program.cores)
    cores = allowed if ceil_div(jobs, allowed) == ceil_div(jobs, used) else used
    model = Model(Structure(program, tiling), target, cores, first)
    offsets, cycles = {buffer.name: buffer.offset for buffer in band.on_chip}, model.cycles(point)
    return Solution(model, point, [offsets[buffer.name] for buffer in program.buffers], cycles, cycles)


def _hoisted(program: Program, band: plans.Band, point: Point) -> Program:
    counts = {buffer.name: buffer.hoist for buffer in band.on_chip if buffer.hoist}
    depths = {}
    for number, move in loads(program).items():
        if move.region and (count := counts.pop(move.buffers[0], 0)):
            if reason := unhoistable(program, move.region.tensor.name):
                raise InputError(f"{move.buffers[0]} cannot be hoisted: {reason}")
            path = way_out(program, move)
            within = list(program.counts((pair for pair in path if pair not in program.jobs()), point))
            if not 0 < count <= len(within):
                raise InputError(
                    f"the hoist of {move.buffers[0]} must be from 0 to {len(within)}: no more loops run within a part"
                )
            depths[number] = path.index(within[count - 1]) + 1
    for name in counts:
        raise InputError(f"the hoist of {name} must be 0: it is not loaded from DDR")
    return hoisted(program, depths)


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
