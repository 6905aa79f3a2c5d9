"""The command that writes a planned kernel in another form: emit."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from autotile import api
from autotile.cli.common import Command
from autotile.cli.planning import given_capacities, graph_options, one_plan, plan_option, planning_options
from autotile.ir.plan import Plan
from autotile.solve.planner import Planning


def add_commands(command: Command) -> None:
    emit = command("emit", "write the planned kernel in another form: as a tile graph")
    emit.set_defaults(run=_emit)
    planning_options(emit)
    plan_option(emit)
    emit.add_argument("--format", choices=_FORMATS, required=True, help="graph: the input of `autotile schedule`")
    graph = graph_options(emit, "With --format graph.")
    graph.add_argument(
        "--core", type=int, default=0, metavar="N", help="whose share: a cube core with its vector cores (default: 0)"
    )


def _emit(options: argparse.Namespace) -> str:
    planning, plan = one_plan(options)
    if options.plan:
        api.check_stored(api.tile_program(planning, plan))
    return _FORMATS[options.format](planning, plan, options)


def _graph(planning: Planning, plan: Plan, options: argparse.Namespace) -> str:
    from autotile.emit.graph import graph_json

    unrolling = api.unrolling(planning, plan, given_capacities(options), options.fixed_order)
    return graph_json(unrolling.graph(options.core)).rstrip("\n")


_FORMATS: dict[str, Callable[[Planning, Plan, argparse.Namespace], str]] = {"graph": _graph}
