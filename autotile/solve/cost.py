"""The cycle model. docs/model.md gives it in formulas; the constants are the target's."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from fractions import Fraction

from msgspec import Struct

from autotile.memory.program import Move, Operation, Program, Shape, Step, ceil_div
from autotile.polyhedral.regions import Box
from autotile.solve.algebra import ONE, Dense, Poly, Ragged, Terms, Trips, Width, product, total
from autotile.targets.schema import DDR, Target, exact


class Lane(Struct, frozen=True):
    """Work that cannot overlap itself, so that the band takes at least `waves x per_wave + fixed`."""

    name: str
    per_wave: Poly
    fixed: Poly


class _Time(Struct, frozen=True):
    """Of one step, for one output tile."""

    busy: Poly
    stalled: Poly  # waiting for data that missed the cache
    on_bus: Poly  # of the whole chip
    latency: Poly  # for the first outermost tile alone


class Cost:
    """`cycles = max over lanes, plus common`. Waves are `ceil(tiles / cores)`."""

    def __init__(self, program: Program, target: Target, cores: int, terms: Terms) -> None:
        self.program, self.target, self.cores, self.terms = program, target, cores, terms
        self.loops = program.band.loops
        self.parallel = [k for k, loop in enumerate(self.loops) if loop.kind == "parallel"]
        self.tiles = self._trips(tuple((k, 0) for k in self.parallel))
        self._miss_share = self._missing()

        # Long kernels repeat a few kinds of step, so each kind is priced once.
        self._kinds = [_kind(step) for step in program.steps]
        examples = dict(zip(self._kinds, program.steps, strict=True))
        self._times = {kind: self._time(step) for kind, step in examples.items()}
        by_pipe, by_bus = defaultdict(list), defaultdict(list)
        for number, step in enumerate(program.steps):
            by_pipe[step.pipe].append(number)
            if isinstance(step, Move) and step.path.bus:
                by_bus[step.path.bus].append(number)
        self.pipes = {pipe: self._sum(steps, "busy") + self._sum(steps, "stalled") for pipe, steps in by_pipe.items()}

        self.lanes = [Lane(pipe, load, Poly()) for pipe, load in self.pipes.items()]
        self.lanes += [Lane(f"{bus} bus", Poly(), self._bus(steps)) for bus, steps in by_bus.items()]
        if DDR in target.bus_gbps:
            self.lanes.append(Lane(f"{DDR} bandwidth", Poly(), ONE * (self._compulsory() / target.bus_rate(DDR))))
        self.lanes += self._turns()
        everything = list(range(len(program.steps)))
        self.common = Lane(
            "fill and imperfect overlap",
            self._sum(everything, "busy") * exact(target.overlap_loss),
            self._sum(everything, "latency"),
        )

    def elements(self, dims: Shape) -> Poly:
        return product(self.terms(Width(dim)) for dim in dims)

    def rows(self, move: Move) -> Poly:
        """The bursts of a transfer."""
        dims = move.dims
        if move.bursts == "blocks":
            return Poly()
        if move.bursts != "merged" or any(dim.span.gathered for dim in dims):
            return self.elements(dims if move.bursts == "elements" or dims[-1].span.gathered else dims[:-1])
        # A burst runs on through every dimension that is dense, and ends in the first that is not.
        ends, dense = [], ONE
        for place in range(len(dims) - 1, 0, -1):
            ends.append(dense * self.terms(Dense(dims[place], False)) * self.elements(dims[:place]))
            dense *= self.terms(Dense(dims[place], True))
        return total([*ends, dense])

    def _trips(self, repeats: tuple[tuple[int, int], ...]) -> Poly:
        return product(self.terms(Trips(k, level, self.loops[k].extent)) for k, level in repeats)

    def _time(self, step: Step) -> _Time:
        trips, inner = self._trips(step.repeats), self._trips(tuple(r for r in step.repeats if r[1]))
        if isinstance(step, Operation):
            once = (self.elements(step.dims) * step.per_element + step.start) * self.elements(step.serial)
            return _Time(once * trips, Poly(), Poly(), once * inner)
        assert isinstance(step, Move)
        path = step.path
        size = self.elements(step.dims) * Fraction(step.dtype.bits, 8)
        rows = self.rows(step) if path.row or path.bus_row else Poly()
        slow, pitch = ONE, Fraction(1)
        if step.bursts != "blocks":
            if (factor := exact(path.ragged_row)) > 1:
                ragged = Ragged(step.dims[-1], step.dtype.bits, path.grid * 8, factor.numerator, factor.denominator)
                slow = self.terms(ragged) * Fraction(1, factor.denominator)
            row_bits = step.dims[-1].span.size * step.dtype.bits
            if len(step.dims) > 1 and row_bits % (path.grid * 8) and (path.grid * 8) % row_bits:
                pitch = exact(path.ragged_pitch)
        starts = self.elements(tuple(dim for dim in step.dims if dim.span.gathered))  # one for each index
        once = (rows * exact(path.row) + size * (1 / exact(path.rate))) * slow + starts * exact(path.start)
        slow *= trips
        stalled = size * slow * (self._miss_share / exact(path.miss_rate)) if path.miss_rate else Poly()
        on_bus = Poly()
        if path.bus:
            on_bus = (size + rows * exact(path.bus_row)) * slow * (pitch / self.target.bus_rate(path.bus))
        return _Time(once * trips, stalled, on_bus, Poly() if _feeds_unit(step) else once * inner)

    def _sum(self, steps: list[int], part: str) -> Poly:
        counts = Counter(self._kinds[number] for number in steps)
        return total(getattr(self._times[kind], part) * count for kind, count in counts.items())

    def _bus(self, steps: list[int]) -> Poly:
        return self._sum(steps, "on_bus") * self.tiles

    def _turns(self) -> Iterator[Lane]:
        """A buffer with one copy makes its transfers take turns with the pipe that works on it."""
        program, cube = self.program, self.target.cube
        single = {buffer.name: buffer for buffer in program.buffers if buffer.copies == 1}
        moves: dict[str, list[int]] = defaultdict(list)
        workers: dict[str, dict[str, None]] = defaultdict(dict)
        for number, step in enumerate(program.steps):
            for place, name in enumerate(step.buffers):
                if name in single and isinstance(step, Move) and not place:
                    moves[name].append(number)
                elif name in single:
                    workers[name][step.pipe] = None
        feeders = dict.fromkeys(step.pipe for step in program.steps if _feeds_unit(step))

        waits: dict[tuple[str, tuple[str, ...], str], list[int]] = defaultdict(list)
        for name, numbers in moves.items():
            memory = single[name].memory
            # The operand buffers are small, so what fills them stops too while the accumulator drains.
            for worker in workers[name] | (feeders if cube and memory == cube.accumulator else {}):
                others = [n for n in numbers if program.steps[n].pipe != worker]
                if others:
                    waits[worker, tuple(sorted({program.steps[n].pipe for n in others})), memory] += others
        for worker, pipes, memory in waits:
            numbers = [n for (w, p, _), more in waits.items() if w == worker and set(p) <= set(pipes) for n in more]
            most = max((program.steps[n].repeats for n in waits[worker, pipes, memory]), key=len)
            working = self.pipes[worker] + self._trips(most) * exact(self.target.memory[memory].handoff)
            name = f"{worker} in turns with {' and '.join(pipes)}"
            yield Lane(name, working + self._sum(numbers, "busy") + self._sum(numbers, "stalled"), Poly())
            if (bus := self._bus(numbers)).parts:
                yield Lane(f"{name}, at the rate of the bus", working, bus)

    def _transfers(self) -> Iterator[tuple[Move, Box, int]]:
        for step in self.program.steps:
            if isinstance(step, Move) and step.region:
                yield (
                    step,
                    (step.region.store if step.stores else step.region.load) or (),
                    step.region.tensor.dtype.bits,
                )

    def _compulsory(self) -> Fraction:
        """The bytes of moving everything once."""
        whole = [loop.extent for loop in self.loops]
        return Fraction(sum(_volume(box, whole) * bits for _, box, bits in self._transfers()), 8)

    def _missing(self) -> Fraction:
        """The share of reads that find their data outside the cache. It depends on the problem, not the tile."""
        if not self.program.matrix or not self.target.cube:
            return Fraction(1)
        whole = [loop.extent for loop in self.loops]
        tile = [1 if k in self.parallel else extent for k, extent in enumerate(whole)]
        for k, size in zip(self.program.matrix, self.target.cube.reference_tile, strict=False):
            tile[k] = min(size, whole[k])
        tiles = math.prod(map(ceil_div, whole, tile))
        boxes = [box for move, box, _ in self._transfers() if move.path.miss_rate]
        first, every = (sum(_volume(box, sizes) for box in boxes) for sizes in (whole, tile))
        return min(Fraction(1), max(Fraction(self.cores, tiles), Fraction(first, tiles * every or 1)))


def _volume(box: Box, tiles: list[int]) -> int:
    loops = [k for span in box for k in span.loops]
    if len(set(loops)) < len(loops):  # a diagonal
        return math.prod(tiles[k] for k in set(loops))
    return math.prod(int(span.width(tiles)) for span in box)


def _feeds_unit(step: Step) -> bool:
    """A move between two levels on chip. It runs beside the operations that it feeds."""
    return isinstance(step, Move) and step.region is None and not step.stores


def _kind(step: Step) -> object:
    if isinstance(step, Move):
        return id(step.path), step.dims, step.dtype, step.bursts, step.repeats
    assert isinstance(step, Operation)
    return step.pipe, step.dims, step.serial, step.repeats, step.per_element.as_integer_ratio()
