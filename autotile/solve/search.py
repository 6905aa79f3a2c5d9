"""Runs one of the solvers on one band."""

from __future__ import annotations

import math
from typing import Literal

from msgspec import Struct

from autotile.solve.exhaustive import enumerate_all
from autotile.solve.greedy import greedy_tiling
from autotile.solve.model import Model
from autotile.solve.pool import Pool, Solution
from autotile.solve.presolve import cases, filtered, presolve
from autotile.solve.space import candidate_groups, least_tilings
from autotile.solve.tableau import MARGIN, Tableau

Solver = Literal["scip", "exhaustive", "greedy"]

NODE_BUDGET = 20_000  # for a band. Counted, not timed, so that a plan is the same on every machine


class Outcome(Struct, frozen=True):
    solutions: list[Solution]  # best first; none if nothing fits within the cutoff
    lower_bound: float  # a whole number of cycles, or infinite if nothing fits
    nodes: int = 0


def search(model: Model, solver: Solver, top: int = 1, cutoff: float = math.inf) -> Outcome:
    pool = Pool(model, top, cutoff)
    tableau = Tableau.of(model, candidate_groups(model))
    bound, nodes = math.inf, 0
    if solver == "exhaustive":
        enumerate_all(tableau, pool)
    elif solver == "greedy":
        if tiling := greedy_tiling(model):
            pool.offer(tiling)
        fitting = filtered(tableau, pool.limit)
        bound = float(fitting.cycles(fitting.weights(None))[0]) if fitting else bound
    else:
        remains = [presolve(model, case, pool) for case in cases(model, tableau)]
        for case in remains:
            # A later case may have found a better incumbent.
            if case and (case := case if len(remains) == 1 else presolve(model, case, pool)):
                from autotile.solve.scip import solve_ilp

                open_bound, used = solve_ilp(case, pool, NODE_BUDGET - nodes)
                bound, nodes = min(bound, open_bound), nodes + used
    if not pool.solutions and bound < math.inf:
        for tiling in least_tilings(model.program, model.pinned):
            pool.offer(tiling)
    best = pool.solutions[0].cycles if pool.solutions else cutoff + 1
    return Outcome(pool.solutions, best if bound >= best else math.ceil(bound / MARGIN), nodes)
