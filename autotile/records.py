"""The rows of a CSV file as people save it: with any separator, a title above the header, and blank rows."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Container, Iterator
from itertools import islice

from autotile.errors import InputError
from autotile.files import bare

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES, _MAX_COLUMNS, _MAX_HEADER = 100, 20_000, 1 << 20
# pandas writes 64.0 in a column that has empty cells, and a spreadsheet 6.4E+01. 64.000 may mean thousands.
_NUMBER = re.compile(
    r"(?P<plain>[+-]?[0-9]{1,30})(?:\.00?)?|0[xX](?P<hex>[0-9a-fA-F]{1,30})"
    r"|\+?(?P<whole>[0-9]{1,30})(?:\.(?P<digits>[0-9]{1,30}))?[eE]\+?(?P<places>[0-9]{1,2})"
)


def whole_number(text: str, rounded: bool = False) -> int | None:
    """Return the integer in a cell, or None. 1.04858E+06 may have lost digits, so it is accepted only if `rounded`."""
    if not (match := _NUMBER.fullmatch(bare(text))):
        return None
    if not match["places"]:
        return int(match["plain"]) if match["plain"] else int(match["hex"], 16)
    digits, places = match["digits"] or "", int(match["places"])
    if digits[places:].strip("0") or (len(digits) < places and not rounded):
        return None
    return int(match["whole"] + digits[:places].ljust(places, "0"))


def first_lines(text: str) -> Iterator[tuple[int, dict[str, list[str]]]]:
    """Yield each line that may be the header: its number from 0, and its unquoted, lower-case cells by delimiter."""
    filled = ((number, line) for number, line in enumerate(io.StringIO(text)) if line.strip())
    for number, line in islice(filled, _MAX_TITLE_LINES):
        splits = {delimiter: line[:_MAX_HEADER].split(delimiter, _MAX_COLUMNS) for delimiter in _DELIMITERS}
        yield number, {d: [cell.strip().strip('"').strip().lower() for cell in cells] for d, cells in splits.items()}


def records(text: str, name: str, titles: Container[str], least: int, example: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the place and cells of each non-blank row, from the header: the first row with `least` of the `titles`."""
    skipped, delimiter = _find_header(text, name, titles, least, example)
    lines = islice(io.StringIO(text), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield f"{name}:{line}", cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"this is not valid CSV: {error}", f"{name}:{line}") from None


def _find_header(text: str, name: str, titles: Container[str], least: int, example: str) -> tuple[int, str]:
    """Return the number of lines before the header, and its delimiter. A title may precede it, but no row of data."""
    first = None
    for number, splits in first_lines(text):
        known = {d: sum(cell in titles for cell in cells) for d, cells in splits.items()}
        if max(known.values()) >= least:
            return number, max(known, key=known.__getitem__)
        first = first or f"{name}:{number + 1}"
        if any(sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > 1 for cells in splits.values()):
            break
    cause = f"expected a header such as {example}, with commas, semicolons or tabs between the names"
    raise InputError(cause if first else f"it is empty; {cause}", first or name)
