"""Pairs of moves from an accumulator that one instruction can send to the two vector cores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from autotile.graph.records import Known, Tensor
from autotile.graph.scheduler.building import Builder


class Pair(NamedTuple):
    source: str
    axis: int
    offset: tuple[int, ...]
    first: int
    second: int


def adjacent_moves(builder: Builder) -> list[Pair]:
    """The pairs that qualify if their halves go to vector cores 0 and 1."""
    graph, machine, tensors = builder.graph, builder.machine, builder.tensors
    windows: dict[tuple[object, ...], list[int]] = defaultdict(list)
    moves = []
    for k in builder.order if len(machine.vector_cores) == 2 else ():
        op = graph.ops[k]
        if op.kind != "move" or len(op.inputs) != 1 or len(op.outputs) != 1:
            continue
        source, half = tensors[op.inputs[0]], tensors[op.outputs[0]]
        offset = tuple(low for low in op.src_offset or (0, 0) if isinstance(low, int))
        if (source.memory, half.memory) != (machine.accumulator, machine.vector_memory):
            continue
        # The joint allocation needs each half to be a buffer that its move brings into being.
        b = builder.writes[k][0]
        makes = [writer for writer in builder.writers[b] if b not in builder.reads[writer]] == [k]
        whole = half.bytes == builder.buffers[b].bytes
        if len(source.shape) == len(half.shape) == len(offset) == 2 and makes and whole:
            kind = (source.name, half.shape, half.type, op.pipe, frozenset(builder.dependences.real[k]))
            windows[kind, offset].append(k)
            moves.append((k, kind, half, offset))
    place = {k: at for at, k in enumerate(builder.order)}
    pairs = []
    for first, kind, half, (row, column) in moves:
        for axis, beside in enumerate([(row + half.shape[0], column), (row, column + half.shape[1])]):
            for second in windows.get((kind, beside), ()):
                together = not graph.fixed_order or abs(place[first] - place[second]) == 1
                if second != first and together and _equally_valid(half, tensors[graph.ops[second].outputs[0]]):
                    pairs.append(Pair(kind[0], axis, (row, column), first, second))
    return sorted(pairs)


def _equally_valid(a: Tensor, b: Tensor) -> bool:
    """Return whether two valid shapes are equal: by value where both have one, and otherwise by symbol."""
    for x, y in zip(a.valid_shape or a.shape, b.valid_shape or b.shape, strict=False):
        values = [extent.value if isinstance(extent, Known) else extent for extent in (x, y)]
        symbols = [extent.symbol if isinstance(extent, Known) else extent for extent in (x, y)]
        left, right = values if all(isinstance(value, int) for value in values) else symbols
        if left != right:
            return False
    return True


def fused_moves(builder: Builder, pairs: list[Pair], homes: Mapping[int, str]) -> dict[int, int]:
    """Map first moves to second moves. An accumulator is split along the axis with more pairs, rows on a tie."""
    cores = builder.machine.vector_cores
    by_source: dict[str, tuple[dict[int, int], dict[int, int]]] = defaultdict(lambda: ({}, {}))
    for pair in pairs:
        taken = by_source[pair.source][pair.axis]
        sides = tuple(homes.get(builder.writes[k][0], cores[0]) for k in (pair.first, pair.second))
        if sides == cores and pair.first not in taken and pair.second not in taken.values():
            taken[pair.first] = pair.second
    return {first: second for axes in by_source.values() for first, second in max(axes, key=len).items()}
