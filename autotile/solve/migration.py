"""Lays out anew the buffers of a plan from an earlier model, which knew fewer rules of the chip. Its tiles stay."""

from __future__ import annotations

import itertools

from msgspec import structs

from autotile.ir import plan as plans
from autotile.ir.formula import round_up
from autotile.ir.kernel import Kernel
from autotile.memory.placement import place_buffers
from autotile.memory.program import Point, Program
from autotile.solve.model import Model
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


def new_offsets(model: Model, point: Point) -> list[int]:
    """If the buffers find no room, they are placed as if there were more, for the checker to report."""
    program, copies, target = model.program, model.copies.at(point), model.target
    for growth in itertools.count():
        memories = {name: structs.replace(own, bytes=own.bytes << growth) for name, own in target.memory.items()}
        offsets = place_buffers(program, point, copies, structs.replace(target, memory=memories))
        if offsets is not None:
            return offsets
        if growth > 8:  # a scratch that is too small does not grow
            break
    sizes = (round_up(size * count, 1024) for size, count in zip(program.sizes(point), copies, strict=True))
    return list(itertools.accumulate(sizes, initial=0))[:-1]
