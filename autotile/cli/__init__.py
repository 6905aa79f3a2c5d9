"""The command line. Exit status: 0 done, 1 nothing fits or a check failed, 2 bad input or usage."""

from __future__ import annotations

import argparse
import atexit
import gc
import sys
from collections.abc import Sequence
from functools import cache

from autotile import __version__

_EXAMPLES = """\
examples:
  autotile tile matmul_cast -t ascend910 -D M=512
  autotile blocks add.py:add --arg 'x=f16[4096]' --arg n=4096 --choose BLOCK --grid 'cdiv(n, BLOCK)'
  autotile tile Fused_Softmax.info --format akg
  autotile explain softmax --fix r=4 --isl
  autotile verify layer_norm --plan edited.json
  autotile sweep matmul -D M=48,777 -D 'N=128..8192*2' -o rows.csv
  autotile pack buffers.csv --capacity "192 KiB"

exit status: 0 done, 1 nothing fits or a check failed, 2 bad input or usage"""


@cache
def _parser() -> argparse.ArgumentParser:
    from autotile.cli import analysis, blocks, calibrate, planning, schedule, sweep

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

    for group in (planning, blocks, sweep, calibrate, schedule, analysis):
        group.add_commands(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """All that is slow to import is imported from here, so that an early Ctrl-C prints no traceback."""
    if arguments is None:  # the process is ours, and its last collections would take a tenth of a command's time
        atexit.register(gc.freeze)
    try:
        return _run(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has seen enough
        return 0


def _run(arguments: Sequence[str]) -> int:
    from autotile.cli.common import print_note, write_result
    from autotile.errors import Error, InputError
    from autotile.ir.isl import within_limits

    if not arguments:
        _parser().print_help(sys.stderr)
        return 2
    options = _parser().parse_args(arguments)
    try:
        with within_limits():
            if (text := options.run(options)) is not None:
                write_result(text, options.output)
    except Error as error:
        print_note(str(error))
        return 2 if isinstance(error, InputError) else 1
    return 0
