"""Rectangles on a chart: with names and tooltips while they are few, and as one picture when they are many."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

from autotile.report.html.svg import FONT, Raster, label, shortened, text_width

MOST_SHAPES = 1000  # of one chart


class Box(NamedTuple):
    left: float
    right: float
    low: float
    high: float
    colour: str
    tip: str
    names: tuple[str, ...] = ()  # it carries the first that fits


def draw_boxes(axes: Axes, boxes: Sequence[Box]) -> None:
    """The limits of the axes must be set. What lies beyond them is cut off."""
    (start, end), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    across, up = axes.bbox.width / (end - start), axes.bbox.height / abs(top - bottom)
    roof = max(bottom, top)
    boxes = [box for box in boxes if box.right >= start and box.left <= end and box.low < roof]
    if len(boxes) > MOST_SHAPES:
        pixels = picture(boxes, (start, end), (bottom, top), int(axes.bbox.width), int(axes.bbox.height))
        axes.add_artist(Raster(pixels))
        return
    # Small ones last and at least a pixel or two, or a scalar beside a tile could not be seen.
    for box in sorted(boxes, key=lambda box: box.low - box.high):
        left, right, high = max(box.left, start), min(box.right, end), min(box.high, roof)
        width, height = max((right - left) * across, 1), max((high - box.low) * up, 2.5)
        shape = Rectangle((left, box.low), width / across, height / up, facecolor=box.colour, edgecolor="white")
        shape.set(linewidth=min(1, width / 6, height / 6), gid=box.tip, clip_on=False)
        axes.add_artist(shape)
        if height > FONT and width > 14 and box.names:
            name = next((text for text in box.names if text_width(text, FONT - 1) < width - 4), box.names[-1])
            if not (name := shortened(name, width - 4, FONT - 1)).endswith("…") or len(name) > 6:
                label(axes, (left + right) / 2, (box.low + high) / 2, name, ha="center")


def picture(
    boxes: Sequence[Box], xs: tuple[float, float], ys: tuple[float, float], width: int, height: int
) -> NDArray[np.uint8]:
    """A pixel is as opaque as it is covered, so that a pipe which is half idle looks it at any scale."""
    edges = np.array([box[:4] for box in boxes], float)
    x = np.clip((edges[:, :2] - xs[0]) / (xs[1] - xs[0]), 0, 1) * width
    y = np.sort(np.clip((ys[1] - edges[:, 2:]) / (ys[1] - ys[0]), 0, 1)) * height
    colours = {colour: (*to_rgb(colour), 1) for colour in {box.colour for box in boxes}}
    paint = np.array([colours[box.colour] for box in boxes])
    # Each corner is spread over its four pixels. Sums along both axes then give exact areas, in linear time.
    sums = np.zeros((height + 2, width + 2, 4))
    for i, j, down, right in product((0, 1), repeat=4):
        weight = (-1) ** (i + j) * np.abs(1 - down - y[:, i] % 1) * np.abs(1 - right - x[:, j] % 1)
        np.add.at(sums, (y[:, i].astype(int) + down, x[:, j].astype(int) + right), paint * weight[:, None])
    sums = sums.cumsum(0).cumsum(1)[:height, :width]
    covered = sums[..., 3:]
    pixels = np.concatenate([sums[..., :3] / np.maximum(covered, 1e-6), covered], axis=2) * (covered > 1e-3)
    return np.asarray(np.rint(np.clip(pixels, 0, 1) * 51) * 5, np.uint8)  # fewer shades make a smaller file
