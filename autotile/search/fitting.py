"""The least tiles of a structure, which show whether it fits at all."""

from __future__ import annotations

import math

from autotile.ir.affine import Affine
from autotile.ir.formula import ceil_div
from autotile.model.model import SAME, Model, Pinned
from autotile.polyhedral.footprint import Span
from autotile.program.program import Point, Program


def cases(model: Model) -> list[Pinned]:
    """The pins of each side of the GEMM rule: every parallel loop has equal tiles, or every reduction is whole."""
    program, pinned = model.program, model.structure.tiles
    if not program.matrix or program.stages:
        return [pinned]
    equal, unsplit = list(pinned), list(pinned)
    for loop, (outer, inner, *rest) in enumerate(pinned):
        if model.loops[loop].kind == "reduced":
            unsplit[loop] = (outer or program.whole_tile(loop), inner, *rest)
        else:
            equal[loop] = (outer or inner or None, inner or SAME, *rest)
    reduced = [k for k, loop in enumerate(model.loops) if loop.kind == "reduced"]
    if any(k in program.shared or (pinned[k][0] or math.inf) < model.loops[k].extent for k in reduced):
        return [equal]
    # An operand that skips L1 is fetched for each inner tile, so a larger outer one gains no more than a hoist.
    sides = [k for k in program.matrix[:2] if program.whole_tile(k) > program.granules[k]]
    if program.layout.bypass and not any(pinned[k][0] for k in sides):
        return [equal]
    return [unsplit] if all(pinned[k][0] for k in reduced) else [equal, unsplit]


def least_tiles(program: Program, pinned: Pinned) -> Point:
    """Each free tile at its smallest."""
    tiling = []
    for loop, pins in enumerate(pinned):
        tiles: list[int] = []
        for level, pin in enumerate(pins):
            smallest = next(filter(None, pins[level:]), min(program.granules[loop], program.whole_tile(loop)))
            tiles.append(tiles[-1] if pin == SAME else smallest)
        tiling.append(tuple(tiles))
    return tuple(tiling)


def completed(model: Model, tiling: Point, thrifty: bool) -> Point:
    """With parts and copies. To be `thrifty` with memory is to take many parts and single copies."""
    parts = []
    for k, loop in enumerate(model.loops):
        allowed, tiles = model.structure.parts.get(k, range(1, 2)), ceil_div(loop.extent, tiling[k][0])
        many = thrifty and k not in model.structure.gathered
        parts.append((max(min(allowed[-1], tiles - 1), allowed[0]) if many else allowed[0],))
    return (*tiling, *parts, *((1 if thrifty else most,) for most in model.copies.most.values()))


def least_points(model: Model) -> list[Point]:
    """If anything fits, then as a rule one of these does."""
    tilings = [least_tiles(model.program, pinned) for pinned in cases(model)]
    if written := model.structure.written:
        tilings = [written.least(model.program, tiling) for tiling in tilings]
    return [completed(model, tiling, True) for tiling in tilings]


def never_fits(model: Model) -> bool:
    """Whether its least tiles overflow, and larger ones only take more. That is quick to see, unlike its cost."""
    buffers = model.program.buffers
    rising = all(not b.packed and all(grows(dim.span) for dim in b.dims) for b in buffers)
    tilings = (least_tiles(model.program, pinned) for pinned in cases(model))
    return rising and all(model.overflows(completed(model, tiling, True)) for tiling in tilings)


def grows(span: Span) -> bool:
    """Whether it is at least as wide as each of its loops' tiles."""
    return span.gathered or all(isinstance(form, Affine) and form.linear for form in span.forms)
