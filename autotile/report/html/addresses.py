"""Maps of a memory's addresses over time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb

from autotile.ir.plan import Band, Buffer
from autotile.report.html.boxes import Box, draw_boxes
from autotile.report.html.markup import Html, size
from autotile.report.html.style import MUTED, RED, RULE, SAND
from autotile.report.html.svg import FONT, WIDTH, Chart, label, round_ticks, shortened, text_width, ticks
from autotile.targets.schema import Target

_ZOOM = 4  # a memory that is used to less than this part of it is drawn only so far


def draw_addresses(axes: Axes, boxes: Sequence[Box], capacity: int, highest: float) -> None:
    """Draw the boxes and the capacity, on axes whose limits in time are set. `highest` ends the bytes in use."""
    zoomed = 0 < highest * _ZOOM < capacity
    top = highest * 1.15 if zoomed else max(capacity, highest)
    axes.set_ylim(0, top)
    step = 1 << max(int(top / 2.5).bit_length() - 1, 0)
    places = list(range(0, int(top) + 1, step))
    if not zoomed:
        places = [*(address for address in places if abs(address - capacity) > top / 10), capacity]
    ticks(axes.yaxis, places, [size(address) if address else "0" for address in places])
    draw_boxes(axes, boxes)
    end = axes.get_xlim()[1]
    if not zoomed:
        axes.axhline(capacity, color=RED, linewidth=1.5, clip_on=False, zorder=3)
    words = f"capacity is {size(capacity)} ↑" if zoomed else "capacity"
    above = top / axes.bbox.height * 10
    label(axes, end, (top if zoomed else capacity) + above, words, ha="right", color=RED)


def draw_title(chart: Chart, left: float, top: float, room: float, name: str, about: str) -> None:
    name = shortened(name, room / 3, FONT + 1)
    chart.text(left, top, name, weight="bold", size=FONT + 1)
    chart.text(left + text_width(name, FONT + 6) + 6, top, about, color=MUTED)


def band_addresses(name: str, band: Band, target: Target, colours: dict[str, str]) -> Html:
    """Return a panel for each memory, wider if it has many buffers. Its title has a line to itself."""
    memories = {memory_name: [b for b in band.buffers if b.memory == memory_name] for memory_name in band.peak}
    steps = max((buffer.erase for buffer in band.buffers), default=1)
    height = 250 if max(map(len, memories.values()), default=0) > 6 else 160
    chart = Chart(name, height + 80, "The addresses of each memory over the steps of a tile")
    weights = {memory_name: 1 + min(len(buffers), 20) / 10 for memory_name, buffers in memories.items()}
    left = 0.0
    for memory_name, buffers in memories.items():
        memory, room = target.memory[memory_name], WIDTH * weights[memory_name] / sum(weights.values())
        width = max(room - 76, room / 2)
        axes = chart.axes(left + 58, 44, width, height)
        axes.set_xlim(0, steps)
        marks = [step for step in round_ticks(0, steps, max(int(width / 30), 1)) if step < steps]
        ticks(axes.xaxis, [step + 0.5 for step in marks], [f"{step:.0f}" for step in marks])
        boxes = [box for buffer in buffers for box in _copies(buffer, colours.get(buffer.tensor, SAND))]
        highest = max((box.high for box in boxes), default=0)
        for low, high in memory.reserved:
            boxes.append(Box(0, steps, low, high, RULE, f"reserved: [{low:,}, {high:,})", ("reserved",)))
        draw_addresses(axes, boxes, memory.bytes, highest)
        share = band.peak[memory_name] / memory.bytes
        draw_title(chart, left + 58, 13, room, memory_name, f"peak {share:.0%}" if share >= 0.01 else "peak <1%")
        chart.text(left + 58 + width / 2, height + 73, "step", ha="center", color=MUTED)
        left += room
    return chart.svg()


def _copies(buffer: Buffer, colour: str) -> Iterator[Box]:
    red, green, blue = (0.4 + 0.6 * part for part in to_rgb(colour))
    paler = to_hex((red, green, blue))
    short = buffer.name.partition("_local_")[0] or buffer.name
    for copy in range(buffer.copies):
        low, which = buffer.offset + copy * buffer.bytes, f", copy {copy + 1}" if buffer.copies > 1 else ""
        tip = f"{buffer.name}{which}: {buffer.dtype}{buffer.shape}\n"
        tip += f"bytes [{low:,}, {low + buffer.bytes:,}), steps [{buffer.alloc}, {buffer.erase})"
        names = (f"{short}{which}  {buffer.dtype}{buffer.shape}", short + which, short)
        yield Box(buffer.alloc, buffer.erase, low, low + buffer.bytes, paler if copy % 2 else colour, tip, names)
