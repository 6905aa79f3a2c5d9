"""Our own graph format: from parsed JSON to a Graph, with its names in their usual letter case."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from autotile.errors import refusal, unknown
from autotile.files import bare
from autotile.graph.readers.checks import check_count, check_graph
from autotile.graph.records import FORMAT, ContestGraph, Graph, Op, Part, Tensor, pipe_name

P = TypeVar("P", bound=Part)
V = TypeVar("V")

_MEMORIES = ("DDR", "UB", "L1", "L0A", "L0B", "L0C", "BT")
IGNORED = ("format", "about", "expect", "$schema")


def read_records(data: dict[str, Any], name: str, place: str | None) -> Graph:
    version = data.get("format", FORMAT)
    if version not in (FORMAT, str(FORMAT)):
        raise refusal("unsupported_format", f"this release reads format {FORMAT}, not {version!r:.40}", place)
    head = {"name": name} | {key: value for key, value in data.items() if key not in IGNORED}
    lists = {key: head[key] for key in ("tensors", "ops") if isinstance(head.get(key), list | tuple)}
    kind = ContestGraph if "nodes" in head else Graph
    graph = _convert(head | dict.fromkeys(lists, ()), kind, "the graph", None, place)
    check_count(len(lists["ops"]), place)

    spellings = {known.upper(): known for known in (*graph.capacities, *_MEMORIES)}

    def memory(text: str) -> str:
        usual = bare(text).upper()
        return text if text in graph.capacities and usual not in _MEMORIES else spellings.get(usual, text)

    def path(text: str) -> str:
        return "->".join(memory(end.strip()) for end in text.split("->"))

    graph = replace(
        graph,
        tensors=tuple(_tensor(row, k, memory, place) for k, row in enumerate(lists["tensors"])),
        ops=tuple(_op(row, k, place) for k, row in enumerate(lists["ops"])),
        capacities=_rekeyed(graph.capacities, memory, place),
        slots=_rekeyed(graph.slots, memory, place),
        alignment=_rekeyed(graph.alignment, memory, place),
        reserved=_rekeyed(graph.reserved, memory, place),
        paths=_rekeyed(
            {key: replace(link, pipe=pipe_name(link.pipe)) for key, link in graph.paths.items()}, path, place
        ),
    )
    check_graph(graph, place)
    return graph


def _convert(row: Any, kind: type[P], what: str, index: int | None, place: str | None) -> P:
    try:
        return msgspec.convert(row, kind, strict=False)
    except (msgspec.ValidationError, ValueError, OverflowError) as error:
        cause = str(error).replace("`", "").replace("$.", "")
    if isinstance(row, dict):
        strange = [key for key in row if key not in kind.__struct_fields__]
        cause = unknown("key", str(strange[0])[:80], kind.__struct_fields__).cause if strange else cause
    raise refusal("malformed", f"{what if index is None else _label(what, row, index)}: {cause}", place)


def _label(what: str, row: Any, index: int) -> str:
    name = row.get("name") if isinstance(row, dict) else None
    return f"{what} {name!r}" if isinstance(name, str) else f"{what} number {index + 1}"


def _tensor(row: Any, index: int, memory: Callable[[str], str], place: str | None) -> Tensor:
    requested = None
    if isinstance(row, dict):
        if "requested_memory" in row:
            row = dict(row)
            requested = row.pop("requested_memory")
        shape = row.get("shape")
        for extent in shape if isinstance(shape, list | tuple) else ():
            if type(extent) is not int and _is_symbolic(extent):
                cause = f"{_label('tensor', row, index)} has the extent {extent!r:.60} in its allocated shape"
                raise refusal("dynamic_shape", f"{cause}; give the largest, and symbols in valid_shape", place)
    tensor = _convert(row, Tensor, "tensor", index, place)
    actual = memory(tensor.memory)
    if requested is not None and memory(str(requested)) != actual:
        raise refusal("undecided_memory", f"tensor {tensor.name!r} is in {actual} but requested in {requested}", place)
    return replace(tensor, memory=actual, dtype=bare(tensor.dtype).lower())


def _is_symbolic(extent: object) -> bool:
    return extent is None or isinstance(extent, dict) or (isinstance(extent, str) and not extent.isdecimal())


def _op(row: Any, index: int, place: str | None) -> Op:
    op = _convert(row, Op, "operation", index, place)
    core = op.core and bare(op.core).lower()
    return replace(op, kind=bare(op.kind).lower(), pipe=op.pipe and pipe_name(op.pipe), core=core)


def _rekeyed(table: dict[str, V], spell: Callable[[str], str], place: str | None) -> dict[str, V]:
    spelled: dict[str, V] = {}
    for key, value in table.items():
        if spell(key) in spelled:
            raise refusal("duplicate", f"{spell(key)} is given twice, once as {key!r}", place)
        spelled[spell(key)] = value
    return spelled
