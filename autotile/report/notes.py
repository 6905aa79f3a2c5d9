"""Sentences for the user on what would make a plan faster."""

from __future__ import annotations

import math
from collections.abc import Collection

from msgspec import structs

from autotile.errors import Error
from autotile.ir.expr import Const, walk
from autotile.ir.kernel import Kernel, Promises, Statement
from autotile.ir.promises import all_finite, relied_on, scatter
from autotile.ir.space import Space
from autotile.model.model import Goal
from autotile.polyhedral.contraction import factors_of, looks_like_product
from autotile.polyhedral.terms import may_skip_terms
from autotile.program.cube_match import cube_product
from autotile.rewrite.triangles import has_mask
from autotile.search.attempts import Experience
from autotile.search.planner import Planning, plan_kernel
from autotile.search.solvers import Solver
from autotile.search.stagings import EAGER, USUAL, analyse
from autotile.targets.schema import Target

_MASKS = {"offsets_in_bounds", "masks_as_selects", "running_maxima", "whole_results"}  # the rewrites that show a strip
_MOST_TRIED_APART = 4  # promises: each takes one more plan


def plan_with_notes(kernel: Kernel, target: Target, space: Space, solver: Solver, top: int, goal: Goal) -> Planning:
    experience = Experience()
    planning = plan_kernel(kernel, target, space, solver, top, goal, experience=experience)
    return with_notes(planning, space, solver, experience if top == 1 else None)


def with_notes(planning: Planning, space: Space, solver: Solver, experience: Experience | None = None) -> Planning:
    """Return the planning with advice on the promises that would make it faster."""
    missing = _missing(planning.source, planning.analysis.kernel, planning.target, planning.analysis.rewrites)
    missing = Promises(finite=missing.finite) if space.rules.scatters_in_order else missing
    advice = _on_promises(planning, missing, space, solver, experience or Experience()) if missing else None
    return planning if advice is None else structs.replace(planning, advice=advice)


def notes_for(kernel: Kernel, target: Target, space: Space, solver: Solver, goal: Goal) -> tuple[str, ...]:
    """Return the notes for an answer that is not a plan. The kernel is planned only if it may lack a promise."""
    unstaged = any(map(_may_need_finite, kernel.statements))
    if not _missing(kernel, analyse(kernel, target).kernel if unstaged else kernel, target):
        return ()
    try:
        return plan_with_notes(kernel, target, space, solver, 1, goal).notes
    except Error:  # the pins suit only that answer's bands
        return ()


def _missing(source: Kernel, planned: Kernel, target: Target, rewrites: Collection[str] = ()) -> Promises:
    """Return the promises that the kernel does not make, and that the planner could use."""
    scatters = (scatter(statement, source) for statement in source.statements)
    distinct = {found.index.tensor for found in scatters if found and found.count <= found.room}
    on_cube = (statement.name for statement in planned.statements if cube_product(statement, target))
    sums = {statement.name for statement in source.statements if _may_need_finite(statement)}
    finite: set[str] = set()
    masked = "non_finite_apart" in rewrites or _masks_scores(source)
    if masked or (sums and (sums.difference(on_cube) or any(map(_scales_ragged_sum, source.statements)))):
        trusting = structs.replace(source, promises=Promises(finite=all_finite(source)))
        for spelling in (set[str](), _MASKS) if masked else (set[str](),):
            finite.update(analyse(trusting, target, (EAGER if target.cube else USUAL) | spelling).kernel.assumed_finite)
    return Promises.of(distinct.difference(source.promises.distinct), finite.difference(source.promises.finite))


def _masks_scores(kernel: Kernel) -> bool:
    values = (node for statement in kernel.statements for node in walk(statement.value))
    hides = any(isinstance(node, Const) and node.value == -math.inf for node in values)
    return hides and has_mask(kernel) and any(map(looks_like_product, kernel.statements))


def _may_need_finite(statement: Statement) -> bool:
    return len(statement.loops) > 1 and (may_skip_terms(statement) or _scales_ragged_sum(statement))


def _scales_ragged_sum(statement: Statement) -> bool:
    return statement.may_be_empty and len(factors_of(statement.value)) > 2


def _on_promises(
    planning: Planning, missing: Promises, space: Space, solver: Solver, experience: Experience
) -> tuple[str, ...]:
    source = planning.source

    def planned(promises: Promises, most: int) -> Planning | None:
        kernel = structs.replace(source, promises=source.promises | promises)
        try:
            return plan_kernel(
                kernel, planning.target, space, solver, 1, planning.goal, experience=experience, most=most
            )
        except Error:  # it gains too little, or the pins suit only the bands that it has now
            return None

    if not (better := planned(missing, (10 * planning.figure - 1) // 11)):
        return ()
    needed = relied_on(better.analysis.kernel) - source.promises
    for promise in needed.each() if len(needed.each()) <= _MOST_TRIED_APART else ():
        if (rest := needed - promise) and planned(rest, better.figure):
            needed = rest
    unit = "modelled cycles" if planning.goal == "cycles" else "B to and from DDR"
    flags = " ".join(f"--{kind} {name}" for kind, name in needed.pairs())
    return (
        f"If {needed.meaning()}, say so with `assert {needed}` or {flags}: "
        f"the plan then takes {better.figure:,} {unit}, not {planning.figure:,}.",
    )
