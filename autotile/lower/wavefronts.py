"""The loop over a recurrence's wavefronts. Tiles whose numbers have the same sum do not depend on one another."""

from __future__ import annotations

from msgspec import structs

from autotile.ir.affine import ZERO
from autotile.ir.builder import unique
from autotile.ir.isl import Isl
from autotile.ir.kernel import relation_text
from autotile.polyhedral.band import Loop
from autotile.program.program import Point, Program


def with_wave_loop(context: Isl, program: Program, point: Point) -> Program:
    """Return the program with that loop as the last around its band, if it runs in wavefronts."""
    band, ends = program.band, list[range]()
    if not program.layout.wavefronts:
        return program
    for member in band.members:
        loops = zip(member.schedule, band.loops, point, strict=False)
        numbers = ((row - loop.start) // tiles[0] for row, loop, tiles in loops if row and loop.kind == "sequential")
        sums = context.map(relation_text(len(member.statement.loops), [sum(numbers, ZERO)]))
        ends += context.ranges(context.set(member.statement.domain).apply(sums))
    start, taken = min(values.start for values in ends), {loop.name for loop in (*band.loops, *band.outer)}
    wave = Loop(unique("wave", taken), start, max(values.stop for values in ends) - start, "wave")
    return structs.replace(program, band=structs.replace(band, outer=(*band.outer, wave)))
