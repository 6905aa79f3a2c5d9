"""The command line. Exit status: 0 done, 1 nothing fits or a check failed, 2 bad input or usage."""

from __future__ import annotations

import argparse
import ast
import json
import math
import os
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from autotile import __version__, api
from autotile.emit.explain import explanation, table
from autotile.errors import CheckFailed, Error, InputError
from autotile.files import read_text, write_bytes
from autotile.frontends.source import shipped_kernels
from autotile.ir.pins import EVERY_BUFFER, NONE, Pins, positive
from autotile.ir.plan import Plan
from autotile.solve.model import Goal
from autotile.solve.planner import Planning
from autotile.solve.plans import best_plans
from autotile.solve.search import Solver
from autotile.targets.reader import default_target, load_target, shipped_targets

_EXAMPLES = """\
examples:
  autotile tile matmul_cast -t ascend910 -D M=512
  autotile tile Fused_Softmax.info --format akg
  autotile explain softmax --fix r=4 --isl
  autotile verify layer_norm --plan edited.json

exit status: 0 done, 1 nothing fits or a check failed, 2 bad input or usage"""


_SWITCH = {"on": True, "off": False}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="autotile",
        description="Tiles for a loop nest that fit an NPU's memories, proved best in a cycle model.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # or a new option could break an old command line
    )
    parser.add_argument("--version", action="version", version=f"autotile {__version__}")
    parser.set_defaults(output=None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.", allow_abbrev=False)

    tile = command("tile", "print the best plan for a kernel")
    tile.set_defaults(run=_tile)
    _planning_options(tile)
    tile.add_argument(
        "--format",
        choices=["json", "akg", "akg-attrs"],
        default="json",
        help="the plan, AKG's dim string, or all its attributes as JSON",
    )
    tile.add_argument("--top", type=int, metavar="K", help="a list of the K best plans")

    explain = command("explain", "show the best plan to a person: tiles, flows, the timetable, what binds")
    explain.set_defaults(run=_explain)
    _planning_options(explain)
    explain.add_argument("--isl", action="store_true", help="add domains, accesses, dependences and the schedule")
    explain.add_argument("--program", action="store_true", help="add the tile program, as pseudo-code")

    verify = command("verify", "check the plan by rule, and run it against the untiled kernel")
    verify.set_defaults(run=_verify)
    _planning_options(verify)
    verify.add_argument("--full", action="store_true", help="run every tile, however large the kernel")

    run = command("run", "execute the plan in the simulator")
    run.set_defaults(run=_run)
    _planning_options(run)
    run.add_argument("--inputs", type=Path, metavar="I.npz", help="arrays by tensor name")
    run.add_argument("--outputs", type=Path, metavar="O.npz", help="where the outputs go; -o does the same")
    for own in (explain, verify, run):
        own.add_argument(
            "--plan", type=Path, metavar="FILE", help="take this stored or edited plan, and search for none"
        )

    regions = command("regions", "print the part of each tensor that the inner loops access")
    regions.set_defaults(run=_regions)
    _kernel_options(regions)
    regions.add_argument("--depth", type=int, default=0, metavar="D", help="how many outer loops hold still")

    packing = command("packing", "print the padded tile and packed shape of each load, also for unknown sizes")
    packing.set_defaults(run=_packing)
    _kernel_options(packing)
    add = packing.add_argument
    add("-t", "--target", help="a shipped target or a TOML file (default: scratchpad, which pads no rows)")
    add("--unknown", action="append", metavar="SIZES", help="leave these unknown despite their defaults, as in M,K")
    add("--fix", action="append", metavar="LOOP=TILE", help="m=5, or m=15,5 for two levels; other loops stay whole")
    add("--order", metavar="LOOPS", help="the tile loops, outermost first")
    add("--hoist", action="append", metavar="TENSOR=N", help="load above N tile loops; N alone for every tensor")
    add("--transpose", action="append", metavar="TENSOR", help="store its tiles with their dimensions reversed")

    command("list", "list the shipped kernels and targets").set_defaults(run=_list)
    return parser


def _kernel_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "kernel",
        metavar="KERNEL",
        help="a loop nest (FILE or FILE:function), an AKG composite file, - for standard input, or a shipped kernel",
    )
    add("-D", dest="sizes", action="append", metavar="NAME=N", help="set one of the kernel's sizes; may be repeated")
    add("-o", "--output", metavar="FILE", help="write here, not to standard output")


