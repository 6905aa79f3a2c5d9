"""A plan for a person: its decisions, the timetable, what binds, and how far it is from what is possible."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from autotile.ir.formula import ceil_div
from autotile.ir.kernel import Statement
from autotile.ir.plan import Band, Plan
from autotile.model.algebra import Values
from autotile.model.model import Model
from autotile.polyhedral import notation
from autotile.polyhedral.contraction import contraction, looks_like_product
from autotile.polyhedral.regions import separable
from autotile.program.cube_match import cube_product
from autotile.program.hoisting import loads
from autotile.program.program import Program, TileLoop
from autotile.program.splitting import combined_loops, joining_of, split_reductions
from autotile.report.band_names import lines_and_writes, listed, sizes_text
from autotile.report.bounds import bounds
from autotile.report.diagnosis import breach
from autotile.report.margins import StepUp, done_in_place, steps_up
from autotile.report.tables import table
from autotile.search.planner import Planning
from autotile.search.pool import Solution
from autotile.targets.schema import DDR

Grid = tuple[Sequence[str], Iterable[Sequence[object]]]  # headings and rows, for `table` or for a page


def explanation(planning: Planning, plan: Plan, with_isl: bool) -> str:
    lines = [*_header(plan), *_data_notes(planning, plan), *table(*distances(planning, plan))]
    lines += table(*shares(planning, plan)) if planning.source.modules else []
    for title, solution, band in zip(plan.titles(), planning.solutions, plan.bands_as_run, strict=True):
        inside = f", for each {', '.join(band.outer)}" if band.outer else ""
        lines += ["", f"{title}: {' '.join(band.statements)} ({lines_and_writes(plan, band)}){inside}"]
        lines += [f"  {line}".rstrip() for line in _band(solution, band, plan)]
    if with_isl:
        lines += _isl(planning, plan)
    return "\n".join(lines)


def _header(plan: Plan) -> list[str]:
    """Return the first lines. The goal's figure leads, with what was proved of it."""
    sizes = sizes_text(plan.sizes)
    cycles = f"{plan.cycles:,} modelled cycles ({plan.time_us:,.1f} us with the launch)"
    traffic = f"{'' if plan.ddr_exact else 'At most '}{plan.ddr_bytes:,} B to and from DDR"
    traffic += f" ({plan.ring_bytes:,} B through rings)" if plan.ring_bytes else ""
    traffic += f", {plan.workspace_bytes:,} B of workspace" if plan.workspace_bytes else ""
    goal, other, least = cycles, traffic, f"none takes fewer than {plan.lower_bound:,}"
    if plan.goal == "traffic":
        goal, other, least = traffic, cycles, f"none moves fewer than {plan.lower_bound:,} B"
    proof = "optimal" if plan.status == "optimal" else f"feasible, and {least}"
    proof = proof if plan.lower_bound else "as given; `autotile verify` checks it"
    return [
        f"{plan.kernel} on {plan.target}{f', {sizes}' if sizes else ''}, goal: {plan.goal}",
        f"{goal}: {proof}",
        other,
    ]


def _data_notes(planning: Planning, plan: Plan) -> Iterator[str]:
    if plan.distinct:
        yield f"It needs the indices in {', '.join(plan.distinct)} to be distinct."
    if plan.finite:
        yield f"It needs {', '.join(plan.finite)} to hold no inf or NaN."
    yield from plan.notes
    if planning.analysis.kernel.guarded:
        yield "Tiles cannot follow its ragged bounds, so those loops run in full, under a condition."
    running = {s.name for s in planning.source.statements if s.running}
    bands = (solved.model.program.band for solved in planning.bands)
    online = {band.member[softmax.maximum].statement.name for band in bands for softmax in band.online}
    for name in sorted(running - online):
        yield f"The running_max of {name} is a plain max here: no sum starts before it is finished."


