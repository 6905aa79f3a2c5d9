"""Writes solved bands out as Plans."""

from __future__ import annotations

import math

from msgspec import structs

from autotile.ir import plan
from autotile.ir.formula import ceil_div
from autotile.ir.kernel import Kernel
from autotile.ir.mapping import BandMapping, Mapping
from autotile.ir.promises import relied_on
from autotile.ir.space import scratch_text
from autotile.ir.timetable import BufferUsageTimetable
from autotile.model.model import Model
from autotile.model.roofline import roofline
from autotile.model.trips import working_cores
from autotile.polyhedral.notation import schedule_text
from autotile.polyhedral.traffic import counted_exactly, steps_by_one
from autotile.program.build import mapping_at
from autotile.program.lifetimes import with_copies
from autotile.program.program import PART, Buffer, Move, Operation, Point, Program
from autotile.search.planner import Planning
from autotile.search.pool import Solution


def best_solutions(planning: Planning, count: int) -> list[list[Solution]]:
    """Bands are independent, so the best plans are the cheapest sums of their best solutions."""
    choices: list[tuple[int, int, tuple[int, ...]]] = [(0, 0, ())]
    for band in planning.bands:
        longer = (
            (figure + solution.figure, cycles + solution.cycles, (*picks, rank))
            for place, (figure, cycles, picks) in enumerate(choices, 1)
            for rank, solution in enumerate(band.solutions[: count // place])
        )
        choices = sorted(longer)[:count]
    return [[band.solutions[rank] for band, rank in zip(planning.bands, picks, strict=True)] for *_, picks in choices]


def best_plans(planning: Planning, count: int) -> list[plan.Plan]:
    floor = roofline(planning.source, planning.target).floor
    return [_plan(planning, solutions, floor) for solutions in best_solutions(planning, count)]


def _plan(planning: Planning, chosen: list[Solution], floor: int) -> plan.Plan:
    kernel = planning.analysis.kernel
    workspace: dict[str, int] = {}
    exact, solutions, bands = True, [], []
    independent = [number > 0 and main.model.first for number, main in enumerate(chosen)]
    runs = ((*run, independent[n] and not k) for n, main in enumerate(chosen) for k, run in enumerate(main.in_order()))
    for solution, beside, alone in runs:
        program = solution.model.program
        for move in (step for step in program.steps if isinstance(step, Move)):
            if move.region:
                tensor = move.region.tensor
                exact = exact and counted_exactly((beside or planning).analysis, program.band, move.region, move.stores)
                if tensor.name not in kernel.tensors or kernel.tensors[tensor.name].role == "temporary":
                    size = ceil_div(math.prod(tensor.shape) * tensor.dtype.bits, 8)
                    workspace[tensor.name] = max(size, workspace.get(tensor.name, 0))
        boxes = not program.band.ragged and all(m.statement.rectangular for m in program.band.members)
        gaps = any(not steps_by_one(span) for ring in program.rings for span in ring.box)  # a ring is counted whole
        exact = exact and (boxes or not program.rings) and not (program.strip or program.occupancy or gaps)
        solutions.append(solution)
        band = _band(solution, planning.addresses.get(frozenset(program.mapping.statements), {}))
        lines = _lines(planning.source, band.statements)
        bands.append(structs.replace(band, lines=lines, independent=alone, role=beside.role if beside else None))
    moved = sum(_moved(solution, band) for solution, band in zip(solutions, bands, strict=True))
    figure, proved = sum(solution.figure for solution in solutions), planning.lower_bound
    promises, cycles = relied_on(kernel), sum(solution.cycles for solution in solutions)
    analysis, mappings = planning.analysis, tuple(map(_mapping, chosen, independent))
    described = plan.Plan(
        format=plan.FORMAT,
        kernel=kernel.name,
        target=planning.target.name,
        sizes=dict(kernel.sizes),
        status="optimal" if figure == proved else "feasible",
        goal=planning.goal,
        cycles=cycles,
        lower_bound=proved if planning.goal == "cycles" else proved * moved // max(figure, 1),
        ddr_bytes=moved,
        ddr_exact=exact,
        workspace_bytes=sum(workspace.values())
        + max(b.cores * sum(r.bytes * r.copies for r in b.rings) for b in bands),
        capacity={name: memory.bytes for name, memory in planning.target.tiled_memory.items()},
        bands=plan.with_clearing_inside(bands),
        revision=plan.REVISION,
        time_us=round((cycles + planning.target.barrier) / planning.target.clock_mhz, 3),  # a barrier is one launch
        floor=floor,
        ring_bytes=sum(solution.model.ring_bytes(solution.point) for solution in solutions),
        sample=dict(kernel.sample),
        distinct=list(promises.distinct),
        finite=list(promises.finite),
        notes=list(planning.notes),
        mapping=Mapping(rewrites=analysis.rewrites, off_cube=analysis.off_cube, bands=mappings),
    )
    return structs.replace(described, checksums=plan.checksums(described))


def _moved(solution: Solution, band: plan.Band) -> int:
    """The search estimates how many tiles of a recurrence have work. For a plan they are counted."""
    if not solution.model.program.occupancy:
        return solution.model.ddr_bytes(solution.point)
    from autotile.lower.moved_bytes import moved_bytes

    return moved_bytes(solution.model.program, solution.point, band.cores)


def _cores(model: Model, point: Point) -> int:
    return int(working_cores(model.program, point, model.jobs(point), model.cores))


def _mapping(solution: Solution, independent: bool = False) -> BandMapping:
    model, point = solution.model, solution.point
    return structs.replace(
        mapping_at(model.program, point, model.copies.at(point)),
        cores=model.cores if model.cores < model.program.cores else None,
        independent=independent,
        beside=tuple(map(_mapping, solution.beside.solutions if solution.beside else ())),
    )


def _lines(source: Kernel, statements: list[str]) -> list[int]:
    """A statement that a rewrite added, such as `S1_operand`, has the line of the one that it is named after."""
    origins = {name.partition("_")[0] for name in statements}
    return sorted({s.position.line for s in source.statements if s.position and s.name in origins})


def _band(solution: Solution, given: dict[str, plan.Buffer]) -> plan.Band:
    """The lifetimes of `given` buffers stand. One that is too short is left so, for the checker to find."""
    model, point = solution.model, solution.point
    program, loops = model.program, model.loops
    hoists = {
        s.buffers[0]: len(program.counts(s.hoisted, point)) for s in program.steps if isinstance(s, Move) and s.hoisted
    }
    placed = zip(with_copies(program, model.copies.at(point))[0], program.sizes(point), solution.offsets, strict=True)
    buffers = [_buffer(program, point, b, size, offset, hoists.get(b.name, 0)) for b, size, offset in placed]
    if given:
        buffers = [structs.replace(b, alloc=given[b.name].alloc, erase=given[b.name].erase) for b in buffers]
    outside = sum(not buffer.in_scratch for buffer in program.buffers)
    buffers, in_scratch = buffers[:outside], buffers[outside:]
    rings: list[plan.Buffer] = []
    for ring in program.rings:
        size, end = math.prod(program.shape(ring, point)) * ring.dtype.bits // 8, sum(r.bytes * r.copies for r in rings)
        rings.append(_buffer(program, point, ring, size, end, 0))
    peak = BufferUsageTimetable((b.name, b.memory, b.bytes * b.copies, b.alloc, b.erase) for b in buffers).peak
    levels, jobs = program.levels_used(point), model.jobs(point)
    waves = ceil_div(jobs, model.cores)
    counts = program.counts(sorted(program.jobs), point)
    split = {loops[k].name: count for (k, level), count in counts.items() if level == PART or not loops[k].ragged}
    split |= {loops[k].name: point[len(loops) + k][0] for k in sorted(program.shared) if loops[k].ragged}
    return plan.Band(
        tiles={loop.name: list(tiles[:levels]) for loop, tiles in zip(loops, point, strict=False)},
        levels=list(program.levels[:levels]),
        extents={loop.name: loop.extent for loop in loops},
        order=list(program.mapping.order),
        cores=_cores(model, point),
        split=split,
        tiles_per_core=waves,
        statements=list(program.mapping.statements),
        schedule=schedule_text(program.band),
        outer=[loop.name for loop in program.band.outer],
        flows={tensor: list(flow) for tensor, flow in program.flows.items()},
        buffers=buffers,
        peak={name: peak[name] for name in model.target.memory if name in peak},
        cycles=solution.cycles,
        single=[loops[k].name for k in sorted(program.single)],
        strip=list(program.band.named(program.tied)),
        merged=[
            loops[k].name for side, on in zip(program.sides, program.layout.merged, strict=True) if on for k in side
        ],
        dense=list(program.layout.dense_row),
        max_cores=model.cores if model.cores < program.cores else None,
        scratch=scratch_text(program.scratch),
        ragged=[loop.name for loop in loops if loop.ragged],
        stages=[stage_text(program, number) for number in range(len(program.stages))],
        rings=rings,
        in_scratch=in_scratch,
    )


def _buffer(program: Program, point: Point, buffer: Buffer, size: int, offset: int, hoist: int) -> plan.Buffer:
    return plan.Buffer(
        name=buffer.name,
        tensor=buffer.tensor,
        memory=buffer.memory,
        dtype=buffer.dtype.name,
        shape=program.shape(buffer, point),
        bytes=size,
        copies=buffer.copies,
        hoist=hoist,
        alloc=buffer.alloc,
        erase=buffer.erase,
        offset=offset,
        transposed=buffer.transposed,
    )


def stage_text(program: Program, number: int) -> str:
    stage, steps = program.stages[number], [step for step in program.steps if step.stage == number]
    moves = "store" if any(isinstance(step, Move) and step.stores for step in steps) else "load"
    work = "rescale and add" if any(isinstance(step, Operation) for step in steps) else moves
    return f"{'cube' if stage.matrix else 'vector'}: {' '.join(m.statement.name for m in stage.members) or work}"
