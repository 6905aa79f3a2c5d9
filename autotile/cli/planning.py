"""The commands that plan a kernel: tile, explain, verify and run."""

from __future__ import annotations

import argparse
import json
import math
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from autotile.api import many_sizes
from autotile.api import planning as api
from autotile.cli.common import (
    Command,
    given_kernel,
    given_sizes,
    has_range,
    listed_sizes,
    print_notes,
    require_writable,
    sizes_and_ranges,
    write_result,
)
from autotile.cli.options import given_capacities, given_pins, graph_options, plan_option, planning_options
from autotile.cli.pasting import FORMATS, constants_to_paste, pasting_options, refuse_stray_options
from autotile.errors import CheckFailed, InputError
from autotile.files import write_bytes
from autotile.frontends.sample import read_arrays
from autotile.graph.scheduling import schedule
from autotile.ir.pins import Pins, positive
from autotile.ir.plan import Plan
from autotile.json_text import json_text
from autotile.report.explain import explanation, table
from autotile.report.second_opinion import second_opinion
from autotile.report.verdict import verdict
from autotile.search.planner import Planning
from autotile.search.plans import best_plans
from autotile.targets.reader import load_target

if TYPE_CHECKING:
    from autotile.check.verification import Check
    from autotile.dynamic.function import TilingFunction


def add_commands(command: Command) -> None:
    tile = command("tile", "print the best plan for a kernel")
    tile.set_defaults(run=_tile)
    planning_options(tile)
    tile.add_argument(
        "--format",
        choices=["json", "akg", "akg-attrs", *FORMATS],
        default="json",
        help="the plan; AKG's dim string, or all its attributes as JSON; or constants to paste into a kernel",
    )
    tile.add_argument("--top", type=int, metavar="K", help="a list of the K best plans (for triton, 5 by default)")
    pasting_options(tile)

    explain = command("explain", "show the best plan to a person: tiles, flows, the timetable, what binds")
    explain.set_defaults(run=_explain)
    planning_options(explain)
    explain.add_argument("--isl", action="store_true", help="add domains, accesses, dependences and the schedule")
    explain.add_argument("--program", action="store_true", help="add the tile program, as pseudo-code")
    explain.add_argument("--html", metavar="FILE", help="also write a page with charts, which needs no other file")

    verify = command("verify", "check the plan by rule, and run it against the untiled kernel")
    verify.set_defaults(run=_verify)
    planning_options(verify)
    verify.add_argument("--full", action="store_true", help="run every tile, however large the kernel")
    verify.add_argument(
        "--scheduled", action="store_true", help="also schedule each core's tile graph, check it, and run all of them"
    )
    graph_options(verify, "With --scheduled.").add_argument(
        "--effort", type=int, metavar="N", help="of the scheduler (default: 1, the lowest)"
    )

    run = command("run", "execute the plan in the simulator")
    run.set_defaults(run=_run)
    planning_options(run)
    run.add_argument("--outputs", type=Path, metavar="O.npz", help="where the outputs go; -o does the same")
    for own in (explain, verify, run):
        plan_option(own)


def _tile(options: argparse.Namespace) -> str:
    refuse_stray_options(options)
    if has_range(options):
        return tiling_function(
            options, {"--top": options.top is not None, f"--format {options.format}": options.format != "json"}
        ).to_json()
    if options.format in FORMATS:
        return constants_to_paste(options)
    if any("," in entry for entry in options.sizes or ()):
        return _common_tiles(options)
    count = 1 if options.top is None else positive(options.top, "--top")
    if options.format != "json":
        return _for_akg(options, count)
    plans = best_plans(_plan(options, count), count)
    text = ",\n".join(plan.to_json() for plan in plans)
    return text if options.top is None else f"[\n{textwrap.indent(text, '  ')}\n]"


def _common_tiles(options: argparse.Namespace) -> str:
    if options.top is not None or options.format != "json":
        option = "--top" if options.format == "json" else f"--format {options.format}"
        raise InputError(f"one tiling for a list of sizes is given as JSON or as constants to paste, with no {option}")
    sizes = listed_sizes(options)
    fields = many_sizes.tiles_for_sizes(
        given_kernel(options), options.target, sizes, given_pins(options), options.goal, options.solver, options.inputs
    )
    print_notes(fields.get("notes", ()))
    return json_text(fields)


def _for_akg(options: argparse.Namespace, count: int) -> str:
    from autotile.backends.akg.planner import tilings
    from autotile.backends.akg.request import Request

    if options.mixed == "on" or options.inputs:
        raise InputError(f"--format {options.format} takes no {'--inputs' if options.inputs else '--mixed on'}")
    request = Request(load_target(options.target), given_pins(options), options.solver, options.goal)
    found = tilings(given_kernel(options), given_sizes(options), request, count, peel=options.format == "akg-attrs")
    for warning in dict.fromkeys(warning for tiling in found for warning in tiling.warnings):
        print(f"autotile: {warning}", file=sys.stderr)
    return "\n".join(t.attributes["dim"] if options.format == "akg" else json.dumps(t.attributes) for t in found)


