"""Fits the few constants that no vendor's table gives, and scores the model on kernel classes left out of the fit.

FOLDER has `rows.csv` and `nests/`, as docs/figures.md describes. For each class, the constants are fitted to all the
other classes, from documented values and not from the shipped ones. The class is then planned anew with them.
Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import autotile
from autotile.api import planning as api
from autotile.calibration.calibration import with_factors
from autotile.calibration.constants import spelled, value_of
from autotile.calibration.fitting import Fit
from autotile.calibration.pricing import Constant, Floats, Prices, Response, response
from autotile.frontends.source import given_promises, promised
from autotile.options.keywords import space_of
from autotile.report.tables import table
from autotile.search.planner import Planning
from benchmarks.scores import VECTOR_SWEEP, Row, read_rows, regret, spearman

LONG_US = 20  # a shorter time is mostly the launch, and a floor in the vendor's kernels
TOO_SLOW, MOST_TOO_SLOW = 1.25, 0.06
MIN_SPREAD, (MIN_SPEARMAN, MAX_REGRET) = 1.1, VECTOR_SWEEP
CAUSAL = "attention_causal"  # scored apart, and never fitted to
_DEVICES = {"A2-24": "ascend910b2", "950PR": "ascend950"}
_LOAD, _STORE = ("path", "DDR->UB"), ("path", "UB->DDR")


class Fitted(NamedTuple):
    keys: Constant
    start: float  # a value that owes nothing to these timings
    targets: tuple[str, ...] = ()  # those that have this value, if not all of the family do


class Family(NamedTuple):
    target: str
    most_error: float
    fitted: list[Fitted]

    def constants(self, target: str) -> list[Constant]:
        return [each.keys if target in (each.targets or [target]) else () for each in self.fitted]


_DDR, _VECTOR, _SHARE = (("bus_gbps", "DDR"),), (("bus_gbps", "vector"),), (("cache", "share"),)
FAMILIES = {
    "910B": Family(
        "ascend910b",
        0.22,
        [
            Fitted(_DDR, 1490, ("ascend910b1", "ascend910b2", "ascend910b3")),  # the vendor's best read
            Fitted(_DDR, 800, ("ascend910b4",)),  # the peak
            Fitted(_VECTOR, 2500),  # half the peak of L2
            Fitted(_SHARE, 0.5),
            Fitted(((*_LOAD, "off_block_bytes"), (*_STORE, "off_block_bytes")), 1024),  # two lines
        ],
    ),
    "950": Family(
        "ascend950",
        0.18,
        [
            Fitted(_DDR, 1600),  # the peak
            Fitted(_VECTOR, 2500),
            Fitted((("path", "DDR->L1", "rate"),), 100),  # the platform file's, which some products outran
            Fitted(_SHARE, 0.5),
            Fitted((("vector", "issue"),), 1),
            Fitted(((*_LOAD, "off_grid_bytes"), (*_STORE, "off_grid_bytes")), 128),  # one line
        ],
    ),
}


def family_of(row: Row) -> str:
    return "950" if row["device"].startswith("950") else "910B"


def target_of(row: Row) -> str:
    return _DEVICES.get(row["device"], f"ascend{row['device'].lower()}")


def constants_of(row: Row) -> list[Constant]:
    return FAMILIES[family_of(row)].constants(target_of(row))


def planned(row: Row, logs: Floats, folder: Path) -> Planning:
    """Plan a row, with these logarithms of factors on the shipped constants. f16 in a nest stands for its type."""
    target = with_factors(autotile.load_target(target_of(row)), constants_of(row), logs)
    text = re.sub(r"\bf16\b", row["dtype"], (folder / "nests" / f"{row['kernel']}.nest").read_text("utf-8"))
    sizes, tiles = (dict(re.findall(r"([\w.]+)=([\d/]+)", row[column])) for column in ("sizes", "tiles"))
    inputs = {"Off": np.array(sizes.pop("Off").split("/"), np.int32)} if "Off" in sizes else None
    pins: dict[str, Any] = {}
    if tiles:
        split = {key.removeprefix("split."): int(tiles.pop(key)) for key in list(tiles) if key.startswith("split.")}
        pins = {"fix": {k: int(n) for k, n in tiles.items()}, "split": split or "none", "cores": int(row["cores"])}
    # The timed kernels skip masked tiles whatever V holds.
    kernel = promised(text, given_promises(None, "V" if row["kernel"] == CAUSAL else None))
    return api.planning(
        kernel, target, {k: int(n) for k, n in sizes.items()}, space_of(**pins), "cycles", "auto", 1, inputs
    )


def modelled_us(row: Row, logs: Floats, folder: Path) -> float:
    planning = planned(row, logs, folder)
    return (planning.figure + planning.target.barrier) / planning.target.clock_mhz


def responses(row: Row, logs: Floats, folder: Path) -> Response:
    return response(planned(row, logs, folder), constants_of(row))


def _each(function: Callable[..., Any], rows: Sequence[Row], logs: Sequence[Floats], folder: Path) -> list[Any]:
    with ProcessPoolExecutor() as pool:
        return list(pool.map(partial(function, folder=folder), rows, logs, chunksize=4))


def is_scored(row: Row) -> bool:
    """The 910B's convolutions were timed with changes of layout, which their nest lacks."""
    return float(row["time_us"]) >= LONG_US and (family_of(row), row["kernel"]) != ("910B", "conv2d")


