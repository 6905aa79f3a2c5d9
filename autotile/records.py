"""The rows of a CSV file as people save it: with any separator, a title above the header, and blank rows."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Container, Iterable, Iterator
from itertools import islice

from autotile.errors import InputError
from autotile.files import bare

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES, _MAX_COLUMNS = 100, 20_000
# pandas writes 64.0 in a column that has empty cells, and a spreadsheet 6.4E+01. 64.000 may mean thousands.
_NUMBER = re.compile(r"([+-]?[0-9]{1,30})(?:\.00?)?|0[xX]([0-9a-fA-F]{1,30})|([0-9])\.([0-9]{1,30})[eE]\+?([0-9]{1,2})")


def whole_number(text: str) -> int | None:
    if not (match := _NUMBER.fullmatch(bare(text))):
        return None
    if not match[3]:
        return int(match[1]) if match[1] else int(match[2], 16)
    digits, places = match[4], int(match[5])
    exact = len(digits) >= places and not digits[places:].strip("0")  # 1.04858E+06 may have been 1048576
    return int(match[3] + digits[:places]) if exact else None


def records(text: str, name: str, titles: Container[str], least: int, example: str) -> Iterator[tuple[str, list[str]]]:
    """The place and cells of each row that is not blank, from the header on. That has `least` of the `titles`."""
    lines = io.StringIO(text)
    skipped, delimiter = _find_header(lines, name, titles, least, example)
    lines.seek(0)
    reader = csv.reader(islice(lines, skipped, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield f"{name}:{line}", cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"this is not valid CSV: {error}", f"{name}:{line}") from None


def _find_header(lines: Iterable[str], name: str, titles: Container[str], least: int, example: str) -> tuple[int, str]:
    """How many lines come before it, and its delimiter. A title may come before it, but nothing like a row."""
    filled = ((number, line) for number, line in enumerate(lines) if line.strip())
    first = None
    for number, line in islice(filled, _MAX_TITLE_LINES):
        splits = {
            d: [cell.strip().strip('"').strip().lower() for cell in line.split(d, _MAX_COLUMNS)] for d in _DELIMITERS
        }
        known = {d: sum(cell in titles for cell in cells) for d, cells in splits.items()}
        if max(known.values()) >= least:
            return number, max(known, key=known.__getitem__)
        first = first or f"{name}:{number + 1}"
        if any(sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > 1 for cells in splits.values()):
            break
    cause = f"expected a header such as {example}, with commas, semicolons or tabs between the names"
    raise InputError(cause if first else f"it is empty; {cause}", first or name)
