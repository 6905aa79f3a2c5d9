"""The command for Triton kernels that stay as they are: blocks."""

from __future__ import annotations

import argparse
import os

from autotile.api.blocks import blocks
from autotile.cli.common import Command, add_flags, keywords, output_option, print_note, require_writable, target_option
from autotile.errors import InputError
from autotile.options.table import BlockOptions
from autotile.targets.reader import default_target


def add_commands(command: Command) -> None:
    parser = command("blocks", "choose the block constants of a Triton kernel, which stays as it is")
    parser.set_defaults(run=_blocks)
    parser.add_argument("kernel", metavar="FILE:FUNCTION", help="the kernel; its file is parsed, and never run")
    target_option(parser, default_target())
    output_option(parser)
    add_flags(parser, BlockOptions)
    parser.add_argument("--format", choices=["triton", "json"], default="triton", help="triton.Config's, or JSON")


def _blocks(arguments: argparse.Namespace) -> str:
    require_writable({"-o": arguments.output})
    source = arguments.kernel if os.path.exists(arguments.kernel) else arguments.kernel.rpartition(":")[0]
    if arguments.output and os.path.realpath(arguments.output) == os.path.realpath(source):
        raise InputError("the result would replace the kernel; choose another -o", arguments.output)
    found = blocks(arguments.kernel, arguments.target, **keywords(arguments))
    if arguments.format == "triton":
        return str(found)
    for remark in found.remarks:
        print_note(remark)
    return found.to_json()
