"""DMA descriptors: a burst, and any number of stride levels around it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from autotile.ir.kernel import BLOCK


class Level(NamedTuple):
    """`count` repeats, `near` elements apart in the buffer and `far` apart at the other end."""

    repeats: int
    near: int
    far: int


class Descriptor(NamedTuple):
    """All in elements. Levels are outermost first; the last counts the bursts of one instruction."""

    near: int
    far: int
    burst: int
    levels: tuple[Level, ...] = ()

    @property
    def elements(self) -> int:
        return self.burst * math.prod(level.repeats for level in self.levels)


def describe(near: int, far: int, levels: Sequence[Level]) -> Descriptor:
    """Levels in any order. Those that continue each other at both ends are merged."""
    merged = [Level(1, 1, 1)]  # the burst
    for count, near_stride, far_stride in sorted(
        (own for own in levels if own.repeats > 1), key=lambda own: abs(own.far)
    ):
        if far_stride < 0:  # the same elements, from the other end
            near, far = near + (count - 1) * near_stride, far + (count - 1) * far_stride
            near_stride, far_stride = -near_stride, -far_stride
        inner = merged[-1]
        if (near_stride, far_stride) == (inner.repeats * inner.near, inner.repeats * inner.far):
            merged[-1] = inner._replace(repeats=inner.repeats * count)
        else:
            merged.append(Level(count, near_stride, far_stride))
    return Descriptor(near, far, merged[0].repeats, tuple(merged[:0:-1]))


def within_limits(descriptor: Descriptor, max_burst: int | None, max_bursts: int | None) -> Iterator[Descriptor]:
    """Split so that no burst is longer, and no instruction has more of them, than the target allows."""
    near, far, burst, levels = descriptor
    if max_burst and burst > max_burst:
        if not levels:  # one long run becomes several bursts of one instruction
            count, burst = divmod(burst, max_burst)
            yield from within_limits(
                Descriptor(near, far, max_burst, (Level(count, max_burst, max_burst),)), None, max_bursts
            )
            yield from [Descriptor(near + count * max_burst, far + count * max_burst, burst)] * (burst > 0)
            return
        for done in range(0, burst, max_burst):
            part = Descriptor(near + done, far + done, min(max_burst, burst - done), levels)
            yield from within_limits(part, None, max_bursts)
    elif max_bursts and levels and levels[-1].repeats > max_bursts:
        *outer, rows = levels
        for done in range(0, rows.repeats, max_bursts):
            some = rows._replace(repeats=min(max_bursts, rows.repeats - done))
            yield Descriptor(near + done * rows.near, far + done * rows.far, burst, (*outer, some))
    else:
        yield descriptor


def within_pitch(descriptor: Descriptor, max_pitch: int | None) -> Iterator[Descriptor]:
    """A descriptor for each step of the levels that stride further at the far end than the target allows."""
    near, far, burst, levels = descriptor
    wide = [level for level in levels if max_pitch and level.far > max_pitch]
    kept = tuple(level for level in levels if level not in wide)
    starts = [(near, far)]
    for level in wide:
        starts = [(a + n * level.near, b + n * level.far) for a, b in starts for n in range(level.repeats)]
    return (Descriptor(a, b, burst, kept) for a, b in starts)


def runs(near: Any, far: Any) -> Iterator[Descriptor]:
    """For elements given one by one, as arrays of addresses: a burst for each stretch that is contiguous."""
    starts = [0, *(np.flatnonzero((np.diff(near) != 1) | (np.diff(far) != 1)) + 1).tolist(), len(near)]
    return (Descriptor(int(near[a]), int(far[a]), b - a) for a, b in itertools.pairwise(starts) if b > a)


class Layout(NamedTuple):
    """How the far end of a transfer is stored: by strides, or with its last two axes in blocks."""

    strides: tuple[int, ...]
    rows: int | None = None  # of a FRACTAL_NZ matrix

    @staticmethod
    def of(shape: Sequence[int], fractal: bool = False) -> Layout:
        return Layout(tuple(math.prod(shape[k + 1 :]) for k in range(len(shape))), shape[-2] if fractal else None)

    def address(self, index: Sequence[Any]) -> Any:
        if self.rows is None:
            return sum(i * stride for i, stride in zip(index, self.strides, strict=True))
        *batch, row, column = index
        inside = (column // BLOCK * self.rows + row) * BLOCK + column % BLOCK
        return inside + sum(i * stride for i, stride in zip(batch, self.strides, strict=False))

    def strided(
        self, near: int, index: Sequence[int], axes: Sequence[tuple[int, int, Sequence[int]]]
    ) -> Iterator[Descriptor]:
        """From `index` on, along axes of (count, stride in the buffer, step in each subscript).

        In a fractal matrix, one axis at most may step through the columns, by 1.
        """
        strides = self.strides if self.rows is None else (*self.strides[:-2], BLOCK, 1)
        levels = [Level(n, own, sum(c * s for c, s in zip(steps, strides, strict=True))) for n, own, steps in axes]
        across = [k for k, (count, _, steps) in enumerate(axes) if self.rows and steps[-1] and count > 1]
        if not across or self.rows is None:
            yield describe(near, self.address(index), levels)
            return
        columns, done = levels.pop(across[0]), 0
        while done < columns.repeats:  # a partial block, whole blocks, a partial block
            column, left = index[-1] + done, columns.repeats - done
            width = min(BLOCK - column % BLOCK, left)
            blocks = left // BLOCK if width == BLOCK else 1
            parts = [columns._replace(repeats=width), Level(blocks, columns.near * BLOCK, self.rows * BLOCK)]
            yield describe(near + done * columns.near, self.address([*index[:-1], column]), levels + parts)
            done += width * blocks
