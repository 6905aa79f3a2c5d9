"""The command that schedules a graph of tile operations."""

from __future__ import annotations

import argparse
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from autotile.cli.common import Command, output_option, progress_bar, require_writable
from autotile.errors import Error, InputError
from autotile.files import write_bytes
from autotile.graph import scheduling

if TYPE_CHECKING:
    from autotile.graph.schedule import Schedule


def add_commands(command: Command) -> None:
    schedule = command("schedule", "choose the order, cores, addresses and spills of a graph of tile operations")
    schedule.set_defaults(run=_schedule)
    add = schedule.add_argument
    add("graph", metavar="GRAPH", help="JSON, gzipped or not; one of a pair of CSV files; or - for standard input")
    add("-t", "--target", help="a shipped target or a TOML file, for what the graph does not say of its machine")
    add("--goal", choices=["cycles", "traffic", "memory"], default="cycles", help="what to minimise (default: cycles)")
    effort = f"how long to search, counted in steps: 1 is quickest (default: {scheduling.EFFORT})"
    add("--effort", type=int, default=scheduling.EFFORT, metavar="N", help=effort)
    add("--no-fuse", action="store_true", help="do not fuse moves to the two vector cores")
    add("--format", choices=["json", "contest"], default="json", help="contest: its three files, into the folder -o")
    add("--trace", metavar="FILE", help="also write a Chrome trace, for Perfetto")
    add("--html", metavar="FILE", help="also write a page with the timeline and addresses, which needs no other file")
    output_option(schedule)


def _schedule(options: argparse.Namespace) -> str | None:
    from autotile.graph.readers.source import load_graph
    from autotile.graph.writers.contest import contest_files, require_contest
    from autotile.graph.writers.trace import chrome_trace

    contest = options.format == "contest"
    if contest and options.output in (None, "-"):
        raise InputError("--format contest writes three files; name their folder with -o")
    require_writable({"--trace": options.trace, "--html": options.html, "-o": None if contest else options.output})
    graph = load_graph(options.graph)
    if contest:
        require_contest(graph)
        folder = _folder(options.output)
    settings = {"goal": options.goal, "effort": options.effort, "fuse": not options.no_fuse}
    with progress_bar("searching", "preparing (the first run compiles)") as progress, _no_collection():
        try:
            result = scheduling.schedule(graph, options.target, progress=progress, **settings)
        except Error as error:
            raise scheduling.located(error, options.graph) from None
    if options.trace:
        write_bytes(Path(options.trace), chrome_trace(result).encode())
    if options.html:
        from autotile.report.html.schedule_page import schedule_page

        write_bytes(Path(options.html), schedule_page(result).encode())
    if contest or sys.stderr.isatty():
        print(_summary(result), file=sys.stderr)
    if not contest:
        return result.to_json().rstrip("\n")
    for name, text in contest_files(graph, result).items():
        write_bytes(folder / name, text.encode())
    return None


def _folder(name: str) -> Path:
    try:
        Path(name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make this folder: {error.strerror}", name) from None
    return Path(name)


def _summary(result: Schedule) -> str:
    figures = {
        "cycles": f"{result.cycles} modelled cycles",
        "traffic": f"{result.spill_bytes} bytes of spill traffic",
        "memory": f"a peak of {result.peak_bytes} bytes",
    }
    figures[result.goal] += " (optimal)" if result.status == "optimal" else f" (lower bound {result.lower_bound})"
    return f"{result.graph}: {', '.join(figures.values())}"


@contextmanager
def _no_collection() -> Iterator[None]:
    """A large graph is millions of objects with no cycles, which the collector would go over again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
