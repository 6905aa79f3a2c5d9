"""CPU time of `--solver scip` beside `auto`. With --mps, what SCIP and HiGHS make of each kernel's MPS file."""

from __future__ import annotations

import argparse
import math
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import autotile
from autotile.api.planning import planning
from autotile.options.keywords import space_of
from autotile.report.tables import table
from benchmarks.planning import usual_jobs
from benchmarks.timing import fastest

MOST_TIMES_AUTO = 10  # the target, at the median


class Answer(NamedTuple):
    optimal: bool
    objective: float  # infinite if no solution was found
    values: dict[str, float]  # by column


def scip_answer(path: Path, seconds: float) -> Answer:
    """With SCIP's default settings, and nothing but the file."""
    import pyscipopt

    model = pyscipopt.Model()
    model.hideOutput()
    model.readProblem(str(path))
    model.setParam("limits/time", seconds)
    model.optimize()
    if not model.getNSols():
        return Answer(False, math.inf, {})
    values = {column.name: model.getVal(column) for column in model.getVars()}
    return Answer(model.getStatus() == "optimal", model.getObjVal(), values)


def highs_answer(path: Path, seconds: float) -> Answer:
    """With HiGHS's default settings on one thread, and nothing but the file."""
    import highspy

    model = highspy.Highs()
    model.setOptionValue("output_flag", False)
    model.setOptionValue("threads", 1)
    model.setOptionValue("time_limit", float(seconds))
    model.readModel(str(path))
    model.run()
    values = dict(zip(model.getLp().col_names_, model.getSolution().col_value, strict=False))
    return Answer(model.getModelStatus() == highspy.HighsModelStatus.kOptimal, model.getObjectiveValue(), values)


def compare_solvers(target: str | None, rounds: int) -> None:
    rows, ratios = [], []
    for name, kernel, sizes in usual_jobs():
        calls = [partial(autotile.tile, kernel, target, sizes=sizes, solver=solver) for solver in ("auto", "scip")]
        if calls[0]() != calls[1]():
            raise SystemExit(f"{name}: the plans of auto and scip differ")
        nodes = sum(band.nodes for band in planning(kernel, target, sizes, space_of(), "cycles", "scip", 1).bands)
        auto, scip = fastest(calls, rounds, time.process_time)
        ratios.append(scip / auto)
        rows.append([name, f"{auto * 1e3:.1f}", f"{scip * 1e3:.1f}", f"{ratios[-1]:.1f}", nodes])
    print("\n".join(table(["kernel", ">auto ms", ">scip ms", ">scip / auto", ">nodes"], rows)))
    median = statistics.median(ratios)
    print(f"{len(rows)} kernels, the same plans; scip / auto: median {median:.1f}, worst {max(ratios):.1f}")
    print(f"the target of {MOST_TIMES_AUTO} at the median is {'met' if median <= MOST_TIMES_AUTO else 'MISSED'}")


def solve_files(target: str | None, seconds: float) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.mps")
        for name, kernel, sizes in usual_jobs():
            cycles = autotile.tile(kernel, target, sizes=sizes).cycles
            path.write_text(autotile.emit(kernel, target, format="mps", sizes=sizes), "ascii")
            rows.append([name, f"{path.stat().st_size / 1e6:.1f}"])
            for solve in (scip_answer, highs_answer):
                start = time.process_time()
                answer = solve(path, seconds)
                spent = f"{time.process_time() - start:.1f}" if answer.optimal else "stopped"
                rows[-1] += [spent, f"{answer.objective / cycles - 1:+.2%}" if answer.objective < math.inf else "none"]
    print("\n".join(table(["kernel", ">MB", ">SCIP s", ">from the plan", ">HiGHS s", ">from the plan"], rows)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-t", "--target", default=None)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--mps", type=float, metavar="SECONDS", help="solve the files instead, each for at most so long"
    )
    options = parser.parse_args()
    if options.mps:
        solve_files(options.target, options.mps)
    else:
        compare_solvers(options.target, options.rounds)


if __name__ == "__main__":
    main()
