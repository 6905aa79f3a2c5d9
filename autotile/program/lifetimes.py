"""When each buffer is live, and which results can take the place of an operand."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from msgspec import structs

from autotile.ir.affine import Affine
from autotile.ir.expr import Load, loads
from autotile.polyhedral.band import Band
from autotile.program.program import Buffer, InPlace, Operation, Program, Step


def single_copy_lifetimes(band: Band, steps: Sequence[Step], resident: Collection[str]) -> dict[str, tuple[int, int]]:
    """Return each buffer's lifetime: from its first use to its last, and over any loop that needs it again."""
    uses: dict[str, list[int]] = defaultdict(list)
    for number, step in enumerate(steps):
        for name in step.buffers:
            uses[name].append(number)
    depths = [band.depth(step.slot) for step in steps]
    inside = [[n for n, depth in enumerate(depths) if depth > d] for d in range(len(band.stepped))]
    lives = {}
    for name, numbers in uses.items():
        first, last, shallowest = numbers[0], numbers[-1], min(depths[n] for n in numbers)
        if name in resident or band.recurrence:
            first, last = 0, len(steps) - 1
        elif any(depths[n] > shallowest for n in numbers):
            first, last = min(first, inside[shallowest][0]), max(last, inside[shallowest][-1])
        lives[name] = first, last + 1
    return lives


def in_place_operations(
    band: Band, steps: Sequence[Step], buffers: Sequence[Buffer], operands: Collection[str] | None
) -> tuple[InPlace, ...]:
    """Return the operations that can write a new result over one of `operands`, or over any if that is None.

    The operand must die there, and each of its elements must be read just where the result's is written.
    """
    single = {buffer.name: n for n, buffer in enumerate(buffers) if buffer.copies == 1 or buffer.flexible}
    first: dict[str, int] = {}
    found = []
    for number, step in enumerate(steps if not band.recurrence else ()):
        for name in step.buffers:
            first.setdefault(name, number)
        action = step.action if isinstance(step, Operation) else None
        if not action or action.reduction or action.guard or action.write.tensor not in single:
            continue
        result = buffers[single[action.write.tensor]]
        if not result.alloc == first[result.name] == number:
            continue
        read = loads(action.value)
        crossing = {load.tensor for load in read if _moving(load, band) != _moving(action.write, band)}
        dying = [
            operand
            for operand in (buffers[single[n]] for n in dict.fromkeys(load.tensor for load in read) if n in single)
            if operand.erase == number + 1
            and (operands is None or operand.name in operands)
            and operand.name not in crossing
            and operand.in_scratch == result.in_scratch
            and steps[first[operand.name]].around == step.around
            and (operand.memory, operand.dtype.bits, operand.dims) == (result.memory, result.dtype.bits, result.dims)
            and all(len(span.forms) == 1 and isinstance(span.forms[0], Affine) for span in operand.box)
        ]
        if dying:
            operand = min(dying, key=lambda buffer: buffer.copies)
            found.append(InPlace(number, single[operand.name], single[result.name]))
    return tuple(found)


def _moving(load: Load, band: Band) -> list[object]:
    still = {k for k, loop in enumerate(band.loops) if loop.extent == 1}
    return [index for index in load.subscripts if not isinstance(index, Affine) or index.iterators - still]


def with_copies(program: Program, copies: Sequence[int]) -> tuple[list[Buffer], list[InPlace]]:
    """The buffers with their final lifetimes, and the operations that are then done in place."""
    done = [operation for operation in program.in_place if copies[operation.operand] == copies[operation.result] == 1]
    erased = {operation.operand: operation.step for operation in done}
    buffers = [
        structs.replace(buffer, copies=count, alloc=0, erase=len(program.steps))  # in flight across iterations
        if count > 1
        else structs.replace(buffer, copies=1, erase=erased.get(number, buffer.erase))
        for number, (buffer, count) in enumerate(zip(program.buffers, copies, strict=True))
    ]
    return buffers, done