def distances(planning: Planning, plan: Plan) -> Grid:
    """Return the plan's floor and the least traffic, each with how far the plan is from it and what sets it."""
    least = bounds(planning)
    (top, floor), *lower = sorted(least.roofs.items(), key=lambda roof: (-roof[1], roof[0]))
    roof = "the compulsory bytes, from DDR or its cache" if top == DDR else f"{top} at its peak on all cores"
    roof += "".join(f"; {name} needs {cycles:,}" for name, cycles in lower)
    moved = "compulsory: each input read and each output written once"
    if least.traffic > least.compulsory:
        moved = f"a matrix product with {least.capacity:,} B a core; {least.compulsory:,} B are compulsory"
    if not all(access.exact for statement in planning.source.statements for access in statement.accesses):
        moved += "; without indexed or guarded accesses, which may repeat or not happen"
    rows = [
        ("floor / roofline", floor, "cycles", plan.cycles, roof),
        ("I/O", least.traffic, "B", plan.ddr_bytes, moved),
    ]
    return ["lower bound", ">at least", ">this plan", "set by"], [
        [name, f"{bound:,} {unit}", f"{reached / bound:,.2f}x" if bound else "", why]
        for name, bound, unit, reached, why in rows
    ]


def shares(planning: Planning, plan: Plan) -> Grid:
    """Return each band's part of the time, with the modules whose results it computes."""
    rows, modules = [], planning.source.modules
    for title, solution, band in zip(plan.titles(), planning.solutions, plan.bands_as_run, strict=True):
        program = solution.model.program
        written = (modules.get(member.statement.write.tensor, "") for member in program.band.members)
        unit = "both" if program.stages else "cube" if program.matrix else "vector"
        names = listed([name for name in dict.fromkeys(written) if name], ", ")
        rows.append([title, band.cycles, f"{band.cycles / plan.cycles:.1%}", unit, names])
    return ["time by band", ">cycles", ">share", "unit", "modules"], rows


def _band(solution: Solution, band: Band, plan: Plan) -> Iterator[str]:
    yield from band_notes(solution, band)
    yield from table(*loops(solution, band))
    yield from loop_notes(solution, band)
    program, cube = solution.model.program, solution.model.target.cube
    skips = dict.fromkeys(program.layout.bypass, f" (bypasses {cube.staging})") if cube else {}
    yield from table(["tensor", "flow"], ([n, " -> ".join(flow) + skips.get(n, "")] for n, flow in band.flows.items()))
    yield from table(*buffers(solution, band))
    yield from table(*timetable(solution, band))
    yield from table(
        ["memory", ">peak", ">capacity", ">full"],
        ([name, peak, plan.capacity[name], f"{peak / plan.capacity[name]:.0%}"] for name, peak in band.peak.items()),
    )
    busy, added = resources(solution)
    rows = [[name, cycles, "binds" if binds else ""] for name, cycles, binds in busy]
    rows += [[f"+ {name}", cycles, ""] for name, cycles in added]
    yield from table(["resource", ">cycles", ""], [*rows, ["= band", band.cycles, ""]])
    yield from table(*margins(solution, band))


def band_notes(solution: Solution, band: Band) -> Iterator[str]:
    model, program = solution.model, solution.model.program
    unit = "cube" if program.matrix else "vector"
    if program.stages and model.target.cube and (beside := model.target.cube.vector_cores):
        unit += f", each with {beside} vector {'cores' if beside > 1 else 'core'}"
    yield f"Cores: {band.cores} of {program.cores} ({unit}). Jobs a core: up to {band.tiles_per_core:,}."
    if band.stages:
        yield f"Stages: {' | '.join(band.stages)}."
    if model.target.cube and not program.matrix:
        for statement in (m.statement for m in program.band.members if looks_like_product(m.statement)):
            yield f"{statement.name} is a sum of products on the vector unit. {_why_off_cube(statement, model)}"
    if band.outer:
        yield f"It runs once for each value of {', '.join(band.outer)}, since a dependence cycle lies inside."
    if band.independent:
        yield "It shares nothing with the bands since the last barrier, so it does not wait for them."


def _why_off_cube(statement: Statement, model: Model) -> str:
    assert model.target.cube
    if model.program.band.recurrence:
        return "It lies on a dependence cycle, and no plan that takes it to the cube is cheaper."
    if cube_product(statement, model.target, len(model.program.band.outer)):
        return "The cube could take it, but the plan does not start it from zero there."
    types = model.target.cube.types
    if (product := contraction(statement)) and product.left.dtype.name not in types:
        return f"The cube takes {', '.join(types)}, and not {product.left.dtype}."
    return (
        f"The cube needs m, n and k loops, and two loads of one type ({', '.join(types)}) with affine subscripts "
        "in rectangular bounds. Other operands are staged on the vector unit first, but only where that gains."
    )


