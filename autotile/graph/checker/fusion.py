"""Two moves out of an accumulator run as one only if one instruction can do both."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from autotile.graph.checker.index import Index
from autotile.graph.records import Known
from autotile.graph.schedule import Fused


def check_fusion(index: Index) -> Iterator[str]:
    pairs = index.schedule.fused
    for name, count in Counter(name for pair in pairs for name in (pair.first, pair.second)).items():
        if count > 1:
            yield f"fusion: {name} is in {count} pairs"
    axes: dict[tuple[str, ...], str] = {}
    for pair in pairs:
        fault = _fault(index, pair)
        if fault is None and axes.setdefault(index.op[pair.first].inputs, pair.axis) != pair.axis:
            fault = "split their tensor along another axis than an earlier pair"
        if fault is not None:
            yield f"fusion: {pair.first} and {pair.second} {fault}"


def _fault(index: Index, pair: Fused) -> str | None:
    machine = index.machine
    moves = index.op[pair.first], index.op[pair.second]
    first, second = (index.issued(move.name) for move in moves)
    plain = all(op.kind == "move" and len(op.inputs) == len(op.outputs) == 1 for op in moves)
    if first.role or second.role or not plain:
        return "are not two plain moves"
    source = index.tensor[moves[0].inputs[0]]
    if moves[0].inputs != moves[1].inputs or source.memory != machine.accumulator or len(source.shape) != 2:
        return "do not read the same accumulator of two axes"
    a, b = halves = [index.tensor[move.outputs[0]] for move in moves]
    if a.shape != b.shape or len(a.shape) != 2:
        return "have windows of different shapes"
    corners = [at for move in moves for at in move.src_offset or (0, 0)]
    numbers = [at for at in corners if isinstance(at, int)]
    if not len(corners) == len(numbers) == 4:
        return "are not at constant offsets"
    step = numbers[2] - numbers[0], numbers[3] - numbers[1]
    if step != ((a.shape[0], 0) if pair.axis == "M" else (0, a.shape[1])):
        return f"are not adjacent along {pair.axis}"
    if not all(map(_same, a.valid_shape or a.shape, b.valid_shape or b.shape)):
        return "have valid shapes that may differ"
    stays = [index.stay(half.buffer, index.position[move.name]) for half, move in zip(halves, moves, strict=True)]
    if len(machine.vector_cores) != 2 or tuple(stay and stay.core for stay in stays) != machine.vector_cores:
        return "do not feed vector cores 0 and 1, in that order"
    if len({stay.offset + index.within(half) for stay, half in zip(stays, halves, strict=True) if stay}) != 1:
        return "write to different offsets"
    if (first.core, first.pipe, first.start, first.end) != (second.core, second.pipe, second.start, second.end):
        return "do not run together"
    length, cycles = first.end - first.start, [move.cycles for move in moves if move.cycles is not None]
    if length < max(cycles, default=1) or (len(cycles) == 2 and length > sum(cycles)):
        return f"take {length} cycles, which is not between the longer of them and their sum"
    return None


def _same(a: int | str | Known, b: int | str | Known) -> bool:
    """Whether two extents are equal at every run."""
    values = [extent.value if isinstance(extent, Known) else extent for extent in (a, b)]
    symbols = [extent.symbol if isinstance(extent, Known) else extent for extent in (a, b)]
    return values[0] == values[1] or symbols[0] == symbols[1]
