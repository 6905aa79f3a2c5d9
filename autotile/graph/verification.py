"""Checks the schedules of a kernel's tile graphs."""

from __future__ import annotations

from autotile.check.lowered import Lowered
from autotile.check.verification import Check, checked, compared
from autotile.check.whole_run import WholeRun
from autotile.graph.checker import check_schedule
from autotile.graph.machine import Machine
from autotile.graph.simulator import Scheduled, ScheduleSimulator


def scheduled_run(lowered: Lowered, groups: Scheduled) -> WholeRun:
    """A run of the schedules, with the ragged bounds that their graphs were unrolled for."""
    return WholeRun(lowered, lambda ddr: ScheduleSimulator(lowered, ddr, groups), groups[0][0].bounds)


def verify_schedules(lowered: Lowered, groups: Scheduled) -> list[Check]:
    """Check the schedules of all the core groups, by rule and in the simulator."""
    graphs, schedules = [unrolled.graph for unrolled, _ in groups], [schedule for _, schedule in groups]
    faults = (
        f"core {number}: {fault}"
        for number, (graph, schedule) in enumerate(zip(graphs, schedules, strict=True))
        for fault in check_schedule(graph, Machine.of(graph, lowered.target, schedule.goal), schedule)
    )
    note = f"{len(graphs)} {'graphs' if len(graphs) > 1 else 'graph'} of {sum(len(g.ops) for g in graphs):,} operations"
    note += f", spills {sum(len(s.spills) for s in schedules):,} ({sum(s.spill_bytes for s in schedules):,} B)"
    results = compared("scheduled results", scheduled_run(lowered, groups), lowered.source, lambda: "all tiles")
    return [checked("schedule rules", faults, note), results]