def _explain(options: argparse.Namespace) -> str:
    if has_range(options):
        unsuited = {"--isl": options.isl, "--program": options.program, "--html": options.html is not None}
        return tiling_function(options, unsuited).explain()
    require_writable({"--html": options.html, "-o": options.output})
    planning, plan = one_plan(options)
    lines = [explanation(planning, plan, options.isl)]
    opinion = options.solver != "greedy" and second_opinion(planning, given_pins(options), options.solver)
    judged = verdict(plan, opinion) if opinion else []
    lines += judged
    if options.program:
        from autotile.codegen.text import pseudocode

        lines += ["", "Tile program", *(f"  {line}" for line in pseudocode(api.tile_program(planning, plan)))]
    if options.html:
        from autotile.report.html.plan_page import plan_page

        write_bytes(Path(options.html), plan_page(planning, plan, judged).encode())
    return "\n".join(lines)


def _verify(options: argparse.Namespace) -> str:
    from autotile.check.verification import BUDGET, verify

    if not options.scheduled and (options.capacity or options.fixed_order or options.effort is not None):
        raise InputError("--capacity, --fixed-order and --effort go with --scheduled")
    budget = math.inf if options.full else BUDGET
    if has_range(options):
        return _verify_ranges(options, budget)
    planning, plan = one_plan(options)
    checks = verify(planning.source, api.tile_program(planning, plan), plan, budget)
    if options.scheduled and not any(check.faults for check in checks):
        checks += _scheduled_checks(options, planning, plan)
    rows = ([check.name, check.verdict, check.note] for check in checks)
    report = "\n".join([f"{plan.kernel} on {plan.target}", *table(["check", "", ""], rows)])
    return _passed(report, [(check.name, check) for check in checks], options)


def _verify_ranges(options: argparse.Namespace, budget: float) -> str:
    from autotile.check.verification import worst
    from autotile.dynamic.trials import trials

    function = tiling_function(options, {"--scheduled": options.scheduled})
    rows, named = [], []
    for sizes, key, checks in trials(function, budget):
        where = " ".join(f"{name}={size}" for name, size in sizes.items())
        shown = worst([*(check for check in checks if check.name == "results"), *checks])
        note = shown.note if shown.name in ("results", "plan") else f"{shown.name}: {shown.note}".removesuffix(": ")
        rows.append([where, key, shown.verdict, note])
        named += [(f"at {where}, {check.name}", check) for check in checks]
    return _passed("\n".join([function.title, *table(["sizes", ">key", "", ""], rows)]), named, options)


def _passed(report: str, checks: list[tuple[str, Check]], options: argparse.Namespace) -> str:
    """Each check comes with what to call it. One that is inconclusive has found no fault, so it only warns."""
    if faults := [f"{name}: {fault}" for name, check in checks for fault in check.faults]:
        write_result(report + "\n\n" + "\n".join(faults), options.output)
        raise CheckFailed(f"the plan fails: {faults[0]}")
    if doubts := [f"{name}: {check.note}" for name, check in checks if check.verdict == "inconclusive"]:
        print(f"autotile: not all of the plan could be checked: {doubts[0]}", file=sys.stderr)
    return report


def _scheduled_checks(options: argparse.Namespace, planning: Planning, plan: Plan) -> list[Check]:
    from autotile.graph.verification import verify_schedules

    unrolling = api.unrolling(planning, plan, given_capacities(options), options.fixed_order)
    effort = 1 if options.effort is None else options.effort
    graphs = map(unrolling.unrolled, range(unrolling.groups))
    groups = [(own, schedule(own.graph, options.target, goal=options.goal, effort=effort)) for own in graphs]
    return verify_schedules(planning.source, unrolling.program, groups)


def _run(options: argparse.Namespace) -> None:
    from autotile.check.execution import archive_bytes, execute

    if not (outputs := options.outputs or options.output):
        raise InputError("run needs --outputs FILE, and --inputs FILE for the arrays that the kernel reads")
    arrays = options.inputs = read_arrays(options.inputs)
    program = api.tile_program(*one_plan(options))
    if options.plan:
        api.check_stored(program)
    write_bytes(Path(outputs), archive_bytes(execute(program, arrays)))


def one_plan(options: argparse.Namespace) -> tuple[Planning, Plan]:
    if options.plan is None:
        planning = _plan(options, 1)
        return planning, best_plans(planning, 1)[0]
    if given_pins(options) != Pins():
        raise InputError("--plan has made every decision, so it takes no pins")
    return api.stored_plan(given_kernel(options), options.target, given_sizes(options), options.plan, options.inputs)


def tiling_function(options: argparse.Namespace, unsuited: dict[str, object]) -> TilingFunction:
    """`unsuited` has the command's options that need fixed sizes, each with whether it was given."""
    for flag in (
        flag
        for flag, given in {**unsuited, "--inputs": options.inputs, "--plan": getattr(options, "plan", None)}.items()
        if given
    ):
        raise InputError(f"{flag} is for a plan at fixed sizes, and not for a tiling function over a range")
    sizes, pins = sizes_and_ranges(options), given_pins(options)
    kernel = given_kernel(options)
    function = many_sizes.function_over_ranges(kernel, options.target, sizes, pins, options.goal, options.solver)
    print_notes(function.notes)
    return function


def _plan(options: argparse.Namespace, top: int) -> Planning:
    kernel, pins, sizes = given_kernel(options), given_pins(options), given_sizes(options)
    planning = api.planning(kernel, options.target, sizes, pins, options.goal, options.solver, top, options.inputs)
    print_notes(planning.notes)
    return planning