def loops(solution: Solution, band: Band) -> Grid:
    rows = []
    for loop in (solution.model.loops[k] for k in solution.model.program.band.order):
        parts = band.split.get(loop.name, "by data" if loop.ragged and loop.kind == "parallel" else 1)
        rows.append([loop.name, "reduced" if loop.spilled else loop.kind, loop.extent, *band.tiles[loop.name], parts])
    return ["loop", "kind", ">extent", *(f">{level} tile" for level in band.levels), ">core parts"], rows


def loop_notes(solution: Solution, band: Band) -> Iterator[str]:
    model, program = solution.model, solution.model.program
    yield from (f"{loop.name} stays whole because {loop.whole}." for loop in model.loops if loop.whole)
    for loop in (loop for loop in model.loops if loop.ragged):
        assert loop.lengths
        shortest, longest = loop.lengths.counts[0][0], loop.lengths.counts[-1][0]
        taken = f"{shortest:,} to {longest:,}" if shortest < longest else f"{longest:,}"
        yield f"{loop.name} is ragged: it fits any length up to {loop.extent:,}, and is costed for {taken}."
    for k in program.band.stepwise:
        yield f"Each core steps through {model.loops[k].name} for itself, with no barrier."
    for online in program.band.online:
        top, *sums = (program.band.member[i].statement.write.tensor for i in (online.maximum, *dict(online.sums)))
        yield f"After each tile of {model.loops[online.loop].name}, the new {top} rescales {', '.join(sums)}."
    results = ", ".join(split_reductions(program))
    joined = joining_of(program) == "join"
    how = "go to the workspace, and the next band joins them" if joined else "join by atomic stores"
    for loop in (model.loops[k] for k in combined_loops(program)):
        if loop.spilled and band.tiles[loop.name][0] < loop.extent:
            yield f"{loop.name} runs outside a parallel loop, so its tiles' partial results for {results} {how}."
        elif not loop.spilled and (parts := band.split.get(loop.name, 1)) > 1:
            yield f"{loop.name} is split in {parts} parts, whose partial results for {results} {how}."
    for k in sorted(model.structure.gathered):
        yield f"Stores write whole blocks, so each core takes a run of the tiles of {model.loops[k].name}."
    if strip := program.strip:
        (outer, inner), tiles = band.strip, [band.tiles[name][0] for name in band.strip]
        every = math.prod(map(ceil_div, strip.extents, tiles))
        yield f"Only {strip.tiles(*tiles):,} of the {every:,} tiles of {outer} and {inner} have work, and run."
    if program.occupancy and (loops := [model.loops[k].name for k in program.occupancy.loops]):
        tiles = [band.tiles[name][0] for name in loops]
        working, every = (
            round(program.occupancy.tiles(tiles)),
            math.prod(map(ceil_div, program.occupancy.extents, tiles)),
        )
        if working < every:
            yield f"About {working:,} of the {every:,} tiles of {', '.join(loops)} have work, and run."
        if program.layout.wavefronts:
            yield f"The cores take turns at the tiles of {', '.join(loops)} in wavefronts, with a barrier after each."
    if program.layout.apart:
        names = ", ".join(sorted(separable(program.band)))
        yield f"Distant references to {names} have buffers of their own. Where those meet, each write goes to all."
    if band.dense:
        yield f"Rows are dense: {', '.join(band.dense)} form one row, and only that is padded."


def buffers(solution: Solution, band: Band) -> Grid:
    notes = _buffer_notes(solution, band)
    return ["buffer", "shape", ">bytes", ">copies", ">offset", ""], [
        [b.name, f"{b.dtype}{b.shape}", b.bytes, b.copies, b.offset, "; ".join(notes[b.name])]
        for b in (*band.on_chip, *band.rings)
    ]


def timetable(solution: Solution, band: Band) -> Grid:
    events: dict[int, list[str]] = defaultdict(list)
    for step, kind, name in band.timetable.events:
        events[step].append(f"{kind} {name}")
    steps = [(step.pipe, step.label) for step in solution.model.program.steps] + [("", "")]
    rows = ([number, "\n".join(events[number]), pipe, label] for number, (pipe, label) in enumerate(steps))
    return [">step", "timetable", "pipe", "does"], rows


