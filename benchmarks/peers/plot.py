"""The comparison as a picture. It needs the `plot` extra."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from benchmarks.peers.akg import Record
from benchmarks.peers.environments import ACCELFORGE, ZIGZAG
from benchmarks.peers.gemms import BRUTE_FORCE, OURS, Results, by_machine
from benchmarks.peers.problems import Answer, Problem

# Hollow marks of falling size, so that ties nest and all stay visible. The colours suit colour-blind readers.
STYLES: dict[str, dict[str, Any]] = {
    ZIGZAG.name: {"marker": "^", "color": "#009E73", "markersize": 8},
    BRUTE_FORCE: {"marker": "s", "color": "#777777", "markersize": 12, "markerfacecolor": "none"},
    ACCELFORGE.name: {"marker": "o", "color": "#D55E00", "markersize": 9, "markerfacecolor": "none"},
    OURS: {"marker": "o", "color": "#0072B2", "markersize": 5},
}
KINDS = {"file": ("composite files", "#CC79A7"), "matmul": ("matmul shapes", "#332288")}


def draw(path: Path, results: Results, records: Sequence[Record]) -> None:
    machines = by_machine(results)
    rows = len(machines) + bool(records)
    figure = Figure((11, 3.7 * rows), dpi=110, layout="constrained")
    axes = figure.subplots(rows, 2, squeeze=False, gridspec_kw={"hspace": 0.07})
    for (title, found), (traffic, time) in zip(machines.items(), axes, strict=False):
        _dots(traffic, found, lambda problem, answer: answer.ddr_bytes / problem.compulsory)
        _dots(time, found, lambda _, answer: answer.cpu_s)
        traffic.set_title(title, loc="left", fontweight="bold")
        traffic.set_yticks(range(len(found)), [problem.shape for problem in found])
        time.set_yticks(range(len(found)), [""] * len(found))
        traffic.set_xlabel("DDR bytes over those of moving everything once (less is better)")
        time.set_xlabel("CPU seconds to search (less is better)")
    if records:
        _against_akg(axes[-1, 0], axes[-1, 1], records)
    for panel in axes.flat:
        panel.grid(color="#E5E5E5")
        panel.spines[["top", "right"]].set_visible(False)
    marks, names = axes[0, 0].get_legend_handles_labels()
    figure.legend(marks[::-1], names[::-1], loc="outside upper center", ncols=len(STYLES), frameon=False)
    figure.savefig(path)


def _dots(panel: Any, results: Results, value: Callable[[Problem, Answer], float]) -> None:
    for name, style in STYLES.items():
        points = [(value(p, given[name]), row) for row, (p, given) in enumerate(results.items()) if name in given]
        if points:
            panel.plot(*zip(*points, strict=True), linestyle="", markeredgewidth=1.4, label=name, **style)
    panel.set_ylim(len(results) - 0.4, -0.6)
    panel.set_xscale("log")
    _plain_ticks(panel.xaxis)


def _against_akg(cycles: Any, time: Any, records: Sequence[Record]) -> None:
    for kind, (label, color) in KINDS.items():
        alike = [record for record in records if record.kind == kind]
        if ratios := [record.akg_cycles / record.our_cycles for record in alike if record.akg_cycles]:
            cycles.ecdf(ratios, color=color, linewidth=2, label=f"{len(ratios)} {label}")
        if times := [(record.akg_ms, record.our_ms) for record in alike if record.akg_ms]:
            time.plot(*zip(*times, strict=True), ".", color=color, label=f"{len(times)} {label}")
    cycles.set_title("AKG's tiler on its own kernels", loc="left", fontweight="bold")
    cycles.set(xscale="log", xlabel="modelled cycles of AKG's tiles over autotile's", ylabel="share of kernels below")
    time.set(xscale="log", yscale="log", xlabel="AKG's tiling pass, ms", ylabel="autotile, ms")
    time.axline((10, 10), (100, 100), color="#777777", linewidth=1, label="equal time")
    cycles.legend(loc="upper left")
    time.legend(loc="upper left")
    for axis in (cycles.xaxis, time.xaxis, time.yaxis):
        _plain_ticks(axis)


def _plain_ticks(axis: Any) -> None:
    low, high = axis.get_data_interval()
    axis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())
