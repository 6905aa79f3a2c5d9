"""Addresses as formulas: each buffer lies above all that come before it in a fixed order and are live with it.

So no two overlap, whatever their sizes. Only the height depends on the order.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

from autotile.ir.formula import equal, larger, where
from autotile.program.program import Program
from autotile.search.pool import Solution

Chain = tuple[int, ...]  # buffers that take each other's place, if they have one copy
_EXAMPLES = 24


def chains(program: Program) -> list[Chain]:
    heads = list(range(len(program.buffers)))
    found: dict[int, list[int]] = {}
    for reuse in program.in_place:
        heads[reuse.result] = heads[reuse.operand]
    for number, head in enumerate(heads):
        found.setdefault(head, []).append(number)
    return list(map(tuple, found.values()))


def stack(
    program: Program, order: Sequence[Chain], sizes: Sequence[Any], copies: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Each buffer's offset, and each memory's height."""
    buffers = program.buffers
    single = [equal(count, 1) * 1 for count in copies]
    heights: dict[str, Any] = dict.fromkeys((buffer.memory for buffer in buffers), 0)
    offsets = []
    for buffer, size, count, one in zip(buffers, sizes, copies, single, strict=True):
        offsets.append(heights[buffer.memory])  # several copies live throughout, so they go to the bottom
        heights[buffer.memory] += where(one, 0, size * (buffer.copies if buffer.flexible else count))

    ends: dict[int, Any] = {}  # above that bottom, and 0 for a buffer that lies in it
    for chain in order:
        floors = []
        for number in chain:
            current = buffers[number]
            live = (n for n in ends if buffers[n].alloc < current.erase and current.alloc < buffers[n].erase)
            below = (ends[n] for n in live if buffers[n].memory == current.memory)
            floors.append(where(single[number], reduce(larger, below, 0), 0))
        floor = reduce(larger, floors)
        for number in chain:
            ends[number] = where(single[number], floor + sizes[number], 0)
            offsets[number] = where(single[number], heights[buffers[number].memory] + floor, offsets[number])
    tops = {name: reduce(larger, (ends[n] for n in ends if buffers[n].memory == name)) for name in heights}
    return offsets, {name: height + tops[name] for name, height in heights.items()}


def best_order(program: Program, examples: Sequence[Solution]) -> list[Chain]:
    """Return the order that stacks the examples lowest, of two simple ones and those that the allocator found."""
    names, buffers, unsorted = [buffer.name for buffer in program.buffers], program.buffers, chains(program)
    alike = [s for s in examples if [buffer.name for buffer in s.model.program.buffers] == names]
    alike = alike[:: len(alike) // _EXAMPLES + 1]
    cases = [(s.model.program.sizes(s.point), s.model.copies.at(s.point)) for s in alike]
    orders = [
        sorted(unsorted, key=lambda chain: (-len(buffers[chain[0]].dims), -buffers[chain[0]].dtype.bits)),
        sorted(unsorted, key=lambda chain: buffers[chain[0]].alloc - buffers[chain[-1]].erase),
        *(sorted(unsorted, key=lambda chain: max(s.offsets[n] for n in chain)) for s in alike),
    ]
    distinct = list(dict.fromkeys(map(tuple, orders)))
    heights = [[sum(stack(program, order, *case)[1].values()) for case in cases] for order in distinct]
    least = list(map(min, zip(*heights, strict=True)))
    excess = [sum(1000 * height // best for height, best in zip(row, least, strict=True)) for row in heights]
    return list(distinct[excess.index(min(excess))])
