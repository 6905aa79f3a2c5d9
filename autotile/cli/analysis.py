"""The commands that search for nothing: regions, packing, schema and list."""

from __future__ import annotations

import argparse
import ast
import json
from collections.abc import Sequence

from autotile.api.analysis import packing, regions
from autotile.cli.common import Command, output_option
from autotile.cli.options import kernel_options, keywords
from autotile.files import read_text
from autotile.frontends.source import shipped_kernels
from autotile.options.table import PackingOptions, SizeOptions
from autotile.report.explain import table
from autotile.targets.reader import default_target, load_target, shipped_targets


def add_commands(command: Command) -> None:
    regions = command("regions", "print the part of each tensor that the inner loops access")
    regions.set_defaults(run=_regions)
    kernel_options(regions, SizeOptions)
    regions.add_argument("--depth", type=int, default=0, metavar="D", help="how many outer loops hold still")

    packing = command("packing", "print the padded tile and packed shape of each load, also for unknown sizes")
    packing.set_defaults(run=_packing)
    packing.epilog = "Nothing is searched: a loop with no --fix stays whole."
    kernel_options(packing, PackingOptions, "scratchpad, which pads no rows")

    schema = command("schema", "print the JSON Schema of plans or of tile graphs")
    schema.set_defaults(run=_schema)
    schema.add_argument("kind", choices=["plan", "program", "graph"], help="which format")
    output_option(schema)

    command("list", "list the shipped kernels and targets").set_defaults(run=_list)


def _regions(options: argparse.Namespace) -> str:
    return _json_lines(regions(options.kernel, options.depth, **keywords(options)))


def _packing(options: argparse.Namespace) -> str:
    return _json_lines(packing(options.kernel, options.target, **keywords(options)))


def _json_lines(entries: Sequence[object]) -> str:
    return "[" + ",".join(f"\n  {json.dumps(entry)}" for entry in entries) + "\n]"


def _schema(options: argparse.Namespace) -> str:
    from autotile.report.schemas import schema_json

    return schema_json(options.kind)


def _list(_: argparse.Namespace) -> str:
    texts = {name: ast.get_docstring(ast.parse(read_text(path))) or "" for name, path in shipped_kernels().items()}
    kernels = [(name, text.partition("\n")[0]) for name, text in texts.items()]
    default = {default_target(): " (the default)"}
    targets = [(name, load_target(name).description + default.get(name, "")) for name in shipped_targets()]
    return "\n".join([*table(["Kernels", ""], kernels)[1:], *table(["Targets", ""], targets)])
