"""Tells what kind of tile graph it was given, and calls the reader for it."""

from __future__ import annotations

import gzip
import io
import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

import msgspec

from autotile.errors import InputError, Position, refusal, unknown
from autotile.files import MAX_BYTES, is_json, json_fault, read_stream, standard_input
from autotile.graph.readers.checks import check_graph
from autotile.graph.readers.contest import read_contest
from autotile.graph.readers.contest_csv import read_tables, table_kind
from autotile.graph.readers.records import read_records
from autotile.graph.records import Graph

_SUFFIXES = re.compile(r"(\.(json|csv|tsv|txt|gz))+$", re.I)
_TABLE = re.compile(r"(.*?)[ _.-]?(nodes|edges)(?:\.(?:csv|tsv|txt))?(?:\.gz)?", re.I | re.S)


def load_graph(source: object) -> Graph:
    """Read a graph from a path, `FILE:case`, `-` (standard input), a dict or a Graph. The content tells the format."""
    match source:
        case Graph():
            check_graph(source, None)
            return source
        case dict():
            return _read_json(source, "graph", None)
        case str() | os.PathLike():
            return _read_file(os.fsdecode(source))
    raise InputError(f"a {type(source).__name__} is not a tile graph")


def _read_file(name: str) -> Graph:
    if not name or "\n" in name or "\0" in name or (name.startswith("{") and not os.path.exists(name)):
        raise InputError("a tile graph is a path or a dict, not text; save it to a file")
    case = None
    before, _, after = name.rpartition(":")
    if (before == "-" or os.path.isfile(before)) and not os.path.exists(name):
        name, case = before, after
    path = Path(name)
    if name != "-" and (os.path.isdir(name) or not os.path.exists(name)) and (pair := _pair_at(path)):
        return _read_pair(*pair)
    place, stem = ("<stdin>", "graph") if name == "-" else (name, _SUFFIXES.sub("", path.name) or "graph")
    text = _text(name)
    # A table may have a comment for its title.
    kind = None if text.lstrip().startswith(("{", "[")) else table_kind(text)
    if kind is None and is_json(text):
        return _read_json(_pick(_parse(text, place), case, place), stem, place)
    if kind is None:
        found = "this is neither JSON nor a table with the columns Id, Op or StartNodeId, EndNodeId"
        raise refusal("malformed", found if text.strip() else "the file is empty", place)
    if case is not None:
        raise InputError(f"a table has no case {case!r}", place)
    if name == "-":
        raise InputError("a graph in CSV is two files; give the path of either", place)
    named = _TABLE.fullmatch(path.name)
    other = "edges" if kind == "nodes" else "nodes"
    partner = _tables(path.parent).get(named[1], {}).get(other) if named and named[2].lower() == kind else None
    if not named or not partner:
        raise InputError(f"these {kind} need their {other} beside them, as NAME_Nodes.csv and NAME_Edges.csv", place)
    return _read_pair(named[1], {kind: path, other: partner})


def _text(name: str) -> str:
    place = "<stdin>" if name == "-" else name
    try:
        if name == "-":
            data = standard_input().read(MAX_BYTES + 1)
        else:
            with open(name, "rb") as stream:
                data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}", place) from None
    if not data.startswith(b"\x1f\x8b") or len(data) > MAX_BYTES:
        return read_stream(io.BytesIO(data), place)
    try:
        inflated = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise refusal("malformed", f"the gzip data is damaged ({error})", place) from None
    return read_stream(io.BytesIO(inflated), place)


def _tables(folder: Path) -> dict[str, dict[str, Path]]:
    """The files in a folder that are named like tables of nodes or edges, by their common stem."""
    found: dict[str, dict[str, Path]] = {}
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return {}
    for name in names:
        if named := _TABLE.fullmatch(name):
            found.setdefault(named[1], {}).setdefault(named[2].lower(), folder / name)
    return found


def _pair_at(path: Path) -> tuple[str, dict[str, Path]] | None:
    """Return the stem and the two tables that a folder or a common stem names, or None."""
    if not os.path.isdir(path):
        stem = path.name.rstrip("_")
        files = _tables(path.parent).get(stem, {})
        return (stem, files) if len(files) == 2 else None
    pairs = {stem: files for stem, files in _tables(path).items() if len(files) == 2}
    if not pairs:
        raise InputError("this folder has no pair of NAME_Nodes.csv and NAME_Edges.csv", str(path))
    if len(pairs) > 1:
        raise InputError(f"this folder has {len(pairs)} graphs; pick one, as {path / min(pairs)}", str(path))
    return pairs.popitem()


def _read_pair(stem: str, files: dict[str, Path]) -> Graph:
    nodes, edges = str(files["nodes"]), str(files["edges"])
    name = stem or files["nodes"].resolve().parent.name or "graph"
    return read_tables(_text(nodes), nodes, _text(edges), edges, name)


def _parse(text: str, place: str) -> Any:
    def constant(word: str) -> None:
        raise refusal("bad_number", f"{word} is no number ({cause})", place)

    try:
        return msgspec.json.decode(text)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    try:
        json.loads(text, parse_constant=constant)  # slower, but it knows the line and column
    except json.JSONDecodeError as error:
        where = Position(place, error.lineno, error.colno)
        raise refusal("malformed", f"bad JSON: {json_fault(error)}", where) from None
    except (ValueError, RecursionError):
        pass
    raise refusal("malformed", cause, place)


def _pick(data: Any, case: str | None, place: str) -> dict[str, Any]:
    if isinstance(data, dict) and case is None:
        return data
    listed = data if isinstance(data, list) else [data]
    names = [item.get("name") if isinstance(item, dict) else None for item in listed]
    if not names or not all(isinstance(name, str) for name in names):
        raise refusal("malformed", "expected a graph, or a list of graphs that each have a name", place)
    if case is None and len(names) > 1:
        raise InputError(f"this is a list of {len(names)} graphs; pick one, as {place}:{names[0]}", place)
    if case is not None and case not in names:
        raise unknown("graph", case, map(str, names), place)
    if names.count(case) > 1:
        raise refusal("duplicate", f"two graphs are named {case!r}", place)
    picked: dict[str, Any] = listed[0 if case is None else names.index(case)]
    return picked


def _read_json(data: dict[str, Any], name: str, place: str | None) -> Graph:
    keys = {str(key).lower() for key in data}
    if keys & {"tensors", "ops"}:
        return read_records(data, name, place)
    if keys & {"nodes", "edges"}:
        return read_contest(data, name, place)
    raise refusal("malformed", "a tile graph has the keys tensors and ops, or Nodes and Edges", place)
