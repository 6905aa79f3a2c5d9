"""One band's optimisation problem, for one structure: what may be chosen, what it costs, and what must hold."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, Literal

from msgspec import Struct, structs

from autotile.ir.formula import ceil_div
from autotile.model.algebra import ONE, Poly, Several, Terms, Values, product
from autotile.model.copies import Copies
from autotile.model.cost import Lanes, lanes
from autotile.model.limits import Limit, limits
from autotile.model.measures import measures
from autotile.model.templates import Template, Templates
from autotile.model.traffic import traffic
from autotile.model.trips import job_count
from autotile.model.written import Written
from autotile.program.addresses import place_buffers
from autotile.program.program import Point, Program, TileLoop
from autotile.targets.schema import Target

Goal = Literal["cycles", "traffic"]

Pinned = Sequence[tuple[int | None, ...]]  # per loop and level: the tile, SAME, or None if it is free
SAME = 0  # as the tile of the level above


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


class Shared:
    """What the models of one band have in common."""

    def __init__(self, cached: bool = True) -> None:
        self.terms: dict[Hashable, Terms] = {}  # by the variables that are settled
        self.templates = Templates(cached)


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
        # Code may be written from a model that stands alone, and its text must not depend on who numbered the terms.
        shared = shared or Shared(cached=False)
        self.terms = shared.terms.setdefault(frozenset(settled.items()), Terms(settled))
        self._templates = shared.templates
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
    def _template(self) -> Template:
        measured = measures(self.program, self.target, self.cores, self.terms)
        return self._templates.of(self.program, measured, self.target)

    @cached_property
    def cost(self) -> Lanes:
        return self.terms.kept((lanes, id(self.program), self.cores), self._cost)

    def _cost(self) -> Lanes:
        cost, sized = self._templates.built(lanes, self._template, self.target, self.terms)
        return cost.sized(sized)

    def _chip_limits(self) -> list[Limit]:
        found, sized = self._templates.built(limits, self._template, self.target, self.terms)
        return [structs.replace(limit, poly=sized(limit.poly)) for limit in found]

    @cached_property
    def traffic(self) -> Poly:
        return traffic(self.program, self.terms)

    @cached_property
    def limits(self) -> list[Limit]:
        unwanted = [Limit("structure", "", self.terms(term), 0) for term in self.structure.forbidden]
        of_chip = self.terms.kept((limits, id(self.program), self.cores), self._chip_limits)
        every = (limit for limit in (*self._framework(), *unwanted, *of_chip) if limit.poly.parts)
        return sorted(every, key=lambda limit: limit.kind != "partial sums")  # an error names the first that breaks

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
        each = [lane.cycles(waves, value) for lane in self.cost.lanes]
        run = longest(each) + self.cost.common.cycles(waves, value)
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

    def overflows(self, point: Point) -> bool:
        return any(limit.kind == "capacity" for limit, _ in self.broken(point))
