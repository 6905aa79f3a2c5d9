"""The commands that search for no tiles: pack, regions, packing, schema and list."""

from __future__ import annotations

import argparse
import ast
from pathlib import Path

from autotile.api.analysis import packer, packing, regions
from autotile.cli.common import Command, kernel_options, keywords, output_option, print_note
from autotile.files import read_stream, read_text, standard_input
from autotile.frontends.source import shipped_kernels
from autotile.json_text import json_lines
from autotile.options.table import PackingOptions, SizeOptions
from autotile.report.tables import table
from autotile.targets.reader import default_target, load_target, shipped_targets


def add_commands(command: Command) -> None:
    pack = command("pack", "give each buffer of a CSV an offset, so that none that are live together overlap")
    pack.set_defaults(run=_pack)
    add = pack.add_argument
    add("buffers", metavar="BUFFERS.csv", help="id,lower,upper,size as MiniMalloc writes them, or - for standard input")
    add("--capacity", required=True, metavar="N", help='of the memory: bytes, or a size such as "192 KiB"')
    add("--effort", type=float, default=1, metavar="X", help="search X times as long; 0 for first fit alone")
    output_option(pack)

    regions = command("regions", "print the part of each tensor that the inner loops access")
    regions.set_defaults(run=_regions)
    kernel_options(regions, SizeOptions)
    regions.add_argument("--depth", type=int, default=0, metavar="D", help="how many outer loops hold still")

    packing = command("packing", "print the padded tile and packed shape of each load, also for unknown sizes")
    packing.set_defaults(run=_packing)
    packing.epilog = "Nothing is searched: a loop with no --fix stays whole."
    kernel_options(packing, PackingOptions, "scratchpad, which pads no rows")

    schema = command("schema", "print the JSON Schema of plans, tile programs or tile graphs")
    schema.set_defaults(run=_schema)
    schema.add_argument("kind", choices=["plan", "program", "graph"], help="which format")
    output_option(schema)

    command("list", "list the shipped kernels and targets").set_defaults(run=_list)


def _regions(options: argparse.Namespace) -> str:
    return json_lines(regions(options.kernel, options.depth, **keywords(options)))


def _packing(options: argparse.Namespace) -> str:
    return json_lines(packing(options.kernel, options.target, **keywords(options)))


def _schema(options: argparse.Namespace) -> str:
    from autotile.report.schemas import schema_json

    return schema_json(options.kind)


def _list(_: argparse.Namespace) -> str:
    texts = {name: ast.get_docstring(ast.parse(read_text(path))) or "" for name, path in shipped_kernels().items()}
    kernels = [(name, text.partition("\n")[0]) for name, text in texts.items()]
    default = {default_target(): " (the default)"}
    targets = [(name, load_target(name).description + default.get(name, "")) for name in shipped_targets()]
    return "\n".join([*table(["Kernels", ""], kernels)[1:], *table(["Targets", ""], targets)])


def _pack(options: argparse.Namespace) -> str:
    from autotile.alloc.buffer_csv import read_csv

    run = packer(options.capacity, options.effort)
    if options.buffers != "-":
        table = read_csv(read_text(Path(options.buffers)), options.buffers)
    else:
        table = read_csv(read_stream(standard_input(), "<stdin>"), "<stdin>")
    for warning in table.warnings:
        print_note(warning)
    return table.with_offsets(run(table.buffers))
