"""The cycle model. docs/internals/cost-model.md gives it in formulas; the constants are the target's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct, structs

from autotile.model.algebra import (
    ONE,
    Poly,
    Several,
    Tail,
    Terms,
    product,
    total,
)
from autotile.model.block_stores import short_share
from autotile.model.copies import Copies
from autotile.model.measures import Measures
from autotile.model.transfers import awaited_transfers, transfer
from autotile.model.trips import fronts, in_all, in_job, occupied, uneven
from autotile.polyhedral.occupancy import Occupancy
from autotile.program.program import PART, Buffer, Move, Operation, Program, Step, TileLoop
from autotile.program.splitting import combined_loops
from autotile.targets.schema import DDR, Target, exact


class Lane(Struct, frozen=True, gc=False):
    """Work that cannot overlap itself, such as that of one pipe or one bus. The band takes at least as long."""

    name: str
    per_wave: Poly
    fixed: Poly
    conditions: tuple[Poly, ...] = (ONE,)  # unless one of these holds, it only repeats another lane

    def cycles(self, waves: Any, value: Callable[[Poly], Any]) -> Any:
        """Return its cycles in one run of the band. `value` evaluates a polynomial."""
        return waves * value(self.per_wave) + value(self.fixed)

    def mapped(self, change: Callable[[Poly], Poly]) -> Lane:
        return Lane(self.name, change(self.per_wave), change(self.fixed), tuple(map(change, self.conditions)))


class Lanes(NamedTuple):
    """`Model.band_cycles` combines them."""

    lanes: list[Lane]
    common: Lane  # the cycles that add to each of them
    jobs: Poly
    meeting: Poly  # those of the common cycles in which parts are joined

    def sized(self, sized: Callable[[Poly], Poly]) -> Lanes:
        """Return them at one size. Only there does it show whether parts are joined."""
        common, meeting = self.common.mapped(sized), sized(self.meeting)
        common = structs.replace(common, name=f"{common.name}, and joining the parts") if meeting.parts else common
        return Lanes([lane.mapped(sized) for lane in self.lanes], common, sized(self.jobs), meeting)


def lanes(program: Program, measures: Measures, target: Target, terms: Terms) -> Lanes:
    cost = Cost(program, measures, target, terms)
    return Lanes(cost.lanes, cost.common, cost.jobs, cost.meeting)


class Time(Struct, frozen=True, gc=False):
    """Of one step, in one job."""

    busy: Poly
    latency: Poly  # in the first pass through the steps
    stalled: Poly = Poly()  # waiting for data that missed the cache
    on_bus: Poly = Poly()  # of the whole chip, in all jobs
    by_rows: Poly = Poly()  # the bytes that their rows count for, besides their own


class Cost:
    """Prices each step of a band, and sums those into its lanes."""

    def __init__(self, program: Program, measures: Measures, target: Target, terms: Terms) -> None:
        self.program, self.measures, self.target, self.terms = program, measures, target, terms
        self.loops, self.copies = program.band.loops, Copies(program, terms)
        self._trips: dict[object, Poly] = {}
        self._sums: dict[object, Poly] = {}
        self.parallel = [k for k, loop in enumerate(self.loops) if loop.kind == "parallel"]
        self.jobs, waiting = in_all(program, terms, program.jobs), Poly()
        if program.layout.wavefronts:  # each is a launch of its own
            self.jobs, count, starts = (
                terms(fronts(program, measures.cores.most, n)) for n in ("jobs", "count", "starts")
            )
            waiting = count * exact(target.barrier) + starts * round(target.core_start)
        self._parts = [
            program.tiles(k) if self.loops[k].spilled else program.trips((k, PART)) for k in combined_loops(program)
        ]
        self._combines = _any([(terms(Several(trips)), terms(Several(trips, False))) for trips in self._parts])
        if any(trips.level == PART for trips in self._parts) and not measures.may_store_plainly:
            self._combines = ONE

        # Long kernels repeat a few kinds of step, so each kind is priced once.
        awaited = awaited_transfers(program)
        first: dict[object, int] = {}
        self._kinds = [first.setdefault((_kind(step), awaited.get(n)), n) for n, step in enumerate(program.steps)]
        self._times = {n: self._time(n, awaited.get(n)) for n in first.values()}
        by_pipe, by_bus = defaultdict(list), defaultdict(list)
        for number, step in enumerate(program.steps):
            by_pipe[step.pipe].append(number)
            if bus := self.bus(step):
                by_bus[bus].append(number)
        busy = {pipe: self._sum(steps, "busy") for pipe, steps in by_pipe.items()}
        self.pipes = {pipe: self._on_pipe(steps) for pipe, steps in by_pipe.items()}

        self.lanes = [Lane(pipe, load, Poly()) for pipe, load in self.pipes.items()]
        self.lanes += [Lane(f"{bus} bus", Poly(), self._sum(steps, "on_bus")) for bus, steps in by_bus.items()]
        if DDR in target.bus_gbps:
            self.lanes.append(Lane(f"{DDR} bandwidth", Poly(), self.on_ddr(range(len(program.steps)))))
        self.lanes += self._turns()
        far_ends = {step.buffers[1] for step in program.steps if isinstance(step, Move) and step.crosses}
        if target.cube and any(buffer.name in far_ends and buffer.copies == 1 for buffer in program.buffers):
            units = (target.cube.pipe, target.vector.pipe)
            self.lanes.append(
                Lane(" in turns with ".join(units), total(self.pipes.get(p, Poly()) for p in units), Poly())
            )
        self.lanes += self._turns_in_place()
        self.lanes += [self._chain()] if program.band.stepwise else []
        self.meeting = self._combines * exact(target.join_cycles) * terms.given(measures.cores.several)
        fill, drains = self._fill_and_drain()
        self.common = Lane(
            "fill and imperfect overlap",
            total(busy.values()) * exact(target.overlap_loss) + drains,
            fill + self.meeting + waiting + self._tails(),
        )
        *self.lanes, self.common = map(self._on_busiest_core, (*self.lanes, self.common))

    def _on_busiest_core(self, lane: Lane) -> Lane:
        excess = uneven(self.program, self.terms, lane.per_wave)
        return Lane(lane.name, lane.per_wave, lane.fixed + excess, lane.conditions) if excess.parts else lane

    def time(self, number: int) -> Time:
        return self._times[self._kinds[number]]

    def trips(self, loops: Iterable[TileLoop], turns: int | None = None, masks: bool = False) -> Poly:
        """In one job, on one core."""
        if (key := (frozenset(loops), turns, masks)) not in self._trips:
            cores = self.target.cube.vector_cores if self.target.cube else 1
            self._trips[key] = in_job(self.program, self.terms, sorted(key[0]), turns, cores, masks)
        return self._trips[key]

    def _first_pass(self, around: frozenset[TileLoop], turns: int | None, hoisted: Sequence[TileLoop] = ()) -> Poly:
        """The pipeline is full after one tile of the accumulator, and one outermost tile of its reduction."""
        if (key := ("first", around, turns, hoisted)) not in self._trips:
            held = 1 if self.program.matrix else self.program.layout.held
            loops = [(k, level) for k, level in around if level > (held if self.loops[k].kind == "parallel" else 0)]
            self._trips[key] = self.trips(around.intersection(hoisted).union(loops), turns)
        return self._trips[key]

    def _everywhere(self, around: frozenset[TileLoop]) -> Poly:
        """On all cores."""
        if around not in self._trips:
            runs = [*around, *((k, PART) for k in self.program.shared if (k, 0) not in around)]
            self._trips[around] = in_all(self.program, self.terms, runs)
        return self._trips[around]

    def _once(self, step: Operation) -> Poly:
        return (self.terms.elements(step.dims) * step.per_element + step.start) * self.terms.elements(step.serial)

    def _time(self, number: int, awaited: frozenset[TileLoop] | None) -> Time:
        step = self.program.steps[number]
        trips = self.trips(step.around, step.turns, step.masks)
        if isinstance(step, Operation):
            once = self.terms.kept(_price(step), partial(self._once, step))
            busy = self._where_occupied(step, step.occupancy) if step.occupancy else None
            latency = once * self._first_pass(step.around, step.turns)
            return Time(once * trips, latency) if busy is None else Time(busy, Poly())
        assert isinstance(step, Move)
        path, program, passage = step.path, self.program, self.measures.passages[number]
        alone = transfer(step, passage.spacing, self.terms, self.target)
        # DDR is read, and written again.
        slow = (ONE if step.adds_to_contents else self._combines) + 1 if step.combines else ONE
        once = alone.moving * slow + alone.starting
        once += Poly() if awaited is None else self._apart(awaited) * exact(path.latency)
        if cuts := passage.cuts:  # the rest of a block is read first, and the store waits for it
            memory = self.target.memory[self.target.vector.memory]
            once += short_share(program, self.terms, cuts, of_tile=True) * exact(path.start + memory.handoff)
        stalled = Poly()
        if path.miss_rate and not step.ring:  # the reads that hoisting saves would have been hits
            missing = self.terms(self.measures.missing)
            reads = self.trips(step.around.union(step.hoisted)) * missing / exact(path.miss_rate)
            stalled = alone.missed * (slow * reads)
        on_bus = by_rows = Poly()
        if bus := self.bus(step):
            everywhere = self._everywhere(step.around)
            on_bus = alone.on_bus * (slow * everywhere / self.target.bus_rate(bus))
            by_rows = alone.by_rows * everywhere if path.off_grid_bytes else by_rows
        latency = Poly() if _feeds_unit(step) else once * self._first_pass(step.around, step.turns, step.hoisted)
        if step.combines:  # on several cores, the parts of one result take turns
            turns, cores = product(map(self.terms, self._parts)), self.measures.cores
            latency *= turns * self.terms.given(cores.several) + self.terms.given(cores.single)
        return Time(once * trips, latency, stalled, on_bus, by_rows)

    def _where_occupied(self, step: Operation, occupancy: Occupancy) -> Poly | None:
        """Its cycles in one job, if it runs less than in every tile. A front takes as long as its fullest tile."""
        if self.program.layout.wavefronts:
            return None
        counted = {k for k, loop in enumerate(self.loops) if loop.kind == "sequential" and not step.mirrors}
        serial = self.terms.elements(dim for dim in step.serial if counted.isdisjoint(dim.span.loops))
        runs = occupied(self.terms, occupancy) * serial * self.trips((k, 0) for k in self.parallel)
        return (self.terms.elements(step.dims) * step.per_element + step.start) * runs

    def _apart(self, loops: frozenset[TileLoop]) -> Poly:
        """0 if there are such loops and each has one iteration, so that the transfers around and in them adjoin."""
        trips = [self.program.trips(pair) for pair in sorted(loops)]
        return _any([(self.terms(Several(each)), self.terms(Several(each, False))) for each in trips]) if trips else ONE

    def _fill_and_drain(self) -> tuple[Poly, Poly]:
        """The cycles in which the pipeline is not full: once, and in each job."""
        program, steps = self.program, dict(enumerate(self.program.steps))
        rings = [number for number, step in steps.items() if isinstance(step, Move) and step.ring]
        if not (rings and program.band.online):
            return self._sum(steps, "latency"), Poly()
        # An online softmax ends each tile of results before it begins the next, and waits for the cube's answers.
        products = [number for number, step in steps.items() if isinstance(step, Operation) and step.on_cube]
        others = [number for number, step in steps.items() if isinstance(step, Move) and not step.ring]
        tiles = ((k, 0) for k in self.parallel if (k, 0) in program.products[-1].around)
        return self._sum(others, "latency"), self._sum(rings + products, "latency") * self.trips(tiles)

    def _tails(self) -> Poly:
        """A margin that a tile must win by if it leaves a partial one, whose masks and branches the model omits."""
        if not self.target.tail_loss or DDR not in self.target.bus_gbps:
            return Poly()
        loops = ((k, loop.extent) for k, loop in enumerate(self.loops) if not (loop.whole or loop.ragged))
        tails = total(self.terms(Tail((k,), extent)) for k, extent in loops if extent != 1)
        once = self._bytes_once(self.measures.passages) / self.target.bus_rate(DDR)
        return tails * once * exact(self.target.tail_loss)

    def bus(self, step: Step) -> str | None:
        if not isinstance(step, Move):
            return None
        cache = self.target.cache
        return cache.bus if step.ring and step.path.bus and cache and cache.bus else step.path.bus

    def on_ddr(self, numbers: Sequence[int]) -> Poly:
        """The cycles in which DDR serves these steps: everything once, less the share that the cache holds."""
        if (key := ("on DDR", *numbers)) in self._sums:
            return self._sums[key]
        program, by_cache = self.program, defaultdict[bool, list[int]](list)
        for number in numbers:
            if isinstance(move := program.steps[number], Move) and move.region:
                by_cache[not (program.residence.cold_inputs and move.region.tensor.role == "input")].append(number)
        moved = []
        for cached, steps in by_cache.items():
            if (share := self.terms(self.measures.uncached) if cached else ONE).parts:
                moved.append((self._bytes_once(steps) + self._sum(steps, "by_rows")) * share)
        return self._sums.setdefault(key, total(moved) / self.target.bus_rate(DDR))

    def _bytes_once(self, moves: Iterable[int]) -> Poly:
        return self.terms.given(*(self.measures.passages[number].bits for number in moves)) / 8

    def _sum(self, steps: Collection[int], part: str) -> Poly:
        if (key := (part, *steps)) not in self._sums:
            kinds = [self._kinds[number] for number in steps]
            self._sums[key] = total([getattr(self._times[k], part) * kinds.count(k) for k in dict.fromkeys(kinds)])
        return self._sums[key]

    def _on_pipe(self, steps: Sequence[int]) -> Poly:
        if (key := ("on its pipe", *steps)) not in self._sums:
            self._sums[key] = self._sum(steps, "busy") + self._sum(steps, "stalled")
        return self._sums[key]

    def _turns(self) -> Iterator[Lane]:
        """A buffer with one copy makes its transfers take turns with the pipe that works on it."""
        program = self.program
        single = {buffer.name: buffer for buffer in program.buffers if buffer.copies == 1 or buffer.flexible}
        single = {name: buffer for name, buffer in single.items() if name not in program.relayed}
        moves: dict[str, list[int]] = defaultdict(list)
        workers: dict[str, dict[str, None]] = defaultdict(dict)
        for number, step in enumerate(program.steps):
            for place, name in enumerate(step.buffers):
                if name in single and isinstance(step, Move) and not place:
                    moves[name].append(number)
                elif name in single:
                    workers[name][step.pipe] = None
        feeders = dict.fromkeys(step.pipe for step in program.steps if _feeds_unit(step))

        waits: dict[tuple[str, tuple[str, ...]], list[tuple[Buffer, int]]] = defaultdict(list)
        for name, numbers in moves.items():
            # The operand buffers are small, so what fills them stops too while the accumulator drains.
            for worker in workers[name] | (feeders if name in program.zeroed else {}):
                if others := [n for n in numbers if program.steps[n].pipe != worker]:
                    pipes = tuple(sorted({program.steps[n].pipe for n in others}))
                    waits[worker, pipes] += [(single[name], n) for n in others]
        for (worker, pipes), waiting in waits.items():
            mine = [(set(p) <= set(pipes), wait) for (w, p), more in waits.items() if w == worker for wait in more]
            turns = [wait for within, wait in mine if within]
            working = self.pipes[worker] + self._handoffs(waiting)
            name = f"{worker} in turns with {' and '.join(pipes)}"
            moving, conditions = self._while_single(turns, self._on_pipe)
            yield Lane(name, working + moving, Poly(), conditions)
            # Pipes run side by side, but their transfers share a bus, which is idle while the unit works.
            buses = {self.bus(program.steps[n]) for _, n in turns}
            sharing = [w for _, w in mine if self.bus(program.steps[w[1]]) in buses]
            bus, _ = self._while_single(sharing, partial(self._sum, part="on_bus"))
            if bus.parts:
                yield Lane(f"{name}, at the rate of the bus", working, bus, conditions)
            if bus.parts and self.target.cache and DDR in self.target.bus_gbps:
                ddr, _ = self._while_single(sharing, self.on_ddr)
                yield Lane(f"{name}, at the rate of {DDR}", working, ddr, conditions)

    def _chain(self) -> Lane:
        """Each step of a recurrence waits for the last, so only the transfers that are no part of it overlap."""
        program = self.program
        carried = {region.tensor.name for region in program.regions if region.carried}
        apart = (isinstance(s, Move) and s.region and s.region.tensor.name not in carried for s in program.steps)
        chained = [n for n, aside in enumerate(apart) if not aside and not _feeds_unit(program.steps[n])]
        handoff = exact(self.target.memory[self.target.vector.memory].handoff)
        turns = self.trips((k, 0) for k in program.band.stepwise) * len(program.stages)
        return Lane("the steps of the recurrence", self._on_pipe(chained) + turns * handoff, Poly())

    def _turns_in_place(self) -> Iterator[Lane]:
        """Where one unit reads a buffer that the other writes, they take turns unless it has several copies."""
        program = self.program
        on_cube = {name for step in program.products for name in step.buffers}
        others = (step for step in program.steps if isinstance(step, Operation) and not step.on_cube)
        both = on_cube.intersection(name for step in others for name in step.buffers) if on_cube else set()
        for buffer in (b for b in program.buffers if b.name in both and (b.copies == 1 or b.flexible)):
            units, single = (
                dict.fromkeys((program.products[0].pipe, self.target.vector.pipe)),
                self.copies.single(buffer),
            )
            yield Lane(" in turns with ".join(units), total(self.pipes[p] for p in units) * single, Poly(), (single,))

    def _while_single(
        self, waits: Sequence[tuple[Buffer, int]], time: Callable[[Sequence[int]], Poly]
    ) -> tuple[Poly, tuple[Poly, ...]]:
        """The time of those transfers whose buffers have one copy, and the conditions under which they do."""
        classes: dict[int | None, tuple[Poly, list[int]]] = {}
        for buffer, n in waits:
            classes.setdefault(self.copies.variable.get(buffer.name), (self.copies.single(buffer), []))[1].append(n)
        return total([when * time(steps) for when, steps in classes.values()]), tuple(
            when for when, _ in classes.values()
        )

    def _handoffs(self, waits: Sequence[tuple[Buffer, int]]) -> Poly:
        """One a turn, as often as the innermost of these buffers that has a single copy is moved."""
        turns: dict[object, tuple[Buffer, list[TileLoop], int | None]] = {}
        for buffer, number in waits:
            if self.target.memory[buffer.memory].handoff:
                loops = sorted(self.program.steps[number].around - set(buffer.packed))
                turns[self.copies.variable.get(buffer.name), *loops] = buffer, loops, self.program.steps[number].turns
        cycles, none_yet, seen = Poly(), ONE, set()
        for buffer, loops, shared in sorted(turns.values(), key=lambda turn: (-len(turn[1]), turn[0].flexible)):
            if (variable := self.copies.variable.get(buffer.name)) not in seen:
                seen.add(variable)
                handoff = exact(self.target.memory[buffer.memory].handoff)
                cycles += none_yet * self.copies.single(buffer) * self.trips(loops, shared) * handoff
                none_yet *= self.copies.single(buffer, False)
        return cycles


def _any(conditions: Sequence[tuple[Poly, Poly]]) -> Poly:
    """Each condition comes with its negation."""
    return total([product([no for _, no in conditions[:place]]) * yes for place, (yes, _) in enumerate(conditions)])


def _feeds_unit(step: Step) -> bool:
    """A move between two levels on chip. It runs beside the operations that it feeds."""
    return isinstance(step, Move) and step.region is None and not step.stores and not step.crosses


def _kind(step: Step) -> object:
    if isinstance(step, Move):
        return (
            id(step.path),
            step.dims,
            step.dtype,
            step.bursts,
            step.around,
            step.hoisted,
            step.combines,
            step.adds_to_contents,
            step.label if step.path.block > 1 else None,
            step.ring,
            step.pages,
            step.turns,
        )
    assert isinstance(step, Operation)
    return step.pipe, step.around, step.turns, step.masks, step.occupancy, _price(step)


def _price(step: Operation) -> Hashable:
    """All that decides the cycles of one run. A Fraction is slow to hash."""
    return step.dims, step.serial, step.per_element.as_integer_ratio(), step.start.as_integer_ratio()
