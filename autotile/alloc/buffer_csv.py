"""Reads and writes MiniMalloc's CSV of buffers. docs/guides/pack.md describes the columns."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from itertools import pairwise
from typing import NamedTuple

from autotile.alloc.blocks import Block, Piece
from autotile.errors import InputError
from autotile.files import csv_text
from autotile.records import records, whole_number

_REQUIRED = ("lower", "upper", "size")
_OPTIONAL = ("alignment", "offset", "hint", "gaps")
_OLDER = {"buffer": "id", "buffer_id": "id", "start": "lower", "begin": "lower", "end": "upper"}
_MEANINGS = {name: name for name in ("id", *_REQUIRED, *_OPTIONAL)} | _OLDER
_MAX_BYTES, _MAX_TIME = 1 << 40, 1 << 63
_GAP = re.compile(r"(-?[0-9]{1,30})-(-?[0-9]{1,30})(?:@([0-9]{1,30}):([0-9]{1,30}))?")


class Buffers(NamedTuple):
    blocks: list[Block]
    ids: list[str]
    places: list[str]  # of each row, for messages


class BufferFile(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    buffers: Buffers
    warnings: list[str]

    def with_offsets(self, offsets: Sequence[int]) -> str:
        at = [*self.header, "offset"].index("offset")
        text = io.StringIO()
        # The other columns were checked, and MiniMalloc must still read a gap such as -4--2.
        free = [_MEANINGS.get(title, "id") == "id" for title in self.header]
        rows = ([csv_text(c) if is_text else c for c, is_text in zip(row, free, strict=True)] for row in self.rows)
        cells = zip([[*map(csv_text, self.header)], *rows], ["offset", *offsets], strict=True)
        csv.writer(text, lineterminator="\n").writerows([*row[:at], offset, *row[at + 1 :]] for row, offset in cells)
        return text.getvalue().removesuffix("\n")


def read_csv(text: str, name: str) -> BufferFile:
    lines = records(text, name, _MEANINGS, 2, "id,lower,upper,size")
    place, header = next(lines)
    while not header[-1]:
        header.pop()
    header = [title.lower() if title.lower() in _MEANINGS else title for title in header]
    columns = _Columns(header, place)
    warnings = [
        f"{place}: the column {title!r} is only passed through; did you mean {close[0]!r}?"
        for title in header
        if title not in _MEANINGS
        and (close := get_close_matches(title.lower(), [n for n in _OPTIONAL if n not in header], 1, 0.7))
    ]
    rows, buffers = [], Buffers([], [], [])
    for place, row in lines:
        if len(row) < len(header) or any(row[len(header) :]):
            raise InputError(f"the header has {len(header)} cells, and this row has {len(row)}", place)
        rows.append(row[: len(header)])
        columns.read(row, place, buffers)
    if rows and buffers.ids[-1].lower() in ("total", "sum"):
        warnings.append(f"{place}: the row {buffers.ids[-1]!r} is placed as a buffer; delete it if it adds up the rest")
    return BufferFile(header, rows, buffers, warnings)


def read_mappings(entries: Iterable[object]) -> Buffers:
    """Read rows as `csv.DictReader` gives them, or with numbers for values and None for an empty cell."""
    buffers = Buffers([], [], [])
    for k, entry in enumerate(entries):
        place = f"buffers[{k}]"
        if not isinstance(entry, Mapping):
            raise InputError("it is not a mapping such as {'lower': 0, 'upper': 3, 'size': 64}", place)
        try:
            row = ["" if value is None else str(value).strip() for value in entry.values()]
        except ValueError:  # Python prints no integer of thousands of digits
            raise InputError("a number is far too large", place) from None
        _Columns([str(key).strip().lower() for key in entry], place).read(row, place, buffers)
    return buffers


class _Columns:
    def __init__(self, header: Sequence[str], place: str) -> None:
        self.header = header
        self.at: dict[str, int] = {}
        for k, title in enumerate(header):
            if title in _MEANINGS and (earlier := self.at.setdefault(_MEANINGS[title], k)) != k:
                raise InputError(f"two columns give {_MEANINGS[title]}: {header[earlier]!r} and {title!r}", place)
        if missing := [title for title in _REQUIRED if title not in self.at]:
            raise InputError(f"there is no column {missing[0]!r} among {_quoted(', '.join(header))}", place)
        self.inclusive = int("end" in header)

    def read(self, row: Sequence[str], place: str, into: Buffers) -> None:
        try:
            into.blocks.append(self._block(row))
        except InputError as error:
            raise InputError(error.cause, place) from None
        into.ids.append(row[self.at["id"]] if "id" in self.at else "")
        into.places.append(place)

    def _block(self, row: Sequence[str]) -> Block:
        lower, upper = (self._number(row, column, -_MAX_TIME, _MAX_TIME) for column in ("lower", "upper"))
        if upper + self.inclusive < lower:
            raise InputError(f"it ends at {upper}, before it starts at {lower}")
        size = self._number(row, "size", 0, _MAX_BYTES)
        given = {column for column in _OPTIONAL if column in self.at and row[self.at[column]]}
        align = self._number(row, "alignment", 1, _MAX_BYTES) if "alignment" in given else 1
        pin = self._number(row, "offset", 0, _MAX_BYTES) if "offset" in given else None
        hint = self._number(row, "hint", -_MAX_TIME, _MAX_TIME) if "hint" in given else -1
        if pin and pin % align:
            raise InputError(f"offset is {pin}, which is not a multiple of its alignment, {align}")
        block = Block(size, lower, upper + self.inclusive, align, pin, hint if hint >= 0 else None)
        return block._replace(gaps=self._gaps(row[self.at["gaps"]], block)) if "gaps" in given else block

    def _number(self, row: Sequence[str], column: str, least: int, most: int) -> int:
        title, text = self.header[self.at[column]], row[self.at[column]]
        if (number := whole_number(text)) is None:
            raise InputError(f"{title} is {_quoted(text) if text else 'empty'}; write a whole number, in plain digits")
        if number < least:
            raise InputError(f"{title} is {number}, and must be at least {least}")
        if number > most:
            raise InputError(f"{title} is over the limit of 2^{most.bit_length() - 1}")
        return number

    def _gaps(self, text: str, block: Block) -> tuple[Piece, ...]:
        gaps = []
        for word in text.split():
            if not (match := _GAP.fullmatch(word)):
                raise InputError(f"the gap {_quoted(word)} is not written as LOWER-UPPER or LOWER-UPPER@FROM:TO")
            start, end, low, high = map(int, match.groups("0"))
            gap = Piece(start, end + self.inclusive, low, high)
            if not block.alloc <= gap.start <= gap.end <= block.erase:
                raise InputError(f"the gap {word} is not an interval within the buffer's life")
            if not low <= high <= block.size:
                raise InputError(f"the window of the gap {word} is not a part of the buffer's {block.size} bytes")
            gaps.append((gap, word))
        gaps.sort()
        for (earlier, one), (later, other) in pairwise(gaps):
            if later.start < earlier.end:
                raise InputError(f"the gaps {one} and {other} overlap")
        return tuple(gap for gap, _ in gaps)


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 80 else f"{text[:77]}...")
