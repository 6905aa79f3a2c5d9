"""The functions that execute a plan: verify and run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from msgspec import Struct, structs

from autotile.api.planning import unrolling
from autotile.api.request import Request
from autotile.errors import InputError
from autotile.graph.scheduling import schedule
from autotile.ir.plan import Plan
from autotile.options.keywords import takes
from autotile.options.table import PlanOptions, VerifyOptions
from autotile.pipeline import lower
from autotile.report.band_names import sizes_text
from autotile.report.tables import table
from autotile.search.planner import Planning
from autotile.targets.reader import TargetSource

if TYPE_CHECKING:
    from autotile.check.verification import Check


class Verification(Struct, frozen=True):
    """What `verify` found. It is true if `ok`, and `str()` gives the command's report."""

    checks: Sequence[Check]  # each has a `name`, a `verdict`, its `faults` and a `note`
    summary: str  # a table of the verdicts

    @property
    def faults(self) -> list[str]:
        return [f"{check.name}: {fault}" for check in self.checks for fault in check.faults]

    @property
    def doubts(self) -> list[str]:
        """Why each check that was inconclusive could not judge."""
        return [f"{check.name}: {check.note}" for check in self.checks if check.verdict == "inconclusive"]

    @property
    def ok(self) -> bool:
        """Whether no check found a fault."""
        return not self.faults

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.summary if self.ok else "\n".join([self.summary, "", *self.faults])


@takes(VerifyOptions)
def verify(kernel: object, target: TargetSource = None, **options: Unpack[VerifyOptions]) -> Verification:
    """Check the plan by rule, and run it against the untiled kernel. A check that fails raises nothing: see `ok`.

    The arguments are those of `tile`. With a range for a size, the tiling function is checked at many sizes.
    """
    from autotile.check.verification import BUDGET

    request = Request(kernel, target, options)
    if not request["scheduled"]:
        request.refuse(["capacities", "fixed_order", "effort"], "goes with --scheduled")
    method = (
        _verify_triton if request["backend"] == "triton" else _verify_function if request.has_range else _verify_plan
    )
    result = method(request, math.inf if request["full"] else BUDGET)
    if result.ok and result.doubts:
        request.tell([f"not all of the plan could be checked: {result.doubts[0]}"])
    return result


def _checks(request: Request, budget: float, planning: Planning, plan: Plan) -> list[Check]:
    from autotile.check.verification import verify

    lowered = lower(planning, plan)
    checks = verify(lowered, plan, budget)
    if request["backend"] and not any(check.faults for check in checks):
        from autotile.codegen.c.trial import c_checks

        checks += c_checks(lowered, budget)
    return checks


def _verify_plan(request: Request, budget: float) -> Verification:
    found, plan = request.planned(check=False)
    checks = _checks(request, budget, found, plan)
    if request["scheduled"] and not any(check.faults for check in checks):
        from autotile.graph.simulator import verify_schedules

        whole, effort = unrolling(found, plan, request["capacities"], request["fixed_order"]), request["effort"] or 1
        shares = map(whole.unrolled, range(whole.groups))
        groups = [(share, schedule(share.graph, found.target, goal=request.goal, effort=effort)) for share in shares]
        checks += verify_schedules(whole.lowered, groups)
    return _listed(f"{plan.kernel} on {plan.target}", checks)


def _verify_triton(request: Request, budget: float) -> Verification:
    from autotile.api.triton_kernels import triton_checks

    return _listed(*triton_checks(request, budget))


def _listed(title: str, checks: Sequence[Check]) -> Verification:
    rows = ([check.name, check.verdict, check.note] for check in checks)
    return Verification(checks, "\n".join([title, *table(["check", "", ""], rows)]))


def _verify_function(request: Request, budget: float) -> Verification:
    from autotile.api.function_trials import trials
    from autotile.check.verification import worst

    function = request.function()
    rows, named = [], []
    for sizes, key, checks in trials(function, partial(_checks, request, budget)):
        where = sizes_text(sizes)
        shown = worst([*(check for check in checks if check.name == "results"), *checks])
        note = shown.note if shown.name in ("results", "plan") else f"{shown.name}: {shown.note}".removesuffix(": ")
        rows.append([where, key, shown.verdict, note])
        named += [structs.replace(check, name=f"at {where}, {check.name}") for check in checks]
    return Verification(named, "\n".join([function.title, *table(["sizes", ">key", "", ""], rows)]))


@takes(PlanOptions)
def run(kernel: object, target: TargetSource = None, **options: Unpack[PlanOptions]) -> dict[str, Any]:
    """Execute the plan in the simulator, and return the outputs as NumPy arrays, by name.

    The arguments are those of `tile`. `inputs` has every tensor that the kernel reads, and is left unchanged.
    An output starts from its array in `inputs`, or from zeros. Types that NumPy lacks come back as float32 or int8.
    """
    from autotile.check.execution import execute

    request = Request(kernel, target, options)
    request.arrays = {name: _array(name, given) for name, given in request.arrays.items()}
    return execute(request.result().lowered(), request.arrays)


def _array(name: str, given: object) -> Any:
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:  # uneven lists, or another library's tensor on a device
        raise InputError(f"NumPy cannot read the array {name}: {error}") from None
