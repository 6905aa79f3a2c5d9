"""Which loops of a vector band are tiled in whole blocks."""

from __future__ import annotations

import math

from autotile.ir.affine import Affine
from autotile.ir.kernel import BLOCK
from autotile.memory.assembly import Assembly
from autotile.polyhedral.footprint import Span
from autotile.polyhedral.regions import Box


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
        if loop in aligned:
            assembly.granules[loop] = math.lcm(assembly.granules[loop], granule)
