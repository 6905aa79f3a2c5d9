"""Moves loads above tile loops, into packed buffers."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from msgspec import structs

from autotile.ir.affine import Affine
from autotile.program.program import Move, Program, TileLoop


def loads(program: Program) -> dict[int, Move]:
    """The transfers from DDR, by step."""
    return {
        n: step for n, step in enumerate(program.steps) if isinstance(step, Move) and step.region and not step.stores
    }


def indexing(move: Move) -> set[int]:
    """The loops on which a load's tile depends."""
    assert move.region
    return {loop for span in move.region.box for loop in span.loops}


def way_out(program: Program, move: Move) -> list[TileLoop]:
    """The tile loops around a load, from the innermost outwards. It ends at one whose tiles vary, or decide that."""
    band = program.band
    fixed = {(k, 0) for k in (*program.tied, *band.groups, *(ragged.loop for ragged in band.ragged))}
    return list(itertools.takewhile(lambda pair: pair not in fixed, program.nested(move.around)[::-1]))


def unhoistable(program: Program, tensor: str) -> str | None:
    """Return why the loads of a tensor cannot be hoisted, or None if they can."""
    for member in program.band.members:
        if member.statement.write.tensor == tensor:
            return f"{member.statement.describe(member.statement.write)} writes it inside the tile loops"
    if program.band.recurrence:
        return "its band is a recurrence, whose tiles are loaded one by one"
    stages = {move.stage for move in loads(program).values() if move.region and move.region.tensor.name == tensor}
    if any(stage is not None and not program.stages[stage].matrix for stage in stages):
        return "in a mixed band the vector unit loads it piece by piece"
    for span in (span for region in program.regions if region.tensor.name == tensor for span in region.box):
        if span.gathered and not isinstance(span.forms[0], Affine):
            return "where its tile lies is read from data"
        if span.gathered:
            return "its tile is gathered, index by index"
    return None


def hoisted(program: Program, depths: Mapping[int, int]) -> Program:
    """Return the program with each step's load hoisted over `depths[step]` loops, packed along those that index it.

    A parallel loop that is crossed runs within a job, so it is dealt to the cores in parts.
    """
    steps, shared, packed = list(program.steps), set(program.shared), {}
    for number, move in loads(program).items():
        if crossed := way_out(program, move)[: depths.get(number, 0)][::-1]:
            indexes = indexing(move)
            reused = {pair for pair in crossed if pair[0] not in indexes}
            steps[number] = structs.replace(move, around=move.around - reused, hoisted=tuple(crossed))
            packed[move.buffers[0]] = tuple(pair for pair in crossed if pair[0] in indexes)
            shared |= {k for k, level in crossed if not level and program.band.loops[k].kind == "parallel"}
    if not packed:
        return program
    buffers = tuple(
        structs.replace(buffer, packed=packed[buffer.name], alloc=0, erase=len(steps))
        if buffer.name in packed
        else buffer
        for buffer in program.buffers
    )
    in_place = tuple(operation for operation in program.in_place if buffers[operation.operand].name not in packed)
    return structs.replace(program, steps=tuple(steps), buffers=buffers, in_place=in_place, shared=frozenset(shared))
