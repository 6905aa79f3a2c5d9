"""AKG's `dim` attribute: groups of `band axis l1_tile l0_tile`, which AKG applies by position."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from autotile.ir.formula import ceil_div
from autotile.ir.kernel import BLOCK
from autotile.ir.plan import Band, Plan
from autotile.program.program import Program
from autotile.search.planner import Planning

Group = tuple[int, int, int]  # a loop's extent, and its outer and inner tile


def dim_string(planning: Planning, plan: Plan) -> str:
    """Return the string for the plan's loops as they are, not as AKG would reschedule them."""
    pairs = zip(planning.bands, plan.numbered_bands, strict=True)
    return groups_text([group[1:] for group in _groups(solved.model.program, band)] for solved, band in pairs)


def groups_text(bands: Iterable[Sequence[tuple[int, int]]]) -> str:
    """Return the string for these tiles. A band of scalars gets one group too, since AKG wants it."""
    return " ".join(
        f"{index} {axis} {outer} {inner}"
        for index, groups in enumerate(bands)
        for axis, (outer, inner) in enumerate(groups or [(1, 1)])
    )


def _groups(program: Program, band: Band) -> list[Group]:
    if not program.matrix:
        groups = ((band.extents[name], tiles[0], tiles[-1]) for name, tiles in band.tiles.items())
        return [group for group in groups if group[0] > 1]
    m, n, k = (program.band.loops[place].name for place in program.matrix)
    return matmul_groups(band.extents, band.tiles, (m, n, k), program.granules[program.matrix[2]])


def matmul_groups(
    extents: Mapping[str, int],
    tiles: Mapping[str, Sequence[int]],
    sides: Sequence[str] = ("m", "n", "k"),
    depth: int = BLOCK,
) -> list[Group]:
    """Return groups for the batch, no, mo, mi, ni and ko, the outer ones in blocks. Loops of 1 have none."""

    def in_blocks(name: str, block: int) -> list[Group]:
        extent, outer, inner = (ceil_div(size, block) for size in (extents[name], *tiles[name][:2]))
        return [(extent, outer, inner)] * (extent > 1)

    m, n, k = sides
    batch = [group for name in tiles if name not in sides for group in in_blocks(name, 1)]
    blocks = [*in_blocks(n, BLOCK), *in_blocks(m, BLOCK), *[(BLOCK, BLOCK, BLOCK)] * 2]
    return [*batch, *blocks, *(in_blocks(k, depth) or [(depth, depth, depth)])]  # with no ko, the position is ki's
