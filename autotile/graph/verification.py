"""Checks the schedules of a kernel's tile graphs."""

from __future__ import annotations

from autotile.check.verification import Check, checked, compared
from autotile.check.whole_run import WholeRun
from autotile.graph.checker import check_schedule
from autotile.graph.machine import Machine
from autotile.graph.simulator import Scheduled, ScheduleSimulator
from autotile.ir.kernel import Kernel
from autotile.lower.tile_program import TileProgram


def scheduled_run(source: Kernel, program: TileProgram, groups: Scheduled) -> WholeRun:
    """The graphs hold only for the ragged bounds that they were unrolled with."""
    return WholeRun(source, program, lambda ddr: ScheduleSimulator(program, ddr, groups), groups[0][0].bounds)


def verify_schedules(source: Kernel, program: TileProgram, groups: Scheduled) -> list[Check]:
    """The schedules of all the core groups, by rule and in the simulator."""
    faults = (
        f"core {number}: {fault}"
        for number, (own, schedule) in enumerate(groups)
        for fault in check_schedule(own.graph, Machine.of(own.graph, program.target, schedule.goal), schedule)
    )
    schedules = [schedule for _, schedule in groups]
    note = (
        f"{len(groups)} graph{'s' * (len(groups) > 1)} of {sum(len(own.graph.ops) for own, _ in groups):,} operations"
    )
    note += f", spills {sum(len(own.spills) for own in schedules):,} ({sum(own.spill_bytes for own in schedules):,} B)"
    results = compared("scheduled results", scheduled_run(source, program, groups), source, lambda: "all tiles")
    return [checked("schedule rules", faults, note), results]
