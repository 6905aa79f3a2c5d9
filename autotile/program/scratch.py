"""A kernel author's private space, which may grow with the tiles: a buffer for each term, which no step touches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from autotile.ir.affine import ZERO, constant, iterator
from autotile.ir.builder import unique
from autotile.ir.dtypes import u8
from autotile.ir.space import Scratch
from autotile.polyhedral.band import Band
from autotile.polyhedral.footprint import Piece, Span
from autotile.program.program import Buffer, Dim
from autotile.targets.schema import DDR, Target

UNBOUNDED = 1 << 50  # the size of a span that belongs to no tensor


def terms_in_band(terms: Iterable[Scratch], band: Band, buffers: Mapping[str, Buffer]) -> tuple[Scratch, ...]:
    """Return the terms whose memory and loops the band has."""
    memories, loops = {buffer.memory for buffer in buffers.values()} - {DDR}, {loop.name for loop in band.loops}
    return tuple(term for term in terms if term.memory in memories and loops.issuperset(term.loops))


def scratch_buffers(
    terms: Iterable[Scratch], band: Band, buffers: Mapping[str, Buffer], target: Target, steps: int
) -> Iterator[Buffer]:
    """Yield a buffer for each term, with a dimension for each loop's tile. The last holds the bytes, and is padded."""
    numbers, taken = {loop.name: k for k, loop in enumerate(band.loops)}, set(buffers)
    for term in terms:
        level = max(dim.level for buffer in buffers.values() if buffer.memory == term.memory for dim in buffer.dims)
        loops: list[tuple[int, ...]] = [(numbers[name],) for name in term.loops] or [()]
        dims = []
        for place, along in enumerate(loops, 1):
            last = place == len(loops)
            width = (iterator(0) if along else constant(1)) * (term.bytes if last else 1)
            span = Span(UNBOUNDED, (ZERO,), along, (Piece((), width),))
            dims.append(Dim(span, level, (1,) * len(along), target.memory[term.memory].align if last else 1))
        taken.add(name := unique(f"scratch_local_{term.memory}", taken))
        yield Buffer(name, "", term.memory, u8, tuple(dim.span for dim in dims), tuple(dims), erase=steps)
