"""The command that writes a planned kernel in another form: emit."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from autotile.api import planning as api
from autotile.cli.common import Command
from autotile.cli.options import given_capacities, graph_options, plan_option, planning_options
from autotile.cli.planning import one_plan, tiling_function
from autotile.errors import InputError
from autotile.files import read_text, write_together

if TYPE_CHECKING:
    from autotile.dynamic.function import TilingFunction


def add_commands(command: Command) -> None:
    emit = command("emit", "write the planned kernel in another form: a tile graph, or a tiling function")
    emit.set_defaults(run=_emit)
    planning_options(emit)
    plan_option(emit)
    emit.add_argument(
        "--format",
        choices=_FORMATS,
        required=True,
        help="graph: the input of `autotile schedule`. tiling-c, tiling-py: a function that tiles at launch, "
        "for sizes such as -D T=0..65536. With -o NAME.c, the header goes to NAME.h",
    )
    graph = graph_options(emit, "With --format graph.")
    graph.add_argument(
        "--core", type=int, default=0, metavar="N", help="whose share: a cube core with its vector cores (default: 0)"
    )


def _emit(options: argparse.Namespace) -> str | None:
    return _FORMATS[options.format](options)


def _graph(options: argparse.Namespace) -> str:
    from autotile.graph.writers.records import graph_json

    planning, plan = one_plan(options)
    if options.plan:
        api.check_stored(api.tile_program(planning, plan))
    unrolling = api.unrolling(planning, plan, given_capacities(options), options.fixed_order)
    return graph_json(unrolling.graph(options.core)).rstrip("\n")


def _function(options: argparse.Namespace) -> TilingFunction:
    unsuited = {"--core": options.core, "--capacity": options.capacity, "--fixed-order": options.fixed_order}
    return tiling_function(options, unsuited)


def _tiling_py(options: argparse.Namespace) -> str:
    return _function(options).python_source.rstrip("\n")


def _tiling_c(options: argparse.Namespace) -> str | None:
    from autotile.dynamic.c import MARK

    source = Path(options.output or "")
    if source.suffix.lower() not in (".c", ".cc", ".cpp"):
        return _function(options).c_source().rstrip("\n")
    header = source.with_suffix(".h")
    if not re.fullmatch(r"[^\x00-\x1f\"'\\?\ud800-\udfff]+", header.name):
        raise InputError("C cannot include a header of this name; choose a plainer one", str(header))
    if header.exists() and not (header.is_file() and read_text(header).startswith(MARK)):
        raise InputError("the header would replace this, which autotile did not write; choose another -o", str(header))
    function = _function(options)
    write_together({source: function.c_source(header.name).encode(), header: function.c_header.encode()})
    return None


_FORMATS: dict[str, Callable[[argparse.Namespace], str | None]] = {
    "graph": _graph,
    "tiling-c": _tiling_c,
    "tiling-py": _tiling_py,
}
