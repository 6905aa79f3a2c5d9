"""One band's optimisation problem, for one structure: what may be chosen, what it costs, and what must hold."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from fractions import Fraction
from functools import cached_property, partial, reduce
from operator import or_
from typing import Any, Literal

from msgspec import Struct

from autotile.ir.formula import ceil_div
from autotile.model.algebra import ONE, ONE_OVER, Inverse, Poly, Several, Terms, Values, Width, product
from autotile.model.block_stores import short_share, store_cuts
from autotile.model.copies import Copies
from autotile.model.cost import Cost
from autotile.model.sides import off_granules
from autotile.model.traffic import traffic
from autotile.model.transfers import transfer
from autotile.model.trips import job_count
from autotile.model.written import Written
from autotile.program.addresses import place_buffers
from autotile.program.program import Move, Operation, Point, Program, TileLoop
from autotile.targets.schema import Target

Goal = Literal["cycles", "traffic"]

Pinned = Sequence[tuple[int | None, ...]]  # per loop and level: the tile, SAME, or None if it is free
SAME = 0  # as the tile of the level above

Shared = dict[Hashable, Terms]  # by the models of one band


class Structure(Struct, frozen=True):
    """A program, with its order, hoists and layout, and the values that are open to its variables."""

    program: Program
    tiles: Pinned
    parts: dict[int, range] = {}  # of each shared loop
    divided: frozenset[int] = frozenset()  # loops whose tiles must divide
    forbidden: tuple[Several, ...] = ()
    extreme: bool = False  # it moves data in the least pieces to save space, so only fewer bytes can justify it
    allowed: tuple[tuple[TileLoop, Sequence[int]], ...] = ()  # see `Allowed`
    written: Written | None = None  # if the tiles must also hold as constants
    gathered: frozenset[int] = frozenset()  # loops dealt in parts so that each core stores whole blocks


class Limit(Struct, frozen=True):
    """`poly <= bound`."""

    kind: Literal["capacity", "scratch", "instruction", "whole blocks", "partial sums", "structure", "framework"]
    name: str
    poly: Poly
    bound: int


class Model:
    def __init__(
        self, structure: Structure, target: Target, cores: int | None, first: bool, shared: Shared | None = None
    ) -> None:
        """`first` is whether the band starts the kernel, and so waits for no other."""
        self.structure, self.program = structure, structure.program
        self.target = target.reserving(self.program.operators)
        self.loops = self.program.band.loops
        self.cores = min(self.program.cores, cores or self.program.cores)
        settled = {k: tuple(t or 0 for t in tiles) for k, tiles in enumerate(structure.tiles) if all(tiles)}
        settled |= {len(self.loops) + k: (parts[0],) for k, parts in structure.parts.items() if len(parts) == 1}
        self.terms = ({} if shared is None else shared).setdefault(frozenset(settled.items()), Terms(settled))
        self.runs = math.prod(loop.extent for loop in self.program.band.outer)
        self.first, self.waits = first, self.runs - first

    @cached_property
    def copies(self) -> Copies:
        return Copies(self.program, self.terms)

    @property
    def barrier(self) -> Any:
        """The cycles that it waits for all cores, over all runs."""
        return round(self.target.barrier) * self.waits

    @cached_property
    def core_start(self) -> Any:
        """The cycles that each core with a job adds, over all runs. They are not in `band_cycles`."""
        return round(self.target.core_start) * self.runs

    @cached_property
    def cost(self) -> Cost:
        work = partial(Cost, self.program, self.target, self.cores, self.terms, self.copies)
        return self.terms.kept((Cost, id(self.program), self.cores), work)

    @cached_property
    def traffic(self) -> Poly:
        return traffic(self.program, self.terms)

    @cached_property
    def limits(self) -> list[Limit]:
        unwanted = [Limit("structure", "", self.terms(term), 0) for term in self.structure.forbidden]
        unwanted += [Limit("structure", "", self.terms(term), 0) for term in off_granules(self.program)]
        instructions = [*self._instructions(), *self._whole_blocks()]
        rules = [*self._gemm_rule(), *self._framework()]
        return [*rules, *unwanted, *self.capacities, *self._scratch(), *instructions]

    def narrowed(self, poly: Poly, bound: int) -> Model:
        """The same problem with one more limit. The two share their terms."""
        other = copy.copy(self)
        other.limits = [*self.limits, Limit("structure", "", poly, bound)]
        return other

    def after_barrier(self) -> Model:
        """The same problem, for a band that is no longer the first. That adds the same to every point."""
        other = copy.copy(self)
        other.first, other.waits = False, self.runs
        return other

    def jobs(self, point: Point) -> int:
        return job_count(self.program, point, self.cores)

    def band_cycles(self, waves: Any, value: Callable[[Poly], Any], longest: Callable[[list[Any]], Any] = max) -> Any:
        """The rule for lanes: each run takes the longest lane plus what is common to all, and then waits at a barrier.

        It holds in any arithmetic. `value` turns a polynomial into a fraction, a row of coefficients or a formula,
        and `longest` is the maximum of those. `waves` is `ceil(jobs / cores)`.
        """
        lanes = [lane.cycles(waves, value) for lane in self.cost.lanes]
        run = longest(lanes) + self.cost.common.cycles(waves, value)
        return run * self.runs + self.barrier * value(ONE)

    def cycles(self, point: Point) -> int:
        values, jobs, scale = Values(self.terms, point), self.jobs(point), self._denominator
        scaled = self.band_cycles(ceil_div(jobs, self.cores), lambda p: p.scaled(values) * (scale // p.denominator))
        return int(ceil_div(scaled, scale) + self.core_start * min(jobs, self.cores))

    @cached_property
    def _denominator(self) -> int:
        """In so many parts of a cycle, all is counted in integers."""
        polys = (poly for lane in (*self.cost.lanes, self.cost.common) for poly in (lane.per_wave, lane.fixed))
        return math.lcm(*(poly.denominator for poly in polys))

    def lane_cycles(self, point: Point) -> list[Fraction]:
        """Return the cycles of each lane in one run of the band, and last those that are common to all."""
        waves, value = ceil_div(self.jobs(point), self.cores), partial(Poly.exact, values=Values(self.terms, point))
        return [lane.cycles(waves, value) for lane in (*self.cost.lanes, self.cost.common)]

    def ddr_bytes(self, point: Point) -> int:
        return math.ceil(self.traffic.exact(Values(self.terms, point)))

    def ring_bytes(self, point: Point) -> int:
        return math.ceil(traffic(self.program, self.terms, only_rings=True).exact(Values(self.terms, point)))

    def broken(self, point: Point) -> Iterator[tuple[Limit, Fraction]]:
        """The limits that a point breaks, each with the value that it has there."""
        values = Values(self.terms, point)
        for limit in self.limits:
            if limit.poly.scaled(values) > limit.bound * limit.poly.denominator:
                yield limit, limit.poly.exact(values)

    def place(self, point: Point) -> list[int] | None:
        """The offsets of the buffers, if the point fits."""
        if any(point[len(self.loops) + k][0] > self.program.tiles(k).value(point) for k in self.program.shared):
            return None
        for (k, level), values in self.structure.allowed:
            if point[k][level] not in values and not point[k][level] == self.program.whole_tile(k) <= values[-1]:
                return None
        if any(self.broken(point)) or self.unwritable(point):
            return None
        return place_buffers(self.program, point, self.copies.at(point), self.target)

    def unwritable(self, point: Point) -> str | None:
        """Why its tiles cannot be constants, if they must be."""
        written = self.structure.written
        return written.fault(self.program, point, self.copies.at(point), self.target) if written else None

    def _gemm_rule(self) -> Iterator[Limit]:
        """While a reduction is split at the outer level, its partial sums stay in the accumulator."""
        if self.program.matrix and not self.program.stages:  # whose tiles are equal wherever that matters
            splits = {"reduced": Poly(), "parallel": Poly()}
            for k, loop in enumerate(self.loops):
                splits[loop.kind] += self.terms(Several(self.program.tiles(k, int(loop.kind == "parallel"))))
            yield Limit("partial sums", "", splits["reduced"] * splits["parallel"], 0)

    def _framework(self) -> Iterator[Limit]:
        if not (written := self.structure.written):
            return
        for cap in written.caps:
            bits = written.bits(cap, self.program, self.terms)
            for buffers in self.copies.peaks(cap.beside) if cap.beside else [Poly()]:
                yield Limit("framework", cap.name, (bits + buffers) / 8, cap.bytes)
        if written.most_jobs:
            jobs = product([self.terms(self.program.trips(pair)) for pair in self.program.jobs])
            yield Limit("instruction", "programs in one launch", jobs, written.most_jobs)

    @cached_property
    def capacities(self) -> list[Limit]:
        return list(self._capacities())

    def overflows(self, point: Point) -> bool:
        values = Values(self.terms, point)
        return any(limit.poly.scaled(values) > limit.bound * limit.poly.denominator for limit in self.capacities)

    def _capacities(self) -> Iterator[Limit]:
        for name in dict.fromkeys(buffer.memory for buffer in self.program.buffers):
            rooms = [len(room) for room in self.target.memory[name].free]
            yield from (Limit("capacity", name, bits / 8, sum(rooms)) for bits in self.copies.peaks(name))
            if len(rooms) > 1:  # no buffer can straddle a reserved range
                held = (buffer for buffer in self.program.buffers if buffer.memory == name)
                kinds = {(b.dims, b.packed, b.dtype, b.copies, self.copies.variable.get(b.name)): b for b in held}
                yield from (Limit("capacity", name, self.copies.bits(b) / 8, max(rooms)) for b in kinds.values())

    def _scratch(self) -> Iterator[Limit]:
        """What lies within it, over every tile that it grows with, is at most its summed bytes. Placement is exact."""
        for name in dict.fromkeys(buffer.memory for buffer in self.program.buffers if buffer.in_scratch):
            hosts = [buffer for buffer in self.program.buffers if buffer.memory == name and not buffer.tensor]
            tiles = reduce(or_, (Counter((dim.span.loops, dim.level) for dim in host.dims) for host in hosts))
            over = [self.terms(Inverse((k,), level)) / ONE_OVER for loops, level in tiles.elements() for k in loops]
            room = sum(term.bytes for term in self.program.scratch if term.memory == name)
            yield from (
                Limit("scratch", name, bits * product(over) / 8, room) for bits in self.copies.peaks(name, True)
            )

    def _whole_blocks(self) -> Iterator[Limit]:
        for move, cuts in store_cuts(self.program) if self.cores != 1 else ():
            if (short := short_share(self.program, self.terms, cuts)).parts:
                yield Limit("whole blocks", move.label, short, 0)

    def _instructions(self) -> Iterator[Limit]:
        cube, seen = self.target.cube, set[object]()
        for step in self.program.steps:
            if isinstance(step, Move):
                path = step.path
                if (key := (id(path), step.dims, step.dtype, step.bursts)) not in seen:
                    seen.add(key)
                    if path.max_rows and not any(dim.span.gathered for dim in step.dims):
                        rows = transfer(step, self.terms, self.target).rows
                        yield Limit("instruction", f"rows in the transfer {step.label}", rows, path.max_rows)
                    if path.max_row_bytes:
                        row = self.terms(Width(step.dims[-1])) * step.dtype.bits / 8
                        yield Limit("instruction", f"bytes a row in the transfer {step.label}", row, path.max_row_bytes)
            elif isinstance(step, Operation) and cube and step.pipe == cube.pipe and self.program.matrix:
                for dim in step.dims:
                    yield Limit(
                        "instruction", "elements a side in one matrix product", self.terms(Width(dim)), cube.max_tile
                    )
