"""The cycles of each shipped kernel's plan, beside those of its tile program run in its own order. All are modelled.

Each pipe takes its instructions as they come, and only the program's waits hold it back. An instruction costs what
the model charges for its step, so this measures overlap alone.
"""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Sequence

import autotile
from autotile.api import planning as api
from autotile.frontends.source import shipped_kernels
from autotile.ir.plan import Plan
from autotile.ir.ragged import Contents
from autotile.ir.space import Space
from autotile.ir.spread import costed_bounds
from autotile.ir.tile_program import Band, Compute, Copy, Fill, Instruction, Pipe, Signal, Wait
from autotile.ir.trace import band_runs, follow, start_values
from autotile.lower.band_nest import point_of
from autotile.model.step_cycles import StepCycles
from autotile.pipeline import lower
from autotile.report.tables import table
from autotile.search.planner import Planning
from autotile.search.plans import best_plans

TOLERANCE = 0.15


def core_cycles(band: Band, prices: StepCycles, values: list[int], bounds: Contents) -> int:
    """Return when the last pipe of one core, or of its vector cores, is done."""
    free: Counter[object] = Counter()  # when each pipe is
    flags: dict[object, int] = {}  # when each was set
    charged: dict[int, object] = {}  # the tile that each step of a recurrence last paid for
    cube, previous = prices.target.cube, None

    def queue(pipe: Pipe) -> object:
        return pipe.name, pipe.vector_core and pipe.vector_core.evaluate(values)

    for node in follow(band.body, values, bounds):
        if isinstance(node, Signal):
            flags[queue(node.source), queue(node.to), node.event.evaluate(values)] = free[queue(node.source)]
        elif isinstance(node, Wait):
            ready = flags.pop((queue(node.source), queue(node.to), node.event.evaluate(values)))
            free[queue(node.to)] = max(free[queue(node.to)], ready)
        elif isinstance(node, Instruction) and not (isinstance(node, Fill) and cube and node.pipe.name == cube.pipe):
            tile = [(start.evaluate(values), stop.evaluate(values)) for start, stop in node.tile]
            next_page = isinstance(node, Copy) and previous == (node.step, tile)  # the price is for all its pages
            if not next_page and not (band.recurrence and isinstance(node, Compute) and charged.get(node.step) == tile):
                free[queue(node.pipe)] += prices(node.step, tuple(max(int(stop - start), 1) for start, stop in tile))
            charged[node.step], previous = tile, (node.step, tile)
    return max(free.values(), default=0)


def program_cycles(planning: Planning, plan: Plan, every_core: bool = True) -> int:
    """Return the sum over the runs of bands of the slowest core's cycles, with the model's starts and waits."""
    program = lower(planning, plan).program
    placed = zip((solution.model for solution in planning.solutions), plan.bands_as_run, strict=True)
    prices = [StepCycles(model, point_of(model.program, band), band.cores) for model, band in placed]
    bounds, runs = costed_bounds(program.kernel), []
    for band, outer in band_runs(program):
        cores: Sequence[int] = range(band.cores) if every_core or band.ragged else (0, band.cores - 1)
        runs.append(max(core_cycles(band, prices[band.number], start_values(band, outer, k), bounds) for k in cores))
    models = [solution.model for solution in planning.solutions]
    starts = sum(model.core_start * band.cores for model, band in zip(models, plan.bands_as_run, strict=True))
    return sum(runs) + starts + round(sum(model.barrier for model in models))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", help="each as NAME or NAME:SIZE=N,SIZE=N. By default, all that ship")
    parser.add_argument("-t", "--target", action="append", help="by default, ascend910b and ascend950")
    parser.add_argument("--ends", action="store_true", help="run only the first and last core of a band, unless ragged")
    options = parser.parse_args()

    rows = []
    within: dict[bool, list[bool]] = {True: [], False: []}
    for target in options.target or ["ascend910b", "ascend950"]:
        for case in options.kernels or shipped_kernels():
            name, _, settings = case.partition(":")
            sizes = {size: int(value) for size, value in (pair.split("=") for pair in settings.split(",") if pair)}
            try:
                planning = api.planning(name, target, sizes, Space(), "cycles", "auto", 1)
                plan = best_plans(planning, 1)[0]
            except autotile.Error as error:
                print(f"{case}: {error}", file=sys.stderr)
                continue
            cycles = program_cycles(planning, plan, not options.ends)
            mixed = any(solution.model.program.stages for solution in planning.solutions)
            within[mixed].append(abs(cycles / plan.cycles - 1) <= TOLERANCE)
            rows.append(
                [case, target, "mixed" if mixed else "plain", plan.cycles, cycles, f"{cycles / plan.cycles:.2f}"]
            )
    print("\n".join(table(["kernel", "target", "bands", ">plan", ">program", ">ratio"], rows)))
    for mixed, found in within.items():
        print(f"{'mixed' if mixed else 'plain'}: {sum(found)} of {len(found)} within {TOLERANCE:.0%}")
    sys.exit(not all(within[True]))


if __name__ == "__main__":
    main()