def _planning_options(parser: argparse.ArgumentParser) -> None:
    _kernel_options(parser)
    add = parser.add_argument
    add("-t", "--target", help=f"a shipped target or a TOML file (default: {default_target()})")
    add("--goal", choices=get_args(Goal), default="cycles", help="minimise modelled cycles, or bytes to and from DDR")
    add("--solver", choices=get_args(Solver), default="scip", help="exhaustive is the oracle, greedy is AKG's search")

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
    count = 1 if options.top is None else positive(options.top, "--top")
    if options.format != "json":
        return _for_akg(options, count)
    plans = best_plans(_plan(options, count), count)
    text = ",\n".join(plan.to_json() for plan in plans)
    return text if options.top is None else f"[\n{textwrap.indent(text, '  ')}\n]"


def _for_akg(options: argparse.Namespace, count: int) -> str:
    from autotile.akg.planner import tilings
    from autotile.akg.request import Request

    request = Request(load_target(options.target), _pins(options), options.solver, options.goal)
    found = tilings(options.kernel, _sizes(options), request, count, peel=options.format == "akg-attrs")
    for warning in dict.fromkeys(warning for tiling in found for warning in tiling.warnings):
        print(f"autotile: {warning}", file=sys.stderr)
    return "\n".join(t.attributes["dim"] if options.format == "akg" else json.dumps(t.attributes) for t in found)


def _explain(options: argparse.Namespace) -> str:
    planning, plan = _one_plan(options)
    lines = [explanation(planning, plan, options.isl)]
    if options.program:
        from autotile.emit.pseudocode import pseudocode

        lines += ["", "Tile program", *(f"  {line}" for line in pseudocode(api.tile_program(planning, plan)))]
    return "\n".join(lines)


def _verify(options: argparse.Namespace) -> str:
    from autotile.verify.verification import BUDGET, verify

    planning, plan = _one_plan(options)
    checks = verify(planning.source, api.tile_program(planning, plan), plan, math.inf if options.full else BUDGET)
    rows = ([check.name, "FAILED" if check.faults else "ok" * check.ran, check.note] for check in checks)
    report = "\n".join([f"{plan.kernel} on {plan.target}", *table(["check", "", ""], rows)])
    if faults := [f"{check.name}: {fault}" for check in checks for fault in check.faults]:
        _emit(report + "\n\n" + "\n".join(faults), options.output)
        raise CheckFailed(f"the plan fails: {faults[0]}")
    return report


def _run(options: argparse.Namespace) -> None:
    from autotile.verify.execution import archive_bytes, execute, read_arrays
    from autotile.verify.verification import check_rules

    if not (outputs := options.outputs or options.output):
        raise InputError("run needs --outputs FILE")
    arrays = read_arrays(options.inputs) if options.inputs else {}
    program = api.tile_program(*_one_plan(options))
    for check in check_rules(program) if options.plan else ():
        if check.faults:
            raise CheckFailed(f"the plan fails: {check.name}: {check.faults[0]}")
    write_bytes(Path(outputs), archive_bytes(execute(program, arrays)))


def _regions(options: argparse.Namespace) -> str:
    return _json_lines(api.regions(options.kernel, options.depth, sizes=_sizes(options)))


def _packing(options: argparse.Namespace) -> str:
    loads = api.packing(
        options.kernel,
        options.target,
        sizes=_sizes(options),
        unknown=_names(options.unknown),
        fix=_settings("--fix", options.fix, "LOOP=TILE or LOOP=TILE,TILE"),
        order=options.order,
        hoist=_counts("--hoist", options.hoist, "N or TENSOR=N", EVERY_BUFFER),
        transpose=_names(options.transpose),
    )
    return _json_lines(loads)


