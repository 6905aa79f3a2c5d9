"""The commands that search for nothing: regions, packing, schema and list."""

from __future__ import annotations

import argparse
import ast
import json
from collections.abc import Sequence

from autotile.api import planning as api
from autotile.cli.common import (
    Command,
    counts,
    given_kernel,
    given_sizes,
    kernel_options,
    names,
    output_option,
    promise_options,
    settings,
)
from autotile.files import read_text
from autotile.frontends.source import shipped_kernels
from autotile.ir.pins import EVERY_BUFFER
from autotile.report.explain import table
from autotile.targets.reader import default_target, load_target, shipped_targets


def add_commands(command: Command) -> None:
    regions = command("regions", "print the part of each tensor that the inner loops access")
    regions.set_defaults(run=_regions)
    kernel_options(regions)
    regions.add_argument("--depth", type=int, default=0, metavar="D", help="how many outer loops hold still")

    packing = command("packing", "print the padded tile and packed shape of each load, also for unknown sizes")
    packing.set_defaults(run=_packing)
    kernel_options(packing)
    add = packing.add_argument
    add("-t", "--target", help="a shipped target or a TOML file (default: scratchpad, which pads no rows)")
    add("--unknown", action="append", metavar="SIZES", help="leave these unknown despite their defaults, as in M,K")
    add("--fix", action="append", metavar="LOOP=TILE", help="m=5, or m=15,5 for two levels; other loops stay whole")
    add("--order", metavar="LOOPS", help="the tile loops, outermost first")
    add("--hoist", action="append", metavar="TENSOR=N", help="load above N tile loops; N alone for every tensor")
    add("--transpose", action="append", metavar="TENSOR", help="store its tiles with their dimensions reversed")
    promise_options(packing)

    schema = command("schema", "print the JSON Schema of plans or of tile graphs")
    schema.set_defaults(run=_schema)
    schema.add_argument("kind", choices=["plan", "graph"], help="which of the two formats")
    output_option(schema)

    command("list", "list the shipped kernels and targets").set_defaults(run=_list)


def _regions(options: argparse.Namespace) -> str:
    return _json_lines(api.regions(options.kernel, options.depth, sizes=given_sizes(options)))


def _packing(options: argparse.Namespace) -> str:
    loads = api.packing(
        given_kernel(options),
        options.target,
        sizes=given_sizes(options),
        unknown=names(options.unknown),
        fix=settings("--fix", options.fix, "LOOP=TILE or LOOP=TILE,TILE"),
        order=options.order,
        hoist=counts("--hoist", options.hoist, "N or TENSOR=N", EVERY_BUFFER),
        transpose=names(options.transpose),
    )
    return _json_lines(loads)


def _json_lines(entries: Sequence[object]) -> str:
    return "[" + ",".join(f"\n  {json.dumps(entry)}" for entry in entries) + "\n]"


def _schema(options: argparse.Namespace) -> str:
    from autotile.codegen.schemas import schema_json

    return schema_json(options.kind)


def _list(_: argparse.Namespace) -> str:
    texts = {name: ast.get_docstring(ast.parse(read_text(path))) or "" for name, path in shipped_kernels().items()}
    kernels = [(name, text.partition("\n")[0]) for name, text in texts.items()]
    default = {default_target(): " (the default)"}
    targets = [(name, load_target(name).description + default.get(name, "")) for name in shipped_targets()]
    return "\n".join([*table(["Kernels", ""], kernels)[1:], *table(["Targets", ""], targets)])
