"""Gives each buffer an address, so that no two that are live together overlap."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from autotile.memory.lifetimes import with_copies
from autotile.memory.program import Point, Program
from autotile.targets.schema import Target

_MAX_TRIES = 3000  # of the exact search, counted so that its answer is the same on every machine
_MAX_BLOCKS = 64


class Block(NamedTuple):
    """`size` bytes during the steps [alloc, erase). Sizes are multiples of the memory's alignment."""

    size: int
    alloc: int
    erase: int


def place_buffers(program: Program, point: Point, copies: Sequence[int], target: Target) -> list[int] | None:
    """The offset of each buffer, if all find room."""
    offsets: dict[int, int] = {}
    for _, placed in _by_memory(program, point, copies, target):
        if placed is None:
            return None
        offsets |= placed
    return [offsets[k] for k in range(len(offsets))]


def crowded_memory(program: Program, point: Point, copies: Sequence[int], target: Target) -> str | None:
    return next((name for name, placed in _by_memory(program, point, copies, target) if placed is None), None)


def _by_memory(
    program: Program, point: Point, copies: Sequence[int], target: Target
) -> Iterator[tuple[str, dict[int, int] | None]]:
    sizes, (buffers, in_place) = program.sizes(point), with_copies(program, copies)
    heads = list(range(len(buffers)))  # a result computed in place goes on in its operand's block
    blocks = {k: Block(sizes[k] * b.copies, b.alloc, b.erase) for k, b in enumerate(buffers)}
    for operation in in_place:
        head = heads[operation.result] = heads[operation.operand]
        blocks[head] = blocks[head]._replace(erase=blocks.pop(operation.result).erase)
    for name, memory in target.memory.items():
        own = [k for k in blocks if buffers[k].memory == name]
        if (placed := place([blocks[k] for k in own], memory.free)) is None:
            yield name, None
        else:
            offsets = dict(zip(own, placed, strict=True))
            yield name, {k: offsets[head] for k, head in enumerate(heads) if head in offsets}


def place(blocks: Sequence[Block], free: Sequence[range]) -> list[int] | None:
    """Offsets within the free ranges: first fit in a few orders, then a bounded search over all orders."""
    if not blocks:
        return []
    first, last = min(b.alloc for b in blocks), max(b.erase for b in blocks)
    lasting = [k for k, b in enumerate(blocks) if (b.alloc, b.erase) == (first, last)]
    if len(free) == 1 and lasting:
        # Those that live throughout lose nothing by being stacked at the bottom.
        offsets, top = [0] * len(blocks), free[0].start
        for k in lasting:
            offsets[k], top = top, top + blocks[k].size
        others = sorted(set(range(len(blocks))) - set(lasting))
        rest = _place([blocks[k] for k in others], [range(top, free[0].stop)]) if top <= free[0].stop else None
        if rest is None:
            return None
        for k, offset in zip(others, rest, strict=True):
            offsets[k] = offset
        return offsets
    return _place(blocks, free)


def _place(blocks: Sequence[Block], free: Sequence[range]) -> list[int] | None:
    rivals: list[list[int]] = [[] for _ in blocks]
    live: list[int] = []
    for k in sorted(range(len(blocks)), key=lambda k: blocks[k].alloc):
        live = [other for other in live if blocks[other].erase > blocks[k].alloc]
        for other in live:
            rivals[k].append(other)
            rivals[other].append(k)
        live.append(k)
    offsets: dict[int, int] = {}

    def lowest(k: int) -> int | None:
        taken = sorted((offsets[other], offsets[other] + blocks[other].size) for other in rivals[k] if other in offsets)
        for room in free:
            offset = room.start
            for start, end in taken:
                if start >= offset + blocks[k].size:
                    break
                offset = max(offset, end)
            if offset + blocks[k].size <= room.stop:
                return offset
        return None

    orders: list[Callable[[Block], tuple[int, int]]] = [
        lambda b: (-b.size, b.alloc),
        lambda b: (b.alloc, -b.size),
        lambda b: (b.alloc - b.erase, -b.size),
        lambda b: (-b.erase, -b.size),
    ]
    for order in orders:
        offsets.clear()
        for k in sorted(range(len(blocks)), key=lambda k: order(blocks[k])):
            if (offset := lowest(k)) is None:
                break
            offsets[k] = offset
        else:
            return [offsets[k] for k in range(len(blocks))]

    offsets.clear()
    found = len(blocks) <= _MAX_BLOCKS and _search(blocks, offsets, lowest, (-1, -1), [_MAX_TRIES])
    return [offsets[k] for k in range(len(blocks))] if found else None


def _search(
    blocks: Sequence[Block],
    offsets: dict[int, int],
    lowest: Callable[[int], int | None],
    floor: tuple[int, int],
    tries: list[int],
) -> bool:
    """Any packing can be pushed down until first fit, in the order of its offsets, gives it back."""
    options: dict[Block, tuple[int, int]] = {}  # equal blocks are interchangeable
    for k, block in enumerate(blocks):
        if k not in offsets and block not in options:
            tries[0] -= 1
            if (offset := lowest(k)) is None or tries[0] < 0:
                return False
            options[block] = (offset, k)
    for offset, k in sorted(options.values()):
        if (offset, k) > floor:
            offsets[k] = offset
            if _search(blocks, offsets, lowest, (offset, k), tries):
                return True
            del offsets[k]
    return not options
