"""Places a user's buffers in one memory, or says why not and how near it came."""

from __future__ import annotations

from collections.abc import Sequence

from autotile.alloc.blocks import Block, Budget, groups, peak_live
from autotile.alloc.buffer_csv import Buffers
from autotile.alloc.first_fit import misplaced_pin
from autotile.alloc.placement import place
from autotile.errors import NoRoom

STEPS = 300_000  # at an effort of 1; if no placement is found, a third as many again go to lowering the height
_TRIALS = 8
_ENDLESS = [range(1 << 100)]


def fit(buffers: Buffers, capacity: int, budget: Budget) -> list[int]:
    """Return each row's offset, or raise `NoRoom`. The placement does not depend on the order of the rows."""
    given = buffers.blocks
    order = sorted(range(len(given)), key=lambda k: (_rank(given[k]), buffers.ids[k]))
    blocks = [given[k] for k in order]

    def by_row(offsets: list[int]) -> list[int]:
        return [offset for _, offset in sorted(zip(order, offsets, strict=True))]

    if (offsets := place(blocks, [range(capacity)], budget)) is not None:
        return by_row(offsets)
    if clash := _clashing_pins(given):
        one, other = (
            f"{buffers.ids[k]!r} ({buffers.places[k]})" if buffers.ids[k] else buffers.places[k] for k in clash
        )
        raise NoRoom(f"it does not fit at any height (proved): the pinned buffers {one} and {other} overlap", True)

    peak, time = peak_live(blocks)
    pinned = max((b.pin + b.size for b in blocks if b.pin is not None), default=0)
    offsets = _lowered(blocks, max(peak, pinned, capacity + 1), budget.steps // 3)
    reached = height(blocks, offsets)
    if reached <= capacity:
        return by_row(offsets)
    if not budget.refuted:
        verdict = f"no placement in {capacity} bytes was found (not proved impossible)"
        cause = f"the search stopped after {budget.spent} steps, and more effort may find one"
    else:
        verdict, cause = f"it does not fit in {capacity} bytes (proved)", "every placement is ruled out"
        if peak > capacity:
            cause = f"{peak} bytes are live at time {time}"
        elif pinned > capacity:
            cause = f"a pinned buffer ends at {pinned}"
    message = f"{verdict}: {cause}. The height reached is {reached}, and the peak live is {peak}"
    raise NoRoom(message, budget.refuted, reached, by_row(offsets))


def height(blocks: Sequence[Block], offsets: Sequence[int]) -> int:
    return max((offset + block.size for block, offset in zip(blocks, offsets, strict=True)), default=0)


def _rank(b: Block) -> tuple[object, ...]:
    return b.alloc, b.erase, b.size, b.align, *(-1 if n is None else n for n in (b.pin, b.hint)), b.gaps


def _lowered(blocks: list[Block], low: int, steps: int) -> list[int]:
    """The lowest placement found by bisection, from the height `low` up."""
    blocks, budget = [block._replace(hint=None) for block in blocks], Budget(0)
    best = place(blocks, _ENDLESS, budget)
    assert best is not None  # only pins can clash there
    bold = 4 * _TRIALS * budget.spent < steps  # `low` itself is often possible, but a large file has few trials
    for trial in range(_TRIALS):
        high, steps = height(blocks, best), steps - budget.spent
        if low >= high or steps <= 0:
            break
        goal, budget = low if bold and not trial else (low + high) // 2, Budget(steps // (_TRIALS - trial))
        if (offsets := place(blocks, [range(goal)], budget)) is None:
            low = goal + 1
        else:
            best = offsets
    return best


def _clashing_pins(blocks: Sequence[Block]) -> tuple[int, int] | None:
    pinned = [k for k, block in enumerate(blocks) if block.pin is not None]
    for group in groups([blocks[k] for k in pinned]):
        if (later := misplaced_pin(group, _ENDLESS)) is not None:
            for earlier in range(later):
                (pair, *apart) = groups([group.blocks[earlier], group.blocks[later]])
                if not apart and misplaced_pin(pair, _ENDLESS) is not None:
                    one, other = sorted(pinned[group.members[k]] for k in (earlier, later))
                    return one, other
    return None