def _json_lines(entries: Sequence[object]) -> str:
    return "[" + ",".join(f"\n  {json.dumps(entry)}" for entry in entries) + "\n]"


def _list(_: argparse.Namespace) -> str:
    kernels = [(name, ast.get_docstring(ast.parse(read_text(path))) or "") for name, path in shipped_kernels().items()]
    default = {default_target(): " (the default)"}
    targets = [(name, load_target(name).description + default.get(name, "")) for name in shipped_targets()]
    return "\n".join([*table(["Kernels", ""], kernels)[1:], *table(["Targets", ""], targets)])


def _sizes(options: argparse.Namespace) -> dict[str, int]:
    return {name: n for name, (n,) in _settings("-D", options.sizes, "NAME=N").items()}


def _one_plan(options: argparse.Namespace) -> tuple[Planning, Plan]:
    if options.plan is None:
        planning = _plan(options, 1)
        return planning, best_plans(planning, 1)[0]
    if _pins(options) != Pins():
        raise InputError("--plan has made every decision, so it takes no pins")
    return api.stored_plan(options.kernel, options.target, _sizes(options), options.plan)


def _plan(options: argparse.Namespace, top: int) -> Planning:
    pins = _pins(options)
    return api.planning(options.kernel, options.target, _sizes(options), pins, options.goal, options.solver, top)


def _counts(flag: str, entries: list[str] | None, form: str, bare: str = "") -> dict[str, int]:
    return {name: n for name, (n,) in _settings(flag, entries, form, bare).items()}


def _names(entries: list[str] | None) -> str | None:
    return (entries and ",".join(entries)) or None


def _pins(options: argparse.Namespace) -> Pins:
    splits = [f"{NONE}=1" if entry == NONE else entry for entry in options.split or ()]
    return Pins.parse(
        _settings("--fix", options.fix, "LOOP=TILE or LOOP=TILE,TILE"),
        options.order,
        _counts("--copies", options.copies, "N or NAME=N", EVERY_BUFFER),
        options.cores,
        hoist=_counts("--hoist", options.hoist, "N or TENSOR=N", EVERY_BUFFER),
        split=_counts("--split", splits, f"LOOP=N or {NONE}"),
        bypass=_names(options.bypass),
        in_place=_SWITCH.get(options.in_place),
        dense=_SWITCH.get(options.dense),
        cut=_names(options.cut),
        divide=_names(options.divide),
        transpose=_names(options.transpose),
    )


def _settings(flag: str, entries: list[str] | None, form: str, bare: str = "") -> dict[str, tuple[int, ...]]:
    """Entries such as `NAME=1,2`. One without a name gets the name `bare`, if there is one."""
    settings: dict[str, tuple[int, ...]] = {}
    given: dict[str, str] = {}
    for entry in entries or ():
        name, _, text = entry.rpartition("=")
        name = name.strip() or bare
        try:
            values = tuple(map(int, text.split(",")))
        except ValueError:
            values = ()
        if not name or not values or (len(values) > 1 and "," not in form):
            raise InputError(f"write it as {form}, in whole numbers", f"{flag} {entry}")
        if settings.setdefault(name, values) != values:
            raise InputError(f"it contradicts {flag} {given[name]}", f"{flag} {entry}")
        given[name] = entry
    return settings


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments:
        parser.print_help(sys.stderr)
        return 2
    options = parser.parse_args(arguments)
    try:
        if (text := options.run(options)) is not None:
            _emit(text, options.output)
    except Error as error:
        print(f"autotile: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _emit(text: str, output: str | None) -> None:
    data = f"{text}\n".encode(errors="backslashreplace")
    if output not in (None, "-"):
        write_bytes(Path(output or ""), data)
        return
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python flushes again as it exits
        if not isinstance(error, BrokenPipeError):
            raise InputError(f"cannot write it: {error.strerror}", "standard output") from None
