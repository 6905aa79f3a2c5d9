"""Checks the schedule of a tile graph against the graph and the machine alone. It shares no code with the scheduler."""

from __future__ import annotations

from autotile.ir.graph import Graph
from autotile.ir.schedule import Schedule
from autotile.targets.machine import Machine
from autotile.verify.schedule_rules.contents import DataReplay
from autotile.verify.schedule_rules.contest import ContestReplay
from autotile.verify.schedule_rules.fusion import check_fusion
from autotile.verify.schedule_rules.index import Index
from autotile.verify.schedule_rules.issue import check_cores, check_listing, check_pipes
from autotile.verify.schedule_rules.order import check_order
from autotile.verify.schedule_rules.stays import check_addresses, check_regions, check_stays
from autotile.verify.schedule_rules.totals import check_totals


def check_schedule(graph: Graph, machine: Machine, schedule: Schedule) -> list[str]:
    """The breaches, each as `rule: what happened`. Empty if there are none."""
    index = Index(graph, machine, schedule)
    breaches = [*check_listing(index), *check_stays(index)]
    if breaches:
        return breaches  # the other rules follow the names and positions that these two vouch for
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
