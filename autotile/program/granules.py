"""Which loops of a vector band are tiled in whole blocks, and where short rows can be stored densely."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from autotile.ir.affine import Affine
from autotile.ir.expr import walk
from autotile.ir.formula import gcd
from autotile.ir.kernel import BLOCK
from autotile.polyhedral.band import Band
from autotile.polyhedral.footprint import Span
from autotile.polyhedral.regions import Box, Region
from autotile.program.assembly import Assembly
from autotile.program.program import Program, Shape
from autotile.targets.schema import Target


def _lane(span: Span, assembly: Assembly) -> int | None:
    """The longest loop that steps through a dimension element by element."""
    form = span.forms[0]
    steps = [k for k, c in form.terms if abs(c) == 1] if isinstance(form, Affine) and not span.gathered else []
    loops = [k for k in span.loops if k in steps and assembly.band.loops[k].extent > 1]
    return max(loops, key=lambda k: assembly.band.loops[k].extent, default=None)


def stored_spans(box: Box) -> list[Span]:
    return [span for span in box if span.size > 1]


def set_granules(assembly: Assembly) -> None:
    """A loop that runs along the rows of its largest buffers is tiled in whole blocks of its narrowest type.

    A loop that is last only in a smaller buffer, as the rows of a softmax are in its sums, is not.
    """
    target = assembly.target
    align = target.memory[target.vector.memory].align * 8
    kinds = {(region.box, region.tensor.dtype.bits, region.tensor.fractal) for region in assembly.regions}
    rank: dict[int, int] = {}
    rows: list[tuple[int, int, int]] = []
    for box, bits, fractal in kinds:
        spans = stored_spans(box)
        count = sum(bool(span.loops) for span in spans)
        rank |= {k: max(rank.get(k, 0), count) for span in spans for k in span.loops}
        for span in spans[-2:] if fractal else spans[-1:]:
            if (loop := _lane(span, assembly)) is not None:
                rows.append((loop, len(box) if fractal else count, math.lcm(max(align // bits, 1), BLOCK**fractal)))
    aligned = {loop for loop, count, _ in rows if count >= rank[loop]}
    for loop, _, granule in rows:
        if loop in aligned - assembly.band.groups - assembly.single:
            assembly.granules[loop] = math.lcm(assembly.granules[loop], granule)
    if dense := assembly.dense:
        for loop in dense:
            assembly.granules[loop] = 1
        assembly.granules[dense[0]] = dense_granule(assembly.band, assembly.regions, dense, target)


def dense_granule(band: Band, regions: Sequence[Region], dense: Sequence[int], target: Target) -> Any:
    """The fewest steps of a dense row's first loop that fill whole blocks of the narrowest type."""
    align = target.memory[target.vector.memory].align * 8
    values = (root for m in band.members for root in (m.statement.value, m.statement.guard) if root)
    types = [*(node.dtype for value in values for node in walk(value)), *(r.tensor.dtype for r in regions)]
    row = math.prod(band.loops[k].extent for k in dense[1:]) * min(t.settled().bits for t in types)
    return align // gcd(row, align)


def dense_rows(program: Program, target: Target, gainful: bool = True) -> Iterator[tuple[int, ...]]:
    """Yield the runs of loops that can be stored as one row, so that only the whole run needs padding.

    A run ends some buffer. Every buffer that has any of its loops has them all in a row, and all but the first span
    whole dimensions. With `gainful`, yield it only if its rows would otherwise be padded and a granule of them fits
    the memory.
    """
    band, memory = program.band, target.memory[target.vector.memory]
    if program.matrix or band.recurrence or band.ragged or any(region.tensor.fractal for region in program.regions):
        return
    buffers = [buffer for buffer in program.buffers if buffer.tensor]
    shapes = sorted(dict.fromkeys(buffer.dims for buffer in buffers), key=len, reverse=True)
    bits, found = min(buffer.dtype.bits for buffer in buffers), set[tuple[int, ...]]()
    for dims in shapes:
        row = 1
        for count in range(2, len(dims) + 1):
            run = tuple(k for dim in dims[-count:] if (k := _lone_loop(dim.span)) is not None)
            if len(set(run)) < count or not all(_in_a_row(run, other, band) for other in shapes):
                break
            row *= band.loops[run[1]].extent
            padded = row * bits % (8 * memory.align) != 0
            if gainful and not (padded and math.lcm(row * bits, 8 * memory.align) <= 8 * memory.bytes):
                break
            if run not in found:
                found.add(run)
                yield run


def _in_a_row(run: tuple[int, ...], dims: Shape, band: Band) -> bool:
    """Whether a buffer has none of these loops, or has them as neighbouring dimensions that are whole but the first."""
    places = [place for place, dim in enumerate(dims) if not set(run).isdisjoint(dim.span.loops)]
    spans = [dim.span for dim in dims[places[0] : places[-1] + 1]] if places else []
    whole = all(span.size == band.loops[k].extent for span, k in zip(spans[1:], run[1:], strict=False))
    return not spans or (tuple(map(_lone_loop, spans)) == run and whole)


def _lone_loop(span: Span) -> int | None:
    form = span.forms[0]
    plain = len(span.forms) == len(span.loops) == 1 and isinstance(form, Affine) and form.plain is not None
    return span.loops[0] if plain else None
