"""A schedule over time: a row for each pipe of each core, and under them the addresses of each memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle

from matplotlib.axes import Axes

from autotile.graph.schedule import Issued, PipeUse, Schedule, Stay
from autotile.graph.writers.trace import FLOW
from autotile.report.html.addresses import draw_addresses, draw_title
from autotile.report.html.boxes import MOST_SHAPES, Box, draw_boxes
from autotile.report.html.markup import Html, size
from autotile.report.html.style import AMBER, BLUE, FILLS, INK, MUTED, PAPER, RED
from autotile.report.html.svg import WIDTH, Chart, round_ticks, shortened, text_width, ticks

SPILLS = {"save": RED, "reload": AMBER}
_COOL = (FILLS[0], FILLS[2], FILLS[3], FILLS[5])  # warm colours are for spills
_DEEP = (BLUE, "#1f9d6c", "#8456d8")  # in a picture, idle time makes them pale
MOST_ROWS = 48
_LEFT, _ROOM, _ROW, _PANEL = 140, WIDTH - 170, 26, 140

Window = tuple[int, int]  # of cycles


def shown(schedule: Schedule) -> list[Issued]:
    """Return the operations to draw. Views take no time, nor do saves of buffers that DDR still holds."""
    return [op for op in schedule.ops if op.pipe is not None and (op.end > op.start or not op.role)]


def busiest(schedule: Schedule) -> list[PipeUse]:
    """The pipes that get a row: by core, then in the order that data passes them."""
    kept = sorted(schedule.pipes, key=lambda use: -use.busy)[:MOST_ROWS]
    return sorted(kept, key=lambda use: (use.core, FLOW.index(use.pipe) if use.pipe in FLOW else len(FLOW), use.pipe))


def pipe_chart(name: str, schedule: Schedule, window: Window) -> Html:
    rows = [(use.core, use.pipe) for use in busiest(schedule)]
    height = _ROW * max(len(rows), 1)
    chart = Chart(name, height + 42, "The operations of each pipe over time")
    axes = _time_axes(chart, 2, height, window)
    axes.set_ylim(height / _ROW, 0)
    for n, (core, pipe) in enumerate(rows):
        axes.axhspan(n + 0.1, n + 0.9, facecolor=PAPER, linewidth=0, zorder=-1)
        chart.text(_LEFT - 8, 2 + (n + 0.5) * _ROW, shortened(pipe, 64), ha="right", color=INK)
        if not n or rows[n - 1][0] != core:
            chart.text(0, 2 + (n + 0.5) * _ROW, shortened(core, 64), weight="bold")
    draw_boxes(axes, list(_operations(schedule, {pipe: n for n, pipe in enumerate(rows)}, window)))
    chart.text(_LEFT + _ROOM / 2, chart.height - 8, "modelled cycles", ha="center", color=MUTED)
    return chart.svg()


def _operations(schedule: Schedule, rows: dict[tuple[str, str], int], window: Window) -> Iterator[Box]:
    partners = {pair.first: f" + {pair.second}" for pair in schedule.fused}
    riders = {pair.second for pair in schedule.fused}
    ops = [op for op in shown(schedule) if op.name not in riders and op.end >= window[0] and op.start <= window[1]]
    cores = dict.fromkeys(core for core, _ in rows)
    colours = dict(zip(cores, cycle(_DEEP if len(ops) > MOST_SHAPES else _COOL)))
    for op in ops:
        if (at := rows.get((op.core, op.pipe or ""))) is not None:
            name, colour = op.name + partners.get(op.name, ""), SPILLS.get(op.role or "", colours[op.core])
            yield Box(op.start, op.end, at + 0.1, at + 0.9, colour, _tip(name, op), (name,))


def _tip(name: str, op: Issued) -> str:
    spill = f"\n{op.role} of {op.buffer}, {op.bytes:,} B" if op.role in SPILLS else ""
    return f"{name}: cycles [{op.start:,}, {op.end:,}){spill}"


def address_chart(name: str, schedule: Schedule, window: Window) -> Html:
    """Return a panel for each memory that holds a buffer, or nothing if none does."""
    spilled = {spill.buffer for spill in schedule.spills}
    stays: dict[tuple[str, str], list[Stay]] = defaultdict(list)
    for stay in schedule.buffers:
        stays[stay.core, stay.memory].append(stay)
    if not (memories := [use for use in schedule.memories if (use.core, use.memory) in stays]):
        return Html()
    chart = Chart(name, _PANEL * len(memories) + 14, "The addresses of each memory over time")
    for n, use in enumerate(memories):
        held = stays[use.core, use.memory]
        axes = _time_axes(chart, n * _PANEL + 24, _PANEL - 50, window)
        draw_addresses(axes, list(_stays(held, spilled, window)), use.capacity, max(s.offset + s.bytes for s in held))
        about = f"of {shortened(use.core, 200)}, peak {size(use.peak)}"
        draw_title(chart, _LEFT, n * _PANEL + 13, _ROOM, use.memory, about)
    chart.text(_LEFT + _ROOM / 2, chart.height - 8, "modelled cycles", ha="center", color=MUTED)
    return chart.svg()


def _stays(stays: list[Stay], spilled: set[str], window: Window) -> Iterator[Box]:
    stays = [stay for stay in stays if stay.erase >= window[0] and stay.alloc <= window[1]]
    # Several colours to a pixel would make patterns that mean nothing.
    for stay, colour in zip(stays, cycle(_COOL[:1] if len(stays) > MOST_SHAPES else _COOL)):
        end, colour = stay.offset + stay.bytes, FILLS[1] if stay.name in spilled else colour
        tip = f"{stay.name}: bytes [{stay.offset:,}, {end:,}), cycles [{stay.alloc:,}, {stay.erase:,})"
        yield Box(stay.alloc, stay.erase, stay.offset, end, colour, tip, (stay.name,))


def _time_axes(chart: Chart, top: int, height: int, window: Window) -> Axes:
    axes = chart.axes(_LEFT, top, _ROOM, height)
    axes.set_xlim(float(window[0]), float(window[1]))
    marks = round_ticks(*window, min(int(_ROOM / text_width(f"{window[1]:,}") / 2), 12))
    ticks(axes.xaxis, marks, [f"{mark:,.0f}" for mark in marks])
    return axes
