"""The addresses of a band's buffers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from msgspec import structs

from autotile.alloc.blocks import Block
from autotile.alloc.placement import place
from autotile.ir.formula import round_up
from autotile.program.lifetimes import with_copies
from autotile.program.program import Point, Program
from autotile.targets.schema import Target


def place_buffers(program: Program, point: Point, copies: Sequence[int], target: Target) -> list[int] | None:
    """Return the offset of each buffer, or None if they do not all fit."""
    offsets: dict[int, int] = {}
    for _, placed in _by_memory(program, point, copies, target):
        if placed is None:
            return None
        offsets |= placed
    return [offsets[k] for k in range(len(offsets))]


def place_regardless(program: Program, point: Point, copies: Sequence[int], target: Target) -> list[int]:
    """Return offsets even if the buffers do not fit. They then take reserved bytes, or go beyond the memory's end."""
    grown = (_grown(target, 2**power) for power in range(10))
    for roomier in itertools.chain([target.reserving(program.operators)], grown):
        if (offsets := place_buffers(program, point, copies, roomier)) is not None:
            return offsets
    # A scratch that is too small does not grow with its memory.
    sizes = (round_up(size * count, 1024) for size, count in zip(program.sizes(point), copies, strict=True))
    return list(itertools.accumulate(sizes, initial=0))[:-1]


def _grown(target: Target, factor: int) -> Target:
    memories = {name: structs.replace(memory, bytes=memory.bytes * factor) for name, memory in target.memory.items()}
    return structs.replace(target, memory=memories)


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
        offsets: dict[int, int] = {}
        # The ends of the ranges and all sizes are aligned, so every offset will be.
        free = [range(r.start, end) for r in memory.free if (end := r.stop - r.stop % memory.start_align) > r.start]
        for in_scratch in (False, True):
            here = [k for k in blocks if buffers[k].memory == name and buffers[k].in_scratch == in_scratch]
            if (placed := place([blocks[k] for k in here], free)) is None:
                yield name, None
                break
            offsets |= zip(here, placed, strict=True)
            free = [
                range(offsets[k], offsets[k] + sizes[k])
                for k in sorted(here, key=lambda k: offsets[k])
                if not buffers[k].tensor
            ]
        else:
            yield name, {k: offsets[head] for k, head in enumerate(heads) if head in offsets}
