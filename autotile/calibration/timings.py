"""Reads timings: a sweep's rows with a column `time_us`, or the operators of a profile from msprof."""

from __future__ import annotations

import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from autotile.calibration.operators import Operand, nest_of, operands
from autotile.errors import Error, InputError
from autotile.files import bare, read_text
from autotile.frontends.open_builder import OpenBuilder
from autotile.frontends.source import load_kernel, shipped_kernels
from autotile.records import records, whole_number

_PINS = ("tiles", "split", "copies", "cores")
_SWEEP = ("kernel", "time_us", "sizes", "target", *_PINS)
# Those of kernel_details.csv, with their names in op_summary.
_TITLES = {"type": "op type", "duration(us)": "task duration(us)", "accelerator core": "task type"}
_PROFILE = ("op type", "task duration(us)", "input shapes", "input data types", "output shapes", "output data types")
_FORMATS = "input formats"
_TIME = re.compile(r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?|\d+,\d+")
_UNTIMED = ("", "n/a", "na", "nan", "-")

_Cells = Mapping[str, str]


class Timing(NamedTuple):
    place: str
    kernel: str  # a name, a path or source text
    sizes: dict[str, int]
    bands: tuple[dict[str, list[int]], ...]  # the tiles that ran, if they are known
    pins: dict[str, Any]  # any other keywords of `tile`
    time_us: float
    target: str = ""

    @property
    def problem(self) -> str:
        """Rows of one problem are held out together."""
        return repr((self.kernel, self.sizes))


def read_timings(path: Path, tell: Callable[[str], None]) -> list[Timing]:
    """Return the timed rows. Repeats of one count once, at their median."""
    rows = records(read_text(path), str(path), {*_SWEEP, *_TITLES, *_PROFILE}, 2, "kernel,sizes,tiles,time_us")
    place, header = next(rows)
    titles = [_TITLES.get(title, title) for title in (bare(title).lower() for title in header)]
    if twice := [title for title, count in Counter(titles).items() if count > 1 and title in (*_SWEEP, *_PROFILE)]:
        raise InputError(f"two columns give {twice[0]}", place)
    profile = "kernel" not in titles
    if missing := [
        title for title in (_PROFILE if profile and "op type" in titles else _SWEEP[:2]) if title not in titles
    ]:
        hint = "profile with shapes recorded" if "op type" in titles else "each row needs a kernel and its time_us"
        raise InputError(f"there is no column {missing[0]}; {hint}", place)
    cells = ((place, _named(titles, row, place)) for place, row in rows)
    repeats: dict[str, list[Timing]] = defaultdict(list)
    for timing in _of_profile(cells, tell) if profile else _of_sweep(cells, titles, path.parent, tell):
        repeats[repr(timing._replace(place="", time_us=0))].append(timing)
    return [same[0]._replace(time_us=statistics.median(t.time_us for t in same)) for same in repeats.values()]


def _named(titles: list[str], row: list[str], place: str) -> _Cells:
    if any(row[len(titles) :]):
        raise InputError(f"the header has {len(titles)} cells, and this row has {len(row)}", place)
    return defaultdict(str, zip(titles, row, strict=False))


def _microseconds(text: str, place: str) -> float | None:
    """Return None for a row that was not timed."""
    if (number := bare(text)).lower() in _UNTIMED:
        return None
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", number):
        raise InputError(
            f"the time {number} may have a decimal comma or one for thousands; write it with neither", place
        )
    if not _TIME.fullmatch(number):
        raise InputError(f"the time is {text[:40]!r}; write microseconds as a plain number", place)
    return float(number.replace(",", "."))


def _of_sweep(
    rows: Iterator[tuple[str, _Cells]], titles: list[str], folder: Path, tell: Callable[[str], None]
) -> Iterator[Timing]:
    others = [title for title in titles if title and title not in _SWEEP]
    ignored, size_names = dict.fromkeys(others), cache(_size_names)
    for place, row in rows:
        if (time := _microseconds(row["time_us"], place)) is None:
            continue
        if not time or not row["kernel"]:
            raise InputError("the time is 0" if row["kernel"] else "the kernel is empty", place)
        kernel, pins = _found(row["kernel"].removeprefix("'"), folder), dict[str, Any]()
        for name in ("copies", "cores"):
            pins |= {name: _number(row[name], name, place)} if row[name] else {}
        if row["split"]:
            pins["split"] = "none" if row["split"].lower() == "none" else _numbers(row["split"], "split", place)
        bands = tuple(_pairs(band, "tiles", place) for band in row["tiles"].split(";") if band.strip())
        sizes = _numbers(row["sizes"], "sizes", place)
        for name in (name for name in (size_names(kernel) if others else ()) if name.lower() in others):
            ignored.pop(name.lower(), None)
            if (cell := row[name.lower()]) and sizes.setdefault(name, size := _number(cell, name, place)) != size:
                raise InputError(f"{name} is {size} in its own column, and {sizes[name]} under sizes", place)
        yield Timing(place, kernel, dict(sorted(sizes.items())), bands, pins, time, row["target"])
    if ignored and "point" not in titles:  # a sweep's own file has many, and lacks none
        tell(f"These columns are ignored: {', '.join(ignored)}.")


def _size_names(kernel: str) -> list[str]:
    """Return those that a column's title, in any letter case, can stand for."""
    try:
        names = list(load_kernel(kernel, {}, OpenBuilder()).sizes)
    except Error:  # planning the row will say so
        return []
    return [name for name in names if sum(other.lower() == name.lower() for other in names) == 1]


def _found(kernel: str, folder: Path) -> str:
    """Return one spelling for each kernel: a file here, one beside the table, or a shipped one's name."""
    for path in filter(os.path.isfile, [kernel, os.path.join(folder, kernel)]):
        return os.path.normpath(path)
    return kernel.lower() if kernel.lower() in shipped_kernels() else kernel


def _number(text: str, column: str, place: str) -> int:
    if (number := whole_number(text)) is None:
        raise InputError(f"{column} has {text[:40]!r}; write it in plain digits", place)
    return number


def _pairs(text: str, column: str, place: str) -> dict[str, list[int]]:
    """Return the numbers of a cell such as `m=128,128 k=256,64`."""
    entries = [entry.partition("=") for entry in re.sub(r"\s*([=,])\s*", r"\1", bare(text)).replace(";", " ").split()]
    if not all(name and sign for name, sign, _ in entries):
        raise InputError(f"{column} is {text[:40]!r}; write it as NAME=NUMBER, with spaces between", place)
    return {name: [_number(number, column, place) for number in numbers.split(",")] for name, _, numbers in entries}


def _numbers(text: str, column: str, place: str) -> dict[str, int]:
    found = _pairs(text, column, place)
    if several := [name for name, numbers in found.items() if len(numbers) > 1]:
        raise InputError(f"{column} gives {several[0]} several numbers", place)
    return {name: numbers[0] for name, numbers in found.items()}


def _of_profile(rows: Iterator[tuple[str, _Cells]], tell: Callable[[str], None]) -> Iterator[Timing]:
    unmatched = Counter[str]()
    for place, row in rows:
        given: list[list[Operand] | None] = [
            operands(row["input shapes"], row["input data types"], row[_FORMATS]),
            operands(row["output shapes"], row["output data types"], ""),
        ]
        text = given[0] and given[1] and nest_of(row["op type"], given[0], given[1])
        if text and "CPU" not in row["task type"].upper() and (time := _microseconds(row["task duration(us)"], place)):
            yield Timing(place, text, {}, (), {}, time)
        else:
            unmatched[row["op type"]] += 1
    if unmatched:
        most = ", ".join(name for name, _ in unmatched.most_common(4))
        tell(f"Rows that match no kernel are left out: {unmatched.total():,}, mostly of {most}.")
