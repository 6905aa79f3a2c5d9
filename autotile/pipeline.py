"""The whole pipeline, from a kernel that a front end has read to its plans and its tile program."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from autotile.ir.isl import within_limits
from autotile.ir.kernel import Kernel
from autotile.ir.plan import Plan
from autotile.ir.promises import check_room
from autotile.ir.space import Space
from autotile.model.model import Goal
from autotile.program.build import build
from autotile.report.diagnosis import explaining_failure
from autotile.report.notes import plan_with_notes
from autotile.search.placing import place
from autotile.search.planner import Planning
from autotile.search.plans import best_plans
from autotile.search.solvers import Solver
from autotile.targets.schema import Target

if TYPE_CHECKING:
    from autotile.check.lowered import Lowered


class Planned(NamedTuple):
    planning: Planning  # the programs and models, which reports read
    plans: list[Plan]  # best first
    lowered: Callable[[], Lowered]  # the best plan's tile program, made on the first call


@within_limits()
def plan(
    kernel: Kernel, target: Target, given: Space | Plan, goal: Goal = "cycles", solver: Solver = "auto", top: int = 1
) -> Planned:
    """Return the `top` best plans within a space, or else a stored plan rebuilt from its mapping."""
    if isinstance(given, Space):
        # Rewrites the kernel, and builds and places the mappings that it tries as the lines below do.
        planning = search(kernel, target, given, goal, solver, top)
    else:
        from autotile.stored.decisions import decisions

        kernel, mapping, addresses, goal = decisions(kernel, target, given)
        programs = build(kernel, target, mapping)  # rewrites, then the buffers and steps of each band
        planning = place(programs, goal, addresses)  # offsets and modelled cycles
    plans = best_plans(planning, top)  # describes each as JSON, with its mapping
    return Planned(planning, plans, cache(lambda: lower(planning, plans[0])))  # for back ends and the checker


def search(kernel: Kernel, target: Target, space: Space, goal: Goal, solver: Solver, top: int) -> Planning:
    """Return the best mappings of each band, with notes on what would make them faster."""
    check_room(kernel)
    with explaining_failure():
        return plan_with_notes(kernel, target, space, solver, top, goal)


def lower(planning: Planning, plan: Plan) -> Lowered:
    """Return the tile program of the best mapping, at the plan's offsets."""
    from autotile.check.lowered import Lowered
    from autotile.lower.nest import nest
    from autotile.lower.pipeline import pipeline
    from autotile.lower.synchronise import synchronise

    loops = nest(planning.analysis.kernel, planning.target, planning.programs, plan)
    return Lowered(planning.source, planning.target, loops, synchronise(pipeline(loops), planning.target))