def _buffer_notes(solution: Solution, band: Band) -> dict[str, list[str]]:
    program = solution.model.program

    def named(loops: Sequence[TileLoop]) -> str:
        return ", ".join(tile_loop(program, pair) for pair in program.counts(loops, solution.point))

    crossed = {move.buffers[0]: move.hoisted for move in loads(program).values()}
    notes = {ring.name: ["in DDR, for each core"] for ring in program.rings}
    for buffer in program.buffers:
        said = {"hoisted above": named(crossed.get(buffer.name, ())), "packs a tile for each": named(buffer.packed)}
        notes[buffer.name] = [f"{what} {loops}" for what, loops in said.items() if loops]
        marks = {"transposed": buffer.transposed, "within the scratch": buffer.in_scratch}
        notes[buffer.name] += [mark for mark, holds in marks.items() if holds]
    for reuse in done_in_place(program, band):
        notes[band.on_chip[reuse.result].name].append(f"in place of {band.on_chip[reuse.operand].name}")
    return notes


def resources(solution: Solution) -> tuple[list[tuple[str, int, bool]], list[tuple[str, int]]]:
    """Return each resource's cycles and whether it binds, busiest first, and the terms added to the busiest."""
    model = solution.model
    *lanes, common = model.lane_cycles(solution.point)
    values = Values(model.terms, solution.point)
    ranked = sorted(zip(model.cost.lanes, lanes, strict=True), key=lambda item: (-item[1], item[0].name))
    ranked = [(lane, cycles) for lane, cycles in ranked if any(when.scaled(values) for when in lane.conditions)]
    added = [(model.cost.common.name, round(common * model.runs))]
    started = model.core_start * min(model.jobs(solution.point), model.cores)
    added += [("starting the cores", started)] if started else []
    added += [("waiting for all cores", model.barrier)] if model.barrier else []
    return [(lane.name, round(cycles * model.runs), cycles == max(lanes)) for lane, cycles in ranked], added


def margins(solution: Solution, band: Band) -> Grid:
    model = solution.model
    moved = model.ddr_bytes(solution.point)

    def outcome(step: StepUp) -> str:
        if step.cycles is not None and step.ddr_bytes is not None:
            cycles, traffic = _change(step.cycles, band.cycles), _change(step.ddr_bytes, moved)
            return f"fits: {step.cycles:,} cycles ({cycles}), {step.ddr_bytes:,} B of traffic ({traffic})"
        full = [
            f"{limit.name} by {math.ceil(need) - limit.bound:,} B"
            for limit, need in step.broken
            if limit.kind == "capacity"
        ]
        faults = [breach(model, limit, value) for limit, value in step.broken if limit.kind != "capacity"]
        if full:
            faults.insert(0, f"overflows {', '.join(full)}")
        return "; ".join(faults) or "the buffers fit in bytes, but could not be placed"

    def row(step: StepUp) -> list[str]:
        name = model.loops[step.loop].name
        return [name, " -> ".join(",".join(map(str, tiles)) for tiles in (band.tiles[name], step.tiles)), outcome(step)]

    return ["loop", "one step up", "with all else the same"], map(row, steps_up(solution, band))


def _change(new: int, old: int) -> str:
    return "the same" if new == old or not old else f"{new / old - 1:+.1%}"


def tile_loop(program: Program, pair: TileLoop) -> str:
    """Return the tile loop's name as a pin spells it."""
    k, level = pair
    return program.band.loops[k].name + (f"@{program.levels[level]}" if program.layout.levels > 1 else "")


def _isl(planning: Planning, plan: Plan) -> Iterator[str]:
    analysis = planning.analysis
    sections: dict[str, Iterable[str]] = {
        "Domains": notation.domains(analysis),
        "Accesses: reads": notation.accesses(analysis, writes=False),
        "Accesses: writes": notation.accesses(analysis, writes=True),
        "Dependences": (f"{kind} on {tensor}: {pairs}" for kind, tensor, pairs in notation.dependences(analysis)),
        "Schedule": (f"{t.lower()}: {band.schedule}" for t, band in zip(plan.titles(), plan.bands_as_run, strict=True)),
    }
    for title, entries in sections.items():
        yield from ("", title, *([f"  {entry}" for entry in entries] or ["  none"]))
