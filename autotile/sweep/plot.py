"""Draws the figure of a sweep's goal: over a size, with a panel for each kernel, or else kernel by kernel."""

from __future__ import annotations

import io
import math
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from autotile.errors import InputError
from autotile.files import write_bytes
from autotile.sweep.points import Point, Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FORMATS = (".png", ".svg", ".pdf")
_PANELS, _LINES, _NAMED = 12, 10, 60  # the most that a reader can tell apart


class _Mark(NamedTuple):
    series: str
    sizes: dict[str, int]
    figure: float | None


class Plot:
    def __init__(self, path: Path, goal: str, clocks: Collection[float]) -> None:
        if path.suffix.lower() not in _FORMATS:
            raise InputError(f"a plot's name ends in {', '.join(_FORMATS)}", str(path))
        if not path.parent.is_dir():
            raise InputError("cannot write it: no such folder", str(path))
        self.path, self.marks = path, defaultdict[str, list[_Mark]](list)
        self.field = "cycles" if goal == "cycles" else "ddr_bytes"
        self.timed = goal == "cycles" and len(clocks) > 1  # cycles of different clocks do not compare
        self.unit = "modelled µs" if self.timed else "modelled cycles" if goal == "cycles" else "bytes to and from DDR"

    def add(self, point: Point, row: Row) -> None:
        figure = row[self.field] and row[self.field] / (point.target.clock_mhz if self.timed else 1)
        self.marks[point.kernel].append(_Mark(f"{point.target_name}, {point.solver}", point.sizes, figure))

    def save(self) -> None:
        from matplotlib.figure import Figure

        axes = {kernel: _most_varied(marks) for kernel, marks in self.marks.items()}
        figure = Figure(layout="constrained", dpi=130)
        if all(axes.values()) and len(axes) <= _PANELS:
            columns = min(len(axes), 3)
            rows = math.ceil(len(axes) / columns)
            figure.set_size_inches(1 + 5.5 * columns, 4.2 * rows)
            for place, (kernel, size) in enumerate(axes.items(), 1):
                _over_size(figure.add_subplot(rows, columns, place), kernel, size, self.marks[kernel], self.unit)
        else:
            figure.set_size_inches(9, 2 + 0.22 * min(len(axes), _NAMED))
            self._by_kernel(figure.add_subplot())
        for panel in figure.axes:
            panel.grid(alpha=0.25)
            if panel.get_legend_handles_labels()[0]:
                panel.legend(fontsize=8, frameon=False)
        data = io.BytesIO()
        figure.savefig(data, format=self.path.suffix[1:].lower())
        write_bytes(self.path, data.getvalue())

    def _by_kernel(self, axes: Axes) -> None:
        series = defaultdict(list)
        for place, marks in enumerate(self.marks.values()):
            for mark in (mark for mark in marks if mark.figure):
                series[mark.series].append((mark.figure, place))
        for name, pairs in series.items():
            axes.plot(*zip(*pairs, strict=True), "o", markersize=4, alpha=0.7, label=_literal(name))
        if len(self.marks) <= _NAMED:
            axes.set_yticks(range(len(self.marks)), [_short(n) for n in self.marks], size=8)
        axes.set(xscale="log" if series else "linear", xlabel=self.unit, ylim=(len(self.marks), -1))


def _most_varied(marks: list[_Mark]) -> str:
    values = defaultdict(set)
    for name, size in (pair for mark in marks for pair in mark.sizes.items()):
        values[name].add(size)
    return max((name for name in values if len(values[name]) > 1), key=lambda name: len(values[name]), default="")


def _over_size(axes: Axes, kernel: str, size: str, marks: list[_Mark], unit: str) -> None:
    """A line for each setting of the other sizes; where those are too many, a dot for each point."""
    marks = [mark for mark in marks if mark.sizes.get(size, 0) > 0]
    others = (name for mark in marks[:1] for name in mark.sizes if name != size)
    varied = [name for name in others if len({mark.sizes[name] for mark in marks}) > 1]
    labels = [" ".join([mark.series, *(f"{name}={mark.sizes[name]}" for name in varied)]) for mark in marks]
    lines, series = len(set(labels)) <= min(_LINES, len(labels) // 2), defaultdict(list)
    for label, mark in zip(labels, marks, strict=True):
        series[label if lines else mark.series].append((mark.sizes[size], mark.figure or math.nan))
    for label in dict.fromkeys(name if lines else m.series for name, m in zip(labels, marks, strict=True) if m.figure):
        axes.plot(*zip(*sorted(series[label]), strict=True), ".-" if lines else ".", alpha=0.85, label=_literal(label))
    if missing := sorted({mark.sizes[size] for mark in marks if not mark.figure}):
        axes.plot(missing, [0.02] * len(missing), "kx", transform=axes.get_xaxis_transform(), label="no plan")
    axes.set(title=_short(kernel), xlabel=_literal(size), ylabel=unit)
    if any(mark.figure for mark in marks):
        axes.set_yscale("log")
        if max(places := [mark.sizes[size] for mark in marks]) >= 16 * min(places):
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.tick_params("x", labelrotation=30)


def _short(kernel: str) -> str:
    name = Path(kernel).stem
    return _literal(name if len(name) <= 48 else f"{name[:39]}...{name[-6:]}")


def _literal(text: str) -> str:
    """Matplotlib reads mathematics between dollar signs, and hides a label that starts with an underscore."""
    return (" " if text.startswith("_") else "") + text.encode(errors="replace").decode().replace("$", r"\$")
