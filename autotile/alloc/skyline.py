"""A placement that is built from the bottom up, with what can be inferred about the blocks still to come.

If there is a placement, there is one in which no block can move to a lower offset, and only such are considered.
So a block that is not at its `base`, the lowest offset clear of all that is placed, is above a block still to come.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotile.alloc.blocks import Group, round_up

Ints = NDArray[np.int64]
FAR = 1 << 61
_CACHED_MEETINGS = 1 << 21


class _Meetings(NamedTuple):
    """Each piece of another block that is live with a piece of this one."""

    who: Ints
    over: Ints  # how much higher the other's offset is when its piece lies on ours
    under: Ints  # how much higher ours is when our piece lies on the other's


class Skyline:
    """The state of the search. Blocks are numbered as in the group, in the order of their first sections."""

    def __init__(self, group: Group, free: Sequence[range]) -> None:
        blocks, shapes, grain = group.blocks, group.shapes, group.grain
        self.start = _ints(shape[0].start for shape in shapes)
        self.end = _ints(shape[-1].end for shape in shapes)
        self.size = _ints(round_up(b.size, grain) for b in blocks)
        self._blocks, self._shapes = blocks, shapes
        self.align = _ints(b.align for b in blocks)
        self._limit = _ints(free[-1].stop - b.size if b.pin is None else b.pin for b in blocks)
        self._holes = [(below.stop, above.start) for below, above in pairwise(free)]
        self._grain = grain
        self.top = round_up(free[-1].stop, grain)
        self.solid = np.array([len(shape) == 1 for shape in shapes])
        self.pinned = np.array([b.pin is not None for b in blocks])
        # A window above its block's offset can rest on a block with a higher offset, so such blocks hook together.
        self._hooked = np.array([any(piece.low for piece in shape) for shape in shapes])
        self.has_hooks = bool(self._hooked.any())
        self._uneven = any(b.align != grain for b in blocks)
        self._fenced = bool(self._holes) or self.has_hooks or bool(self.pinned.any())
        whole = all(p.high == size for shape, size in zip(shapes, self.size, strict=True) for p in shape)
        self.can_swap = whole and not (self._uneven or self._fenced) and self.top == free[-1].stop

        pieces = np.array([(k, *piece) for k, shape in enumerate(shapes) for piece in shape], np.int64)
        self._owner, self._first, self._last, self._low, self._high = pieces.T.copy()
        lengths = self._last - self._first
        sections = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - self._last, lengths)
        self._tenants = np.repeat(self._owner, lengths)[np.argsort(sections, kind="stable")]
        self.first_tenant = np.concatenate([[0], np.bincount(sections).cumsum()])
        self._twin = _classes((*shape, b.size, b.align, b.pin) for b, shape in zip(blocks, shapes, strict=True))
        self._span = _classes(shape[0][:2] if len(shape) == 1 else k for k, shape in enumerate(shapes))
        self._unit = math.gcd(
            *(n for b in blocks for n in (b.size, b.pin or 0, b.align if b.align > 1 else 0)),
            *(n for shape in shapes for piece in shape for n in piece[2:]),
            *(room.start for room in free),
        )
        self._met: dict[int, _Meetings] = {}
        self._cached = 0
        self.chores = 0  # calls that handle one block, for the count of steps

        self.load = _ints(group.loads)  # of the blocks to come
        self.offset = _ints(FAR if b.pin is None else b.pin for b in blocks)
        self.base = _ints(round_up(free[0].start, b.align) if b.pin is None else b.pin for b in blocks)
        self._clear = np.full(len(blocks), FAR, np.int64)  # up to here, the base can rise and hit nothing
        for k in range(len(blocks)) if self._fenced else ():
            self._settle(k)
        self.least = self.base.copy()  # over the base for a block that waits for another; FAR once it is placed
        self.trail: list[tuple[Ints, Ints | slice, Ints]] = []

    def undo(self, mark: int) -> None:
        while len(self.trail) > mark:
            array, where, values = self.trail.pop()
            array[where] = values

    def _save(self, where: Ints | slice, *arrays: Ints) -> None:
        self.trail += [(array, where, array[where].copy()) for array in arrays]

    def _meetings(self, k: int) -> _Meetings:
        if k not in self._met:
            if self._cached > _CACHED_MEETINGS:
                self._met, self._cached = {}, 0
            parts = []
            for start, end, low, high in self._shapes[k]:
                met = np.flatnonzero((self._first < end) & (self._last > start) & (self._owner != k))
                parts.append((self._owner[met], high - self._low[met], self._high[met] - low))
                self.chores += 1 + len(self._owner) // 10_000
            self._met[k] = _Meetings(*map(np.concatenate, zip(*parts, strict=True)))
            self._cached += len(self._met[k].who)
        return self._met[k]

    def _settle(self, k: int) -> None:
        """Raise a base past the pins, the holes and the hooks in its way."""
        who, over, under = self._meetings(k)
        fixed = np.flatnonzero(self.offset[who] < FAR)
        offsets, size = self.offset[who[fixed]], self._blocks[k].size
        barred = [*zip((offsets - over[fixed]).tolist(), (offsets + under[fixed]).tolist(), strict=True)]
        barred += [(start - size, stop) for start, stop in self._holes]
        self.chores += 1 + len(barred) // 32
        align, clear = int(self.align[k]), FAR
        base = round_up(int(self.base[k]), align)
        for after, before in sorted(barred):
            if base <= after:
                clear = after
                break
            base = max(base, round_up(before, align))
        self.base[k], self._clear[k] = base, clear

    def fix(self, members: Ints, offsets: Ints) -> None:
        """Place blocks that meet none of those still to come."""
        self._save(members, self.offset, self.least)
        self.offset[members], self.least[members] = offsets, FAR

    def put(self, k: int) -> None:
        """Place a block at its base, which is the lowest among the blocks that it meets."""
        base, least, offset = self.base, self.least, self.base[k]
        self._save(slice(k, k + 1), self.offset, least)
        self.offset[k], least[k] = offset, FAR
        self._save(slice(self.start[k], self.end[k]), self.load)
        for start, end, low, high in self._shapes[k]:
            self.load[start:end] -= high - low

        who, over, _ = self._meetings(k)
        coming = least[who] < FAR
        who, over = who[coming], over[coming]
        self._save(who, base, least)
        if self.can_swap:
            # Such a block, right on top of k, could swap with it, and it is already ruled out at k's offset.
            swaps = who[(self._span[who] == self._span[k]) & (base[who] == offset) & (least[who] > offset)]
            least[swaps] = np.maximum(least[swaps], offset + self.size[k] + 1)
        if self._fenced:
            self._save(who, self._clear)
        if self.has_hooks:
            hooks = self._hooked[who] | self._hooked[k]
            self._clear[who[hooks]] = -FAR
            over = np.where(hooks, -FAR, over)
        np.maximum.at(base, who, offset + over)
        if self._uneven:
            base[who] += -base[who] % self.align[who]
        if self._fenced:
            for other in who[base[who] > self._clear[who]].tolist():
                self._settle(other)
        least[who] = np.maximum(least[who], base[who])

    def rule_out(self, k: int, members: Ints) -> None:
        """Record that block k is not at its base, and so neither is any identical block."""
        offset = int(self.base[k])
        twins = members[(self._twin[members] == self._twin[k]) & (self.least[members] == offset)]
        self._save(twins, self.least, self.base, self._clear)
        if not self._hooked[k]:
            self.least[twins] = offset + 1
            return
        # It cannot wait for what it will rest on, which may be placed later. It tries each offset in turn.
        higher = max(self._support(k, offset), offset + self._unit)
        for twin in twins.tolist():
            self.base[twin] = min(higher, self.top)
            self._settle(twin)
        self.least[twins] = self.base[twins]

    def _support(self, k: int, level: int) -> int:
        """Return the least offset at which block k rests on an unplaced block that keeps it from its base."""
        who, over, under = self._meetings(k)
        others = np.maximum(self.least[who], level)
        self.chores += 1
        if not (others - over < self.base[k]).any():
            return self.top
        return min(int((others + under).min()), self.top)

    def lowest(self, members: Ints) -> Ints | None:
        """The blocks that can go next, all at one offset. None if some block has nowhere left to go."""
        least = self.least[members]
        ready = least == self.base[members]
        level = int(least.min(where=ready, initial=FAR))
        if level == FAR:
            return None
        low = least <= level + 1
        if len(waiting := members[low & ~ready]):
            self._save(waiting, self.least)
            for k in waiting.tolist():
                self.least[k] = max(self.least[k], self._support(k, level))
        if (self.least[members] > self._limit[members]).any():
            return None
        return members.compress(ready & (least == level))

    def floors(self, start: int, end: int) -> tuple[Ints, Ints]:
        """For each section, the offset below which nothing more can go, and the bytes that may yet be wasted."""
        first = self.first_tenant[start : end + 1]
        floors = np.minimum.reduceat(self.least.take(self._tenants[first[0] : first[-1]]), first[:-1] - first[0])
        slack = np.maximum(self.top - floors, 0) - self.load[start:end]
        for edges in self._holes:
            low, high = (round_up(edge, self._grain) for edge in edges)
            slack -= np.clip(high - floors, 0, high - low)
        return floors, slack


def _ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int64)


def _classes(keys: Iterable[Hashable]) -> Ints:
    numbers: dict[Hashable, int] = {}
    return _ints(numbers.setdefault(key, len(numbers)) for key in keys)
