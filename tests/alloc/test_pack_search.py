"""The allocator against brute force, on blocks with alignments, pins, gaps and windows."""

import itertools
import random

import pytest

from autotile.alloc import first_fit, placement
from autotile.alloc.blocks import Block, Budget, Piece, groups, peak_live
from autotile.alloc.placement import place
from autotile.alloc.placement_search import search

# Size, alloc and erase. Eight bytes are live at every time, and they need nine.
FRAGMENTED = [
    (5, 0, 2), (3, 0, 3), (2, 2, 3), (2, 2, 4), (4, 3, 4), (1, 2, 5), (1, 3, 5), (3, 4, 5), (3, 4, 6), (5, 5, 6),
]  # fmt: skip
FEATURES = [
    "",
    "align",
    "grain",
    "pin",
    "gap",
    "window",
    "hook",
    "hole",
    "empty",
    "align pin gap window hook hole hint",
]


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
        erase = min(times, alloc + rng.randint("empty" not in features, 4))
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
@pytest.mark.sampled
def test_against_brute_force(features):
    rng = random.Random(features)
    answers = {compare(*tight_case(rng, features, rng.randint(5, 8), rng.randint(3, 6))) for _ in range(120)}
    assert True in answers and (False in answers or features in ("", "empty", "grain", "gap", "window"))


def planted(rng, top, times, features=""):
    """Blocks that fill every byte at every time, with a placement that shows it."""
    floors, blocks, offsets = [0] * times, [], []
    while (level := min(floors)) < top:
        alloc = erase = floors.index(level)
        while erase < times and floors[erase] == level and (erase == alloc or rng.random() < 0.7):
            erase += 1
        walls = [floors[t] - level for t in (alloc - 1, erase) if 0 <= t < times and floors[t] > level]
        size = rng.choice(walls) if walls and rng.random() < 0.3 else rng.randint(1, max(1, top // 3))
        size = min(size, top - level)
        align = rng.choice([a for a in (1, 2, 3, 4) if level % a == 0]) if "align" in features else 1
        pin = level if "pin" in features and rng.random() < 0.1 else None
        floors[alloc:erase] = [level + size] * (erase - alloc)
        blocks.append(Block(size, alloc, erase, align, pin))
        offsets.append(level)
    assert valid(blocks, [range(top)], offsets)
    return rng.sample(blocks, len(blocks))


@pytest.mark.parametrize("features", ["", "align", "pin"])
@pytest.mark.sampled
def test_a_perfect_fit_is_never_refuted(features):
    """Too large for brute force, and hard enough for restarts and what they remember."""
    rng, steps = random.Random(features), []
    for _ in range(30):
        blocks, budget = planted(rng, 24, 12, features), Budget(600)
        offsets = place(blocks, [range(24)], budget)
        assert not budget.refuted and (offsets is None or valid(blocks, [range(24)], offsets))
        steps += [budget.spent] * (offsets is not None)
    assert len(steps) >= (15 if features == "align" else 27) and max(steps) > 200


def test_full_memories_against_brute_force():
    rng = random.Random(0)
    for _ in range(300):
        top, times, blocks, live = rng.randint(5, 8), rng.randint(5, 8), [], []
        for time in range(times):
            while room := top - sum(size for size, _ in live):
                live.append((rng.randint(1, min(room, top // 2 + 1)), time))
            stays = [time < times - 1 and rng.random() < 0.55 for _ in live]
            blocks += [Block(*entry, time + 1) for entry, stay in zip(live, stays, strict=True) if not stay]
            live = list(itertools.compress(live, stays))
        compare(blocks, [range(top)])


def test_the_peak_is_not_always_possible():
    blocks = [Block(*spec) for spec in FRAGMENTED]
    assert peak_live(blocks)[0] == 8 and not compare(blocks, [range(8)]) and compare(blocks, [range(9)])
    budget = Budget(5)
    assert place(blocks, [range(8)], budget) is None and not budget.refuted


def test_windows_that_hook_together():
    """Each block is below the other at one time and above it at another."""
    clamp = Block(3, 0, 2, gaps=(Piece(0, 1, 0, 1), Piece(1, 2, 2, 3)))
    assert compare([clamp, Block(1, 0, 2), Block(1, 0, 1), Block(1, 1, 2)], [range(3)])


def test_a_long_group_is_placed_in_slices(monkeypatch):
    monkeypatch.setattr(placement, "_SLICE", 20)
    rng = random.Random(0)
    blocks = [Block(rng.randint(1, 16), time, time + rng.randint(4, 12)) for time in range(400)]
    blocks += [Block(2, time, time + 30, pin=7) for time in range(0, 400, 50)]
    free = [range(peak_live(blocks)[0])]
    assert place(blocks, free, 0) is None
    (group,) = groups(blocks)
    assert valid(group.blocks, free, placement._in_slices(group, free, Budget(10_000)))


def test_first_fit_is_patient_if_haste_does_not_fit(monkeypatch):
    rng = random.Random(0)
    blocks = [Block(rng.randint(1, 9), start, start + rng.randint(1, 30)) for start in range(100)]
    offsets = place(blocks, [range(1000)])
    free = [range(max(offset + block.size for block, offset in zip(blocks, offsets, strict=True)))]
    monkeypatch.setattr(first_fit, "_HASTY_HOPS", 1)
    monkeypatch.setattr(first_fit, "_SPARE_HOPS", 0)
    assert valid(blocks, [range(1000)], place(blocks, [range(1000)], 0))
    assert place(blocks, free, 0) is None and place(blocks, free, 100) == offsets


@pytest.mark.parametrize("life", [lambda k, n: (k, k + 1 + k % 23), lambda k, n: (k, 2 * n - k)])
def test_steps_grow_as_the_blocks_do(life):
    def steps(n):
        budget = Budget(0)
        assert place([Block(1 + k * 37 % 64, *life(k, n)) for k in range(n)], [range(64 * n)], budget)
        return budget.spent

    assert steps(2000) < 10 * steps(250)
