"""Quick lower bounds on what some statements cost in separate bands. They rule out most cuts before any is built."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from fractions import Fraction
from functools import cache, cached_property
from typing import Any

from autotile.ir.affine import Affine
from autotile.ir.dtypes import bool_
from autotile.ir.expr import Expr, Op
from autotile.ir.kernel import Access, Kernel, Statement
from autotile.ir.residence import residence
from autotile.model.model import Goal
from autotile.polyhedral.contraction import looks_like_product
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.ragged import lengths
from autotile.polyhedral.strips import Strip
from autotile.program.program import Operation, Program
from autotile.rewrite.operands import may_gain
from autotile.targets.schema import DDR, Target, exact


class Floors:
    """Called with the indices of some statements, returns a lower bound on the goal's figure for a band of them."""

    def __init__(self, analysis: Analysis, target: Target, goal: Goal) -> None:
        self.analysis, self.target, self.goal = analysis, target, goal
        self.memory = target.vector.memory
        self._multiplies = cache(lambda index: bool(target.cube) and looks_like_product(analysis.statements[index]))
        self.work: dict[int, tuple[str, float]] = {}
        self.shares: dict[int, float] = {}  # of its box that a statement runs at least, once that is known

    @cached_property
    def rates(self) -> tuple[float, ...]:
        return tuple(map(float, ddr_rates(self.target, self.analysis.kernel)))

    def learn(self, program: Program, strip: Strip | None) -> None:
        """Read the work of its statements off a program: an operation takes no less in another band."""
        band, target = program.band, self.target
        share = strip.share if strip else 1
        for member in band.members:
            boxed = member.statement.rectangular and not member.statement.support
            self.shares[member.index] = min(self.shares.get(member.index, 1), share if strip or boxed else 0)
        runs, pending = math.prod(loop.extent for loop in band.outer), 0.0
        for step in (step for step in program.steps if isinstance(step, Operation) and not band.recurrence):
            if step.rescales or (strip and step.action and _may_mask(step.action.value)):
                continue
            loops = {k for dim in step.dims for k in dim.span.loops}
            if step.on_cube and step.performs:
                loops = {k for k, row in enumerate(step.performs.schedule) if row}
            points = runs * math.prod(band.loops[k].mean_extent for k in loops)
            # A reduction over short rows is left out, since a folded layout would make it faster.
            if not (program.foldable and step.action and step.action.reduction):
                pending += points * float(step.per_element) / (program.cores if step.on_cube else target.vector.cores)
            if step.performs:
                self.work[step.performs.index], pending = (step.pipe, pending), 0

    def __call__(self, indices: Collection[int]) -> int:
        moved = self._moved(indices)
        tensors, by_tensor = self.analysis.kernel.tensors, Counter[str]()
        for (name, _), count in moved.items():
            by_tensor[name] = max(by_tensor[name], count)
        if self.goal == "traffic":
            return by_tensor.total()
        pipes: dict[str, float] = defaultdict(float)
        for index in self.work.keys() & set(indices):
            pipe, cycles = self.work[index]
            pipes[pipe] += cycles * self.shares[index]
        buses: dict[str, float] = defaultdict(float)
        for (_, bus), count in moved.items():
            buses[bus] += count / float(self.target.bus_rate(bus)) if bus else 0
        inputs = sum(count for name, count in by_tensor.items() if tensors[name].role == "input")
        longest = max([moving_cycles(inputs, by_tensor.total() - inputs, self.rates), *pipes.values(), *buses.values()])
        return math.floor((longest + sum(pipes.values()) * self.target.overlap_loss) * (1 - 1e-9))

    def _moved(self, indices: Collection[int]) -> dict[tuple[str, str], int]:
        """Return the least bytes of each tensor that cross DDR, by the bus that they surely take, or "" for any."""
        analysis, inside, tensors = self.analysis, set(indices), self.analysis.kernel.tensors
        written = {analysis.statements[index].write.tensor for index in indices}
        drained = {analysis.statements[index].write.tensor for index in indices if self._multiplies(index)}
        moved: dict[tuple[str, str], int] = defaultdict(int)
        for index in indices:
            statement = analysis.statements[index]
            by_cube = self._multiplies(index) or statement.write.tensor in drained
            for access in statement.accesses:
                name = access.tensor
                leaves = access.writes and (tensors[name].role == "output" or not analysis.readers[name] <= inside)
                if leaves or name not in written:
                    rides = leaves and len(statement.inputs) == 1 and statement.inputs[0] in drained
                    path = self.target.between(*((self.memory, DDR) if leaves else (DDR, self.memory)))
                    key = name, (path.bus or "") if path and not by_cube and not rides else ""
                    count = touched(analysis, statement, access) * self.shares.get(index, 0)
                    moved[key] = max(moved[key], math.floor(count * tensors[name].dtype.bits / 8))
        return moved


def _may_mask(value: Expr) -> bool:
    return isinstance(value, Op) and (value.op == "select" or value.dtype == bool_)


def vector_cores(target: Target) -> int:
    """Return the most cores that do vector work in any band. In a band with products, those are the cube's."""
    return max(target.vector.cores, target.cube.cores * max(target.cube.vector_cores, 1) if target.cube else 1)


def ddr_rates(target: Target, kernel: Kernel) -> tuple[Fraction, Fraction, Fraction]:
    """Return the least cycles for a byte: on its way to or from a core; in DDR for an input; and there for another."""
    by_pipe: dict[str, float] = {}
    paths = {key: path for key, path in target.path.items() if DDR in key.split("->")}
    for path in paths.values():
        by_pipe[path.pipe] = max(by_pipe.get(path.pipe, 0), path.rate)
    carried = sum(map(exact, by_pipe.values()), Fraction()) * vector_cores(target)
    buses = {path.bus for key, path in paths.items() if target.vector.memory in key.split("->")}
    working_set, cold_inputs = residence(kernel)
    on_cube = target.cube and (cold_inputs or any(map(may_gain, kernel.statements)))
    if len(buses) == 1 and (bus := buses.pop()) and not on_cube:
        carried = min(carried, target.bus_rate(bus))
    cold = 1 / target.bus_rate(DDR) if DDR in target.bus_gbps else Fraction()
    warm = cold * max(1 - Fraction(target.cached_bytes, max(working_set, 1)), Fraction())
    return 1 / carried, cold if cold_inputs else warm, warm


def moving_cycles(inputs: Any, others: Any, rates: Sequence[Any]) -> Any:
    """Return the least cycles that so many bytes take, at the `ddr_rates`."""
    return max((inputs + others) * rates[0], inputs * rates[1] + others * rates[2])


def touched(analysis: Analysis, statement: Statement, access: Access) -> int:
    """Return how many different elements an access touches at least: 0 where that is not plain to see."""
    if not statement.rectangular or len(statement.ragged) > 1 or not access.exact or access.domain != statement.domain:
        return 0
    linear = (index for index in access.subscripts if isinstance(index, Affine) and index.linear and index.terms)
    longest = {max(index.iterators, key=lambda k: (len(statement.ranges[k]), k)) for index in linear}
    count = math.prod(len(statement.ranges[k]) for k in longest)
    for ragged in statement.ragged:
        sample = lengths(analysis, statement, ragged)
        if ragged.loop not in longest:
            return count * sample.busy // sample.groups
        apart = ragged.consecutive is not None and ragged.consecutive not in longest  # no two groups share a row
        rows = sample.total * (len(statement.ranges[ragged.consecutive or 0]) if apart else 1)
        return count * rows // (sample.groups * len(statement.ranges[ragged.loop]))
    return count
