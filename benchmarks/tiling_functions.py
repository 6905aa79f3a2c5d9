"""Tiling functions beside the ILP at each size, and beside a greedy search in the manner of Autofuse.

Every answer is held to the checker's rules and compared with the C's, and a sample runs in the simulator.
It exits with 1 if a target is missed. It needs a C compiler.
"""

from __future__ import annotations

import argparse
import itertools
import math
import random
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import autotile
from autotile.check.verification import check_rules, verify
from autotile.pipeline import lower
from autotile.report.tables import table
from benchmarks.autofuse import Race
from benchmarks.compiled import in_c, in_python
from benchmarks.timing import fastest

RANGES = {
    "load_cast_store": {"S0": 1024, "S1": 4096, "S2": 65536},
    "softmax": {"R": 65536, "C": 16384},
    "layer_norm": {"T": 65536, "D": 16384},
    "scale_tokens": {"T": 70000, "D": 16384},
    "matmul": {"M": 65536, "N": 16384, "K": 16384},
    "flash_attention": {"S": 8192},
    "grouped": {"M": 16384},
}
MEDIAN, WORST, KEYS, SLOWER = 1.02, 1.15, 8, 2
_PRIMES = (2, 3, 7, 13, 17, 31, 47, 97, 127, 257, 509, 1021, 2053, 4093, 8191, 16381, 32749, 65521)
_EDGES = (15, 16, 17, 23, 24, 25, 47, 48, 49, 255, 256, 1024)
_SIMULATED = 25  # one in so many


def trial_sizes(greatest: Mapping[str, int], count: int, seed: int) -> list[tuple[int, ...]]:
    """Log-uniform ones, then the corners, sizes next to a granule or a count of cores, and primes."""
    draw, ends = random.Random(seed), greatest.values()
    sizes = [tuple(min(int(math.exp(draw.uniform(0, math.log(end + 1)))), end) for end in ends) for _ in range(count)]
    sizes += itertools.product(*((1, end - 1, end) for end in ends))
    for pool in (_EDGES, _PRIMES):
        sizes += [tuple(draw.choice([n for n in pool if n <= end]) for end in ends) for _ in range(count // 12)]
    return sizes


def _spread(ratios: Sequence[float]) -> list[str]:
    ranked = sorted(ratios)
    return [f"{ratio:.3f}" for ratio in (statistics.median(ranked), ranked[len(ranked) * 95 // 100], ranked[-1])]


def measure(kernel: str, options: argparse.Namespace, folder: Path) -> tuple[list[object], list[str]]:
    """A row of the table, and what fell short."""
    start, greatest = time.perf_counter(), RANGES[kernel]
    function = autotile.tiling_function(kernel, options.target, sizes={n: (0, end) for n, end in greatest.items()})
    seconds, race = time.perf_counter() - start, Race(function, folder)
    sizes, faults = trial_sizes(greatest, options.count, options.seed), []
    ratios = {}
    for place, point in enumerate(dict.fromkeys(sizes)):  # in one range, small sizes come up many times
        named = dict(zip(greatest, point, strict=True))
        planning, plan = function.planned(**named)
        program = lower(planning, plan)
        checks = check_rules(program) if place % _SIMULATED else verify(program, plan)
        faults += [f"at {named}, {check.name}: {fault}" for check in checks for fault in check.faults]
        best = autotile.tile(kernel, options.target, sizes=named).cycles
        ratios[point] = plan.cycles / best, race.greedy_cycles(point) / best
    ours, greedy = zip(*map(ratios.__getitem__, sizes), strict=True)
    calls = [(*point, 0, 0) for point in sizes]
    faults += ["C and Python differ"] * (in_c(function, calls, folder) != in_python(function, calls))

    runs = [partial(run, race.inputs(sizes), len(sizes)) for run in (race.library.run_ours, race.library.run_greedy)]
    our_time, greedy_time = (took / len(sizes) * 1e6 for took in fastest(runs, 30))
    figures = {
        "the median": (statistics.median(ours), MEDIAN),
        f"the worst, at {sizes[ours.index(max(ours))]},": (max(ours), WORST),
        "the number of keys": (function.key_count, KEYS),
        "the time over greedy's": (our_time / greedy_time, SLOWER),
    }
    faults += [f"{name} is {value:.3f}, over {most}" for name, (value, most) in figures.items() if value > most]
    times = [f"{figure:.2f}" for figure in (our_time, greedy_time, our_time / greedy_time)]
    row = [kernel, len(sizes), function.key_count, round(seconds), *_spread(ours), *_spread(greedy), *times]
    return row, [f"{kernel}: {fault}" for fault in faults]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", help=f"among {', '.join(RANGES)}")
    parser.add_argument("-t", "--target", default=None)
    parser.add_argument("--count", type=int, default=500, help="of log-uniform sizes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = [measure(kernel, options, Path(folder)) for kernel in options.kernels or RANGES]
    headings = [
        "kernel",
        ">sizes",
        ">keys",
        ">emit s",
        ">median",
        ">95%",
        ">worst",
        ">greedy: median",
        ">95%",
        ">worst",
    ]
    print("\n".join(table([*headings, ">us a call", ">greedy us", ">ratio"], (row for row, _ in results))))
    if faults := [fault for _, found in results for fault in found]:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
