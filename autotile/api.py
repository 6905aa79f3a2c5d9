"""The pipeline, from any kind of kernel to its plans."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import cast, get_args, overload

from autotile.errors import InputError, unknown
from autotile.frontends.source import load_kernel
from autotile.ir.pins import Pins, integer, positive
from autotile.ir.plan import Plan
from autotile.solve.planner import Planning, plan_kernel
from autotile.solve.plans import best_plans
from autotile.solve.search import Solver
from autotile.targets.reader import load_target

TargetName = str | os.PathLike[str] | None
Fix = Mapping[str, int | Sequence[int]] | None


@overload
def tile(
    kernel: object,
    target: TargetName = None,
    *,
    sizes: Mapping[str, int] | None = None,
    fix: Fix = None,
    order: str | Sequence[str] | None = None,
    copies: int | Mapping[str, int] | None = None,
    cores: int | None = None,
    goal: str = "cycles",
    solver: str = "scip",
    top: None = None,
) -> Plan: ...


@overload
def tile(
    kernel: object,
    target: TargetName = None,
    *,
    sizes: Mapping[str, int] | None = None,
    fix: Fix = None,
    order: str | Sequence[str] | None = None,
    copies: int | Mapping[str, int] | None = None,
    cores: int | None = None,
    goal: str = "cycles",
    solver: str = "scip",
    top: int,
) -> list[Plan]: ...


def tile(
    kernel: object,
    target: TargetName = None,
    *,
    sizes: Mapping[str, int] | None = None,
    fix: Fix = None,
    order: str | Sequence[str] | None = None,
    copies: int | Mapping[str, int] | None = None,
    cores: int | None = None,
    goal: str = "cycles",
    solver: str = "scip",
    top: int | None = None,
) -> Plan | list[Plan]:
    """Choose the tiles that fit the target and take the fewest modelled cycles.

    Args:
        kernel: a shipped kernel's name, a path, a composite description as a dict, a function under
            `@autotile.kernel`, a `Kernel`, or one or more output tensors of `autotile.te`.
        target: a shipped target's name, or the path of a TOML file.
        sizes: values for the kernel's sizes, as in `{"M": 512}`.
        fix: pinned tiles, as in `{"m": 128, "k": (256, 64), "1.n": 64, "n@L0": 128}`.
        order: tile loops, outermost first.
        copies: of every transferred buffer, or by memory or buffer, as in `{"*": 1, "L0B": 4}`.
        cores: the most cores to use.
        goal: what to minimise; "cycles" is the only goal.
        solver: "scip", "exhaustive" (the oracle) or "greedy" (AKG's search).
        top: return a list of up to this many plans, best first.

    Raises:
        InputError: the kernel, the target or an option is wrong.
        Infeasible: nothing fits.
    """
    count = 1 if top is None else positive(top, "the number of plans")
    plans = best_plans(
        planning(kernel, target, sizes, Pins.parse(fix, order, copies, cores), goal, solver, count), count
    )
    return plans[0] if top is None else plans


def planning(
    kernel: object,
    target: TargetName,
    sizes: Mapping[str, int] | None,
    pins: Pins,
    goal: str,
    solver: str,
    top: int,
) -> Planning:
    if goal != "cycles":
        raise unknown("goal", goal, ["cycles"])
    if solver not in get_args(Solver):
        raise unknown("solver", solver, get_args(Solver))
    if not isinstance(sizes, Mapping | None):
        raise InputError(f"sizes is {sizes!r}, not a mapping such as {{'M': 512}}")
    values = {str(name): integer(size, f"the size {name}") for name, size in (sizes or {}).items()}
    return plan_kernel(load_kernel(kernel, values), load_target(target), pins, cast(Solver, solver), top)
