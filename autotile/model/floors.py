"""Quick lower bounds on what some statements cost in bands of their own. Most cuts end here, unbuilt."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection

from autotile.ir.affine import Affine
from autotile.ir.kernel import Access, Statement
from autotile.model.model import Goal
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.ragged import lengths
from autotile.program.program import Operation, Program
from autotile.targets.schema import DDR, Target


class Floors:
    """`program` runs all of the statements fused. Their operations take no less in any other band."""

    def __init__(self, analysis: Analysis, target: Target, program: Program, goal: Goal) -> None:
        self.analysis, self.target, self.goal = analysis, target, goal
        self.work: dict[int, tuple[str, float]] = {}
        runs, pending = math.prod(loop.extent for loop in program.band.outer), 0.0
        for step in (step for step in program.steps if isinstance(step, Operation) and not program.band.recurrence):
            if step.rescales:
                continue
            on_cube = target.cube and step.pipe == target.cube.pipe
            loops = {k for dim in step.dims for k in dim.span.loops}
            if on_cube and step.performs:
                loops = {k for k, row in enumerate(step.performs.schedule) if row}
            points = runs * math.prod(program.band.loops[k].mean_extent for k in loops)
            if not (program.foldable and step.action and step.action.reduction):  # which another layout speeds up
                pending += points * float(step.per_element) / (program.cores if on_cube else target.vector.cores)
            if step.performs:
                self.work[step.performs.index], pending = (step.pipe, pending), 0
        rates: Counter[str] = Counter()
        for key, path in target.path.items():
            rates[path.pipe] = max(rates[path.pipe], math.ceil(path.rate) * (DDR in key.split("->")))
        self.rate = (
            float(target.bus_rate(DDR))
            if DDR in target.bus_gbps
            else rates.total() * max(program.cores, target.vector.cores)
        )

    def __call__(self, indices: Collection[int]) -> int:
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
        least = max([moved / self.rate, *pipes.values()]) + sum(pipes.values()) * self.target.overlap_loss
        return math.floor(least * (1 - 1e-9))


def touched(analysis: Analysis, statement: Statement, access: Access) -> int:
    """At least so many different elements."""
    if not statement.rectangular or len(statement.ragged) > 1 or not access.exact or access.domain != statement.domain:
        return 0
    linear = (index for index in access.subscripts if isinstance(index, Affine) and index.linear and index.terms)
    longest = {max(index.iterators, key=lambda k: (len(statement.ranges[k]), k)) for index in linear}
    count = math.prod(len(statement.ranges[k]) for k in longest)
    for ragged in statement.ragged:
        sample = lengths(analysis, statement, ragged)
        if ragged.loop not in longest:
            return count * sample.busy // sample.groups
        apart = ragged.consecutive is not None and ragged.consecutive not in longest  # each group has rows of its own
        rows = sample.total * (len(statement.ranges[ragged.consecutive or 0]) if apart else 1)
        return count * rows // (sample.groups * len(statement.ranges[ragged.loop]))
    return count
