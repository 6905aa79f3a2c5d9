"""What the chip allows of a program's tiles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import reduce
from operator import or_
from typing import Literal

from msgspec import Struct

from autotile.model.algebra import ONE_OVER, Inverse, Poly, Several, Terms, Width, product
from autotile.model.block_stores import short_share
from autotile.model.copies import Copies
from autotile.model.measures import Measures
from autotile.model.sides import off_granules
from autotile.model.transfers import transfer
from autotile.program.program import Move, Operation, Program
from autotile.targets.schema import Target


class Limit(Struct, frozen=True, gc=False):
    """`poly <= bound`."""

    kind: Literal["capacity", "scratch", "instruction", "whole blocks", "partial sums", "structure", "framework"]
    name: str
    poly: Poly
    bound: int


def limits(program: Program, measures: Measures, target: Target, terms: Terms) -> list[Limit]:
    copies = Copies(program, terms)
    return [
        *_gemm_rule(program, terms),
        *(Limit("structure", "", terms(term), 0) for term in off_granules(program)),
        *_capacities(program, target, copies),
        *_scratch(program, copies),
        *_instructions(program, measures, target, terms),
        *_whole_blocks(program, measures, terms),
    ]


def _gemm_rule(program: Program, terms: Terms) -> Iterator[Limit]:
    """While a reduction is split at the outer level, its partial sums stay in the accumulator."""
    if program.matrix and not program.stages:  # whose tiles are equal wherever that matters
        splits = {"reduced": Poly(), "parallel": Poly()}
        for k, loop in enumerate(program.band.loops):
            splits[loop.kind] += terms(Several(program.tiles(k, int(loop.kind == "parallel"))))
        yield Limit("partial sums", "", splits["reduced"] * splits["parallel"], 0)


def _capacities(program: Program, target: Target, copies: Copies) -> Iterator[Limit]:
    for name in dict.fromkeys(buffer.memory for buffer in program.buffers):
        rooms = [len(room) for room in target.memory[name].free]
        yield from (Limit("capacity", name, bits / 8, sum(rooms)) for bits in copies.peaks(name))
        if len(rooms) > 1:  # no buffer can straddle a reserved range
            held = (buffer for buffer in program.buffers if buffer.memory == name)
            kinds = {(b.dims, b.packed, b.dtype, b.copies, copies.variable.get(b.name)): b for b in held}
            yield from (Limit("capacity", name, copies.bits(b) / 8, max(rooms)) for b in kinds.values())


def _scratch(program: Program, copies: Copies) -> Iterator[Limit]:
    """What lies within it, over every tile that it grows with, is at most its summed bytes. Placement is exact."""
    for name in dict.fromkeys(buffer.memory for buffer in program.buffers if buffer.in_scratch):
        hosts = [buffer for buffer in program.buffers if buffer.memory == name and not buffer.tensor]
        tiles = reduce(or_, (Counter((dim.span.loops, dim.level) for dim in host.dims) for host in hosts))
        over = [copies.terms(Inverse((k,), level)) / ONE_OVER for loops, level in tiles.elements() for k in loops]
        room = sum(term.bytes for term in program.scratch if term.memory == name)
        yield from (Limit("scratch", name, bits * product(over) / 8, room) for bits in copies.peaks(name, True))


def _instructions(program: Program, measures: Measures, target: Target, terms: Terms) -> Iterator[Limit]:
    cube, seen = target.cube, set[object]()
    for number, step in enumerate(program.steps):
        if isinstance(step, Move):
            path = step.path
            if (key := (id(path), step.dims, step.dtype, step.bursts)) not in seen:
                seen.add(key)
                if path.max_rows and not any(dim.span.gathered for dim in step.dims):
                    rows = transfer(step, measures.passages[number].spacing, terms, target).rows
                    yield Limit("instruction", f"rows in the transfer {step.label}", rows, path.max_rows)
                if path.max_row_bytes:
                    row = terms(Width(step.dims[-1])) * step.dtype.bits / 8
                    yield Limit("instruction", f"bytes a row in the transfer {step.label}", row, path.max_row_bytes)
        elif isinstance(step, Operation) and cube and step.pipe == cube.pipe and program.matrix:
            for dim in step.dims:
                yield Limit("instruction", "elements a side in one matrix product", terms(Width(dim)), cube.max_tile)


def _whole_blocks(program: Program, measures: Measures, terms: Terms) -> Iterator[Limit]:
    for number, passage in measures.passages.items() if measures.cores.most != 1 else ():
        if passage.cuts:
            yield Limit("whole blocks", program.steps[number].label, short_share(program, terms, passage.cuts), 0)
