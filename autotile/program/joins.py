"""The small kernel that a split reduction needs beside it, to clear its results first or to join them after."""

from __future__ import annotations

import math

from autotile.ir.affine import ZERO, iterator
from autotile.ir.expr import Load, substitute
from autotile.ir.kernel import Kernel
from autotile.polyhedral.band import Member
from autotile.polyhedral.dependences import Analysis
from autotile.program.program import Move, Point, Program
from autotile.program.splitting import joining_of, partial_results, split_reductions
from autotile.rewrite.joins import Partial, clearing, joining
from autotile.rewrite.vector_types import with_vector_types
from autotile.targets.schema import Target


def result_parts(program: Program, point: Point) -> dict[str, int]:
    """Return the number of partial results of each split reduction, by its tensor."""
    return {
        name: math.prod(int(trips.value(point)) for trips in partial_results(program, member))
        for name, member in split_reductions(program).items()
    }


def parts_to_join(program: Program, point: Point) -> dict[str, int]:
    """Return `result_parts`, or nothing if the band needs no other beside it."""
    role, counts = joining_of(program), result_parts(program, point)
    return counts if role and (max(counts.values()) > 1 or (role == "join" and program.cleared)) else {}


def small_kernel(kernel: Kernel, target: Target, program: Program, counts: dict[str, int]) -> Analysis:
    """Return the analysis of the kernel that clears or joins so many parts of each result."""
    fills = [member.statement for member in program.fills]
    return Analysis(with_vector_types(clearing(kernel, fills) if fills else _joining(kernel, program, counts), target))


def _joining(kernel: Kernel, program: Program, counts: dict[str, int]) -> Kernel:
    band = program.band
    stores = [step for step in program.steps if isinstance(step, Move) and step.partial and step.region]
    continuing = {step.region.tensor.name: step.buffers[0] in program.cleared for step in stores if step.region}
    weighted = {index: online for online in band.online for index, _ in online.sums}
    partials = []
    for name, member in split_reductions(program).items():
        if name in continuing:
            online = weighted.get(member.index)
            maximum = _as_seen_by(member, band.member[online.maximum]) if online else None
            scale = online.scale if online else 1
            partials.append(Partial(member.statement, counts[name], continuing[name], maximum, scale))
    return joining(kernel, partials, len(band.outer), stores[0].path.block)


def _as_seen_by(reader: Member, writer: Member) -> Load:
    """The element that one member writes, in the iterators of another."""
    outer = map(iterator, range(len(reader.iterators)))
    places = [*(row or ZERO for row in reader.schedule), *outer]
    element = substitute(writer.statement.write.element, writer.iterators)
    return substitute(element, places)
