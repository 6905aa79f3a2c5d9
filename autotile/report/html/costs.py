"""Charts of a band's cost over its tile sizes: a map for two loops together, and a curve for each loop."""

from __future__ import annotations

import math
from itertools import groupby, pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.patches import Rectangle

from autotile.report.html.landscape import Landscape, Sample
from autotile.report.html.markup import Html, size
from autotile.report.html.style import BLUE, BLUSH, GREY, INK, MUTED, PAPER, RED, RULE
from autotile.report.html.svg import FONT, WIDTH, Chart, brief, label, round_ticks, shortened, text_width, ticks

MOST_CURVES = 6
_CELLS, _POINTS = 20, 64  # along one loop, in the map and in a curve
_DEAREST = 4  # times the plan's cost: where the colours and the curves end
_MAP = 450  # its share of the width
_SHADES = LinearSegmentedColormap.from_list("cost", ["#fdf3b0", "#93d6b0", "#3fa7c4", "#2b5fb4", "#1f2a66"])


def cost_chart(name: str, land: Landscape) -> Html:
    """Return the map and the curves. At least one loop must have a choice of tiles."""
    loops = land.loops[:MOST_CURVES]
    columns = 2 if len(loops) == 4 else min(len(loops), 3)
    lines = math.ceil(len(loops) / columns)
    height, left = (270, 380)[lines - 1], _MAP if len(loops) > 1 else 0
    chart = Chart(name, height, "The modelled cost of the band over its tile sizes")
    width, tall = (WIDTH - left) / columns, height / lines
    curves = {k: land.along(k, _POINTS) for k in loops}
    if left:
        _map(chart, land, {k: _around(land, k, curves[k]) for k in loops[:2]})
    planned = max(land.at({}).cost, 1)
    dearest = max(planned, *(sample.cost for curve in curves.values() for sample in curve.values()))
    top = min(dearest * 1.2, planned * _DEAREST)
    for n, (k, curve) in enumerate(curves.items()):
        x, y = left + n % columns * width + 62, n // columns * tall + 22
        _curve(chart.axes(x, y, width - 74, tall - 62), land, k, curve, top)
        chart.text(x + (width - 74) / 2, y + tall - 30, _axis_name(land, k), ha="center")
    chart.text(left + 30, 8, "bytes to and from DDR" if land.goal == "traffic" else "modelled cycles", color=MUTED)
    return chart.svg()


