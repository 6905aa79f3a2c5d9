"""One band's optimisation problem: what may be chosen, what it costs, and what must hold."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Literal

from msgspec import Struct

from autotile.ir.timetable import BufferUsageTimetable
from autotile.memory.placement import place_buffers
from autotile.memory.program import Move, Operation, Program, Shape, Tiling, ceil_div
from autotile.solve.algebra import Poly, Split, Terms, Width, total
from autotile.solve.cost import Cost
from autotile.targets.schema import Target, exact

Pinned = Sequence[tuple[int | None, ...]]  # per loop and level: the tile, or None if it is free


class Limit(Struct, frozen=True):
    """`poly <= bound`."""

    kind: Literal["capacity", "instruction", "rule"]
    name: str
    poly: Poly
    bound: int


class Model:
    def __init__(self, program: Program, target: Target, pinned: Pinned, cores: int | None, first: bool) -> None:
        """`first` is whether the band starts the kernel, and so waits for no other."""
        self.program, self.target, self.pinned = program, target, pinned
        self.loops = program.band.loops
        self.cores = min(program.cores, cores or program.cores)
        settled = {k: tuple(t or 0 for t in tiles) for k, tiles in enumerate(pinned) if all(tiles)}
        self.terms = Terms(settled)
        self.cost = Cost(program, target, self.cores, self.terms)
        self.limits = [*self._gemm_rule(), *self._capacities(), *self._instructions()]
        self.runs = math.prod(loop.extent for loop in program.band.outer)
        self.barrier = exact(target.barrier) * (self.runs - first)

    def waves(self, values: list[int]) -> int:
        return int(ceil_div(int(self.cost.tiles.exact(values)), self.cores))

    def lane_cycles(self, values: list[int]) -> list[Fraction]:
        """Of each lane for one run of the band, and last of what is common to all."""
        waves = self.waves(values)
        return [
            waves * lane.per_wave.exact(values) + lane.fixed.exact(values)
            for lane in (*self.cost.lanes, self.cost.common)
        ]

    def cycles(self, tiling: Tiling) -> int:
        *lanes, common = self.lane_cycles(self.terms.values(tiling))
        return math.ceil((max(lanes) + common) * self.runs + self.barrier)

    def broken(self, tiling: Tiling) -> Limit | None:
        """The first limit that a tiling breaks."""
        values = self.terms.values(tiling)
        return next((limit for limit in self.limits if limit.poly.exact(values) > limit.bound), None)

    def place(self, tiling: Tiling) -> list[int] | None:
        """The offsets of the buffers, if the tiling fits."""
        return None if self.broken(tiling) else place_buffers(self.program, tiling, self.target)

    def _gemm_rule(self) -> Iterator[Limit]:
        """While a reduction is split at the outer level, its partial sums stay in the accumulator."""
        if self.program.matrix:
            splits = {"reduced": Poly(), "parallel": Poly()}
            for k, loop in enumerate(self.loops):
                splits[loop.kind] += self.terms(Split(k, int(loop.kind == "parallel"), loop.extent))
            yield Limit("rule", "partial sums", splits["reduced"] * splits["parallel"], 0)

    def _capacities(self) -> Iterator[Limit]:
        """One for each set of buffers that are live together, and that no other set contains."""
        buffers = {buffer.name: buffer for buffer in self.program.buffers}
        table = BufferUsageTimetable((b.name, b.memory, 0, b.alloc, b.erase) for b in buffers.values())
        for name, memory in self.target.memory.items():
            live: Counter[Shape] = Counter()  # bits for each element of a shape
            peaks: list[Counter[Shape]] = []
            rising = False
            for event in (e for e in table.events if buffers[e.name].memory == name):
                buffer = buffers[event.name]
                if rising and event.kind == "erase" and not any(live <= peak for peak in peaks):
                    peaks = [peak for peak in peaks if not peak <= live] + [+live]
                rising = event.kind == "alloc"
                live[buffer.dims] += buffer.dtype.bits * buffer.copies * (1 if rising else -1)
            rooms = [len(room) for room in memory.free]
            for peak in peaks:
                need = total(self.cost.elements(dims) * Fraction(bits, 8) for dims, bits in peak.items())
                yield Limit("capacity", name, need, sum(rooms))
            if len(rooms) > 1:  # no buffer can straddle a reserved range
                sizes = dict.fromkeys((b.dims, b.dtype.bits * b.copies) for b in buffers.values() if b.memory == name)
                for dims, bits in sizes:
                    yield Limit("capacity", name, self.cost.elements(dims) * Fraction(bits, 8), max(rooms))

    def _instructions(self) -> Iterator[Limit]:
        cube, seen = self.target.cube, set[object]()
        for step in self.program.steps:
            if isinstance(step, Move):
                path = step.path
                if (key := (id(path), step.dims, step.dtype, step.bursts)) not in seen:
                    seen.add(key)
                    if path.max_rows and not any(dim.span.gathered for dim in step.dims):
                        yield Limit(
                            "instruction",
                            f"rows in the transfer {step.label}",
                            self.cost.rows(step),
                            path.max_rows,
                        )
                    if path.max_row_bytes:
                        row = self.terms(Width(step.dims[-1])) * Fraction(step.dtype.bits, 8)
                        yield Limit(
                            "instruction",
                            f"bytes a row in the transfer {step.label}",
                            row,
                            path.max_row_bytes,
                        )
            elif isinstance(step, Operation) and cube and step.pipe == cube.pipe and self.program.matrix:
                for dim in step.dims:
                    yield Limit(
                        "instruction",
                        "elements a side in one matrix product",
                        self.terms(Width(dim)),
                        cube.max_tile,
                    )
