"""The commands that plan a kernel: tile, explain, verify and run."""

from __future__ import annotations

import argparse
import json
import math
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from autotile import api
from autotile.cli.common import (
    Command,
    counts,
    given_sizes,
    has_range,
    kernel_options,
    names,
    settings,
    sizes_and_ranges,
    write_result,
)
from autotile.cli.schedule import require_writable
from autotile.emit.explain import explanation, table
from autotile.errors import CheckFailed, InputError
from autotile.files import write_bytes
from autotile.ir.pins import EVERY_BUFFER, NONE, Pins, positive
from autotile.ir.plan import Plan
from autotile.scheduling import schedule
from autotile.solve.model import Goal
from autotile.solve.planner import Planning
from autotile.solve.plans import best_plans
from autotile.solve.search import Solver
from autotile.targets.reader import default_target, load_target

if TYPE_CHECKING:
    from autotile.dynamic.function import TilingFunction
    from autotile.verify.verification import Check

_SWITCH = {"on": True, "off": False}


def add_commands(command: Command) -> None:
    tile = command("tile", "print the best plan for a kernel")
    tile.set_defaults(run=_tile)
    planning_options(tile)
    tile.add_argument(
        "--format",
        choices=["json", "akg", "akg-attrs"],
        default="json",
        help="the plan, AKG's dim string, or all its attributes as JSON",
    )
    tile.add_argument("--top", type=int, metavar="K", help="a list of the K best plans")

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
    run.add_argument("--inputs", type=Path, metavar="I.npz", help="arrays by tensor name")
    run.add_argument("--outputs", type=Path, metavar="O.npz", help="where the outputs go; -o does the same")
    for own in (explain, verify, run):
        plan_option(own)


def plan_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plan", type=Path, metavar="FILE", help="take this stored or edited plan, and search for none"
    )


def graph_options(parser: argparse.ArgumentParser, when: str) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("the tile graph", when)
    group.add_argument(
        "--capacity",
        action="append",
        metavar="MEMORY=BYTES",
        help="schedule for a memory of this size, as in UB=65536; the plan stays as it is",
    )
    group.add_argument("--fixed-order", action="store_true", help="keep the tile program's order of operations")
    return group


def given_capacities(options: argparse.Namespace) -> dict[str, int]:
    return counts("--capacity", options.capacity, "MEMORY=BYTES")


def planning_options(parser: argparse.ArgumentParser) -> None:
    kernel_options(parser)
    add = parser.add_argument
    add("-t", "--target", help=f"a shipped target, a TOML file or a CANN .ini file (default: {default_target()})")
    goal_option(parser)
    add("--solver", choices=get_args(Solver), default="scip", help="exhaustive is the oracle, greedy is AKG's search")
    pin_options(parser)


def goal_option(parser: argparse.ArgumentParser) -> None:
    text = "minimise modelled cycles (the default), or bytes to and from DDR"
    parser.add_argument("--goal", choices=get_args(Goal), default="cycles", help=text)


def pin_options(parser: argparse.ArgumentParser) -> None:
    pin = parser.add_argument_group("pins", "Whatever is pinned stays, and the rest is optimised.").add_argument
    pin(
        "--fix",
        action="append",
        metavar="LOOP=TILE",
        help="m=128; k=256,64 from the outermost level in; k@L0=64 for one level; 1.m=32 for band 1 alone",
    )
    pin("--order", metavar="LOOPS", help="the tile loops, outermost first, as in n,m,k")
    pin(
        "--copies",
        action="append",
        metavar="N",
        help="1 for every transferred buffer but accumulators; L0B=4 for a memory's; A_local_L1=1 for one",
    )
    pin("--cores", type=int, metavar="N", help="use at most this many cores")
    pin(
        "--hoist", action="append", metavar="TENSOR=N", help="load above N tile loops, into a packed buffer; 0 for none"
    )
    pin("--split", action="append", metavar="LOOP=N", help="deal a loop to cores in N parts; none splits no reduction")
    pin("--bypass", action="append", metavar="TENSOR", help="the operands that skip L1, or none")
    pin("--in-place", choices=_SWITCH, help="whether a result may take the place of an operand")
    pin("--dense", choices=_SWITCH, help="whether short contiguous rows are stored without padding")
    pin("--cut", action="append", metavar="STATEMENT", help="begin a band here, as in S2; none cuts only where it must")
    pin("--divide", action="append", metavar="LOOP", help="only tiles that divide the extent")
    pin("--transpose", action="append", metavar="TENSOR", help="store its tiles with their dimensions reversed")


def _tile(options: argparse.Namespace) -> str:
    if has_range(options):
        return tiling_function(
            options, {"--top": options.top is not None, f"--format {options.format}": options.format != "json"}
        ).to_json()
    count = 1 if options.top is None else positive(options.top, "--top")
    if options.format != "json":
        return _for_akg(options, count)
    plans = best_plans(_plan(options, count), count)
    text = ",\n".join(plan.to_json() for plan in plans)
    return text if options.top is None else f"[\n{textwrap.indent(text, '  ')}\n]"


