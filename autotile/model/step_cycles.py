"""The cycles of one run of one step, from the model's own expressions. docs/guides/scheduling.md gives the rules."""

from __future__ import annotations

from collections import defaultdict
from fractions import Fraction

from autotile.ir.formula import ceil_div
from autotile.model.algebra import OfDim, Poly, Term, Terms, Values
from autotile.model.cost import Cost
from autotile.model.measures import measures
from autotile.model.model import Model
from autotile.program.program import Move, Operation, Point
from autotile.targets.schema import DDR


class StepCycles:
    """Unlike the model, it charges an edge tile for its own size."""

    def __init__(self, model: Model, point: Point, cores: int) -> None:
        self.program, self.target, self.point = model.program, model.target, point
        self.terms = Terms()  # the model's own would have folded pinned tiles into constants
        measured = measures(self.program, self.target, model.cores, self.terms)
        self.cost = Cost(self.program, measured, self.target, self.terms)
        self.whole = Values(self.terms, point)
        self.waves = ceil_div(model.jobs(point), cores)
        self.on_buses = self._bus_loads()
        self.stretch = self._stretches()
        self.unseen = self._unseen()
        self._known: dict[tuple[int, tuple[int, ...]], int] = {}

    def __call__(self, number: int, lengths: tuple[int, ...]) -> int:
        """`lengths` are those of the tile, by loop."""
        if (number, lengths) not in self._known:
            tiles = [tuple(min(tile, n) for tile in sizes) for sizes, n in zip(self.point, lengths, strict=False)]
            values = _EdgeValues(self.terms, self.point, (*tiles, *self.point[len(tiles) :]))
            cycles = sum(self._once(step, values) for step in (*self.unseen.get(number, ()), number))
            self._known[number, lengths] = max(round(cycles), 1)
        return self._known[number, lengths]

    def _once(self, number: int, values: Values) -> Fraction:
        step = self.program.steps[number]
        alone, shared = self._times(number, values)
        cycles = alone + self.stretch[step.pipe] * (max([alone, *shared.values()]) - alone)
        # One instruction on a pipe of the cube can serve both vector cores, so their pieces share its price.
        for_both = isinstance(step, Move) and step.pipe == step.path.pipe
        return cycles / self.cost.trips(step.around, None if for_both else step.turns, step.masks).exact(values)

    def _times(self, number: int, values: Values) -> tuple[Fraction, dict[str, Fraction]]:
        """Return the cycles of all runs of a step in one job: on its pipe alone, and at its share of each bus."""
        time = self.cost.time(number)
        shared = {bus: load.exact(values) / self.waves for bus, load in self.on_buses[number].items()}
        return (time.busy + time.stalled).exact(values), shared

    def _stretches(self) -> dict[str, Fraction]:
        """Return, for each pipe, how much of its transfers' waits for buses counts.

        While one core's pipe does other work, the rest get its share of a bus. So a pipe's steps add up to the
        slowest of its lanes, as in the model, and not to each step's slowest.
        """
        lanes: dict[str, dict[str | None, Fraction]] = defaultdict(lambda: defaultdict(Fraction))
        waits: dict[str, Fraction] = defaultdict(Fraction)
        for number, step in enumerate(self.program.steps):
            alone, shared = self._times(number, self.whole)
            waits[step.pipe] += max([alone, *shared.values()]) - alone
            for lane, cycles in ((None, alone), *shared.items()):
                lanes[step.pipe][lane] += cycles
        return {pipe: (max(times.values()) - times[None]) / (waits[pipe] or 1) for pipe, times in lanes.items()}

    def _bus_loads(self) -> dict[int, dict[str, Poly]]:
        """For each transfer, how long each bus carries all its runs on all cores.

        Pipes run side by side, so each would get the core's whole share of a bus. Unless some pipe is busy for
        longer anyway, the one that loads the bus most is slowed by what the others put on it.
        """
        buses: dict[str, dict[int, Poly]] = defaultdict(dict)
        for number, step in enumerate(self.program.steps):
            if bus := self.cost.bus(step):
                buses[f"{bus} bus"][number] = self.cost.time(number).on_bus
            if isinstance(step, Move) and step.region and DDR in self.target.bus_gbps:
                size = self.terms.elements(step.dims)
                cycles = self.cost.on_ddr([number]).exact(self.whole)
                buses[DDR][number] = size * cycles / size.exact(self.whole)
        loads: dict[int, dict[str, Poly]] = defaultdict(dict)
        longest = self.waves * max((busy.exact(self.whole) for busy in self.cost.pipes.values()), default=0)
        for bus, steps in buses.items():
            pipes: dict[str, Fraction] = defaultdict(Fraction)
            for number, load in steps.items():
                pipes[self.program.steps[number].pipe] += load.exact(self.whole)
            busiest, total = max(pipes, key=pipes.__getitem__), sum(pipes.values())
            slowed = total / pipes[busiest] if total > longest else 1
            for number, load in steps.items():
                loads[number][bus] = load * slowed if self.program.steps[number].pipe == busiest else load
        return loads

    def _unseen(self) -> dict[int, list[int]]:
        """Operations that leave their results in registers are no instructions, so the next one pays for them."""
        unseen: dict[int, list[int]] = {}
        pending: list[int] = []
        unfilled = set(self.program.cleared)
        for number, step in enumerate(self.program.steps):
            if isinstance(step, Operation) and step.action:
                unseen[number], pending = pending, []
            elif isinstance(step, Operation) and not unfilled.intersection(step.buffers[:1]):
                pending.append(number)
            unfilled.difference_update(step.buffers)
        return unseen


class _EdgeValues(Values):
    """Sizes are those of the tile at the `edge`, and trip counts those of the plan."""

    def __init__(self, terms: Terms, point: Point, edge: Point) -> None:
        super().__init__(terms, point)
        self.edge = edge

    def of(self, term: Term) -> int:
        return int(term.value(self.edge if isinstance(term, OfDim) else self.point))
