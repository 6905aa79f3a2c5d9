"""AKG's `dim` attribute: groups of `band axis l1_tile l0_tile`, which AKG applies by position."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from autotile.ir.kernel import BLOCK
from autotile.ir.plan import Band, Plan
from autotile.memory.program import Program, ceil_div
from autotile.solve.planner import Planning


def dim_string(planning: Planning, plan: Plan) -> str:
    return " ".join(
        f"{index} {axis} {outer} {inner}"
        for index, (solved, band) in enumerate(zip(planning.bands, plan.bands, strict=True))
        for axis, (outer, inner) in enumerate(list(_axes(solved.model.program, band)) or [(1, 1)])
    )


def _axes(program: Program, band: Band) -> Iterator[tuple[int, int]]:
    """AKG has no axis for a loop of one iteration. Its matmul is batch, no, mo, mi, ni, ko, in blocks."""
    loops = program.band.loops
    for k, loop in enumerate(loops):
        if loop.extent > 1 and k not in (program.matrix or ()):
            yield band.tiles[loop.name][0], band.tiles[loop.name][-1]
    if program.matrix:

        def in_blocks(k: int, block: int) -> Iterator[tuple[int, int]]:
            outer, inner = band.tiles[loops[k].name]
            if loops[k].extent > block:
                yield ceil_div(outer, block), ceil_div(inner, block)

        m, n, k = program.matrix
        yield from (*in_blocks(n, BLOCK), *in_blocks(m, BLOCK), (BLOCK, BLOCK), (BLOCK, BLOCK))
        depth = program.granules[k]
        yield from list(in_blocks(k, depth)) or [(depth, depth)]  # with no ko, the position is ki's


def groups_text(bands: Iterable[Sequence[tuple[int, int]]]) -> str:
    """AKG wants a group even for a band of scalars."""
    return " ".join(
        f"{index} {axis} {outer} {inner}"
        for index, groups in enumerate(bands)
        for axis, (outer, inner) in enumerate(groups or [(1, 1)])
    )


def matmul_groups(band: Band) -> list[tuple[int, int, int]]:
    """The extent and the two tiles of each of AKG's loops, for a band whose product runs over m, n and k."""

    def in_blocks(name: str, block: int) -> list[tuple[int, int, int]]:
        extent, outer, inner = (-(-n // block) for n in (band.extents[name], *band.tiles[name][:2]))
        return [(extent, outer, inner)] * (extent > 1)

    batch = [group for name in band.tiles if name not in ("m", "n", "k") for group in in_blocks(name, 1)]
    block = [(BLOCK, BLOCK, BLOCK)]
    return [*batch, *in_blocks("n", BLOCK), *in_blocks("m", BLOCK), *block, *block, *(in_blocks("k", BLOCK) or block)]
