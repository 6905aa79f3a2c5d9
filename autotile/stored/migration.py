"""Lays out anew the buffers of a plan from an earlier model, which knew fewer rules of the chip. Its tiles stay."""

from __future__ import annotations

import itertools

from msgspec import structs

from autotile.ir import plan as plans
from autotile.ir.formula import round_up
from autotile.ir.kernel import Kernel
from autotile.model.model import Model
from autotile.program.addresses import place_buffers
from autotile.program.program import Point, Program
from autotile.targets.schema import Target


def outdated(program: Program, band: plans.Band, target: Target) -> bool:
    """Whether the band now needs other buffers, or has one at an address that a newer rule forbids."""
    if {(b.name, b.dtype.name) for b in program.buffers} != {(b.name, b.dtype) for b in band.on_chip}:
        return True
    memories, reserving = {b.name: b.memory for b in program.buffers}, target.reserving(program.operators)
    for buffer in band.on_chip:
        memory = memories[buffer.name]
        newly_reserved = set(reserving.memory[memory].reserved) - set(target.memory[memory].reserved)
        end = buffer.offset + buffer.bytes * buffer.copies
        if any(low < end and buffer.offset < high for low, high in newly_reserved):
            return True
        if buffer.offset % target.memory[memory].address_align and not buffer.offset % target.memory[memory].align:
            return True
    return False


def without_intermediates(band: plans.Band, kernel: Kernel) -> plans.Band:
    """Those of single operators are numbered in order, so their names may now be those of others."""
    buffers = [buffer for buffer in band.buffers if not buffer.tensor or buffer.tensor in kernel.tensors]
    return structs.replace(band, buffers=buffers)


def new_offsets(model: Model, point: Point, target: Target) -> list[int]:
    """If the buffers find no room, they take reserved bytes or go beyond the memory, for the checker to report."""
    program, copies = model.program, model.copies.at(point)
    for roomier in (model.target, target, *(_grown(target, 2**power) for power in range(1, 10))):
        if (offsets := place_buffers(program, point, copies, roomier)) is not None:
            return offsets
    # A scratch that is too small does not grow.
    sizes = (round_up(size * count, 1024) for size, count in zip(program.sizes(point), copies, strict=True))
    return list(itertools.accumulate(sizes, initial=0))[:-1]


def _grown(target: Target, factor: int) -> Target:
    memories = {name: structs.replace(memory, bytes=memory.bytes * factor) for name, memory in target.memory.items()}
    return structs.replace(target, memory=memories)
