"""The command that plans many points: sweep."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from autotile.cli.common import Command, add_flags, keywords, print_note, progress_bar, write_standard_output
from autotile.ir.pins import positive
from autotile.options.forms import refuse_thousands
from autotile.options.table import SweepOptions
from autotile.search.solvers import Solver

if TYPE_CHECKING:
    from autotile.sweep.grid import Grid
    from autotile.sweep.workers import Rows


_EXAMPLE = "autotile sweep matmul -D M=48,777 -D 'N=128..8192*2' -t ascend910b3 -o rows.csv --plot n.png"


def add_commands(command: Command) -> None:
    sweep = command("sweep", "plan kernels x sizes x targets x solvers, a row for each")
    sweep.set_defaults(run=_sweep)
    sweep.epilog = f"example: {_EXAMPLE}"
    add = sweep.add_argument
    add("kernels", nargs="+", metavar="KERNEL", help="a shipped kernel, a file, or a folder of them")
    lists = "a list, M=48,777, whose items may be ranges: 1..64, 128..1024+128 or 128..8192*2"
    add("-D", dest="sizes", action="append", metavar="NAME=SIZES", help=lists)
    add("--shapes", type=Path, metavar="FILE", help="a CSV with a column for each size and a row for each shape")
    add("-t", "--target", action="append", help="a shipped target, a TOML file or a CANN .ini file; may be repeated")
    add("--solver", action="append", choices=get_args(Solver), help="may be repeated (default: auto)")
    rows = "CSV, or JSON Lines for .jsonl; the same command resumes an unfinished one"
    add("-o", "--output", metavar="FILE", help=rows)
    add("--format", choices=["csv", "jsonl"], help="whatever the name of the file")
    add("--overwrite", action="store_true", help="start anew, whatever the file holds")
    add("--plot", type=Path, metavar="FILE", help="draw the goal's figure, as .png, .svg or .pdf")
    where = sweep.add_mutually_exclusive_group().add_argument
    where("-j", "--jobs", "--workers", type=int, metavar="N", help="worker processes (default: one for each core)")
    where("--dask", metavar="ADDRESS", help="run on the Dask cluster of this scheduler")
    add_flags(sweep, SweepOptions)


def _sweep(options: argparse.Namespace) -> None:
    from autotile.sweep.grid import Grid
    from autotile.sweep.plot import Plot
    from autotile.sweep.points import Point, Row
    from autotile.sweep.results import Csv, JsonLines, ResultFile
    from autotile.sweep.sizes import size_lists

    targets, solvers = list(dict.fromkeys(options.target or [None])), list(dict.fromkeys(options.solver or ["auto"]))
    refuse_thousands(options.sizes or ())
    grid = Grid(options.kernels, size_lists(options.sizes or ()), options.shapes, targets, solvers, **keywords(options))
    for warning in grid.warnings:
        print_note(warning)
    path = None if options.output in (None, "-") else Path(options.output)
    named = "jsonl" if path and path.suffix.lower() in (".jsonl", ".ndjson", ".json") else "csv"
    form = JsonLines() if (options.format or named) == "jsonl" else Csv(grid.size_names)
    plot = options.plot and Plot(options.plot, grid.goal, {target.clock_mhz for target in grid.targets})
    statuses = Counter[str]()
    options.jobs = _cores() if options.jobs is None else positive(options.jobs, "--jobs")

    first_notes: dict[str, list[str]] = {}  # by kernel: most of its points would say the same

    def count(point: Point, row: Row) -> None:
        statuses[row["status"]] += 1
        if plot:
            plot.add(point, row)

    with ExitStack() as stack:
        write: Callable[[bytes], None] = write_standard_output
        if path:
            file = stack.enter_context(closing(ResultFile(path, form, options.overwrite)))
            write = file.write
            for point, row in file.kept(grid.points()):
                count(point, row)
        kept = statuses.total()
        rows = stack.enter_context(closing(_rows(grid, kept, options, stack)))
        advance = stack.enter_context(progress_bar("planning", shown=bool(path) or not sys.stdout.isatty()))
        write(b"" if path else form.header)
        try:
            for point, row in rows:
                if notes := row.pop("notes", None):
                    first_notes.setdefault(point.kernel, notes)
                write(form.line(row))
                count(point, row)
                advance(statuses.total() / grid.count)
        except KeyboardInterrupt:
            then = "; the same command goes on" if path else ""
            print_note(f"stopped after {statuses.total():,} of {grid.count:,} rows{then}")
            raise
    if plot:
        with warnings.catch_warnings(action="ignore"):  # of glyphs that the font lacks
            plot.save()
    for kernel, notes in first_notes.items():
        for text in notes:
            print_note(f"{kernel}: {text}")
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
    print_note(f"{counts}; {kept:,} were in {path} already" if kept else counts)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _rows(grid: Grid, start: int, options: argparse.Namespace, stack: ExitStack) -> Rows:
    from autotile.sweep.workers import dask_client, in_processes, on_dask

    if options.dask is not None and start < grid.count:
        return on_dask(grid.points(start), stack.enter_context(dask_client(options.dask)))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the workers fill the cores already
    return in_processes(grid.points(start), max(min(options.jobs, grid.count - start), 1))
