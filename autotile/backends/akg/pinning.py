"""Carries the user's pins from the loops of a composite file to those that AKG makes of them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from msgspec import Struct

from autotile.backends.akg.schedule import Nest
from autotile.errors import Infeasible, InputError
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.pins import Pins


class Carried(Struct):
    """The user's pins, by the place of each loop in AKG's band."""

    tiles: dict[int, int] = {}
    multiples: dict[int, int] = {}  # whole inner loops were pinned, and the loop merged around them was not
    divide: set[int] = set()


def carried(pins: Pins, kernel: Kernel, nests: Sequence[Nest]) -> Carried:
    """Return the pins for AKG's loops. A merged loop's tile is the product of its parts'; inner ones stay whole."""
    sizes = {pin.loop: pin.sizes[0] for pin in pins.fix}
    divide = {name.rpartition(".")[2] for name in pins.divide}
    result = Carried()
    for name in sorted({*sizes, *divide}):
        having = (s for s in kernel.statements if name in s.loops)
        statement = max(having, key=lambda s: (math.prod(map(len, s.ranges)), len(s.loops)), default=None)
        if statement is None or len(statement.ranges[statement.loops.index(name)]) == 1:
            continue
        nest, place, merged = _merged_loop(statement, name, nests)
        first = next((k for k, (loop, _) in enumerate(merged) if loop in sizes), None)
        if place is not None and name in divide:
            result.divide.add(place)
        if first is None:
            continue
        tile = math.prod(min(sizes.get(loop, n), n) for loop, n in merged[first:])
        whole = tile == math.prod(n for _, n in merged[first:])
        if place is None or nest.loops[place].shifted or not nest.tiled:
            if not whole:
                raise Infeasible(f"{name} cannot be tiled by {sizes[name]}: {_why_whole(nest, place)}")
        else:
            (result.multiples if whole and first else result.tiles)[place] = tile
    return result


def _why_whole(nest: Nest, place: int | None) -> str:
    if place is None:
        return "AKG keeps it inside the tile"
    if nest.tiled:
        return "AKG runs a reduction over it and the ops after that in one tile"
    return "AKG does not tile its band, which starts with a sequential loop"


def _merged_loop(
    statement: Statement, name: str, nests: Sequence[Nest]
) -> tuple[Nest, int | None, list[tuple[str, int]]]:
    """The band and place of AKG's loop that holds this one, and all the loops that it holds."""
    extents = [len(r) for r in statement.ranges]
    every = ((nest, op) for nest in nests for op in nest.graph.ops)
    ops = [(nest, op) for nest, op in every if math.prod(nest.graph.domain(op)) == math.prod(extents)]
    for nest, op in sorted(ops, key=lambda pair: pair[1].result != statement.write.tensor)[:1]:
        for place, (low, high) in zip(nest.places[op.result], _strides(nest.graph.domain(op)), strict=True):
            spans = zip(statement.loops, extents, _strides(extents), strict=True)
            merged = [(loop, n) for loop, n, (start, stop) in spans if low <= start < stop <= high]
            if name in dict(merged) and low * math.prod(n for _, n in merged) == high:
                return nest, place, merged
    raise InputError(f"{name} cannot be pinned for AKG, which reshapes it into several loops")


def _strides(extents: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The elements that one step of each loop passes, and that the whole loop does."""
    return ((math.prod(extents[k + 1 :]), math.prod(extents[k:])) for k in range(len(extents)))
