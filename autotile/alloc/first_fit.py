"""The allocator's quick half: each block in turn takes the lowest offset that is free."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from autotile.alloc.blocks import Block, Budget, Group, Piece, round_up

ORDERS: list[Callable[[Block], tuple[int, int]]] = [
    lambda b: (-b.size, b.alloc),
    lambda b: (b.alloc, -b.size),
    lambda b: (b.alloc - b.erase, -b.size),
    lambda b: (-b.erase, -b.size),
]
# Hops over occupied ranges for one block in a quick pass. With no limit, many live blocks take quadratic time.
_HASTY_HOPS = 100
_SPARE_HOPS = 3_000_000  # shared among the blocks of a group, where that gives each more than _HASTY_HOPS
_HOPS_PER_STEP = 200
_HOPS_PER_PIECE = 50  # what finding and updating its nodes costs

_Edges = list[int]  # disjoint address ranges, in order: start, stop, start, stop, ...


class _Occupancy:
    """A segment tree over sections. Ranges that touch are merged, so a full memory is crossed in a few hops."""

    def __init__(self, group: Group, free: Sequence[range]) -> None:
        self.group = group
        self.bottom, self.top = free[0].start, free[-1].stop
        self.holes = [edge for below, above in pairwise(free) for edge in (below.stop, above.start)]
        self.levels = max((p.end - p.start for shape in group.shapes for p in shape), default=0).bit_length()
        self.always: defaultdict[int, _Edges] = defaultdict(list)  # taken throughout the node's sections
        self.ever: defaultdict[int, _Edges] = defaultdict(list)  # taken in any of them, by pieces that cover no more
        self.hops = 0
        self.hurried = False

    def _nodes(self, piece: Piece) -> tuple[list[int], list[int]]:
        """The nodes that make up a piece's sections, and those above its two ends."""
        inner, outer = [], []
        start, end, levels = piece.start, piece.end, self.levels
        first, last = start, end - 1
        for level in range(levels):
            if start < end:
                if start & 1:
                    inner.append(start * levels + level)
                if end & 1:
                    inner.append((end - 1) * levels + level)
                start, end = (start + 1) >> 1, end >> 1
            if level:
                outer.append(first * levels + level)
                if last != first:
                    outer.append(last * levels + level)
            first, last = first >> 1, last >> 1
        return inner, outer

    def put(self, k: int, wanted: int | None, patience: int | None = None) -> int | None:
        """Place block k at `wanted`, or else the lowest free offset. After `patience` hops it goes above all others."""
        block, always, ever = self.group.blocks[k], self.always, self.ever
        pieces = [(piece, *self._nodes(piece)) for piece in self.group.shapes[k]]
        obstacles = [(self.holes, 0, block.size)] if self.holes else []
        for (_, _, low, high), inner, outer in pieces:
            obstacles += [(edges, low, high) for edges in (*map(ever.get, inner), *map(always.get, outer)) if edges]
        self.hops += _HOPS_PER_PIECE * len(pieces)

        align, limit = block.align, self.top - block.size
        if wanted is not None:
            limit = min(limit, wanted)
        offset = round_up(self.bottom if wanted is None else max(wanted, self.bottom), align)
        hops, before = 0, None
        while offset != before and offset <= limit:
            before = offset
            for edges, low, high in obstacles:
                while (at := bisect_right(edges, offset + low)) & 1 or (at < len(edges) and edges[at] < offset + high):
                    offset = -((low - edges[at | 1]) // align) * align
                    hops += 1
                    if offset > limit:
                        break
                    if hops == patience:
                        self.hurried = True
                        tops = (e[-1] - below for e, below, _ in obstacles if e is not self.holes)
                        offset = round_up(max(offset, max(tops, default=0)), align)
        self.hops += hops
        if offset > limit:
            return None

        for (_, _, low, high), inner, outer in pieces:
            start, stop = offset + low, offset + high
            for edges in (*map(always.__getitem__, inner), *map(ever.__getitem__, inner + outer)):
                i, j = bisect_left(edges, start), bisect_right(edges, stop)
                edges[i:j] = (() if j & 1 else (stop,)) if i & 1 else ((start,) if j & 1 else (start, stop))
        return offset


def misplaced_pin(group: Group, free: Sequence[range]) -> int | None:
    """The first pinned block that is out of bounds, misaligned, or on an earlier one."""
    pinned = [(k, block.pin) for k, block in enumerate(group.blocks) if block.pin is not None]
    if not pinned:
        return None
    taken = _Occupancy(group, free)
    return next((k for k, pin in pinned if taken.put(k, pin) is None), None)


def first_fit(group: Group, free: Sequence[range], budget: Budget) -> list[int] | None:
    """Return offsets from the first order that fits, or None. Each order gets a quick pass even with no budget left."""
    hurried = []
    for order in _orders(group.blocks):
        taken = _Occupancy(group, free)
        offsets = _fill(taken, order, max(_HASTY_HOPS, _SPARE_HOPS // len(group.blocks)), None)
        budget.spent += taken.hops // _HOPS_PER_STEP
        if offsets is not None:
            return offsets
        if taken.hurried:
            hurried.append(order)
    for order in hurried:
        taken = _Occupancy(group, free)
        offsets = _fill(taken, order, None, budget.left // 2 * _HOPS_PER_STEP)
        budget.spent += taken.hops // _HOPS_PER_STEP
        if offsets is not None:
            return offsets
    return None


def _orders(blocks: Sequence[Block]) -> Iterator[list[tuple[int, int | None]]]:
    """Yield orders of (block, wanted offset): pins first, then hints in the orders that use them, then the rest."""
    pins: list[tuple[int, int | None]] = [(k, b.pin) for k, b in enumerate(blocks) if b.pin is not None]
    loose = [k for k, b in enumerate(blocks) if b.pin is None]
    for hinted in (True, False) if any(blocks[k].hint is not None for k in loose) else (False,):
        for key in ORDERS:
            order = sorted(loose, key=lambda k: key(blocks[k]))
            hints = [(k, blocks[k].hint) for k in order if hinted and blocks[k].hint is not None]
            yield [*pins, *hints, *((k, None) for k in order)]


def _fill(
    taken: _Occupancy, order: list[tuple[int, int | None]], patience: int | None, most_hops: int | None
) -> list[int] | None:
    offsets: dict[int, int] = {}
    for k, wanted in order:
        if most_hops is not None and taken.hops >= most_hops:
            return None
        if k not in offsets:
            if (offset := taken.put(k, wanted, patience)) is not None:
                offsets[k] = offset
            elif wanted is None or taken.group.blocks[k].pin is not None:
                return None
    return [offsets[k] for k in range(len(offsets))]
