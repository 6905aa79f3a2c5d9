"""Deals loops to the cores in parts. The parts of a reduction each start afresh.

They join by atomic stores where the chip has those. Otherwise each goes to the workspace, for a later band.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal

from msgspec import structs

from autotile.ir.expr import identity
from autotile.polyhedral.band import Member
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.repetition import unsplittable
from autotile.program.program import PART, Move, Program, Trips, fill_step
from autotile.targets.schema import DDR, Target


def why_not_split(analysis: Analysis, program: Program, loop: int) -> str | None:
    band = program.band
    band_loop = band.loops[loop]
    if band_loop.whole or band_loop.kind == "sequential":
        return f"it stays whole because {band_loop.whole}" if band_loop.whole else "it carries a dependence"
    if loop in program.tied:
        return "only some of its tiles run"
    if band_loop.kind == "parallel":
        return None
    if band.recurrence:
        return "it is a reduction inside a recurrence"
    for name, fill in program.zeroed.items() if not band.online else ():
        wide = next(buffer.dtype for buffer in program.buffers if buffer.name == name)
        if (narrow := fill.statement.write.element.dtype) != wide:
            return f"each part's {wide} sums would be rounded to {narrow}"
    uses = {
        member.index: {k: row.plain or 0 for k, row in enumerate(member.schedule) if row and band.loops[k].extent > 1}
        for member in band.members
    }
    for online in band.online:
        wider = {k for index, _ in online.sums for k in uses[index]} - uses[online.maximum].keys()
        if tiled := [k for k in wider if not band.loops[k].whole and band.loops[k].kind == "parallel"]:
            return f"the tiles of {band.loops[min(tiled)].name} would share one maximum"
    return unsplittable(analysis, uses, band.dependences, loop, band.online)


def combined_loops(program: Program) -> list[int]:
    """The reductions whose tiles or parts are stored apart."""
    loops = program.band.loops
    return [k for k, loop in enumerate(loops) if loop.spilled or (k in program.shared and loop.kind == "reduced")]


def reduces(member: Member, loop: int) -> bool:
    row = member.schedule[loop]
    return row is not None and row.plain in member.statement.reduced


def split_reductions(program: Program) -> dict[str, Member]:
    """Return the reductions whose parts are stored apart, by the tensor of their results."""
    combined = combined_loops(program)
    members = (member for member in program.band.members if any(reduces(member, k) for k in combined))
    return {member.statement.write.tensor: member for member in members}


def partial_results(program: Program, member: Member) -> list[Trips]:
    """Return counts whose product is the number of partial results for each element of a reduction."""
    loops = (k for k in combined_loops(program) if reduces(member, k))
    return [program.trips((k, PART)) if k in program.shared else program.tiles(k) for k in loops]


def split(program: Program, loops: Collection[int], target: Target) -> Program:
    program = structs.replace(program, shared=program.shared | frozenset(loops))
    reductions = {name: member.statement for name, member in split_reductions(program).items()}
    if not reductions:
        return program
    atomic = not program.band.online and all(
        target.has_atomic(statement.reduction or "", statement.write.element.dtype.name)
        for statement in reductions.values()
    )
    steps, cleared, flows = list(program.steps), dict(program.cleared), dict(program.flows)
    stored = set()
    for number, step in enumerate(steps):
        if isinstance(step, Move) and step.region and (tensor := step.region.tensor.name) in reductions:
            op = reductions[tensor].reduction or ""
            if step.stores:
                steps[number] = structs.replace(step, combines=op) if atomic else structs.replace(step, partial=op)
                stored.add(tensor)
            else:
                name = step.buffers[0]  # of an accumulator, which a part fills instead of loading it
                cleared[name] = identity(op, step.dtype)
                steps[number] = fill_step(target.vector, name, step.dims, step.dtype, step.slot, step.around)
                flows[tensor] = flows[tensor][1:] if flows[tensor][0] == DDR else flows[tensor]
    # A target that says nothing of its atomics is taken to let the first part replace what is there.
    starting = (m for m in program.band.members if m.statement.write.tensor in stored and not m.statement.reduction)
    fills = tuple(starting) if atomic and target.atomics is not None else ()
    return structs.replace(program, steps=tuple(steps), cleared=cleared, flows=flows, fills=fills)


def joining_of(program: Program) -> Literal["clear", "join"] | None:
    """Return the role of the extra band that a reduction in several parts needs, or None if it needs none."""
    if any(isinstance(step, Move) and step.partial for step in program.steps):
        return "join"
    return "clear" if program.fills else None
