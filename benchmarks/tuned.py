"""The matmul tilings that AKG ships, against its automatic ones and our optimum. Exits with 1 if a target is missed."""

from __future__ import annotations

import argparse
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import autotile
from autotile.api.planning import stored_plan
from autotile.check.verification import check_rules, verify
from autotile.ir.plan import Plan
from autotile.report.tables import table
from benchmarks.composites import matmul
from benchmarks.scores import Row, matrix_tiles, read_rows, spearman

TARGET = "ascend910"
MIN_WINS, MAX_OVER_OPTIMUM = 0.9, 1.15
BYPASS = {"0": "none", "1": "b", "2": "a"}
SHAPE = ("batch", "M", "N", "K", "out_dtype", "transpose_a", "transpose_b", "bias")


class Rating(NamedTuple):
    """Modelled cycles for the shape of one tuned row."""

    row: Row
    tuned: int
    automatic: int
    optimum: int


def shape(row: Row) -> tuple[str, ...]:
    return tuple(row[column] or "float16" for column in SHAPE)


def pinned(row: Row, **more: Any) -> Plan:
    """The row's tiles and bypass, in one band. The solver chooses the rest."""
    fix = matrix_tiles(row) | ({"d0": (1,), "d1": (1,)} if row["batch"] != "1" else {})
    bypass = BYPASS[row.get("bypass", "0")]
    plan: Plan = autotile.tile(matmul(row), TARGET, fix=fix, bypass=bypass, cut="none", **more)
    return plan


def faults(row: Row, plan: Plan, simulate: bool) -> list[str]:
    """What `autotile verify --plan` finds, by rule alone unless `simulate`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plan.json")
        path.write_text(plan.to_json())
        _, (replayed,), lowered = stored_plan(matmul(row), TARGET, None, path)
    checks = verify(lowered(), replayed) if simulate else check_rules(lowered())
    return [
        f"{check.name}: {'; '.join(check.faults) or check.note}" for check in checks if check.faults or not check.ran
    ]


def rated(tuned: Sequence[tuple[Row, Plan]], automatic: Sequence[Row], **more: Any) -> list[Rating]:
    rivals = {shape(row): (pinned(row, **more).cycles, autotile.tile(matmul(row), TARGET).cycles) for row in automatic}
    return [Rating(row, plan.cycles, *rivals[shape(row)]) for row, plan in tuned]


def wins(ratings: Sequence[Rating]) -> float:
    """The share of shapes on which every tuned tiling is rated strictly above the automatic one."""
    lost = {shape(rating.row) for rating in ratings if rating.tuned >= rating.automatic}
    return 1 - len(lost) / len({shape(rating.row) for rating in ratings})


def over_optimum(ratings: Sequence[Rating]) -> float:
    return statistics.median(rating.tuned / rating.optimum for rating in ratings)


def _name(row: Row) -> list[str]:
    tiles = ("x".join(row[f"{level}_{loop}"] for loop in "mnk") for level in ("l1", "l0"))
    return ["x".join(row[size] for size in SHAPE[:4]), *tiles, BYPASS[row["bypass"]]]


def _report(ratings: Sequence[Rating]) -> Iterator[str]:
    names = ["batch x M x N x K", "L1 tile", "L0 tile", "bypass"]
    lost = [rating for rating in ratings if rating.tuned >= rating.automatic]
    shapes, gain = {shape(r.row) for r in ratings}, statistics.median(r.automatic / r.tuned for r in ratings)
    yield (
        f"tuned rated above automatic: {wins(ratings):.0%} of {len(shapes)} shapes (target {MIN_WINS:.0%}), "
        f"{len(ratings) - len(lost)} of {len(ratings)} rows, by {gain:.1f}x in the median"
    )
    yield (
        f"tuned over our optimum: median {over_optimum(ratings):.3f} (target {MAX_OVER_OPTIMUM}), "
        f"worst {max(r.tuned / r.optimum for r in ratings):.2f}"
    )
    rows = ([*_name(r.row), r.tuned, r.automatic, r.optimum] for r in lost)
    yield from table([*names, ">tuned", ">automatic", ">optimum"], rows)
    if stored := [(r, int(r.row["best_cycles"])) for r in ratings if r.row["best_cycles"]]:
        rows = ([*_name(r.row), r.tuned, theirs, f"{r.tuned / theirs:.1f}"] for r, theirs in stored)
        yield from table([*names, ">modelled", ">best_cycles", ">ratio"], rows)
        rank = spearman([r.tuned for r, _ in stored], [theirs for _, theirs in stored])
        ratio = statistics.median(r.tuned / theirs for r, theirs in stored)
        yield f"against best_cycles: Spearman {rank:.2f}, median ratio {ratio:.1f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tuned", type=Path, help="a CSV with the columns that docs/figures.md lists")
    parser.add_argument("automatic", type=Path, help="the same for AKG's own choice on each shape")
    parser.add_argument("--simulate", action="store_true", help="run each plan in the simulator too")
    parser.add_argument("--plain", action="store_true", help="also forbid hoisting and splitting K in AKG's tilings")
    options = parser.parse_args()
    more = {"hoist": 0, "split": "none"} if options.plain else {}

    rows, plans, sound = read_rows(options.tuned), [], 0
    for row in rows:
        try:
            plans.append((row, pinned(row, **more)))
            found = faults(*plans[-1], options.simulate)
        except autotile.Error as error:
            found = [str(error)]
        sound += not found
        for fault in found:
            print(f"{' '.join(_name(row))}: {fault}")
    how = "by rule and in the simulator" if options.simulate else "by rule"
    print(f"{len(plans)} of {len(rows)} rows can be pinned on {TARGET}, and {sound} verify {how}")
    if not plans:
        return 1
    ratings = rated(plans, read_rows(options.automatic), **more)
    print("\n".join(_report(ratings)))
    return 0 if sound == len(rows) and wins(ratings) >= MIN_WINS and over_optimum(ratings) <= MAX_OVER_OPTIMUM else 1


if __name__ == "__main__":
    raise SystemExit(main())
