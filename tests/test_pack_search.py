"""The allocator against brute force, on blocks with alignments, pins, gaps and windows."""

import random

import pytest

from autotile.memory.blocks import Block, Budget, Piece, groups
from autotile.memory.placement import place
from autotile.memory.placement_search import search

FEATURES = ["", "align", "grain", "pin", "gap", "window", "hook", "hole", "align pin gap window hook hole hint"]


def cells(block, offset):
    """Every (time, address) that a block occupies, worked out apart from the allocator."""
    taken = set()
    for time in range(block.alloc, block.erase):
        low, high = next(((g.low, g.high) for g in block.gaps if g.start <= time < g.end), (0, block.size))
        taken |= {(time, offset + byte) for byte in range(low, high)}
    return taken


def homes(block, free):
    inside = (x for room in free for x in range(room.start, room.stop - block.size + 1))
    return [x for x in inside if x % block.align == 0 and block.pin in (None, x)]


def valid(blocks, free, offsets):
    taken = [cell for block, offset in zip(blocks, offsets, strict=True) for cell in cells(block, offset)]
    return len(taken) == len(set(taken)) and all(x in homes(b, free) for b, x in zip(blocks, offsets, strict=True))


def brute_force(blocks, free):
    def fits(options):
        if not options:
            return True
        fewest, *rest = sorted(options, key=len)
        return any(fits([[m for m in masks if not m & mask] for masks in rest]) for mask in fewest)

    top = free[-1].stop
    return fits([[sum(1 << (t * top + x) for t, x in cells(b, home)) for home in homes(b, free)] for b in blocks])


def tight_case(rng, features, top, times):
    """Blocks are added while the load allows, so that the load alone seldom settles the matter."""
    features, blocks, loads = features.split(), [], [0] * times
    bottom, hole = (rng.randrange(2), rng.randrange(2, top - 2)) if "hole" in features else (0, None)
    free = [range(bottom, hole), range(hole + 1, top)] if hole else [range(top)]
    for _ in range(4 * times):
        size, alloc = rng.randint(1, top // 2 + 1), rng.randrange(times)
        erase = min(times, alloc + rng.randint(1, 4))
        align = rng.choice([1, 1, 2, 3]) if "align" in features else 2 if "grain" in features else 1
        pin = rng.randrange(0, top - size + 1, align) if "pin" in features and rng.random() < 0.1 else None
        hint = rng.randrange(top) if "hint" in features and rng.random() < 0.3 else None
        gaps = []
        for time in range(alloc, erase):
            if (kind := rng.choice(["gap", "window", "hook", "hook", ""])) in features:
                low = rng.randrange(size) if kind == "hook" else 0
                gaps.append(Piece(time, time + 1, low, 0 if kind == "gap" else rng.randint(low + 1, size)))
        block = Block(size, alloc, erase, align, pin, hint, tuple(gaps))
        if blocks and rng.random() < 0.1:
            block = rng.choice(blocks)
        more = list(loads)
        for time, _ in cells(block._replace(size=block.size + block.size % 2 * ("grain" in features)), 0):
            more[time] += 1
        if max(more) <= sum(map(len, free)) + top % 2 * ("grain" in features) and len(blocks) < 2 * times:
            blocks, loads = [*blocks, block], more
    return blocks, free


def compare(blocks, free):
    expected, budget = brute_force(blocks, free), Budget(10**6)
    offsets = place(blocks, free, budget)
    assert (offsets is not None, budget.refuted) == (expected, not expected), (blocks, free)
    assert offsets is None or valid(blocks, free, offsets), (blocks, free)
    # First fit solves most small cases, which would hide a search that wrongly refutes them.
    for group in groups(blocks) if expected else ():
        if group.loads:
            offsets = search(group, free, Budget(10**6))
            assert offsets is not None and valid(group.blocks, free, offsets), (group.blocks, free)
    return expected


@pytest.mark.parametrize("features", FEATURES)
def test_against_brute_force(features):
    rng = random.Random(features)
    answers = {compare(*tight_case(rng, features, rng.randint(5, 8), rng.randint(3, 6))) for _ in range(120)}
    assert True in answers and (False in answers or features in ("", "grain", "gap", "window"))
