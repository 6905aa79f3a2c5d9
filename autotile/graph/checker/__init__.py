"""Checks the schedule of a tile graph against the graph and the machine alone. It shares no code with the scheduler."""

from __future__ import annotations

from autotile.graph.checker.contents import DataReplay
from autotile.graph.checker.contest import ContestReplay
from autotile.graph.checker.fusion import check_fusion
from autotile.graph.checker.index import Index
from autotile.graph.checker.issue import check_cores, check_listing, check_pipes
from autotile.graph.checker.order import check_order
from autotile.graph.checker.stays import check_addresses, check_regions, check_stays
from autotile.graph.checker.totals import check_totals
from autotile.graph.machine import Machine
from autotile.graph.records import Graph
from autotile.graph.schedule import Schedule


def check_schedule(graph: Graph, machine: Machine, schedule: Schedule) -> list[str]:
    """The breaches, each as `rule: what happened`. Empty if there are none."""
    index = Index(graph, machine, schedule)
    breaches = [*check_listing(index), *check_stays(index)]
    if breaches:
        return breaches  # the other rules rely on the names and positions that these two check
    return [
        *check_pipes(index),
        *check_cores(index),
        *check_order(index),
        *check_addresses(index),
        *(ContestReplay if index.contest else DataReplay)(index).run(),
        *check_fusion(index),
        *check_regions(index),
        *check_totals(index),
    ]
