"""The pipeline from any kind of tile graph to its checked schedule."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, cast, get_args

from autotile.errors import CheckFailed, Error, InputError, unknown
from autotile.ir.isl import within_limits
from autotile.ir.pins import positive
from autotile.targets.reader import TargetSource, load_target, shipped_targets

if TYPE_CHECKING:
    from autotile.graph.records import Graph
    from autotile.graph.schedule import Schedule

EFFORT = 100
MAX_EFFORT = 1_000_000


@within_limits()
def schedule(
    graph: object,
    target: TargetSource = None,
    *,
    goal: str = "cycles",
    effort: int = EFFORT,
    fuse: bool = True,
    progress: Callable[[float], None] | None = None,
) -> Schedule:
    """Choose the order, cores, addresses and spills of a graph of tile operations.

    Args:
        graph: a path, a dict in one of the formats of docs/reference/graph-format.md, or what `unroll` returns.
        target: anything that `load_target` takes or returns, for whatever the graph does not say of its machine.
        goal: what to minimise: modelled "cycles", spill "traffic", or peak "memory".
        effort: how long to search, counted in steps. 1 tries a few orders and improves none.
        fuse: False leaves the moves to the two vector cores apart.
        progress: called now and then with the share of the search that is done.

    Raises:
        InputError: the graph, the target or an option is wrong. For a graph, `reason` has the cause in a word.
        Infeasible: the memories are too small. It has a `reason` too.
    """
    from autotile.graph.readers.source import load_graph
    from autotile.graph.schedule import Goal

    if goal not in get_args(Goal):
        raise unknown("goal", goal, get_args(Goal))
    if positive(effort, "the effort") > MAX_EFFORT:
        raise InputError(f"the effort must be at most {MAX_EFFORT}, not {effort}")
    loaded = load_graph(graph)
    try:
        return _checked(loaded, target, goal, int(effort), bool(fuse), progress or (lambda _: None))
    except Error as error:
        raise located(error, graph) from None


def located(error: Error, source: object) -> Error:
    """Return the error, with the file's name put in front if it is a refusal of a graph."""
    if error.reason and isinstance(source, str | os.PathLike):
        error.args = (f"{'<stdin>' if source == '-' else os.fsdecode(source)}: {error}",)
    return error


def _checked(
    graph: Graph, target: TargetSource, goal: str, effort: int, fuse: bool, progress: Callable[[float], None]
) -> Schedule:
    from autotile.graph.checker import check_schedule
    from autotile.graph.machine import Machine
    from autotile.graph.schedule import Goal
    from autotile.graph.scheduler.pipeline import schedule_graph

    if target is None and graph.target is not None and graph.target not in shipped_targets():
        raise InputError(f"the graph is for the target {graph.target!r}, which is not shipped; pass its file with -t")
    machine = Machine.of(graph, load_target(graph.target if target is None else target), goal)
    result = schedule_graph(graph, machine, cast(Goal, goal), effort, fuse, progress)
    if breaches := check_schedule(graph, machine, result):
        raise CheckFailed(f"the schedule fails its check, which is a fault in autotile: {breaches[0]}")
    return result
