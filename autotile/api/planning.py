"""From a kernel and a target, as a user gives them, to a new plan or a stored one."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from autotile import pipeline
from autotile.errors import CheckFailed, InputError
from autotile.files import read_text
from autotile.frontends.sample import Inputs, integer_inputs, read_arrays, stored_sample, with_sample
from autotile.frontends.source import load_kernel
from autotile.ir.isl import within_limits
from autotile.ir.plan import Plan
from autotile.ir.space import Space
from autotile.model.model import Goal
from autotile.options.table import GivenPlan
from autotile.search.planner import Planning
from autotile.search.solvers import Solver
from autotile.targets.reader import TargetSource, load_target, shipped_targets

if TYPE_CHECKING:
    from autotile.check.lowered import Lowered
    from autotile.graph.unroll.unrolling import Unrolling


@within_limits()
def planning(
    kernel: object,
    target: TargetSource,
    sizes: Mapping[str, int] | None,
    space: Space,
    goal: Goal,
    solver: Solver,
    top: int,
    inputs: Inputs = None,
) -> Planning:
    loaded = with_sample(load_kernel(kernel, sizes or {}), read_arrays(inputs))
    return pipeline.search(loaded, load_target(target), space, goal, solver, top)


def unrolling(
    planned: Planning, plan: Plan, capacities: Mapping[str, int] | None = None, fixed_order: bool = False
) -> Unrolling:
    from autotile.graph.unroll.unrolling import Unrolling
    from autotile.lower.band_nest import point_of
    from autotile.model.step_cycles import StepCycles

    bands = zip((solution.model for solution in planned.solutions), plan.bands_as_run, strict=True)
    prices = [StepCycles(model, point_of(model.program, band), band.cores) for model, band in bands]
    return Unrolling(pipeline.lower(planned, plan), prices, capacities, bool(fixed_order))


def check_stored(lowered: Lowered) -> None:
    """Raise if a plan, which someone may have edited, breaks a rule."""
    from autotile.check.verification import check_rules

    for check in check_rules(lowered):
        if check.faults:
            raise CheckFailed(f"the plan fails: {check.name}: {check.faults[0]}")


def stored_plan(
    kernel: object, target: TargetSource, sizes: Mapping[str, int] | None, source: GivenPlan, inputs: Inputs = None
) -> pipeline.Planned:
    """Rebuild a given plan, with the target and sizes that it names unless others are given."""
    path, text = _plan_text(source)
    try:
        stored = Plan.from_json(text)
    except InputError as error:
        raise InputError(error.cause, path) from None
    if target is None and stored.target not in shipped_targets():
        raise InputError(f"it is for the target {stored.target}; pass that with -t, or as target=", path)
    loaded = load_kernel(kernel, {**stored.sizes, **(sizes or {})})
    chip = load_target(stored.target if target is None else target)
    given = with_sample(loaded, arrays := read_arrays(inputs))
    try:
        sampled = given if inputs else with_sample(loaded, stored_sample(loaded, stored.sample))
        result = pipeline.plan(sampled, chip, stored)
    except InputError as error:
        same = (stored.kernel, stored.target) == (loaded.name, chip.name)
        made = "" if same else f"it was made for {stored.kernel} on {stored.target}, and "
        raise InputError(f"{made}it does not suit {loaded.name} on {chip.name}: {error}", path) from None
    if result.plans[0].distinct and arrays:
        from autotile.check.promises import check_distinct

        check_distinct(result.planning.analysis.kernel, integer_inputs(loaded, arrays))
    return result


def _plan_text(source: GivenPlan) -> tuple[str, str]:
    """Return what to call the plan in an error, and its JSON."""
    if isinstance(source, Plan):
        return "the plan", source.to_json()
    if isinstance(source, dict):
        return "the plan", json.dumps(source, default=str, skipkeys=True)
    if isinstance(source, str) and source.lstrip().startswith("{") and not os.path.exists(source):
        return "the plan", source
    return str(source), read_text(Path(source))
