"""Rebuilds the bands of a stored or edited plan. Its decisions and offsets stand, and the rest is recomputed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile

from msgspec import structs

from autotile.errors import CheckFailed, Error, Infeasible, InputError, unknown
from autotile.files import bare
from autotile.ir import plan as plans
from autotile.ir.formula import ceil_div
from autotile.ir.kernel import Kernel
from autotile.ir.pins import Pins, scratch_terms
from autotile.model.model import Goal, Model, Structure
from autotile.model.trips import job_count
from autotile.polyhedral.band import Band
from autotile.polyhedral.dependences import Analysis, common_depth
from autotile.polyhedral.footprint import Footprints
from autotile.polyhedral.fusion import components
from autotile.polyhedral.legality import acyclic_band
from autotile.polyhedral.notation import schedule_text
from autotile.polyhedral.ragged import follows_data
from autotile.polyhedral.recurrence import recurrent_band
from autotile.polyhedral.regions import scattering_loops
from autotile.program.granules import dense_rows
from autotile.program.hoisting import hoisted, loads, unhoistable, way_out
from autotile.program.layouts import Programs
from autotile.program.paths import skippable
from autotile.program.program import Layout, Point, Program
from autotile.program.splitting import joining_of, split, why_not_split
from autotile.program.units import Units
from autotile.search.joins import Joins
from autotile.search.pinning import held_level
from autotile.search.planner import Planning
from autotile.search.plans import best_plans
from autotile.search.pool import Beside, Solution
from autotile.search.solvers import Outcome
from autotile.search.stagings import analyse, stored_stagings
from autotile.stored.added_statements import Verdict, nearest_form, with_added_statements
from autotile.stored.migration import new_offsets, outdated, without_intermediates
from autotile.stored.promises import with_stored_promises
from autotile.targets.schema import DDR, Target


def replay(kernel: Kernel, target: Target, stored: plans.Plan) -> tuple[Planning, plans.Plan]:
    """A plan that breaks a rule is rebuilt all the same, for the checker to judge."""
    kernel = with_stored_promises(kernel, target, stored)
    numbered = [(index, band) for index, band in enumerate(stored.bands) if band.role != "join"]
    older, bands = stored.revision < plans.REVISION, [band for _, band in numbered]
    analysis = nearest_form(_forms(kernel, target, bands), kernel, target, bands) if older else None
    if analysis and len(analysis.names) > sum(len(band.statements) for band in bands):
        numbered = list(with_added_statements(analysis, kernel, target, bands, partial(_verdict, analysis, target)))
    analysis = analysis or _analysis(kernel, target, bands)
    _check_listed_once(analysis, [band for _, band in numbered])
    # Whatever was proved of the plan held for the pins, sizes and target that it was made with.
    goal: Goal = "traffic" if bare(stored.goal).lower() == "traffic" else "cycles"
    solved: list[Outcome] = []
    given: list[plans.Band | None] = []
    for index, band in numbered:
        solution, kept = _replayed(analysis, target, band, index, not solved, older)
        joins = Joins(analysis, target, goal, band.max_cores)
        beside, listed = _beside(joins, solution, stored.bands, index)
        solved.append(Outcome([solution.with_bands(beside)], 0))
        given += [*listed, kept] if beside and beside.role == "clear" else [kept, *listed]
    planning = Planning(kernel, analysis, target, goal, tuple(solved), 0)
    plan = best_plans(planning, 1)[0]
    return planning, structs.replace(plan, bands=plans.with_clearing_inside(map(_as_given, plan.bands_as_run, given)))


def _forms(kernel: Kernel, target: Target, bands: Sequence[plans.Band]) -> Iterator[Analysis]:
    """The last is for a plan that keeps products on the vector unit, as the source has them."""
    yield from stored_stagings(kernel, target)
    on_cube = {name for band in bands if len(band.levels) > 1 for name in band.statements}
    isolated = {name.removesuffix("_zero") for band in bands for name in band.statements if name.endswith("_zero")}
    yield analyse(kernel, target, on_cube | isolated)


def _analysis(kernel: Kernel, target: Target, bands: Sequence[plans.Band]) -> Analysis:
    """Of the kernel in the form that has the statements of these bands."""
    listed = {name for band in bands for name in band.statements}
    return next((form for form in _forms(kernel, target, bands) if form.names == listed), None) or analyse(
        kernel, target
    )


def _verdict(analysis: Analysis, target: Target, band: plans.Band) -> Verdict:
    """On a band that was given further statements and keeps its tiles."""
    try:
        solution = _replayed(analysis, target, band, 0, first=False, older=True)[0]
    except Error:
        return Verdict.ILLEGAL
    tiled = (loop for loop in solution.model.program.band.loops if min(band.tiles[loop.name]) < loop.extent)
    if any(loop.whole for loop in tiled):
        return Verdict.ILLEGAL
    return Verdict.OVERFLOWS if solution.model.place(solution.point) is None else Verdict.FITS


def _check_listed_once(analysis: Analysis, bands: Sequence[plans.Band]) -> None:
    listed = Counter(name for band in bands for name in band.statements)
    known = dict.fromkeys(statement.name for statement in analysis.statements)
    for name in (*listed, *known):
        if name not in known:
            raise unknown("statement", name, known)
        if listed[name] != 1:
            raise InputError(f"it lists the statement {name} {listed[name]} times")


def _replayed(
    analysis: Analysis, target: Target, band: plans.Band, index: int, first: bool, older: bool = False
) -> tuple[Solution, plans.Band | None]:
    """With the band itself, unless it is from an `older` model and its buffers had to be laid out anew."""
    try:
        fused = band_of(
            analysis, target, band.statements, len(band.outer), band.order, band.schedule, bool(band.stages)
        )
        if not follows_data(analysis, fused):
            raise InputError("its statements do not agree on the bounds of a ragged loop")
        program, band, lessened = _with_possible_copies(analysis, target, fused, band, older)
        anew = lessened or (older and outdated(program, band, target))
        if anew:
            program = _program(analysis, target, fused, without_intermediates(band, analysis.kernel), program.foldable)
        else:
            _same("buffer", [buffer.name for buffer in program.buffers], [buffer.name for buffer in band.on_chip])
        model, point = _model(analysis, program, target, band, first)
    except InputError as error:
        raise InputError(error.cause, f"bands[{index}]") from None
    except Infeasible as error:
        raise CheckFailed(f"the plan fails: band {index}: {error}") from None
    stored = {buffer.name: buffer.offset for buffer in band.on_chip}
    offsets = new_offsets(model, point, target) if anew else [stored[buffer.name] for buffer in program.buffers]
    cycles = model.cycles(point)
    return Solution(model, point, offsets, cycles, cycles), None if anew else band


def _with_possible_copies(
    analysis: Analysis, target: Target, fused: Band, band: plans.Band, older: bool
) -> tuple[Program, plans.Band, bool]:
    """And whether the band lost any. A buffer of an older plan may now hold what one tile hands to the next."""
    try:
        return _program(analysis, target, fused, band), band, False
    except InputError:
        if not older:
            raise
    single = structs.replace(band, buffers=[structs.replace(buffer, copies=1) for buffer in band.buffers])
    return _program(analysis, target, fused, single), single, True


def _beside(
    joins: Joins, solution: Solution, bands: Sequence[plans.Band], index: int
) -> tuple[Beside | None, list[plans.Band | None]]:
    """The bands that clear or join for it: as the plan lists them, or planned anew if it lists others or none."""
    program = solution.model.program
    if not (counts := joins.needed(program, solution.point)) or not (role := joining_of(program)):
        return None, []
    joining = list(takewhile(lambda band: band.role == "join", bands[index + 1 :]))
    listed, place = (joining, index + 1) if role == "join" else (bands[index].clearing, index)
    analysis = joins.analysed(program, counts)
    same = sorted(name for band in listed for name in band.statements) == sorted(analysis.names)
    extents = {len(values) for statement in analysis.statements for values in statement.ranges}
    if same and all(extents.issuperset(band.extents.values()) for band in listed):
        found = (_replayed(analysis, joins.target, band, place, band is listed[0])[0] for band in listed)
        return Beside(role, analysis, tuple(found)), [*listed]
    beside = joins.completed(solution).beside
    assert beside
    return beside, [None] * len(beside.solutions)


def _as_given(band: plans.Band, stored: plans.Band | None) -> plans.Band:
    """A lifetime can be longer than it need be. One that is too short is left so, for the checker to find."""
    if not stored:
        return band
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
    indices = [analysis.numbers[name] for name in names]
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


def _program(analysis: Analysis, target: Target, band: Band, stored: plans.Band, folded: bool = False) -> Program:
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
        cube=bool(cube and len(stored.levels) > 1) or any(memory != target.vector.memory for _, memory in memories),
        levels=levels,
        held=min(held_level(band, dict(stored.tiles), levels), levels - 1),
        transposed=frozenset(buffer.tensor for buffer in stored.on_chip if buffer.transposed),
    )
    programs = Programs(analysis, Footprints(analysis.isl), target, band, pins)
    plain = programs[layout]
    loaded = (name for name, flow in stored.flows.items() if flow[:1] == [DDR] and not plain.matrix)
    layout = structs.replace(
        layout, fetched=frozenset(name for name in loaded if plain.flows.get(name, [DDR])[0] != DDR)
    )
    dense = tuple(map(names.index, stored.dense))
    if dense and dense not in dense_rows(plain, target, gainful=False):
        raise InputError(f"{', '.join(stored.dense)} cannot form a dense row")
    folded = plain.foldable and not dense and (folded or len(stored.on_chip) > len(plain.buffers))
    layout = structs.replace(layout, dense=dense, folded=folded)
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

        operands = {tensor for tensor, memory in skippable(plain, target).items() if (tensor, memory) in memories}
        bypass = frozenset(tensor for tensor in operands if (tensor, cube.staging) not in memories)
        rows, columns = map(merged, plain.matrix, plain.sides)
        layout = structs.replace(layout, merged=(rows, columns), bypass=bypass)
    return programs[layout]


def _model(analysis: Analysis, program: Program, target: Target, band: plans.Band, first: bool) -> tuple[Model, Point]:
    loops = program.band.loops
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
    return model, (*point, *[(1,)] * len(model.copies.most))  # a buffer that the plan does not list has one copy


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