def left_out(family: Family, rows: Sequence[Row], folder: Path) -> list[float]:
    """Print the fit to all classes, and return each row's time as modelled without its own."""
    rows_fitted = [r for r in rows if is_scored(r) and r["kernel"] != CAUSAL and "host clock" not in r["notes"]]
    targets = [next(iter(each.targets), family.target) for each in family.fitted]
    keys = [each.keys[0] for each in family.fitted]
    shipped = np.array([value_of(autotile.load_target(name), key) for name, key in zip(targets, keys, strict=True)])
    lanes = _each(responses, rows_fitted, [np.zeros(len(keys))] * len(rows_fitted), folder)
    fit = Fit(
        Prices(lanes, [each.keys for each in family.fitted]),
        np.array([float(row["time_us"]) for row in rows_fitted]),
        np.zeros(len(rows_fitted), bool),  # even with its tiles known, another's kernel may be slower than they allow
        np.log([each.start for each in family.fitted] / shipped),
    )
    classes, free = np.array([row["kernel"] for row in rows_fitted]), np.ones(len(keys), bool)
    logs = {name: fit.best(classes != name, free)[0] for name in ["", *{row["kernel"] for row in rows}]}
    values = (shipped * np.exp(list(logs.values()))).T
    cells = (
        [name, spelled(key), f"{old:g}", *(f"{float(f'{x:.3g}'):g}" for x in (each[0], each.min(), each.max()))]
        for name, key, old, each in zip(targets, keys, shipped, values, strict=True)
    )
    print("\n".join(table(["target", "constant", ">shipped", ">fitted", ">least without a class", ">most"], cells)))
    return _each(modelled_us, rows, [logs[row["kernel"]] for row in rows], folder)


def _cells(name: str, ratios: Sequence[float]) -> list[object]:
    error = statistics.median(abs(ratio - 1) for ratio in ratios)
    return [name, len(ratios), f"{statistics.median(ratios):.2f}", f"{error:.1%}", sum(r > TOO_SLOW for r in ratios)]


def report_classes(family: Family, rows: Sequence[Row], times: Sequence[float]) -> bool:
    by_class = defaultdict[str, list[float]](list)
    for row, time in zip(rows, times, strict=True):
        by_class[row["kernel"]] += [time / float(row["time_us"])] if is_scored(row) else []
    ratios = [ratio for name, each in by_class.items() for ratio in each if name != CAUSAL]
    groups = {name: each for name, each in sorted(by_class.items()) if each}
    groups |= {"all": ratios + by_class[CAUSAL], "all but causal": ratios}
    heads = ["class", ">rows", ">median ratio", ">median error", f">over {TOO_SLOW}"]
    print("\n".join(table(heads, (_cells(*group) for group in groups.items()))))
    too_slow = sum(ratio > TOO_SLOW for ratio in ratios) / len(ratios)
    return too_slow <= MOST_TOO_SLOW and statistics.median(abs(ratio - 1) for ratio in ratios) <= family.most_error


def _sweeps(rows: Sequence[Row], times: Sequence[float]) -> Iterator[tuple[str, float, float, float]]:
    sweeps = defaultdict[str, list[tuple[float, float]]](list)
    for row, time in zip(rows, times, strict=True):
        sweeps[f"{row['kernel']} {row['sizes']}"] += [(time, float(row["time_us"]))] if row["tiles"] else []
    for name, pairs in sorted(sweeps.items()):
        if len(pairs) > 1:
            ours, theirs = map(list, zip(*pairs, strict=True))
            yield name, max(theirs) / min(theirs), spearman(ours, theirs), regret(ours, theirs)


def report_sweeps(rows: Sequence[Row], times: Sequence[float]) -> bool:
    if not (sweeps := list(_sweeps(rows, times))):
        return True
    cells = ([name, f"{spread:.2f}", f"{rank:.2f}", f"{lost:.0%}"] for name, spread, rank, lost in sweeps)
    print("\n".join(table(["sweep", ">spread", ">Spearman", ">regret"], cells)))
    wide = [sweep for sweep in sweeps if sweep[1] > MIN_SPREAD]
    rank, lost = statistics.median(sweep[2] for sweep in wide), max(sweep[3] for sweep in wide)
    print(f"{len(wide)} spread by over 10%: median Spearman {rank:.2f}, worst regret {lost:.0%}")
    return rank >= MIN_SPEARMAN and lost <= MAX_REGRET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, met = parser.parse_args().folder, []
    for name, family in FAMILIES.items():
        rows = [
            row for row in read_rows(folder / "rows.csv") if family_of(row) == name and (is_scored(row) or row["tiles"])
        ]
        times = left_out(family, rows, folder)
        met += [report_classes(family, rows, times), report_sweeps(rows, times)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
