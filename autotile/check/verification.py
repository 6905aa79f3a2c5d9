"""Checks a lowered plan: every rule at full size, its kernel against the source, and the simulator's results."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal, get_args

import numpy as np
from msgspec import Struct

from autotile.check import chip_rules, memory_rules, path_rules
from autotile.check.bounds_rule import BoundsRule
from autotile.check.declarations import parameter_faults, statement_faults
from autotile.check.differences import tolerance
from autotile.check.hazards import SyncRules
from autotile.check.lowered import Lowered
from autotile.check.order_rules import OrderRules
from autotile.check.rewrites import Rewrites
from autotile.check.samples import Samples
from autotile.check.whole_run import WholeRun
from autotile.errors import InputError, TooHard
from autotile.ir.isl import Isl, within_limits
from autotile.ir.kernel import Kernel
from autotile.ir.plan import Plan
from autotile.targets.schema import DDR

BUDGET = 2e8  # of elementwise operations, a second or two. A larger kernel is sampled
_MAX_FAULTS = 5  # reported for one rule


Verdict = Literal["ok", "noisy", "inconclusive", "FAILED"]


class Check(Struct, frozen=True):
    name: str
    faults: tuple[str, ...]
    note: str = ""
    ran: bool = True  # False if it compared no finite result at all
    doubt: Literal["noisy", "inconclusive"] | None = None

    @property
    def verdict(self) -> Verdict:
        if self.faults:
            return "FAILED"
        return (self.doubt or "ok") if self.ran else "inconclusive"


def worst(checks: Iterable[Check]) -> Check:
    """The first of those with the worst verdict."""
    return max(checks, key=lambda check: get_args(Verdict).index(check.verdict))


def check_rules(lowered: Lowered) -> list[Check]:
    nest, bands, context, checks = lowered.nest, lowered.nest.bands, Isl(), []
    for name, rule in (
        ("capacity", memory_rules.capacity),
        ("alignment", memory_rules.alignment),
        ("overlap", memory_rules.overlap),
        ("lifetimes", memory_rules.lifetimes),
        ("partial results", memory_rules.reductions),
        ("GEMM rules", memory_rules.gemm_rules),
        ("paths", path_rules.paths),
        ("pitch", partial(path_rules.pitch, tensors=nest.tensors)),
        ("types", chip_rules.types),
        ("reserved bytes", chip_rules.reserved_bytes),
    ):
        faults = (f"band {band.number}: {fault}" for band in bands for fault in rule(band, lowered.target))
        checks.append(checked(name, faults))
    waits = SyncRules(lowered.program, lowered.target)
    return [
        *checks,
        checked("whole blocks", chip_rules.whole_blocks(lowered)),
        *check_loops(lowered),
        _decided("hazards have waits", waits.hazards(), context),
        _decided("no deadlock", waits.deadlocks(), context),
    ]


def check_loops(lowered: Lowered) -> list[Check]:
    """Return the rules that hold wherever the buffers lie."""
    nest, bands, context = lowered.nest, lowered.nest.bands, Isl()
    # A band that clears or joins runs a small kernel of its own.
    kernels = {id(band.kernel): band.kernel for band in bands}.values()
    orders = [OrderRules(k or nest.kernel, [band for band in bands if band.kernel is k], context) for k in kernels]
    return [
        checked("joins", chip_rules.joins(lowered)),
        _decided("bounds", BoundsRule(nest, context).faults(), context),
        _decided("every iteration once", (fault for order in orders for fault in order.coverage()), context),
        _decided("dependences", (fault for order in orders for fault in order.dependences()), context),
        _decided("cores do not race", (fault for order in orders for fault in order.races()), context),
    ]


def _decided(name: str, faults: Iterable[str], context: Isl) -> Check:
    """A rule that takes a proof. If that runs out of steps, the faults so far stand, and the rest is not judged."""
    found: list[str] = []
    try:
        with context.limited():
            found.extend(itertools.islice(faults, _MAX_FAULTS))
    except TooHard as error:
        return Check(name, tuple(found), f"could not judge: {error}", False)
    return Check(name, tuple(found))


def check_rewrites(source: Kernel, planned: Kernel, budget: float = BUDGET) -> Check:
    """Whether the kernel that was planned, which all other checks start from, computes what its source does."""
    faults = itertools.chain(parameter_faults(source, planned), statement_faults(source, planned))
    if (declared := checked("rewrites", faults)).faults:
        return declared
    rewrites = Rewrites(source, planned, budget / 10)  # it runs two kernels, several times
    if not rewrites.outputs:
        return Check("rewrites", (), "none")

    def extent() -> str:
        boxes = "1 box of " if rewrites.boxes == 1 else f"{rewrites.boxes} boxes of " if rewrites.boxes else "all of "
        return boxes + ", ".join(rewrites.outputs[:3]) + (", ..." if len(rewrites.outputs) > 3 else "")

    return compared("rewrites", rewrites, source, extent)


def verify(lowered: Lowered, plan: Plan, budget: float = BUDGET) -> list[Check]:
    source, program = lowered.source, lowered.program
    checks = [*check_rules(lowered), check_rewrites(source, program.kernel, budget)]
    if any(parameter_faults(source, program.kernel)):
        return [*checks, Check("results", (), "the plan is for other tensors than the source's", ran=False)]
    whole = WholeRun(lowered)
    if whole.work() <= budget:
        checks.append(compared("results", whole, source, lambda: "all tiles"))
    else:
        extent = "too large to run whole, so the first, interior and tail tiles of each band"
        checks.append(compared("results", Samples(lowered), source, lambda: extent))
    traffic = whole.bytes
    if traffic and not any(band.ragged for band in program.bands):  # whose figure is for other contents
        moved = sum(count for path, count in traffic.items() if DDR in path)
        agrees = moved == plan.ddr_bytes if plan.ddr_exact else moved <= plan.ddr_bytes
        paths = ", ".join(f"{a}->{b} {count:,} B" for (a, b), count in traffic.items())
        faults = () if agrees else (f"{moved:,} B moved, and the plan says {plan.ddr_bytes:,}",)
        checks.append(Check("traffic", faults, paths))
    return checks


def compared(name: str, run: WholeRun | Samples | Rewrites, source: Kernel, extent: Callable[[], str]) -> Check:
    """Carry out a run and return its verdict. `extent` is called afterwards, to say what the run covered."""
    try:
        with np.errstate(all="ignore"), within_limits():
            faults = checked(name, run.faults()).faults
    except TooHard as error:
        return Check(name, (), f"could not judge: {error}", ran=False)
    except (InputError, MemoryError) as error:
        return Check(name, (), f"not run: {str(error) or 'the tensors do not fit in the address space'}", ran=False)

    judge = run.judge
    if faults and not judge.elements:
        return Check(name, faults, "the run stopped", ran=False)
    if not faults and (reasons := judge.unjudged()):
        more = f", and {len(reasons) - 1} more" if len(reasons) > 1 else ""
        return Check(name, (), reasons[0] + more, judge.finite > 0, "inconclusive")
    note = f"{extent()}; {judge.elements:,} elements"
    if judge.finite < judge.elements:
        note += f" ({judge.elements - judge.finite:,} not finite)"
    note += f", largest error {judge.error:.2g}, tolerance {tolerance(source):g}"
    if judge.noisy:
        note += f"; the source itself amplifies rounding, which accounts for larger errors in {judge.noisy:,}"
    return Check(name, faults, note, doubt="noisy" if judge.noisy else None)


def checked(name: str, faults: Iterable[str], note: str = "") -> Check:
    return Check(name, tuple(itertools.islice(faults, _MAX_FAULTS)), note)
