"""Planning time of each kernel under each solver, and the modelled cycles that each reaches."""

from __future__ import annotations

import argparse
import statistics
from functools import partial
from pathlib import Path

import autotile
from autotile.api.planning import planning
from autotile.options.keywords import space_of
from autotile.report.tables import table
from benchmarks.composites import aicore_files
from benchmarks.shipped import without_narrow_floats
from benchmarks.timing import fastest

SOLVERS = ("auto", "exhaustive", "greedy")
_TOO_MANY_POINTS = ("attention_backward", "causal_attention", "paged_attention", "window_attention")  # to enumerate


def usual_jobs() -> list[tuple[str, object, dict[str, int]]]:
    """Return the title, kernel and sizes of the shipped kernels and of three large GEMMs."""
    names = (name for name in without_narrow_floats() if name not in _TOO_MANY_POINTS)
    jobs: list[tuple[str, object, dict[str, int]]] = [(name, name, {}) for name in names]
    jobs += [(f"matmul {n}^3", "matmul", dict.fromkeys("MNK", n)) for n in (4096, 8192)]
    return [*jobs, ("matmul 8192x28672x8192", "matmul", {"M": 8192, "N": 28672, "K": 8192})]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-t", "--target", default=None)
    parser.add_argument("--akg", type=Path, help="time the aicore composite files under this folder instead")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    jobs = usual_jobs()
    if options.akg:
        jobs = [(path.stem[-36:], path, {}) for path, _ in aicore_files(options.akg)]

    rows, times, losses, searched = [], [], [], 0
    for name, kernel, sizes in jobs:
        bands = planning(kernel, options.target, sizes, space_of(), "cycles", "auto", 1).bands
        points, boxes, nodes = (sum(getattr(band, count) for band in bands) for count in ("points", "boxes", "nodes"))
        calls = [partial(autotile.tile, kernel, options.target, sizes=sizes, solver=solver) for solver in SOLVERS]
        best, oracle, greedy = (call() for call in calls)
        if (best.status, best.bands) != ("optimal", oracle.bands):
            raise SystemExit(f"{name}: the solver and the exhaustive search disagree")
        times.append(fastest(calls, options.rounds))
        losses.append(greedy.cycles / best.cycles)
        searched += nodes > 0
        rows.append(
            [name, f"{points:.1e}", boxes, *(f"{t * 1e3:.1f}" for t in times[-1]), best.cycles, f"{losses[-1]:.2f}"]
        )
    headings = ["kernel", ">mappings", ">boxes", *(f">{solver} ms" for solver in SOLVERS)]
    print("\n".join(table([*headings, ">modelled cycles", ">greedy / best"], rows)))
    for solver, column in zip(SOLVERS, zip(*times, strict=True), strict=True):
        print(f"{solver}: median {statistics.median(column) * 1e3:.1f} ms, slowest {max(column) * 1e3:.1f} ms")
    print(f"{len(rows)} kernels, all optimal; {searched} needed SCIP")
    print(f"greedy / best: geometric mean {statistics.geometric_mean(losses):.2f}, worst {max(losses):.1f}")


if __name__ == "__main__":
    main()
