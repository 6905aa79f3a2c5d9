"""The command that fits a target to timings: calibrate."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from autotile.cli.common import Command, print_note, progress_bar, require_writable, write_result
from autotile.errors import InputError
from autotile.targets.reader import default_target, is_read_for, load_target, shipped_targets


def add_commands(command: Command) -> None:
    parser = command("calibrate", "fit a target's costs to your own timings")
    parser.set_defaults(run=_calibrate)
    kinds = "a sweep's CSV with a column time_us, or msprof's op_summary or kernel_details file"
    parser.add_argument("timings", metavar="TIMINGS.csv", help=kinds)
    text = f"the chip that was timed: a shipped target, a TOML file or a CANN .ini file (default: {default_target()})"
    parser.add_argument("-t", "--target", metavar="BASE", default=default_target(), help=text)
    parser.add_argument("-o", "--output", metavar="FILE", help="write the fitted target here, not to standard output")


def _calibrate(options: argparse.Namespace) -> None:
    from autotile.api.calibrating import calibrate

    require_writable({"-o": options.output})
    base, to_file = options.target, options.output not in (None, "-")
    load_target(base)
    if to_file and (
        (output := Path(options.output)).resolve() == Path(options.timings).resolve() or is_read_for(output, base)
    ):
        raise InputError("the result would replace a file that it is made from; choose another -o", options.output)
    with progress_bar("fitting") as progress:
        result = calibrate(options.timings, base, on_note=print_note, on_progress=progress)
    if to_file and base.lower() not in shipped_targets() and os.path.isfile(base):  # a base is found from its child
        base = os.path.join(".", os.path.relpath(base, os.path.dirname(os.path.abspath(options.output))))
    write_result(result.to_toml(base), options.output)
    print(result, file=sys.stdout if to_file else sys.stderr)
