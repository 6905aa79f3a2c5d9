"""Runs one of the solvers on the structures of one band."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

from msgspec import Struct

from autotile.ir.mapping import Layout
from autotile.model.model import Goal, Model
from autotile.program.splitting import combined_loops
from autotile.search.bounding import cycles_floor
from autotile.search.branch_and_bound import BranchAndBound
from autotile.search.candidates import Candidates
from autotile.search.exhaustive import enumerate_all
from autotile.search.fitting import least_points, never_fits
from autotile.search.greedy import greedy_point
from autotile.search.pool import Pool, Solution
from autotile.search.probing import probed
from autotile.search.tableau import MARGIN, Tableau, tableaux

Solver = Literal["auto", "scip", "exhaustive", "greedy"]

# For a band. Counted, not timed, so that a plan is the same on every machine.
BOX_BUDGET = 10_000_000
NODE_BUDGET = 20_000
_NODE_BINARIES = 256  # a node counts once for every so many, since its LP grows with them
_FIRST_BOXES = 8000
_MAX_WAITING = 1 << 11  # candidates of several loops. A tableau with more takes too much memory to wait for its turn


class Outcome(Struct, frozen=True):
    solutions: list[Solution]  # best first; none if nothing fits within the cutoff
    lower_bound: float  # a whole number, or infinite if nothing fits
    points: int = 0  # in the structures that were built
    boxes: int = 0
    nodes: int = 0

    @property
    def model(self) -> Model:
        return self.solutions[0].model


def search(
    models: Sequence[Model],
    solver: Solver,
    goal: Goal = "cycles",
    top: int = 1,
    cutoff: float = math.inf,
    space: Candidates | None = None,
) -> Outcome:
    """Searches of one band may share a `space`."""
    run = _Search(Pool(models, goal, top, cutoff), solver, space or Candidates())
    pool = run.pool
    if solver == "greedy" and not models[0].program.stages:
        for model in [models[0], *(other for other in models[1:] if other.structure.gathered)][:2]:
            if point := greedy_point(model):
                pool.offer(model, point)
                break
    bound = run.through(models, goal, None)
    if goal == "traffic" and solver != "greedy" and pool.worst:
        tied = [model for model in models if pool.tier(model) == pool.tier(pool.worst.model)]
        run.through(tied, "cycles", pool.worst.figure)
    if bound < math.inf and not pool.solutions:  # the search gave up, and something may fit all the same
        for model in models:
            for point in least_points(model):
                pool.offer(model, point)
    best = pool.solutions[0].figure if pool.solutions else cutoff + 1
    bound = best if bound >= best else math.ceil(bound / MARGIN)
    return Outcome(pool.solutions, bound, run.points, run.boxes, run.nodes)


class _Search:
    def __init__(self, pool: Pool, solver: Solver, space: Candidates) -> None:
        self.pool, self.solver, self.space = pool, solver, space
        self.points = self.boxes = self.nodes = 0
        self.nodes_left = NODE_BUDGET
        self.floors: dict[Model, float] = {}  # on the goal, of each model

    def through(self, models: Sequence[Model], goal: Goal, most_bytes: int | None) -> float:
        """A lower bound on the points that matter and were not offered."""
        bound, started = math.inf, []
        floors = dict.fromkeys(models, 0.0) if self.solver == "exhaustive" else _floors(models, goal)
        for model in sorted(models, key=floors.__getitem__):  # best first
            if floors[model] > self.pool.limit(model, goal):
                continue
            if most_bytes is not None and self.floors.get(model, math.inf) > most_bytes * MARGIN:
                continue
            limit = (lambda: math.inf) if self.solver == "exhaustive" else partial(self.pool.limit, model, goal)
            for tableau in tableaux(model, self.space, goal, most_bytes, limit):
                self.points += math.prod(tableau.sizes)
                if self.solver == "greedy":
                    bound = min(bound, tableau.least())
                elif self.solver == "exhaustive" or not tableau.factors:
                    enumerate_all(tableau, self.pool)
                    self.floors[model] = 0
                elif any(len(group.columns) > 2 and len(group) > _MAX_WAITING for group in tableau.groups):
                    bound = min(bound, self._finish([BranchAndBound(tableau, self.pool)]))
                else:
                    started.append(BranchAndBound(tableau, self.pool))
                    started[-1].start()
                    if not self.pool.worst:  # a good incumbent early on prunes all the others
                        started[-1].run(min(_FIRST_BOXES, BOX_BUDGET))
        return min(bound, self._finish(sorted(started, key=lambda tree: tree.bound)))

    def _finish(self, trees: Sequence[BranchAndBound]) -> float:
        if self.solver == "scip":  # the better the incumbent, the more candidates probing drops
            for tree in trees:
                tree.dive()
        return min(map(self._prove, trees), default=math.inf)

    def _prove(self, tree: BranchAndBound) -> float:
        """Search one tableau to the end. Each of the two solvers takes over if the other's budget runs out."""
        model, scip_first = tree.tableau.model, self.solver == "scip" and self.nodes_left > 0
        bound = self._in_scip(tree.tableau) if scip_first else 0
        if bound < math.inf:
            tree.run(BOX_BUDGET - self.boxes)
            bound = math.inf if tree.finished() else bound if scip_first else self._in_scip(tree.tableau)
        self.boxes += tree.boxes
        self.floors[model] = min(tree.bound, self.floors.get(model, math.inf))
        return max(bound, tree.bound)

    def _in_scip(self, tableau: Tableau) -> float:
        """Return a lower bound on the points that matter and were not offered."""
        if not (left := probed(tableau, self.pool.limit(tableau.model, tableau.goal))):
            return math.inf
        from autotile.search.ilp import solve_ilp

        weight = math.ceil(sum(left.sizes) / _NODE_BINARIES)
        bound, nodes = solve_ilp(left, self.pool, self.nodes_left // weight)
        self.nodes += nodes
        self.nodes_left -= nodes * weight
        return bound


def _floors(models: Sequence[Model], goal: Goal) -> dict[Model, float]:
    """Return a bound on each model that is known before its cost is built."""
    floors, too_large = {}, set[Layout]()  # mixed bands often are, and hoists only take more
    for model in models:
        program = model.program
        if program.layout in too_large:
            floor = math.inf
        else:
            floor = cycles_floor(model) + model.target.join_cycles * _meets(model) if goal == "cycles" else 0
        plainest = program.stages and not program.mapping.hoists and not program.shared
        if plainest and (floor == math.inf or never_fits(model)):
            too_large.add(program.layout)
        floors[model] = math.inf if program.layout in too_large else floor
    return floors


def _meets(model: Model) -> bool:
    """Whether its cores are sure to meet once more, to join the parts of a reduction."""
    return model.cores > 1 and any(not model.loops[k].spilled for k in combined_loops(model.program))
