"""Searches a band together with the bands that a split reduction needs beside it, to clear or to join its results.

Those are small kernels, planned as any other. The model charges the split band for the wait between the two.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from autotile.errors import Infeasible
from autotile.ir.pins import Pins
from autotile.ir.space import Space
from autotile.model.algebra import product
from autotile.model.model import Goal, Model
from autotile.polyhedral.dependences import Analysis
from autotile.program.joins import parts_to_join, result_parts, small_kernel
from autotile.program.program import Point, Program
from autotile.program.splitting import joining_of, partial_results, split_reductions
from autotile.search import candidates
from autotile.search.parts import Parts
from autotile.search.pool import Beside, Solution
from autotile.search.solvers import Outcome, Solver, search
from autotile.targets.schema import Target

_ROUNDS = 64  # each with fewer parts than the last


class Joins:
    def __init__(self, analysis: Analysis, target: Target, goal: Goal, cores: int | None) -> None:
        self.analysis, self.target, self.goal, self.cores = analysis, target, goal, cores
        self._planned: dict[object, Beside] = {}

    def search(self, models: Sequence[Model], solver: Solver, top: int, cutoff: float) -> Outcome:
        """As `search`, with those bands counted. A structure that needs them must be strictly better."""
        if solver == "greedy":
            outcome = search(models, solver, self.goal, top, cutoff)
            found = [whole for whole in map(self.completed, outcome.solutions) if whole.figure <= cutoff]
            return Outcome(found, outcome.lower_bound, outcome.points)
        groups: dict[object, list[Model]] = defaultdict(list)
        for model in models:
            role = joining_of(model.program)
            groups[role and (role, *split_reductions(model.program))].append(model)
        best = _Best(solver, self.goal, top, cutoff)
        if alone := groups.pop(None, None):
            best.add(best.search(alone, 0).solutions)
        for group in groups.values():
            self._by_falling_parts(group, best)
        return best.outcome()

    def _by_falling_parts(self, models: Sequence[Model], best: _Best) -> None:
        """Fewer parts may slow the band down and yet gain, since they join faster. More never do."""
        narrowed, floor = models, 0
        spills = any(loop.spilled for loop in models[0].loops)  # then a single tile needs no band beside it
        for _ in range(_ROUNDS):
            if not (solutions := best.search(narrowed, floor).solutions):
                return
            best.add([self.completed(solution) for solution in solutions])
            model, parts = (
                solutions[0].model,
                max(result_parts(solutions[0].model.program, solutions[0].point).values()),
            )
            most = parts - 1 if joining_of(model.program) == "join" else int(parts > 1)
            if most < (1 if spills else 2):
                return
            if not spills and not floor:
                least = self._planned_for(model.program, dict.fromkeys(split_reductions(model.program), 2))
                floor = sum(solution.figure for solution in least.solutions)
            narrowed = [with_at_most(model, most) for model in models]
        best.bound = min(best.bound, solutions[0].figure + floor)

    def completed(self, solution: Solution) -> Solution:
        program = solution.model.program
        counts = parts_to_join(program, solution.point)
        return solution.with_bands(self._planned_for(program, counts) if counts else None)

    def _planned_for(self, program: Program, counts: dict[str, int]) -> Beside:
        role = joining_of(program)
        assert role
        statements = (member.index for member in split_reductions(program).values())
        key = (
            role,
            len(program.band.outer),
            *statements,
            *program.cleared,
            *(counts.values() if role == "join" else ()),
        )
        if key not in self._planned:
            analysis = small_kernel(self.analysis.kernel, self.target, program, counts)
            space = Space(Pins(cores=self.cores, split_reductions=False))
            parts, solutions = Parts(analysis, self.target, space, self.goal, depth=len(program.band.outer)), []
            for index, band in enumerate(parts.bands):
                if not (found := search(parts[band].models(space, index), "auto", self.goal).solutions):
                    raise Infeasible(f"no tile fits of the band that would {role} the parts of {', '.join(counts)}")
                solutions.append(found[0])
            self._planned[key] = Beside(role, analysis, tuple(solutions))
        return self._planned[key]


class _Best:
    """The best solutions of several searches of one band, each with other tiles."""

    def __init__(self, solver: Solver, goal: Goal, top: int, cutoff: float) -> None:
        self.solver, self.goal, self.top, self.cutoff = solver, goal, top, cutoff
        self.space = candidates.Candidates()
        self.solutions: list[Solution] = []
        self.searches: list[Outcome] = []
        self.bound = math.inf  # on what no search has returned

    def search(self, models: Sequence[Model], floor: int) -> Outcome:
        """For what would be among the best even with `floor` added."""
        limit = self.solutions[-1].figure - 1 if len(self.solutions) == self.top else self.cutoff
        outcome = search(models, self.solver, self.goal, self.top, limit - floor, self.space)
        if not outcome.solutions or outcome.lower_bound < outcome.solutions[0].figure:
            self.bound = min(self.bound, outcome.lower_bound + floor)
        self.searches.append(outcome)
        return outcome

    def add(self, solutions: Sequence[Solution]) -> None:
        self.bound = min([self.bound, *(solution.figure for solution in solutions)])
        by_tiling: dict[Point, Solution] = {}
        for solution in sorted([*self.solutions, *solutions], key=lambda solution: solution.figure):
            if solution.figure <= self.cutoff:
                by_tiling.setdefault(solution.point[: len(solution.model.loops)], solution)
        self.solutions = list(by_tiling.values())[: self.top]

    def outcome(self) -> Outcome:
        work = zip(*((outcome.points, outcome.boxes, outcome.nodes) for outcome in self.searches), strict=True)
        return Outcome(self.solutions, self.bound, *map(sum, work))


def with_at_most(model: Model, parts: int) -> Model:
    """Return the model with a limit on the partial results of each split reduction."""
    for member in split_reductions(model.program).values():
        model = model.narrowed(product(map(model.terms, partial_results(model.program, member))), parts)
    return model
