"""The functions that plan a kernel: at one size, at a list of sizes, or over ranges."""

from __future__ import annotations

import operator
import textwrap
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, overload

from autotile.api.planning import unrolling
from autotile.api.request import Request
from autotile.files import write_bytes
from autotile.ir.plan import Plan
from autotile.ir.promises import relied_on
from autotile.options.keywords import takes
from autotile.options.table import ExplainOptions, PlanOptions, SearchOptions, TopOptions, UnrollOptions
from autotile.pipeline import lower
from autotile.targets.reader import TargetSource

if TYPE_CHECKING:
    from autotile.dynamic.function import TilingFunction
    from autotile.graph.records import Graph
    from autotile.ir.tile_program import TileProgram


@overload
def tile(
    kernel: object, target: TargetSource = None, *, top: None = None, **options: Unpack[SearchOptions]
) -> Plan: ...
@overload
def tile(kernel: object, target: TargetSource = None, *, top: int, **options: Unpack[SearchOptions]) -> list[Plan]: ...
@takes(SearchOptions, TopOptions)
def tile(
    kernel: object, target: TargetSource = None, *, top: int | None = None, **options: Unpack[SearchOptions]
) -> Plan | list[Plan]:
    """Return the plan that fits the target and is best for the goal. Whatever is pinned stays.

    Args:
        kernel: a shipped kernel's name, a path, source text, a composite description as a dict, a function under
            `@autotile.kernel`, a `Kernel`, or one or more output tensors of `autotile.te`.
        target: anything that `load_target` takes or returns.

    Where a flag has NAME=VALUE, its keyword takes a dict, as in `fix={"m": 128, "k": (256, 64)}`.

    Raises:
        InputError: the kernel, the target or an option is wrong.
        Infeasible: nothing fits.
    """
    request = Request(kernel, target, {**options, "top": top})
    plans = request.search(request["top"] or 1).plans
    return plans[0] if top is None else plans


@takes(PlanOptions)
def tile_program(kernel: object, target: TargetSource = None, **options: Unpack[PlanOptions]) -> TileProgram:
    """Return the plan as a program of typed records, with `str()` and `to_json()`. The arguments are `tile`'s."""
    return Request(kernel, target, options).result().lowered().program


@takes(UnrollOptions)
def unroll(kernel: object, target: TargetSource = None, **options: Unpack[UnrollOptions]) -> Graph:
    """Return one core's share of the plan as a tile graph, for `schedule`. The arguments are those of `tile`."""
    return graph_of(Request(kernel, target, options))


def graph_of(request: Request) -> Graph:
    return unrolling(*request.planned(), request["capacities"], request["fixed_order"]).graph(request["core"])


@takes(ExplainOptions)
def explain(kernel: object, target: TargetSource = None, **options: Unpack[ExplainOptions]) -> str:
    """Return the plan as text for a person: tiles, flows, the timetable, what binds, and what the pins cost.

    The arguments are those of `tile`. With a range for a size, the text describes the tiling function.
    """
    from autotile.report.explain import explanation
    from autotile.report.second_opinion import second_opinion

    request = Request(kernel, target, options)
    if request.has_range:
        return request.function().explain()
    found, plan = request.planned(check=False)
    judged = [] if request.solver == "greedy" else second_opinion(found, plan, request.space, request.solver)
    lines = [explanation(found, plan, request["isl"]), *judged]
    if request["program"]:
        lines += ["", "Tile program", textwrap.indent(str(lower(found, plan).program), "  ")]
    if request["html"] is not None:
        from autotile.report.html.plan_page import plan_page

        write_bytes(Path(request["html"]), plan_page(found, plan, judged).encode())
    return "\n".join(lines)


@takes(SearchOptions)
def common_tiles(kernel: object, target: TargetSource = None, **options: Unpack[SearchOptions]) -> dict[str, Any]:
    """Return the constant tiles that fit several sizes at the least summed relative cost, with each size's regret.

    The arguments are those of `tile`, but a size may be a list, as in `sizes={"T": [1, 16, 2048]}`.
    """
    return tiles_for_sizes(Request(kernel, target, options))


def tiles_for_sizes(request: Request) -> dict[str, Any]:
    from autotile.dynamic.common_tiles import common_fields, common_tiles

    kernels = request.kernels()
    common = common_tiles(kernels, request.target, request.space, request.solver, request.goal)
    promises = reduce(operator.or_, (relied_on(planning.analysis.kernel) for planning in common.plans))
    notes = request.notes_at_sizes(kernels, request.space)
    more = {"distinct": list(promises.distinct), "finite": list(promises.finite), "notes": notes}
    return common_fields(common) | {name: entries for name, entries in more.items() if entries}


@takes(SearchOptions)
def tiling_function(kernel: object, target: TargetSource = None, **options: Unpack[SearchOptions]) -> TilingFunction:
    """Return a function that tiles a loop nest at any sizes within ranges, with no solver. Making it takes seconds.

    The arguments are those of `tile`, but at least one size is a range: `(0, 65536)` with both ends, or a `range`.

    Raises:
        InputError: the kernel, the target or an option is wrong, or no one schedule serves the ranges.
        Infeasible: at some size nothing fits.
    """
    request = Request(kernel, target, options)
    request.sizes = {name: tuple(size) if isinstance(size, list) else size for name, size in request.sizes.items()}
    return request.function()
