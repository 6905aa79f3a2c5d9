"""What a tiling function returns for a band: the fields of a plan's band, with a formula for each number."""

from __future__ import annotations

from typing import Any

from autotile.dynamic.band import SymbolicBand
from autotile.ir.formula import ceil_div, equal, where
from autotile.program.hoisting import loads


def description(band: SymbolicBand) -> dict[str, Any]:
    program, point, names = band.program, band.point, [loop.name for loop in band.loops]
    return {
        "tiles": {name: list(tiles) for name, tiles in zip(names, point, strict=False)},
        "tails": {own.name: (own.extent - 1) % tiles[0] + 1 for own, tiles in zip(band.loops, point, strict=False)},
        "levels": list(program.levels),
        "extents": {loop.name: loop.extent for loop in band.loops},
        "order": list(band.form.mapping.order),
        "cores": ceil_div(band.jobs, band.waves),
        "split": {names[pair[0]]: program.trips(pair).value(point) for pair in sorted(program.jobs())},
        "tiles_per_core": band.waves,
        "tiles_on_last_core": (band.jobs - 1) % band.waves + 1,
        "statements": list(band.form.mapping.statements),
        "outer": [loop.name for loop in program.band.outer],
        "dense": list(program.layout.dense_row),
        "buffers": _buffers(band),
    }


def _buffers(band: SymbolicBand) -> list[dict[str, Any]]:
    program = band.program
    single = [equal(count, 1) * 1 for count in band.copies]
    overwritten = {own.operand: own for own in program.in_place}
    crossed = {move.buffers[0]: move.hoisted for move in loads(program).values()}
    found = []
    for n, buffer in enumerate(program.buffers):
        own = overwritten.get(n)
        erase = where(single[own.result], own.step, buffer.erase) if own else buffer.erase
        found.append(
            {
                "name": buffer.name,
                "tensor": buffer.tensor,
                "memory": buffer.memory,
                "dtype": buffer.dtype.name,
                "shape": band.shapes[n],
                "bytes": band.sizes[n],
                "copies": band.copies[n],
                "hoist": sum(program.trips(pair).value(band.point) > 1 for pair in crossed.get(buffer.name, ())),
                "alloc": where(single[n], buffer.alloc, 0),
                "erase": where(single[n], erase, len(program.steps)),
                "offset": band.placement[0][n],
            }
        )
    return found
