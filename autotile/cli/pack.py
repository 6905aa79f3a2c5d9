"""The command that places a file's buffers in one memory: pack."""

from __future__ import annotations

import argparse
from pathlib import Path

from autotile.api.analysis import packer
from autotile.cli.common import Command, output_option, print_note
from autotile.files import read_stream, read_text, standard_input


def add_commands(command: Command) -> None:
    pack = command("pack", "give each buffer of a CSV an offset, so that none that are live together overlap")
    pack.set_defaults(run=_pack)
    add = pack.add_argument
    add("buffers", metavar="BUFFERS.csv", help="id,lower,upper,size as MiniMalloc writes them, or - for standard input")
    add("--capacity", required=True, metavar="N", help='of the memory: bytes, or a size such as "192 KiB"')
    add("--effort", type=float, default=1, metavar="X", help="search X times as long; 0 for first fit alone")
    output_option(pack)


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
