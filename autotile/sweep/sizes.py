"""The sizes of a sweep: lists and ranges from the command line, and rows of a CSV."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from autotile.errors import InputError, unknown
from autotile.files import read_text
from autotile.records import records, whole_number

_ITEM = re.compile(r"(-?\d{1,18})(?:\.\.(-?\d{1,18})(?:([*x+])(\d{1,18}))?)?")


class Values(NamedTuple):
    """Runs of sizes, one after another. A long range takes no memory."""

    runs: list[Sequence[int]]

    @property
    def length(self) -> int:
        return sum(map(len, self.runs))

    def at(self, place: int) -> int:
        for run in self.runs:
            if place < len(run):
                return run[place]
            place -= len(run)
        raise IndexError(place)


def size_lists(entries: Sequence[str]) -> dict[str, Values]:
    """From entries such as `M=48,777` and `N=128..8192*2`. Those of one name are joined."""
    found: dict[str, Values] = {}
    for entry in entries:
        name, _, text = entry.replace(" ", "").partition("=")
        items = [_ITEM.fullmatch(item) for item in text.split(",")]
        if not name or not all(items):
            raise InputError("write it as M=48,777 or N=1..64, N=128..1024+128 or N=128..8192*2", f"-D {entry}")
        found.setdefault(name, Values([])).runs.extend(_run(item, f"-D {entry}") for item in items if item)
    return found


def _run(item: re.Match[str], place: str) -> Sequence[int]:
    first, last, step = int(item[1]), int(item[2] or item[1]), int(item[4] or 1)
    geometric = item[3] in ("*", "x")
    if last < first or step <= geometric or (geometric and first < 1):
        raise InputError(f"{item[0]} does not ascend", place)
    if not geometric:
        return range(first, last + 1, step)
    return [size for power in range(64) if (size := first * step**power) <= last]


class Shape(NamedTuple):
    sizes: dict[str, int]
    fault: str | None = None


def read_shapes(path: Path, known: Collection[str]) -> tuple[list[str], list[Shape], list[str]]:
    """The sizes that its columns give, a shape for each row, and warnings. `known` has the kernels' sizes."""
    spellings = {name.lower(): name for name in known}
    rows = records(read_text(path), str(path), spellings, 1, ",".join(known) or "M,N,K")
    place, header = next(rows)
    columns: dict[str, int] = {}
    warnings = []
    for at, title in enumerate(header):
        name = title if title in known else spellings.get(title.lower())
        if name is None and title:
            warnings.append(f"a column is left out: {unknown('size', title, known, place)}")
        elif name and columns.setdefault(name, at) != at:
            raise InputError(f"two columns give {name}", place)
    shapes = [_shape(row, columns, len(header), place) for place, row in rows]
    if not shapes:
        raise InputError("there is no row under the header", place)
    return list(columns), shapes, warnings


def _shape(row: list[str], columns: dict[str, int], width: int, place: str) -> Shape:
    if any(row[width:]):
        return Shape({}, f"{place}: the header has {width} cells, and this row has {len(row)}")
    sizes = {}
    for name, at in columns.items():
        text = row[at] if at < len(row) else ""
        if (size := whole_number(text)) is None:
            return Shape({}, f"{place}: {name} is {repr(text[:40]) if text else 'empty'}; write it in plain digits")
        sizes[name] = size
    return Shape(sizes)
