"""A contest graph as two tables: NAME_Nodes.csv and NAME_Edges.csv."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

from autotile.errors import Position, refusal
from autotile.graph.readers.checks import MOST, check_count
from autotile.graph.readers.contest import COLUMNS, Node, build_graph
from autotile.graph.records import MAX_OPS, ContestGraph
from autotile.records import first_lines, whole_number

_NEEDED = {"nodes": ("id", "op"), "edges": ("startnodeid", "endnodeid")}
_DECORATION = re.compile(r"[\s_\"']")
_ITEMS = re.compile(r"[^\s,;\[\]()]+")
_ROW = re.compile(r"^(?!#)[^0-9\n]*+[0-9]", re.M)


def table_kind(text: str) -> str | None:
    return next((kind for kind in _NEEDED if _header(text, kind)), None)


def _header(text: str, kind: str) -> tuple[int, str, list[str]] | None:
    """The header's line number, its delimiter and its columns."""
    for number, splits in first_lines(text):
        for delimiter, cells in splits.items():
            columns = [_DECORATION.sub("", cell) for cell in cells]
            if all(name in columns for name in _NEEDED[kind]):
                return number + 1, delimiter, columns
    return None


class _Table:
    def __init__(self, text: str, file: str, kind: str, wanted: list[str]) -> None:
        header = _header(text, kind)
        if header is None:
            expected = ",".join(COLUMNS.values()) if kind == "nodes" else "StartNodeId,EndNodeId"
            raise refusal("malformed", f"a table of {kind} starts with the header {expected}", file)
        self.text, self.file = text, file
        self.line, self.delimiter, self.columns = header
        self.lines: list[int] = []  # of the rows so far
        for name in wanted:
            if self.columns.count(name) > 1:
                raise refusal("duplicate", f"two columns are named {name}", Position(file, self.line, 1))
        self.picks = [self.columns.index(name) if name in self.columns else -1 for name in wanted]

    def rows(self) -> Iterator[list[str]]:
        """The wanted cells of each row that has any."""
        width, picks = len(self.columns), self.picks
        lines = islice(io.StringIO(self.text), self.line, None)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        try:
            for row in reader:
                if len(row) != width:
                    row = self._fitted(row, self.line + reader.line_num)
                row.append("")  # stands for an absent column
                cells = [row[k].strip() for k in picks]
                if any(cells) and not row[0].startswith("#"):
                    self.lines.append(self.line + reader.line_num)
                    yield cells
        except csv.Error as error:
            raise refusal("malformed", str(error), Position(self.file, self.line + reader.line_num, 1)) from None

    def _fitted(self, row: list[str], line: int) -> list[str]:
        width = len(self.columns)
        if self.columns[-1] == "bufs" and len(row) > width:
            return [*row[: width - 1], ",".join(row[width - 1 :])]  # a list that was typed without quotes
        if "".join(row[width:]).strip() and not row[0].startswith("#"):
            raise refusal("malformed", f"{len(row)} cells under {width} columns", Position(self.file, line, 1))
        return (row + [""] * width)[:width]

    def place(self, index: int) -> Position:
        return Position(self.file, self.lines[index], 1)

    def number(self, cell: str, column: str) -> int:
        if cell.isdecimal() and len(cell) < 13:
            return int(cell)
        if (number := whole_number(cell, rounded=True)) is None or not 0 <= number <= MOST:
            cause = f"{column} is {cell[:40]!r}; it must be a whole number from 0 to 2^40, without separators"
            raise refusal("bad_number", cause, self.place(-1))
        return number


def read_tables(nodes_text: str, nodes_file: str, edges_text: str, edges_file: str, name: str) -> ContestGraph:
    table = _Table(nodes_text, nodes_file, "nodes", list(COLUMNS))
    if table.picks[-1] < 0:
        raise refusal("malformed", "the column Bufs is missing", Position(nodes_file, table.line, 1))
    if nodes_text.count("\n") > MAX_OPS:  # counting rows is far quicker than reading them
        rows = nodes_text.split("\n", table.line)[-1].upper()
        check_count(sum(1 for _ in _ROW.finditer(rows)) - rows.count("ALLOC") - rows.count("FREE"), nodes_file)
    number, nodes = table.number, []
    for node_id, op, buffer, size, memory, pipe, cycles, used in table.rows():
        if not buffer.isdecimal() and len(_ITEMS.findall(buffer)) > 1:
            raise refusal("several_buffers", f"node {node_id} has the BufId {buffer[:40]!r}", table.place(-1))
        nodes.append(
            Node(
                number(node_id, "Id"),
                op,
                number(buffer, "BufId") if buffer else None,
                number(size, "Size") if size else None,
                memory,
                pipe,
                number(cycles, "Cycles") if cycles else None,
                tuple([number(item, "an entry of Bufs") for item in _ITEMS.findall(used)]) if used else None,
            )
        )
    links = _Table(edges_text, edges_file, "edges", list(_NEEDED["edges"]))
    edges = [(links.number(start, "StartNodeId"), links.number(end, "EndNodeId")) for start, end in links.rows()]
    return build_graph(nodes, edges, name, table.place, links.place)
