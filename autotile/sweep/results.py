"""The results, a row to a line. Rows are only ever appended, in order, so the file itself says where to resume."""

from __future__ import annotations

import csv
import io
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from autotile.errors import InputError
from autotile.files import csv_text
from autotile.sweep.points import FIELDS, Point, Row


class JsonLines:
    header = b""

    def line(self, row: Row) -> bytes:
        return json.dumps(row).encode() + b"\n"

    def row(self, line: bytes) -> Row:
        return dict(json.loads(line))

    def could_begin(self, line: bytes) -> bool:
        return line.startswith(b'{"kernel": '[: len(line)])


class Csv:
    """Each swept size also has a column of its own."""

    def __init__(self, sizes: Sequence[str]) -> None:
        at = FIELDS.index("sizes")
        self.columns = [*FIELDS[:at], *(name for name in sizes if name not in FIELDS), *FIELDS[at:]]
        self.header = self._line(self.columns)

    def line(self, row: Row) -> bytes:
        cells = row["sizes"] | row | {name: _pairs(row[name] or {}) for name in ("sizes", "peaks")}
        cells["tiles"] = "; ".join(map(_pairs, row["tiles"] or ()))
        return self._line(cells.get(name) for name in self.columns)

    def _line(self, cells: Iterable[object]) -> bytes:
        text = io.StringIO()
        plain = (
            csv_text("; ".join(map(str.strip, c.splitlines())).replace(":; ", ": ")) if isinstance(c, str) else c
            for c in cells
        )
        csv.writer(text, lineterminator="\n").writerow(plain)
        return text.getvalue().encode(errors="backslashreplace")

    def row(self, line: bytes) -> Row:
        row: Row = dict(zip(self.columns, next(csv.reader([line.decode()])), strict=True))
        return row | {name: int(row[name]) if row[name] else None for name in ("cycles", "ddr_bytes")}

    def could_begin(self, line: bytes) -> bool:
        return self.header.startswith(line)


def _pairs(values: Mapping[str, object]) -> str:
    return " ".join(f"{k}={','.join(map(str, v)) if isinstance(v, list) else v}" for k, v in values.items())


class ResultFile:
    def __init__(self, path: Path, form: Csv | JsonLines, overwrite: bool) -> None:
        self.path, self.form = path, form
        try:
            self.resumable = path.is_file() or not path.exists()  # a pipe or a device is only written
            self.file = path.open("a+b" if self.resumable else "wb")
        except OSError as error:
            raise InputError(f"cannot write it: {error.strerror}", str(path)) from None
        if sys.platform != "win32" and self.resumable:
            try:  # unlike flock, this lock is not passed on to workers
                self.file.seek(0)
                os.lockf(self.file.fileno(), os.F_TLOCK, 0)
            except (BlockingIOError, PermissionError):
                self.file.close()
                raise InputError("another sweep is writing to it", str(path)) from None
            except OSError:
                pass  # some network file systems have no locks
        if overwrite and self.resumable:
            self.file.truncate(0)

    def kept(self, points: Iterator[Point]) -> Iterator[tuple[Point, Row]]:
        """The rows that an earlier run left, which must be those of these points. A torn last line is dropped."""
        if not self.resumable:
            self.write(self.form.header)
            return
        self.file.seek(0)
        end = 0
        for number, line in enumerate(self.file, 1):
            if not line.endswith(b"\n") and (number > 1 or self.form.could_begin(line)):
                break
            if number == 1 and self.form.header:
                matches = line.removeprefix(b"\xef\xbb\xbf").rstrip() == self.form.header.rstrip()
            else:
                point, row = next(points, None), self._parsed(line)
                if matches := bool(point and row.get("point") in point.ids):
                    assert point
                    yield point, row
            if not matches:
                cause = "this is not from the same kernels, sizes, targets and options"
                raise InputError(f"{cause}; choose another -o, or pass --overwrite", f"{self.path}:{number}")
            end += len(line)
        self.file.truncate(end)
        self.write(b"" if end else self.form.header)

    def _parsed(self, line: bytes) -> Row:
        try:
            return self.form.row(line)
        except (ValueError, TypeError, csv.Error, RecursionError):
            return {}

    def write(self, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(self.file.fileno(), data) :]
        except OSError as error:
            raise InputError(f"cannot write it: {error.strerror}", str(self.path)) from None

    def close(self) -> None:
        self.file.close()
