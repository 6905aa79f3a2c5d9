"""Gives each buffer an address, so that no two that are live together overlap."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autotile.alloc.blocks import Block, Budget, Group, groups, round_up
from autotile.alloc.first_fit import first_fit, misplaced_pin

PLAN_STEPS = 200
_SLICE = 400  # blocks in one slice of a long group
_MOST_SLICES = 8  # the most slices that are searched together


def place(blocks: Sequence[Block], free: Sequence[range], steps: int | Budget = PLAN_STEPS) -> list[int] | None:
    """Return offsets within the ascending `free` ranges, or None. Try first fit, then search for `steps` steps.

    Pass a `Budget` as `steps` to learn how many were taken, and whether None is proved.
    """
    budget = steps if isinstance(steps, Budget) else Budget(steps)
    if not blocks:
        return []
    offsets: dict[int, int] = {}
    if len(free) == 1 and all(b.alloc < b.erase and b == Block(b.size, b.alloc, b.erase) for b in blocks):
        # Those that live throughout lose nothing by being stacked at the bottom.
        first, last, top = min(b.alloc for b in blocks), max(b.erase for b in blocks), free[0].start
        for k, block in enumerate(blocks):
            if (block.alloc, block.erase) == (first, last):
                offsets[k], top = top, top + block.size
        free = [range(top, free[0].stop)] if top <= free[0].stop else []
    others = [k for k in range(len(blocks)) if k not in offsets]
    parts = groups([blocks[k] for k in others])
    if not free or any(_hopeless(group, free) for group in parts):
        budget.refuted = True
        return None

    found = [(group, first_fit(group, free, budget)) for group in parts]
    for group, placed in sorted(found, key=lambda pair: len(pair[0].members)):  # a small one is the quickest to refute
        if placed is None and (placed := _searched(group, free, budget)) is None:
            return None
        offsets.update((others[k], offset) for k, offset in zip(group.members, placed, strict=True))
    return [offsets[k] for k in range(len(blocks))]


def _searched(group: Group, free: Sequence[range], budget: Budget) -> list[int] | None:
    """Search for offsets, trying restricted problems first. Their solutions are valid; their failures prove nothing."""
    from autotile.alloc.placement_search import search  # few plans get this far

    offsets = None
    if len(group.blocks) > _SLICE * _MOST_SLICES:
        offsets = _in_slices(group, free, budget)
    elif any(block.gaps for block in group.blocks):  # gaps tempt the search into ragged skylines
        offsets = _trial([block._replace(gaps=()) for block in group.blocks], free, budget, budget.left // 2)
    return offsets or search(group, free, budget)


def _trial(blocks: Sequence[Block], free: Sequence[range], budget: Budget, steps: int) -> list[int] | None:
    if steps < len(blocks):
        return None
    share = Budget(steps)
    offsets = place(blocks, free, share)
    budget.spent += share.spent
    return offsets


def _in_slices(group: Group, free: Sequence[range], budget: Budget) -> list[int] | None:
    """A step of the search looks at every block, so a long group is placed a slice of time at a time.

    Earlier slices stay as pins. After a failure, more and more of them are opened again.
    """
    blocks = group.blocks
    starts, ends = np.array([(shape[0].start, shape[-1].end) for shape in group.shapes]).T
    pinned = np.array([block.pin is not None for block in blocks])
    offsets = [block.pin or 0 for block in blocks]
    done, reopened = 0, 0
    while done < len(blocks):
        # Place half a slice more than is kept, so that the kept part leaves room for what follows.
        first, last = max(0, done - reopened * _SLICE), min(len(blocks), done + _SLICE * 3 // 2)
        fixed = pinned.copy()
        fixed[:first], fixed[first:last] = True, False
        around = np.flatnonzero(fixed & (ends > starts[first]) & (starts < ends[first:last].max())).tolist()
        part = [*blocks[first:last], *(blocks[k]._replace(pin=offsets[k]) for k in around)]
        if len(part) > _SLICE * _MOST_SLICES:
            return None
        if (placed := _trial(part, free, budget, min(budget.left, 10 * len(part)))) is not None:
            offsets[first:last] = placed[: last - first]
            done, reopened = done + _SLICE, 0
        elif first:
            reopened = 2 * reopened or 1
        else:
            return None
    return offsets


def _hopeless(group: Group, free: Sequence[range]) -> bool:
    room = sum(round_up(r.stop, group.grain) - round_up(r.start, group.grain) for r in free)
    return max(group.loads, default=0) > room or misplaced_pin(group, free) is not None
