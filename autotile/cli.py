"""The command line. Exit status: 0 done, 1 nothing fits, 2 bad input or usage."""

import ast
import sys
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from autotile import __version__, api
from autotile.emit.akg import dim_string
from autotile.emit.explain import explanation, table
from autotile.errors import Error, InputError, unknown
from autotile.files import read_text, write_text
from autotile.frontends.source import shipped_kernels
from autotile.ir.pins import EVERY_BUFFER, Pins, positive
from autotile.solve.plans import best_plans
from autotile.targets.reader import default_target, load_target, shipped_targets

app = typer.Typer(
    help="Tiles for a loop nest that fit an NPU's memories and are proved best in a cycle model.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _pin(flag: str, metavar: str, text: str) -> object:
    return typer.Option(
        flag, metavar=metavar, help=text, rich_help_panel="Pins: these stay, and the rest is optimised"
    )


KernelArgument = Annotated[
    str,
    typer.Argument(
        metavar="KERNEL",
        help="A loop nest (FILE or FILE:function), an AKG composite file, - for standard input, or a shipped kernel.",
    ),
]
Target = Annotated[
    str | None,
    typer.Option(
        "-t",
        "--target",
        metavar="TARGET",
        help="A shipped target or a TOML file.",
        show_default=default_target(),
    ),
]
Sizes = Annotated[
    list[str] | None, typer.Option("-D", metavar="NAME=N", help="Set one of the kernel's sizes.")
]
Goal = Annotated[str, typer.Option("--goal", metavar="cycles", help="What to minimise.")]
Solver = Annotated[
    str,
    typer.Option("--solver", metavar="NAME", help="scip, exhaustive (the oracle) or greedy (AKG's search)."),
]
Output = Annotated[
    Path | None, typer.Option("-o", "--output", metavar="FILE", help="Write here, not to standard output.")
]
Fix = Annotated[
    list[str] | None,
    _pin(
        "--fix",
        "LOOP=TILE",
        "m=128; k=256,64 from the outermost level in; k@L0=64 for one level; 1.m=32 for band 1.",
    ),
]
Order = Annotated[str | None, _pin("--order", "LOOPS", "The tile loops, outermost first, as in n,m,k.")]
Copies = Annotated[
    list[str] | None,
    _pin("--copies", "N", "1 for every transferred buffer; L0B=4 for a memory; A_local_L1=1 for one."),
]
Cores = Annotated[int | None, _pin("--cores", "N", "Use at most this many cores.")]


def _version(wanted: bool) -> None:
    if wanted:
        print(f"autotile {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def tile(
    kernel: KernelArgument,
    target: Target = None,
    sizes: Sizes = None,
    form: Annotated[
        str, typer.Option("--format", metavar="json|akg", help="The plan, or AKG's dim string.")
    ] = "json",
    top: Annotated[int | None, typer.Option("--top", metavar="K", help="A list of the K best plans.")] = None,
    goal: Goal = "cycles",
    solver: Solver = "scip",
    output: Output = None,
    fix: Fix = None,
    order: Order = None,
    copies: Copies = None,
    cores: Cores = None,
) -> None:
    """Print the best plan for a kernel."""
    if form not in ("json", "akg"):
        raise unknown("format", form, ["json", "akg"])
    count = 1 if top is None else positive(top, "--top")
    planning = api.planning(
        kernel, target, _sizes(sizes), _pins(fix, order, copies, cores), goal, solver, count
    )
    plans = best_plans(planning, count)
    if form == "akg":
        _emit("\n".join(dim_string(planning, plan) for plan in plans), output)
    else:
        text = ",\n".join(plan.to_json() for plan in plans)
        _emit(text if top is None else f"[\n{textwrap.indent(text, '  ')}\n]", output)


@app.command()
def explain(
    kernel: KernelArgument,
    target: Target = None,
    sizes: Sizes = None,
    isl: Annotated[
        bool, typer.Option("--isl", help="Add domains, accesses, dependences and the schedule.")
    ] = False,
    goal: Goal = "cycles",
    solver: Solver = "scip",
    output: Output = None,
    fix: Fix = None,
    order: Order = None,
    copies: Copies = None,
    cores: Cores = None,
) -> None:
    """Show the best plan to a person: tiles, flows, the timetable, and what binds."""
    planning = api.planning(kernel, target, _sizes(sizes), _pins(fix, order, copies, cores), goal, solver, 1)
    _emit(explanation(planning, best_plans(planning, 1)[0], isl), output)


@app.command("list")
def list_shipped() -> None:
    """List the shipped kernels and targets."""
    kernels = [
        (name, ast.get_docstring(ast.parse(read_text(path))) or "")
        for name, path in shipped_kernels().items()
    ]
    targets = [
        (name, load_target(name).description + " (the default)" * (name == default_target()))
        for name in shipped_targets()
    ]
    _emit("\n".join([*table(["Kernels", ""], kernels)[1:], *table(["Targets", ""], targets)]), None)


def _settings(
    flag: str, entries: list[str] | None, form: str, bare: str | None = None
) -> dict[str, tuple[int, ...]]:
    """`NAME=1,2` entries. One without a name gets the name `bare`, if that is allowed."""
    settings: dict[str, tuple[int, ...]] = {}
    for entry in entries or ():
        name, _, text = entry.rpartition("=")
        name = name.strip() or bare or ""
        try:
            values = tuple(map(int, text.split(",")))
        except ValueError:
            values = ()
        if not name or not values or (len(values) > 1 and "," not in form):
            raise InputError(f"write it as {form}, in whole numbers", f"{flag} {entry}")
        if settings.setdefault(name, values) != values:
            earlier = ",".join(map(str, settings[name]))
            raise InputError(
                f"it contradicts {flag} {'' if name == bare else f'{name}='}{earlier}", f"{flag} {entry}"
            )
    return settings


def _sizes(entries: list[str] | None) -> dict[str, int]:
    return {name: values[0] for name, values in _settings("-D", entries, "NAME=N").items()}


def _pins(fix: list[str] | None, order: str | None, copies: list[str] | None, cores: int | None) -> Pins:
    counts = {name: n[0] for name, n in _settings("--copies", copies, "N or NAME=N", EVERY_BUFFER).items()}
    return Pins.parse(_settings("--fix", fix, "LOOP=TILE or LOOP=TILE,TILE"), order, counts, cores)


def _emit(text: str, output: Path | None) -> None:
    if output is None or str(output) == "-":
        sys.stdout.buffer.write(f"{text}\n".encode(errors="backslashreplace"))
        sys.stdout.buffer.flush()
    else:
        write_text(output, f"{text}\n")


def main() -> None:
    try:
        app(prog_name="autotile")
    except Error as error:
        print(f"autotile: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
