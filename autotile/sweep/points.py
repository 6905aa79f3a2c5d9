"""One point of a sweep, and its row. A point holds all that it needs, since a worker may see none of our files."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from autotile.api import planning as api
from autotile.errors import Error, Infeasible
from autotile.frontends.source import KernelText, promised
from autotile.ir.kernel import Promises
from autotile.ir.space import Space
from autotile.model.model import Goal
from autotile.search.plans import best_plans
from autotile.search.solvers import Solver
from autotile.targets.schema import Target

Row = dict[str, Any]

FIELDS = (
    *("kernel", "target", "solver", "sizes", "status", "tiles", "cycles", "lower_bound", "ddr_bytes", "peaks"),
    *("seconds", "cause", "point"),
)


class Point(NamedTuple):
    ids: list[str]  # digests of the rest, by which a sweep knows its rows again. A new row gets the first
    kernel: str
    source: KernelText | None
    sizes: dict[str, int]
    target_name: str
    target: Target
    solver: Solver
    goal: Goal
    space: Space
    promises: Promises
    fault: str | None  # known before any planning


def failed(point: Point, cause: str, status: str = "error") -> Row:
    return _row(point, status=status, cause=cause)


def _row(point: Point, **fields: Any) -> Row:
    given = {"kernel": point.kernel, "target": point.target_name, "solver": point.solver, "sizes": point.sizes}
    return dict.fromkeys(FIELDS) | given | {"point": point.ids[0], "seconds": 0.0} | fields


def solved(point: Point) -> Row:
    start = time.perf_counter()
    try:
        row = failed(point, point.fault) if point.fault else _planned(point)
    except Error as error:
        row = failed(point, str(error), "infeasible" if isinstance(error, Infeasible) else "error")
    except Exception as error:  # thousands of other points should not wait for its repair
        row = failed(point, f"a fault in autotile: {error!r}")
    return row | {"seconds": round(time.perf_counter() - start, 4)}


def _planned(point: Point) -> Row:
    kernel = promised(point.source, point.promises)
    planning = api.planning(kernel, point.target, point.sizes, point.space, point.goal, point.solver, 1)
    plan, peaks = best_plans(planning, 1)[0], dict[str, int]()
    for band in plan.bands_as_run:
        peaks |= {name: max(peak, peaks.get(name, 0)) for name, peak in band.peak.items()}
    figures = {name: getattr(plan, name) for name in ("sizes", "status", "cycles", "lower_bound", "ddr_bytes")}
    row = _row(point, **figures, tiles=[band.tiles for band in plan.bands], peaks=peaks)
    return row | {"notes": plan.notes} if plan.notes else row  # for standard error, and no column
