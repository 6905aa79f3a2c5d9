"""Matplotlib figures as inline SVG, laid out in pixels.

Matplotlib's own switches for real text and steady ids are global, so a renderer of ours does both. The browser then
sets the text, in any script, and no font here has to know it.
"""

from __future__ import annotations

import base64
import io
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import RendererSVG
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from autotile.report.html.markup import Html, tag, visible
from autotile.report.html.style import GREY, INK, MUTED

WIDTH = 1360
FONT = 12
_ID = re.compile(r'(?<=id=")[^"]+|(?<=url\(#)[^)]+|(?<=href="#)[^"]+')


def text_width(text: str, size: float = FONT) -> float:
    """An estimate, since the reader's fonts are unknown."""
    return size * sum(1 if unicodedata.east_asian_width(char) in "WF" else 0.58 for char in text)


def shortened(text: str, room: float, size: float = FONT) -> str:
    text = visible(text).replace("\n", " ")
    if text_width(text, size) <= room:
        return text
    text = text[: int(room / size * 2)]
    while text and text_width(f"{text}…", size) > room:
        text = text[:-1]
    return f"{text}…"


def brief(value: float) -> str:
    """
    >>> brief(950), brief(12500), brief(3e6)
    ('950', '12.5k', '3M')
    """
    power = sum(value >= 1000**n for n in range(1, 6))
    return f"{value / 1000**power:.6g}{' kMGTP'[power]}".strip()


def round_ticks(low: float, high: float, count: int) -> list[float]:
    found = MaxNLocator(count, steps=[1, 2, 5, 10], integer=True).tick_values(low, high)
    return [float(value) for value in found if low <= value <= high]


class Chart:
    def __init__(self, name: str, height: int, description: str) -> None:
        """`name` must be unique in the page. `description` is for screen readers."""
        self.name, self.height, self.description = name, height, description
        self.figure = Figure(figsize=(WIDTH / 72, height / 72), dpi=72, frameon=False)
        self.figure.set_layout_engine("none")

    def axes(self, left: float, top: float, width: float, height: float) -> Axes:
        bottom = self.height - top - height
        axes = self.figure.add_axes((left / WIDTH, bottom / self.height, width / WIDTH, height / self.height))
        axes.set_facecolor("none")
        axes.grid(False)
        axes.minorticks_off()
        axes.tick_params(length=0, pad=5, labelsize=FONT - 1, labelcolor=MUTED)
        axes.set(xticks=[], yticks=[])
        for side, spine in axes.spines.items():
            spine.set(visible=side in ("left", "bottom"), color=GREY, linewidth=1)
        return axes

    def text(self, left: float, top: float, text: str, **style: Any) -> None:
        style = {"size": FONT, "color": INK, "va": "center", "parse_math": False, **style}
        self.figure.text(left / WIDTH, 1 - top / self.height, text, **style)

    def svg(self) -> Html:
        out = io.StringIO()
        renderer: Any = _Renderer(WIDTH, self.height, out)  # type: ignore[no-untyped-call]
        self.figure.draw(renderer)
        renderer.finalize()
        text = out.getvalue()
        # Before the first group lie the date and a style for every element of the page.
        text = re.sub(r">\s*\n\s*<", "><", text[text.index("<g") : text.rindex("</svg>")])
        ids: dict[str, str] = {}

        def renamed(found: re.Match[str]) -> str:
            return ids.setdefault(found[0], f"{self.name}-{len(ids)}")

        def tidied(found: re.Match[str]) -> str:
            return re.sub(r"(\.\d\d)\d+|\s+(?=\s)", r"\1", _ID.sub(renamed, found[0])).replace("\n", " ")

        body = Html(re.sub("<[^>]*>", tidied, text).replace("<g></g>", ""))
        return tag("svg", body, viewBox=f"0 0 {WIDTH} {self.height}", role="img", **{"aria-label": self.description})


def label(axes: Axes, x: float, y: float, text: str, **style: Any) -> None:
    axes.text(x, y, text, **{"size": FONT - 1, "color": INK, "va": "center", "parse_math": False, **style})


def ticks(axis: Any, places: Sequence[float], labels: Sequence[str]) -> None:
    axis.set_ticks(places, labels, parse_math=False)


class Raster(Artist):
    """RGBA pixels, top row first, stretched over the axes."""

    def __init__(self, pixels: NDArray[np.uint8]) -> None:
        super().__init__()
        self.pixels = pixels

    def draw(self, renderer: Any) -> None:
        from PIL import Image  # matplotlib requires it

        assert self.axes
        data, box = io.BytesIO(), self.axes.bbox
        Image.fromarray(self.pixels).save(data, "PNG")
        place = {"x": box.x0, "y": renderer.height - box.y1, "width": box.width, "height": box.height}
        source = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
        attributes = {name: f"{value:.2f}" for name, value in place.items()}
        renderer.writer.element("image", href=source, preserveAspectRatio="none", **attributes)


class _Renderer(RendererSVG):
    writer: Any

    def open_group(self, s: str, gid: str | None = None) -> None:
        """An artist's gid is its tooltip."""
        self.writer.start("g", {"class": "at-tip"} if gid else {})
        if gid:
            self.writer.element("title", visible(gid))

    def get_text_width_height_descent(self, s: str, prop: Any, ismath: Any) -> tuple[float, float, float]:
        size = prop.get_size_in_points()
        return text_width(s, size), size, size * 0.22

    def draw_text(
        self, gc: Any, x: float, y: float, s: str, prop: Any, angle: float, ismath: Any = False, mtext: Any = None
    ) -> None:
        # It is anchored as it is aligned, so that an error in its estimated width does not move it.
        side = "center" if angle or mtext is None else mtext.get_horizontalalignment()
        anchor, share = {"left": ("start", 0), "center": ("middle", 0.5), "right": ("end", 1)}[side]
        along = text_width(s, prop.get_size_in_points()) * share
        x, y = x + along * math.cos(math.radians(angle)), y - along * math.sin(math.radians(angle))
        attributes = {"x": f"{x:.1f}", "y": f"{y:.1f}", "text-anchor": anchor, "fill": to_hex(gc.get_rgb())}
        attributes["font-size"] = f"{prop.get_size_in_points():g}"
        attributes |= {"font-weight": "700"} if prop.get_weight() == "bold" else {}
        attributes |= {"transform": f"rotate({-angle:g} {x:.1f} {y:.1f})"} if angle else {}
        self.writer.element("text", visible(s), attrib=attributes)

    def draw_tex(self, gc: Any, x: float, y: float, s: str, prop: Any, angle: float, *, mtext: Any = None) -> None:
        self.draw_text(gc, x, y, s, prop, angle, mtext=mtext)
