"""Aligned columns of text."""

from __future__ import annotations

import itertools
import unicodedata
from collections.abc import Iterable, Sequence


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Return a blank line, then aligned columns. A heading that starts with > is set flush right."""
    cells = [[(f"{cell:,}" if isinstance(cell, int) else str(cell)).split("\n") for cell in row] for row in rows]
    lines = [line for row in cells for line in itertools.zip_longest(*row, fillvalue="")]
    lines.insert(0, tuple(heading.lstrip(">") for heading in headings))
    widths = [max(map(_width, column)) for column in itertools.zip_longest(*lines, fillvalue="")]

    def padded(text: str, heading: str, width: int) -> str:
        gap = " " * (width - _width(text))
        return gap + text if heading.startswith(">") else text + gap

    return ["", *("  ".join(map(padded, line, headings, widths)).rstrip() for line in lines)] if cells else []


def _width(text: str) -> int:
    """Return the width on a terminal, where an East Asian character takes two columns."""
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