def _for_akg(options: argparse.Namespace, count: int) -> str:
    from autotile.akg.planner import tilings
    from autotile.akg.request import Request

    request = Request(load_target(options.target), given_pins(options), options.solver, options.goal)
    found = tilings(options.kernel, given_sizes(options), request, count, peel=options.format == "akg-attrs")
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
    if options.program:
        from autotile.emit.pseudocode import pseudocode

        lines += ["", "Tile program", *(f"  {line}" for line in pseudocode(api.tile_program(planning, plan)))]
    if options.html:
        from autotile.emit.report.plan_page import plan_page

        write_bytes(Path(options.html), plan_page(planning, plan).encode())
    return "\n".join(lines)


def _verify(options: argparse.Namespace) -> str:
    from autotile.verify.verification import BUDGET, verify

    if not options.scheduled and (options.capacity or options.fixed_order or options.effort is not None):
        raise InputError("--capacity, --fixed-order and --effort go with --scheduled")
    budget = math.inf if options.full else BUDGET
    if has_range(options):
        return _verify_ranges(options, budget)
    planning, plan = one_plan(options)
    checks = verify(planning.source, api.tile_program(planning, plan), plan, budget)
    if options.scheduled and not any(check.faults for check in checks):
        checks += _scheduled_checks(options, planning, plan)
    rows = ([check.name, "FAILED" if check.faults else "ok" * check.ran, check.note] for check in checks)
    report = "\n".join([f"{plan.kernel} on {plan.target}", *table(["check", "", ""], rows)])
    return _passed(report, [f"{check.name}: {fault}" for check in checks for fault in check.faults], options)


def _verify_ranges(options: argparse.Namespace, budget: float) -> str:
    from autotile.dynamic.trials import trials

    function = tiling_function(options, {"--scheduled": options.scheduled})
    rows, faults = [], []
    for sizes, key, checks in trials(function, budget):
        where = " ".join(f"{name}={size}" for name, size in sizes.items())
        failed = [f"at {where}, {check.name}: {fault}" for check in checks for fault in check.faults]
        results = next(check for check in checks if check.name in ("results", "plan"))
        rows.append([where, key, "FAILED" if failed else "ok" * results.ran, results.note])
        faults += failed
    return _passed("\n".join([function.title, *table(["sizes", ">key", "", ""], rows)]), faults, options)


def _passed(report: str, faults: list[str], options: argparse.Namespace) -> str:
    if faults:
        write_result(report + "\n\n" + "\n".join(faults), options.output)
        raise CheckFailed(f"the plan fails: {faults[0]}")
    return report


def _scheduled_checks(options: argparse.Namespace, planning: Planning, plan: Plan) -> list[Check]:
    from autotile.verify.verification import verify_schedules

    unrolling = api.unrolling(planning, plan, given_capacities(options), options.fixed_order)
    effort = 1 if options.effort is None else options.effort
    graphs = map(unrolling.unrolled, range(unrolling.groups))
    groups = [(own, schedule(own.graph, options.target, goal=options.goal, effort=effort)) for own in graphs]
    return verify_schedules(planning.source, unrolling.program, groups)


def _run(options: argparse.Namespace) -> None:
    from autotile.verify.execution import archive_bytes, execute, read_arrays

    if not (outputs := options.outputs or options.output):
        raise InputError("run needs --outputs FILE")
    arrays = read_arrays(options.inputs) if options.inputs else {}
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
    return api.stored_plan(options.kernel, options.target, given_sizes(options), options.plan)


def tiling_function(options: argparse.Namespace, unsuited: dict[str, object]) -> TilingFunction:
    """`unsuited` has the command's options that need fixed sizes, each with whether it was given."""
    for flag in (flag for flag, given in {**unsuited, "--plan": getattr(options, "plan", None)}.items() if given):
        raise InputError(f"{flag} is for a plan at fixed sizes, and not for a tiling function over a range")
    sizes, pins = sizes_and_ranges(options), given_pins(options)
    return api.function_over_ranges(options.kernel, options.target, sizes, pins, options.goal, options.solver)


def _plan(options: argparse.Namespace, top: int) -> Planning:
    pins = given_pins(options)
    return api.planning(options.kernel, options.target, given_sizes(options), pins, options.goal, options.solver, top)


def given_pins(options: argparse.Namespace) -> Pins:
    splits = [f"{NONE}=1" if entry == NONE else entry for entry in options.split or ()]
    return Pins.parse(
        settings("--fix", options.fix, "LOOP=TILE or LOOP=TILE,TILE"),
        options.order,
        counts("--copies", options.copies, "N or NAME=N", EVERY_BUFFER),
        options.cores,
        hoist=counts("--hoist", options.hoist, "N or TENSOR=N", EVERY_BUFFER),
        split=counts("--split", splits, f"LOOP=N or {NONE}"),
        bypass=names(options.bypass),
        in_place=_SWITCH.get(options.in_place),
        dense=_SWITCH.get(options.dense),
        cut=names(options.cut),
        divide=names(options.divide),
        transpose=names(options.transpose),
    )
