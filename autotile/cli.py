"""The command line. Exit status: 0 done, 1 nothing fits, 2 bad input or usage."""

from __future__ import annotations

import argparse
import ast
import os
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from autotile import __version__, api
from autotile.emit.akg import dim_string
from autotile.emit.explain import explanation, table
from autotile.errors import Error, InputError
from autotile.files import read_text, write_text
from autotile.frontends.source import shipped_kernels
from autotile.ir.pins import EVERY_BUFFER, Pins, positive
from autotile.solve.planner import Planning
from autotile.solve.plans import best_plans
from autotile.solve.search import Solver
from autotile.targets.reader import default_target, load_target, shipped_targets

_EXAMPLES = """\
examples:
  autotile tile matmul_cast -t ascend910 -D M=512
  autotile tile Fused_Softmax.info --format akg
  autotile explain softmax --fix r=4 --isl

exit status: 0 done, 1 nothing fits, 2 bad input or usage"""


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
    tile.add_argument("--format", choices=["json", "akg"], default="json", help="the plan, or AKG's dim string")
    tile.add_argument("--top", type=int, metavar="K", help="a list of the K best plans")

    explain = command("explain", "show the best plan to a person: tiles, flows, the timetable, what binds")
    explain.set_defaults(run=_explain)
    _planning_options(explain)
    explain.add_argument("--isl", action="store_true", help="add domains, accesses, dependences and the schedule")

    command("list", "list the shipped kernels and targets").set_defaults(run=_list)
    return parser


def _planning_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "kernel",
        metavar="KERNEL",
        help="a loop nest (FILE or FILE:function), an AKG composite file, - for standard input, or a shipped kernel",
    )
    add("-t", "--target", help=f"a shipped target or a TOML file (default: {default_target()})")
    add("-D", dest="sizes", action="append", metavar="NAME=N", help="set one of the kernel's sizes; may be repeated")
    add("--goal", choices=["cycles"], default="cycles", help="what to minimise")
    add("--solver", choices=get_args(Solver), default="scip", help="exhaustive is the oracle, greedy is AKG's search")
    add("-o", "--output", metavar="FILE", help="write here, not to standard output")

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


def _tile(options: argparse.Namespace) -> str:
    count = 1 if options.top is None else positive(options.top, "--top")
    planning = _plan(options, count)
    plans = best_plans(planning, count)
    if options.format == "akg":
        return "\n".join(dim_string(planning, plan) for plan in plans)
    text = ",\n".join(plan.to_json() for plan in plans)
    return text if options.top is None else f"[\n{textwrap.indent(text, '  ')}\n]"


def _explain(options: argparse.Namespace) -> str:
    planning = _plan(options, 1)
    return explanation(planning, best_plans(planning, 1)[0], options.isl)


def _list(_: argparse.Namespace) -> str:
    kernels = [(name, ast.get_docstring(ast.parse(read_text(path))) or "") for name, path in shipped_kernels().items()]
    default = {default_target(): " (the default)"}
    targets = [(name, load_target(name).description + default.get(name, "")) for name in shipped_targets()]
    return "\n".join([*table(["Kernels", ""], kernels)[1:], *table(["Targets", ""], targets)])


def _plan(options: argparse.Namespace, top: int) -> Planning:
    sizes = {name: n for name, (n,) in _settings("-D", options.sizes, "NAME=N").items()}
    copies = {name: n for name, (n,) in _settings("--copies", options.copies, "N or NAME=N", EVERY_BUFFER).items()}
    fix = _settings("--fix", options.fix, "LOOP=TILE or LOOP=TILE,TILE")
    pins = Pins.parse(fix, options.order, copies, options.cores)
    return api.planning(options.kernel, options.target, sizes, pins, options.goal, options.solver, top)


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
        text = options.run(options) + "\n"
        if options.output in (None, "-"):
            _print(text)
        else:
            write_text(Path(options.output), text)
    except Error as error:
        print(f"autotile: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _print(text: str) -> None:
    try:
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
        sys.stdout.buffer.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python flushes again as it exits
        if not isinstance(error, BrokenPipeError):
            raise InputError(f"cannot write it: {error.strerror}", "standard output") from None
