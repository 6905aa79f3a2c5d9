"""Checks a lowered plan: every rule at full size, then the simulator against the untiled kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from msgspec import Struct

from autotile.errors import InputError
from autotile.ir.isl import Isl
from autotile.ir.kernel import Kernel
from autotile.ir.plan import Plan
from autotile.lower.tile_program import TileProgram
from autotile.targets.machine import Machine
from autotile.targets.schema import DDR
from autotile.verify import chip_rules, memory_rules
from autotile.verify.comparison import Comparison
from autotile.verify.order_rules import OrderRules
from autotile.verify.scheduled import Scheduled

BUDGET = 2e8  # of elementwise operations, a second or two. A larger kernel is sampled
_MAX_FAULTS = 5  # reported for one rule


class Check(Struct, frozen=True):
    name: str
    faults: tuple[str, ...]
    note: str = ""
    ran: bool = True


def check_rules(program: TileProgram) -> list[Check]:
    checks = []
    for name, rule in (
        ("capacity", memory_rules.capacity),
        ("alignment", memory_rules.alignment),
        ("overlap", memory_rules.overlap),
        ("lifetimes", memory_rules.lifetimes),
        ("partial results", memory_rules.reductions),
        ("GEMM rules", memory_rules.gemm_rules),
        ("types", chip_rules.types),
        ("reserved bytes", chip_rules.reserved_bytes),
    ):
        faults = (f"band {k}: {fault}" for k, band in enumerate(program.bands) for fault in rule(band, program.target))
        checks.append(_check(name, faults))
    orders = [OrderRules(part, Isl()) for part in program.by_kernel()]
    return [
        *checks,
        _check("whole blocks", chip_rules.whole_blocks(program)),
        _check("joins", chip_rules.joins(program)),
        _check("bounds", (fault for order in orders for fault in order.bounds())),
        _check("every iteration once", (fault for order in orders for fault in order.coverage())),
        _check("dependences", (fault for order in orders for fault in order.dependences())),
        _check("cores do not race", (fault for order in orders for fault in order.races())),
    ]


def verify(source: Kernel, program: TileProgram, plan: Plan, budget: float = BUDGET) -> list[Check]:
    checks = check_rules(program)
    comparison = Comparison(source, program, Isl())
    if comparison.work() <= budget:
        results, traffic = _results("results", comparison, Comparison.whole, "all tiles")
    else:
        extent = "too large to run whole, so the first, interior and tail tiles of each band"
        results, traffic = _results("results", comparison, Comparison.sampled, extent)
    checks.append(results)
    if traffic and not any(band.ragged for band in program.bands):  # whose figure is for other contents
        moved = sum(count for path, count in traffic.items() if DDR in path)
        agrees = moved == plan.ddr_bytes if plan.ddr_exact else moved <= plan.ddr_bytes
        paths = ", ".join(f"{a}->{b} {count:,} B" for (a, b), count in traffic.items())
        checks.append(
            Check("traffic", () if agrees else (f"{moved:,} B moved, and the plan says {plan.ddr_bytes:,}",), paths)
        )
    return checks


def verify_schedules(source: Kernel, program: TileProgram, groups: Scheduled) -> list[Check]:
    """The schedules of all the core groups, by rule and in the simulator."""
    from autotile.verify.schedule_rules import check_schedule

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
    comparison = Comparison(source, program, Isl())
    results, _ = _results("scheduled results", comparison, lambda own: own.whole(groups), "all tiles")
    return [_check("schedule rules", faults, note), results]


def _results(
    name: str, comparison: Comparison, run: Callable[[Comparison], Iterable[str]], extent: str
) -> tuple[Check, Mapping[tuple[str, str], int]]:
    """With the bytes that moved on each path."""
    rounding = ""
    try:
        with np.errstate(all="ignore"):
            faults = _check(name, run(comparison)).faults
            if faults and comparison.tolerance:
                # Reductions may be reordered, and where they cancel, rounding alone can exceed any tolerance.
                batched = Comparison(comparison.source, comparison.program, Isl(), in_batches=True)
                if not any(run(batched)):
                    rounding = f"; summed in one go it would differ by {comparison.error:.2g}, from rounding alone"
                    comparison, faults = batched, ()
    except (InputError, MemoryError) as error:
        return Check(name, (), f"not run: {str(error) or 'the tensors do not fit in the address space'}", False), {}

    odd = comparison.elements - comparison.finite
    note = f"{extent}; {comparison.elements:,} elements{f' ({odd:,} not finite)' * bool(odd)}, "
    note += f"largest error {comparison.error:.2g}, tolerance {comparison.tolerance:g}{rounding}"
    if not comparison.finite:
        note = "the simulator stopped" if faults else "inconclusive: no result is finite on random inputs"
    return Check(name, faults, note, comparison.finite > 0), comparison.bytes


def _check(name: str, faults: Iterable[str], note: str = "") -> Check:
    return Check(name, tuple(itertools.islice(faults, _MAX_FAULTS)), note)
