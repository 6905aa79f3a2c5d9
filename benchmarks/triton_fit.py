"""Huawei's compiler as the judge of emitted Triton kernels. It needs `make triton`.

shipped: each shipped kernel at its default sizes, with the compiler's peaks beside the planned ones.
random:  seeded random kernels. Each is compiled at real sizes, and run in the interpreter at small ones.
largest: for random vector kernels, the largest block that the planner allows over the largest that the compiler does.
"""

from __future__ import annotations

import argparse
import bisect
import statistics
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

from msgspec import structs

import autotile
from autotile.backends.triton.planning import Emitted, TritonPlan, expected_peaks, plan_for_triton
from autotile.codegen.triton.module import Module
from autotile.codegen.triton.trial import Verdict, require_toolchain, verdicts
from autotile.frontends.source import load_kernel
from autotile.options.keywords import space_of
from autotile.report.tables import table
from autotile.targets.schema import Target
from benchmarks.random_kernels import random_kernel
from benchmarks.shipped import without_narrow_floats

LEAST_COMPILED, LEAST_SHARE = 0.99, 0.8


def planned(kernel: str, target: Target, sizes: dict[str, int] | None = None, **pins: Any) -> TritonPlan:
    return plan_for_triton(load_kernel(kernel, sizes or {}), target, space_of(**pins), "auto", "cycles")


def judged(plan: TritonPlan) -> list[Verdict]:
    return verdicts(Module(plan.variant), plan.planning.target.soc_version or "")


def compile_fault(kernel: str, target: Target, **options: Any) -> str | None:
    """Return why the first choice for a kernel is not built as planned, if it is not."""
    try:
        return next((verdict.fault for verdict in judged(planned(kernel, target, **options)) if verdict.fault), None)
    except autotile.Error as error:
        return f"refused: {error}"


def value_fault(kernel: str, target: Target) -> str | None:
    return next(iter(autotile.verify(kernel, target, backend="triton").faults), None)


def shipped_rows(name: str, target: Target) -> list[list[str]]:
    plan, rows = planned(name, target), []
    for verdict in judged(plan):
        ours = expected_peaks(plan, verdict.call.band.number)
        peaks = (f"{ours.get(each, 0):,} / {verdict.peaks.get(each, 0):,}" for each in ("UB", "L1", "L0C"))
        slower = f"{plan.plan.cycles / autotile.tile(name, target).cycles:.2f}"
        rows.append([verdict.call.name, *peaks, " ".join(verdict.doubled), slower, verdict.fault or "ok"])
    return rows


def largest_blocks(kernel: str, copies: int, target: Target) -> tuple[int, int] | None:
    """Return our largest block of the outermost loop that has one, and the compiler's, if a memory limits that."""
    pins: dict[str, Any] = {"copies": copies, "split_reductions": False}
    try:
        first = planned(kernel, target, **pins)
    except autotile.Infeasible:
        return None
    (program, _), *others = first.planning.programs
    loops, blocks = program.band.loops, first.variant.launches[0].blocks
    free = [k for k in blocks if not loops[k].whole]
    if others or program.matrix or not free:
        return None
    grown, step = loops[free[0]], Emitted().multiples(program, target).get(free[0], 1)
    sizes, tiles = range(step, grown.extent, step), {loop.name: blocks.get(k, 1) for k, loop in enumerate(loops)}
    memory = target.memory[name := target.vector.memory]
    roomy = structs.replace(target, memory=target.memory | {name: structs.replace(memory, bytes=8 * memory.bytes)})

    pins["cut"] = ()

    def overflows(room: Target, size: int) -> bool:
        try:  # on one core, since a block with no loop around it has no second copy
            plan = planned(kernel, room, fix=tiles | {grown.name: size}, **pins, cores=1)
        except autotile.Infeasible:
            return True
        return room is roomy and any(verdict.fault for verdict in judged(plan))

    try:
        ours = bisect.bisect(sizes, False, key=partial(overflows, target))
    except autotile.InputError:  # with its tiles pinned it is a product, and has other rules
        return None
    theirs = bisect.bisect(sizes[: 4 * ours + 4], False, key=partial(overflows, roomy))
    return (ours * step, theirs * step) if 0 < theirs < len(sizes) else None


def _each(function: Callable[..., Any], *arguments: Iterable[Any], target: Target) -> list[Any]:
    with ProcessPoolExecutor() as pool:
        return list(pool.map(partial(function, target=target), *arguments))


def report_shipped(target: Target, _: range) -> bool:
    rows = [row for rows in _each(shipped_rows, without_narrow_floats(), target=target) for row in rows]
    heads = [
        "function",
        *(f">{memory}: ours / its" for memory in ("UB", "L1", "L0C")),
        "doubled",
        ">over best plan",
        "",
    ]
    print("\n".join(table(heads, rows)))
    return all(row[-1] == "ok" for row in rows)


def report_random(target: Target, seeds: range) -> bool:
    shares = []
    for small, fault_of, outcome in ((False, compile_fault, "compile as planned"), (True, value_fault, "are right")):
        families, kernels = zip(*(random_kernel(seed, small) for seed in seeds), strict=True)
        faults = _each(fault_of, kernels, target=target)
        for seed, family, fault in zip(seeds, families, faults, strict=True):
            print(f"seed {seed}, {family}: {fault}\n" if fault else "", end="")
        shares.append(faults.count(None) / len(seeds))
        print(f"{faults.count(None)} of {len(seeds)} {outcome}", flush=True)
    return shares[0] >= LEAST_COMPILED and shares[1] == 1


def report_largest(target: Target, seeds: range) -> bool:
    cases = [(seed, *random_kernel(seed), 1 + seed // 15 % 2) for seed in seeds]
    found = _each(largest_blocks, [case[2] for case in cases], [case[3] for case in cases], target=target)
    rows = [[seed, family, copies, *pair] for (seed, family, _, copies), pair in zip(cases, found, strict=True) if pair]
    shares: list[float] = [ours / theirs for ours, theirs in filter(None, found)]
    print("\n".join(table([">seed", "family", ">copies", ">ours", ">its"], rows)))
    median = statistics.median(shares)
    print(f"{len(shares)} kernels: median {median:.2f}, from {min(shares):.2f} to {max(shares):.2f}")
    return median >= LEAST_SHARE


def main() -> None:
    reports = {"shipped": report_shipped, "random": report_random, "largest": report_largest}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("report", choices=reports)
    parser.add_argument("-t", "--target", default="ascend910b")
    parser.add_argument("--first", type=int, default=1000, help="the first seed")
    parser.add_argument("--count", type=int, default=300, help="of seeds")
    options = parser.parse_args()
    require_toolchain()
    seeds = range(options.first, options.first + options.count)
    sys.exit(not reports[options.report](autotile.load_target(options.target), seeds))


if __name__ == "__main__":
    main()
