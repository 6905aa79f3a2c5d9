"""Modelled times of double-buffered f16 GEMMs against timings that others have published."""

from __future__ import annotations

import argparse
import csv
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import autotile
from autotile import te
from autotile.emit.explain import table

CLOCK_MHZ = {"910B1": 1850, "910B2": 1800, "910B3": 1800, "910B4": 1500, "A2": 1800}
# The model leaves out the launch. Runs by CATLASS's tuner carry more fixed cost than profiled ones.
LAUNCH_US, TUNER_LAUNCH_US = 2.3, 9.0


def modelled_us(row: dict[str, str], folder: Path) -> float:
    m, n, k = (int(row[size]) for size in "MNK")
    by_column = row["layout"] == "RC"
    a, b = te.placeholder((m, k), "float16"), te.placeholder((n, k) if by_column else (k, n), "float16")
    r = te.reduce_axis((0, k), "k")
    product = te.compute((m, n), lambda m, n: te.sum(a[m, r] * (b[n, r] if by_column else b[r, n]), axis=r))
    clock, target = CLOCK_MHZ[row["device"]], folder / "device.toml"
    bandwidth = "bus_gbps.DDR = 800" * (row["device"] == "910B4")
    target.write_text(f'base = "ascend910b"\nclock_mhz = {clock}\n{bandwidth}')
    fix = {loop: (int(row[f"l1_{loop}"]), int(row[f"l0_{loop}"])) for loop in "mnk"}
    plan = autotile.tile(product, target, fix=fix, cores=int(row["cores"] or 20))
    return plan.cycles / clock + (TUNER_LAUNCH_US if row["group"].startswith("basic") else LAUNCH_US)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path, help="a CSV with the columns that docs/benchmarks.md lists")
    errors: dict[str, list[float]] = defaultdict(list)
    with parser.parse_args().timings.open(newline="") as file, tempfile.TemporaryDirectory() as folder:
        for row in csv.DictReader(file):
            plain = row["layout"] in ("RR", "RC") and (row["dtype"], row["batch"], row["buffers"]) == ("fp16", "1", "2")
            flagged = row["notes"].startswith(("NOISY", "SUSPECT"))
            # l1_kb gives the right matrix a depth of its own in L1, which a plan cannot.
            if plain and row["l0_k"] and not flagged and "l1_kb=" not in row["notes"]:
                errors[row["group"]].append(abs(modelled_us(row, Path(folder)) / float(row["time_us"]) - 1))
    errors["all"] = [error for group in errors.values() for error in group]
    rows = ([name, len(e), f"{statistics.median(e):.0%}", f"{max(e):.0%}"] for name, e in errors.items())
    print("\n".join(table(["group", ">rows", ">median error", ">worst"], rows)))


if __name__ == "__main__":
    main()
