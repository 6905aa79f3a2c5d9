"""The cycle model against timings that others have published. Exits with 1 if a sweep misses its targets."""

from __future__ import annotations

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from autotile.report.tables import table
from benchmarks.scores import GEMM_SWEEP, VECTOR_SWEEP, Row, read_rows, regret, spearman
from benchmarks.timed_kernels import modelled_us

LIBRARY = "library"  # the group that mixes problems and states no tiles


class Group(NamedTuple):
    """One problem, kernel and device under several tilings."""

    name: str
    rows: list[Row]
    modelled: list[float]

    @property
    def measured(self) -> list[float]:
        return [float(row["time_us"]) for row in self.rows]

    @property
    def errors(self) -> list[float]:
        return [abs(ours / theirs - 1) for ours, theirs in zip(self.modelled, self.measured, strict=True)]

    @property
    def flagged(self) -> bool:
        return any(row["notes"].startswith(("NOISY", "SUSPECT")) for row in self.rows)

    @property
    def sweep(self) -> bool:
        return len(self.rows) > 1 and self.name != LIBRARY

    @property
    def misses(self) -> bool:
        times, (rank, lost) = (self.modelled, self.measured), GEMM_SWEEP if self.rows[0]["K"] else VECTOR_SWEEP
        return self.sweep and not self.flagged and (spearman(*times) < rank or regret(*times) > lost)


def scored(rows: Sequence[Row], whole_structure: bool = True) -> list[Group]:
    groups: dict[str, Group] = {}
    with tempfile.TemporaryDirectory() as folder:
        for row in rows:
            group = groups.setdefault(row["group"], Group(row["group"], [], []))
            group.rows.append(row)
            group.modelled.append(modelled_us(row, Path(folder), whole_structure))
    return list(groups.values())


def _cells(group: Group) -> list[object]:
    times = group.modelled, group.measured
    ranking = [f"{spearman(*times):.2f}", f"{regret(*times):.1%}"] if group.sweep else ["", ""]
    note = "flagged" * group.flagged + "stand-in" * group.name.startswith("load") + " MISSED" * group.misses
    return [group.name, len(group.rows), *ranking, f"{statistics.median(group.errors):.0%}", note.strip()]


def _library(group: Group) -> list[str]:
    ratios = [ours / theirs for ours, theirs in zip(group.modelled, group.measured, strict=True)]
    rows = (
        [
            row["device"],
            row["dtype"],
            "x".join(row[size] for size in "MNK"),
            row["time_us"],
            f"{us:.1f}",
            f"{ratio:.2f}",
        ]
        for row, us, ratio in zip(group.rows, group.modelled, ratios, strict=True)
    )
    return [
        *table(["device", "type", "M x N x K", ">library us", ">our optimum, modelled us", ">ratio"], rows),
        f"our optimum over the library: median {statistics.median(ratios):.2f}, {min(ratios):.2f} to {max(ratios):.2f}",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path, help="a CSV with the columns that docs/figures.md lists")
    parser.add_argument("--loose", action="store_true", help="let the solver hoist, work in place and double L0C")
    options = parser.parse_args()
    groups = scored(read_rows(options.timings), not options.loose)
    tiled = [group for group in groups if group.name != LIBRARY]
    print("\n".join(table(["group", ">rows", ">Spearman", ">regret", ">median error", ""], map(_cells, tiled))))
    for kind, gemm in (("GEMM", True), ("vector and copy", False)):
        if errors := [e for g in tiled if not g.flagged and bool(g.rows[0]["K"]) == gemm for e in g.errors]:
            median = statistics.median(errors)
            print(f"{len(errors)} unflagged {kind} rows: median error {median:.0%}, worst {max(errors):.0%}")
    for group in groups:
        if group.name == LIBRARY:
            print("\n".join(_library(group)))
    return 1 if any(group.misses for group in groups) else 0


if __name__ == "__main__":
    raise SystemExit(main())