def _around(land: Landscape, loop: int, curve: dict[int, Sample]) -> list[int]:
    """Return the tiles on one side of the map. They end soon after the last that fits."""
    last = max([land.chosen(loop), *(tile for tile, sample in curve.items() if sample.fits)])
    return land.sizes(loop, _CELLS, land.chosen(loop) // 8, last + last // 2 + 1)


def _axis_name(land: Landscape, loop: int) -> str:
    return f"{shortened(land.program.levels[0], 60)} tile of {shortened(land.model.loops[loop].name, 120)}"


def _fault(sample: Sample) -> str:
    return f"overflows {', '.join(sample.full)}" if sample.full else "breaks a rule" if sample.refused else ""


def _tip(land: Landscape, tiles: dict[int, int]) -> str:
    sample = land.at(tiles)
    where = " ".join(f"{land.model.loops[k].name}={tile}" for k, tile in tiles.items())
    unit = "B of traffic" if land.goal == "traffic" else "modelled cycles"
    return f"{where}: {sample.cost:,} {unit}, {_fault(sample) or 'fits'}"


def _curve(axes: Axes, land: Landscape, loop: int, curve: dict[int, Sample], top: float) -> None:
    """Draw the cost over the logarithm of one loop's tile."""
    places = {tile: math.log2(tile) for tile in curve}
    low, high = min(places.values()), max(places.values())
    margin = max(high - low, 1) / 25
    edges = [low - margin, *((a + b) / 2 for a, b in pairwise(places.values())), high + margin]
    across = axes.bbox.width / (edges[-1] - edges[0])
    axes.set(xlim=(edges[0], edges[-1]), ylim=(0, top))
    stride = math.ceil((text_width(f"{max(curve):,}") + 8) / across)
    marks = [1 << n for n in range(math.ceil(low), math.floor(high) + 1, stride)] if len(curve) > 4 else list(curve)
    ticks(axes.xaxis, [math.log2(tile) for tile in marks], [f"{tile:,}" for tile in marks])
    unit = 1024 ** max(int(math.log(top / 4, 1024)), 0) if land.goal == "traffic" else 1
    levels = [level * unit for level in round_ticks(0, top / unit, 5)]
    ticks(axes.yaxis, levels, [size(level) if land.goal == "traffic" else brief(level) for level in levels])
    axes.hlines(levels[1:], edges[0], edges[-1], color=RULE, linewidth=0.7, zorder=1)

    at = 0
    for fits, group in groupby(curve.values(), key=lambda sample: sample.fits):
        run = list(group)
        start, end = edges[at], edges[at + len(run)]
        if not fits:
            nearest = run[0] if at else run[-1]
            axes.axvspan(start, end, facecolor=BLUSH if nearest.full else PAPER, linewidth=0, zorder=0)
            if at or len(run) < len(curve):
                axes.axvline(start if at else end, color=RED if nearest.full else GREY, linewidth=1.5)
            style = {"color": RED if nearest.full else MUTED, "zorder": 4}
            verb, _, what = _fault(nearest).partition(" ")
            room, pixel = (end - start) * across - 4, top / axes.bbox.height
            if room > 52:
                label(axes, start + 5 / across, 23 * pixel, verb, **style)
            if room > 18:
                label(axes, start + 5 / across, 9 * pixel, shortened(what, room, FONT - 1), **style)
        at += len(run)
    xs, costs = list(places.values()), [float(sample.cost) for sample in curve.values()]
    axes.plot(xs, costs, color=GREY, linewidth=1.3, linestyle=(0, (3, 2)))
    fitting = [sample.cost if sample.fits else math.nan for sample in curve.values()]
    axes.plot(xs, np.array(fitting, float), color=BLUE, linewidth=2, marker="o", markersize=2.5)
    for tile, (start, end) in zip(curve, pairwise(edges), strict=True):
        strip = Rectangle((start, 0), end - start, top, facecolor=INK, alpha=0, linewidth=0)
        strip.set(gid=_tip(land, {loop: tile}), zorder=5, clip_on=False)
        axes.add_artist(strip)
    chosen = land.chosen(loop)
    _mark(axes, places[chosen], curve[chosen].cost)
    below = curve[chosen].cost - 15 * top / axes.bbox.height
    side = "right" if (places[chosen] - edges[0]) * across > text_width(f"{chosen:,}") + 8 else "left"
    label(axes, places[chosen], below, f"{chosen:,}", ha=side, weight="bold", zorder=4)


def _mark(axes: Axes, x: float, y: float) -> None:
    axes.plot([x], [float(y)], "o", color=INK, markeredgecolor="white", markeredgewidth=1.5, markersize=10, zorder=4)


def _map(chart: Chart, land: Landscape, sides: dict[int, list[int]]) -> None:
    (up, ys), (across, xs) = sides.items()
    width, height, planned = _MAP - 125, chart.height - 62, max(land.at({}).cost, 1)
    axes = chart.axes(62, 22, width, height)
    axes.set(xlim=(0, len(xs)), ylim=(0, len(ys)))
    cells = {(i, j): {up: y, across: x} for i, x in enumerate(xs) for j, y in enumerate(ys)}
    samples = {place: land.at(tiles) for place, tiles in cells.items()}
    least = min([planned, *(max(sample.cost, 1) for sample in samples.values() if sample.fits)])
    span = math.log(planned * _DEAREST / least)
    walls = []
    for (i, j), sample in samples.items():
        shade = to_hex(_SHADES(math.log(max(sample.cost, 1) / least) / span))
        colour = BLUSH if sample.full else RULE if sample.refused else shade
        cell = Rectangle((i, j), 1, 1, facecolor=colour, edgecolor="white", linewidth=0.4, clip_on=False)
        cell.set_gid(_tip(land, cells[i, j]))
        axes.add_artist(cell)
        for beside, edge in (((i - 1, j), (i, j + 1)), ((i, j - 1), (i + 1, j))):
            if beside in samples and bool(samples[beside].full) != bool(sample.full):
                walls.append([(i, j), edge])
    axes.add_collection(LineCollection(walls, colors=RED, linewidths=2, capstyle="round", zorder=3), autolim=False)
    for axis, tiles, loop, room in ((axes.xaxis, xs, across, width), (axes.yaxis, ys, up, height)):
        need = text_width(f"{tiles[-1]:,}") + 10 if axis is axes.xaxis else 20
        stride = math.ceil(need * len(tiles) / room)
        marks = range(tiles.index(land.chosen(loop)) % stride, len(tiles), stride)
        ticks(axis, [n + 0.5 for n in marks], [f"{tiles[n]:,}" for n in marks])
    _mark(axes, xs.index(land.chosen(across)) + 0.5, ys.index(land.chosen(up)) + 0.5)
    chart.text(62 + width / 2, chart.height - 8, _axis_name(land, across), ha="center")
    chart.text(8, 22 + height / 2, _axis_name(land, up), ha="center", rotation=90)
    chart.text(22, 8, "cost, against the plan's", color=MUTED)

    scale = chart.axes(width + 72, 22, 10, height)
    scale.set(xlim=(0, 1), ylim=(0, 1))
    scale.set_axis_off()
    for n in range(32):
        scale.add_artist(Rectangle((0, n / 32), 1, 1.2 / 32, facecolor=_SHADES((n + 0.5) / 32), linewidth=0))
    for ratio in (0.01, 0.1, 0.25, 0.5, 1, 2, _DEAREST):
        if planned * ratio >= least:
            words = f"≥{ratio:g}x" if ratio == _DEAREST else f"{ratio:g}x"
            label(scale, 1.4, math.log(planned * ratio / least) / span, words, color=MUTED)
