"""Quick lower bounds on what some statements cost in separate bands. They rule out most cuts before any is built."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import Any

from autotile.ir.affine import Affine
from autotile.ir.kernel import Access, Kernel, Statement
from autotile.ir.residence import residence
from autotile.model.model import Goal
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.ragged import lengths
from autotile.polyhedral.strips import may_leave_tiles_empty
from autotile.program.program import Operation, Program
from autotile.rewrite.operands import may_gain
from autotile.targets.schema import DDR, Target, exact


class Floors:
    """Called with the indices of some statements, returns a lower bound on the goal's figure for them.

    The work is read off `program`, which runs all the statements fused: an operation takes no less in another band.
    """

    def __init__(self, analysis: Analysis, target: Target, program: Program, goal: Goal) -> None:
        self.analysis, self.target, self.goal = analysis, target, goal
        self.work: dict[int, tuple[str, float]] = {}
        self.skips = may_leave_tiles_empty(analysis, program.band)
        runs, pending = math.prod(loop.extent for loop in program.band.outer), 0.0
        for step in (step for step in program.steps if isinstance(step, Operation) and not program.band.recurrence):
            if step.rescales:
                continue
            on_cube = target.cube and step.pipe == target.cube.pipe
            loops = {k for dim in step.dims for k in dim.span.loops}
            if on_cube and step.performs:
                loops = {k for k, row in enumerate(step.performs.schedule) if row}
            points = runs * math.prod(program.band.loops[k].mean_extent for k in loops)
            # A reduction over short rows is left out, since a folded layout would make it faster.
            if not (program.foldable and step.action and step.action.reduction):
                pending += points * float(step.per_element) / (program.cores if on_cube else target.vector.cores)
            if step.performs:
                self.work[step.performs.index], pending = (step.pipe, pending), 0
        self.rates = tuple(map(float, ddr_rates(target, analysis.kernel)))

    def __call__(self, indices: Collection[int]) -> int:
        if self.skips:  # the work and the bytes below are those of whole boxes
            return 0
        inside, tensors = set(indices), self.analysis.kernel.tensors
        statements = [self.analysis.statements[index] for index in indices]
        written = {statement.write.tensor for statement in statements}
        elements: Counter[str] = Counter()
        for statement in statements:
            for access in statement.accesses:
                name = access.tensor
                leaves = access.writes and (tensors[name].role == "output" or not self.analysis.readers[name] <= inside)
                if leaves or name not in written:
                    elements[name] = max(elements[name], touched(self.analysis, statement, access))
        moved = sum(count * tensors[name].dtype.bits for name, count in elements.items()) // 8
        if self.goal == "traffic":
            return moved
        pipes: dict[str, float] = {}
        for pipe, cycles in (self.work[index] for index in indices if index in self.work):
            pipes[pipe] = pipes.get(pipe, 0) + cycles
        inputs = sum(n * tensors[name].dtype.bits for name, n in elements.items() if tensors[name].role == "input") // 8
        least = (
            max([moving_cycles(inputs, moved - inputs, self.rates), *pipes.values()])
            + sum(pipes.values()) * self.target.overlap_loss
        )
        return math.floor(least * (1 - 1e-9))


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
