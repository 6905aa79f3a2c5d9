"""Checks and plans the unchanged files of PolyBench/C 4.2.1, which are not in this repository."""

from __future__ import annotations

import argparse
import re
import time
from pathlib import Path

import autotile
from autotile.frontends.source import load_kernel, with_macros
from autotile.ir.kernel import Kernel
from autotile.report.tables import table

SMALL_MEMORY = {"base": "scratchpad", "name": "small", "memory": {"SRAM": {"bytes": 4096}}}
SLOWER, OVERCOUNT = 100, 1.25  # than the plan of a matmul; than the simulator's count
COUNTED = ("cholesky", "lu", "fdtd-2d", "jacobi-2d", "seidel-2d")


def read(suite: Path, file: Path, size: str) -> Kernel:
    return load_kernel(with_macros(file, {}, [str(suite / "utilities")]), {f"{size}_DATASET": 1})


def timed(kernel: Kernel | str) -> tuple[float, autotile.Plan]:
    start = time.perf_counter()
    plan = autotile.tile(kernel, "scratchpad")
    return time.perf_counter() - start, plan


def overcount(plan: autotile.Plan, verdict: autotile.Verification) -> float:
    """Return the plan's bytes over those that the simulator moved."""
    (note,) = (check.note for check in verdict.checks if check.name == "traffic")
    return plan.ddr_bytes / sum(int(count.replace(",", "")) for count in re.findall(r"([\d,]+) B", note))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path, help="the folder that holds utilities/benchmark_list")
    suite = parser.parse_args().suite
    matmul, rows, missed = min(timed("matmul")[0] for _ in range(5)), [], []
    for file in (suite / line for line in (suite / "utilities" / "benchmark_list").read_text().split()):
        small = autotile.tile(mini := read(suite, file, "MINI"), SMALL_MEMORY)
        over = overcount(small, verdict := autotile.verify(mini, SMALL_MEMORY, backend="c", full=True))
        seconds, plan = timed(read(suite, file, "LARGE"))
        deepest = max(plan.bands, key=lambda band: (len(band.tiles), len(band.outer)))
        depth = "1>" * len(deepest.outer) + str(len(deepest.tiles))
        outcome = "FAILED" if not verdict.ok else "noisy" if "noisy" in str(verdict) else "ok"
        figures = f"{1e3 * seconds:.0f}", f"{seconds / matmul:.0f}", f"{plan.ddr_bytes / 1e6:,.0f}"
        rows.append([file.stem, outcome, f"{over:.2f}", str(len(plan.bands)), depth, *figures])
        missed += [file.stem] * (
            not verdict.ok or seconds > SLOWER * matmul or (file.stem in COUNTED and over > OVERCOUNT)
        )
    headings = ["kernel", "MINI", ">over the count", ">LARGE: bands", ">depth", ">ms", ">matmuls", ">MB"]
    print("\n".join(table(headings, rows)))
    if missed:
        raise SystemExit(f"missed a target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
