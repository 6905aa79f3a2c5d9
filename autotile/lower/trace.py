"""Walks a tile program: which bands run, and which instructions a core then meets, on which tiles."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from autotile.ir.affine import Affine, constant
from autotile.ir.expr import Const, Expr, Op
from autotile.ir.ragged import Contents
from autotile.lower.instances import Place
from autotile.lower.ragged import has_work, past_the_end, shifted
from autotile.lower.tile_program import BandProgram, For, Instruction, Outer, Select, Tile, TileProgram, Transfer

Window = Mapping[int, range]  # by loop, the outermost tiles to run; all, for one that is left out
Body = Sequence[For | Instruction]


def band_runs(program: TileProgram) -> Iterator[tuple[int, tuple[int, ...]]]:
    """In order, each band's number with the values of its outer loops."""

    def visit(body: Sequence[Outer | int], outer: tuple[int, ...]) -> Iterator[tuple[int, tuple[int, ...]]]:
        for node in body:
            if isinstance(node, Outer):
                for value in node.values:
                    yield from visit(node.body, (*outer, value))
            elif runs_at(program.bands[node], outer):
                yield node, outer

    return visit(program.body, ())


def runs_at(band: BandProgram, outer: Sequence[int]) -> bool:
    return all(0 <= value - loop.start < loop.extent for value, loop in zip(outer, band.outer, strict=True))


def trace(
    band: BandProgram, values: list[int], window: Window, data: Contents | None = None
) -> Iterator[tuple[Instruction, Place]]:
    """`values` are those of the outer loops, then the core."""
    outer = [range(value, value + 1) for value in values[: len(band.outer)]]
    core, turns = values[-1], itertools.cycle(range(band.cores))
    bounds, ragged = data or {}, band.ragged
    partial = ragged and any(isinstance(node, Transfer) and node.workspace for node, _ in band.instructions())

    def place_of(tile: Tile, values: list[int]) -> list[range]:
        return [_between(*ends, values) for ends in tile] + outer

    def visit(body: Body, values: list[int]) -> Iterator[tuple[Instruction, Place]]:
        places: dict[int, Place] = {}
        for node in _reached(body, values):
            if isinstance(node, Instruction):
                if id(node.tile) not in places:
                    place = place_of(node.tile, values)
                    places[id(node.tile)] = shifted(band, place, bounds) if ragged else place
                if all(own := places[id(node.tile)]) or has_work(band, node, own):
                    yield _evaluated(node, values), own
            else:
                yield from iterate(node, values)

    def iterate(loop: For, values: list[int]) -> Iterator[tuple[Instruction, Place]]:
        own = _between(loop.start, loop.stop, values)
        wanted = window.get(-1 if loop.level else loop.loop, own)
        for value in range(max(own.start, wanted.start), min(own.stop, wanted.stop)):
            ended = past_the_end(band, place_of(loop.tile, [*values, value]), bounds) if loop.tile else []
            if partial:  # even a part of an empty reduction leaves its result
                ended = [k for k in ended if band.loops[k].kind != "reduced" or (k, 0) == (loop.loop, loop.level)]
            if loop.loop in ended:
                break
            if not ended and (not loop.deals or next(turns) == core):
                yield from visit(loop.body, [*values, value])

    return visit(band.body, values)


def _evaluated(instruction: Instruction, values: list[int]) -> Instruction:
    if instruction.vector_core:
        instruction = replace(instruction, vector_core=constant(int(instruction.vector_core.evaluate(values))))
    if isinstance(instruction, Transfer) and instruction.part:
        return replace(instruction, part=constant(int(instruction.part.evaluate(values))))
    if isinstance(instruction, Select):
        return replace(instruction, slot=constant(int(instruction.slot.evaluate(values))))
    return instruction


def estimate(body: Body, values: list[int], count: Callable[[list[Instruction]], int], limit: int) -> int:
    """The sum of `count` over the loop bodies of a trace, without walking it. It gives up above `limit`."""
    nodes = list(_reached(body, values))
    total = count([node for node in nodes if isinstance(node, Instruction)])
    for node in (node for node in nodes if isinstance(node, For)):
        for value, times in representatives(_between(node.start, node.stop, values)):
            if total <= limit:
                total += times * estimate(node.body, [*values, value], count, limit // times)
    return total


def representatives(values: range) -> list[tuple[int, int]]:
    """Iterations, and how many each stands for. That is exact but for a loop whose work varies in its interior."""
    if len(values) <= 3:
        return [(value, 1) for value in values]
    middle, inner = values[len(values) // 2], len(values) - 2
    return [(middle, inner), (values[0], 1), (values[-1], 1)]


def _between(start: Affine, stop: Affine, values: list[int]) -> range:
    return range(int(start.evaluate(values)), int(stop.evaluate(values)))


def _reached(body: Body, values: list[int]) -> Iterator[For | Instruction]:
    for node in body:
        if not isinstance(node, For | Transfer) or node.condition is None or _value(node.condition, values):
            yield node


def _value(condition: Expr, values: list[int]) -> object:
    if isinstance(condition, Affine):
        return condition.evaluate(values)
    if isinstance(condition, Const):
        return condition.value
    assert isinstance(condition, Op)
    args = [_value(arg, values) for arg in condition.args]
    if condition.op in ("and", "or", "cast"):
        return (any if condition.op == "or" else all)(args)
    return getattr(operator, condition.op)(*args)
