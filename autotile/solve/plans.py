"""Writes solved bands out as Plans."""

from __future__ import annotations

import math

from autotile.ir import plan
from autotile.ir.timetable import BufferUsageTimetable
from autotile.memory.program import Move, ceil_div
from autotile.polyhedral.notation import schedule_text
from autotile.polyhedral.traffic import elements_moved
from autotile.solve.model import Model
from autotile.solve.planner import Planning
from autotile.solve.pool import Solution


def best_plans(planning: Planning, count: int) -> list[plan.Plan]:
    """Bands are independent, so the best plans are the cheapest sums of their best tilings."""
    choices: list[tuple[int, tuple[int, ...]]] = [(0, ())]
    for band in planning.bands:
        longer = (
            (cycles + solution.cycles, (*picks, rank))
            for place, (cycles, picks) in enumerate(choices, 1)
            for rank, solution in enumerate(band.outcome.solutions[: count // place])
        )
        choices = sorted(longer)[:count]
    return [
        _plan(planning, [band.outcome.solutions[rank] for band, rank in zip(planning.bands, picks, strict=True)])
        for _, picks in choices
    ]


def _plan(planning: Planning, solutions: list[Solution]) -> plan.Plan:
    kernel = planning.analysis.kernel
    bands, ddr_bytes, exact, workspace = [], 0, True, {}
    for solved, solution in zip(planning.bands, solutions, strict=True):
        program = solved.model.program
        bands.append(_band(solved.model, solution))
        for move in program.steps:
            if not isinstance(move, Move) or not move.region:
                continue
            tensor = move.region.tensor
            tiles = [own[: move.dims[0].level + 1] for own in solution.tiling]
            elements, certain = elements_moved(planning.analysis, program.band, move.region, tiles, move.stores)
            ddr_bytes, exact = ddr_bytes + ceil_div(elements * tensor.dtype.bits, 8), exact and certain
            if tensor.role == "temporary":
                workspace[tensor.name] = ceil_div(math.prod(tensor.shape) * tensor.dtype.bits, 8)
    cycles = sum(band.cycles for band in bands)
    return plan.Plan(
        format=plan.FORMAT,
        kernel=kernel.name,
        target=planning.target.name,
        sizes=dict(kernel.sizes),
        status="optimal" if cycles == planning.lower_bound else "feasible",
        goal="cycles",
        cycles=cycles,
        lower_bound=planning.lower_bound,
        ddr_bytes=ddr_bytes,
        ddr_exact=exact,
        workspace_bytes=sum(workspace.values()),
        capacity={name: memory.bytes for name, memory in planning.target.memory.items()},
        bands=bands,
    )


def _band(model: Model, solution: Solution) -> plan.Band:
    program, tiling = model.program, solution.tiling
    loops = program.band.loops
    buffers = [
        plan.Buffer(
            b.name,
            b.tensor,
            b.memory,
            b.dtype.name,
            b.shape(tiling),
            size,
            b.copies,
            0,
            b.alloc,
            b.erase,
            offset,
        )
        for b, size, offset in zip(program.buffers, program.sizes(tiling), solution.offsets, strict=True)
    ]
    peak = BufferUsageTimetable((b.name, b.memory, b.bytes * b.copies, b.alloc, b.erase) for b in buffers).peak
    parts = {
        loop.name: ceil_div(loop.extent, t[0]) for loop, t in zip(loops, tiling, strict=True) if loop.kind == "parallel"
    }
    waves = ceil_div(math.prod(parts.values()), model.cores)
    return plan.Band(
        tiles={loop.name: list(tiles) for loop, tiles in zip(loops, tiling, strict=True)},
        levels=list(program.levels),
        extents={loop.name: loop.extent for loop in loops},
        order=[loops[k].name for k in program.band.order],
        cores=ceil_div(math.prod(parts.values()), waves),
        split={name: count for name, count in parts.items() if count > 1},
        tiles_per_core=waves,
        statements=[member.statement.name for member in program.band.members],
        schedule=schedule_text(program.band),
        outer=[loop.name for loop in program.band.outer],
        flows={tensor: list(flow) for tensor, flow in program.flows.items()},
        buffers=buffers,
        peak={name: peak[name] for name in model.target.memory if name in peak},
        cycles=solution.cycles,
    )
