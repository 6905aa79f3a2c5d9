"""Graphs of problem A of the 2025 China Postgraduate Mathematical Contest in Modelling: nodes and edges.

A buffer is allocated just before its first user and freed just after its last. An ALLOC or FREE whose edges ask for
more than that stays in the graph, as an operation of no cycles that uses the buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from autotile.errors import Error, Position, refusal, unknown
from autotile.files import bare
from autotile.graph.readers.checks import MOST, check_count
from autotile.graph.records import VIEWS, ContestGraph, Link, Op, Tensor, pipe_name

CAPACITIES = {"L1": 4096, "UB": 1024, "L0A": 256, "L0B": 256, "L0C": 512}
LOAD, STORE = Link("MTE2", 0.5, 150), Link("MTE3", 0.5, 150)
PATHS = {key: link for name in ("L1", "UB", "L0C") for key, link in ((f"DDR->{name}", LOAD), (f"{name}->DDR", STORE))}
MARKER_PIPE = "SCALAR"  # for an ALLOC or FREE that stays

Number = Annotated[int, Meta(ge=0, le=MOST)]
Place = Position | str | None
Places = Callable[[int], Place]  # of a node or an edge, from its index in the file


class Node(Struct, rename="pascal", gc=False):
    id: Number
    op: str
    buf_id: Number | None = None
    size: Number | None = None
    type: str | None = None
    pipe: str | None = None
    cycles: Number | None = None
    bufs: tuple[Number, ...] | None = None


COLUMNS = {name.lower(): name for name in Node.__struct_encode_fields__}
_SPELLED = set(COLUMNS.values())


def read_contest(data: dict[str, Any], name: str, place: str | None) -> ContestGraph:
    lists = {str(key).lower(): value for key, value in data.items()}
    for key in ("Nodes", "Edges"):
        if not isinstance(lists.get(key.lower()), list | tuple):
            raise refusal("malformed", f"a contest graph needs a list under {key}", place)
    nodes = [_node(row, k, place) for k, row in enumerate(lists["nodes"])]
    try:
        edges = msgspec.convert(lists["edges"], list[tuple[Number, Number]], strict=False)
    except (msgspec.ValidationError, ValueError) as error:
        cause = str(error).replace("`", "").replace("$", "Edges")
        raise refusal("malformed", f"an edge is a pair of node ids: {cause}", place) from None
    return build_graph(nodes, edges, name, lambda _: place, lambda _: place)


def _node(row: Any, index: int, place: str | None) -> Node:
    if isinstance(row, dict) and isinstance(row.get("BufId"), list) and len(row["BufId"]) > 1:
        raise refusal("several_buffers", f"entry {index + 1} of Nodes has {len(row['BufId'])} BufIds", place)
    if isinstance(row, dict) and not row.keys() <= _SPELLED:
        row = {COLUMNS.get(str(key).lower(), key): value for key, value in row.items()}
    try:
        return msgspec.convert(row, Node, strict=False)
    except (msgspec.ValidationError, ValueError) as error:
        cause = str(error).replace("`", "").replace("$.", "")
    named = isinstance(row, dict) and type(row.get("Id")) is int and abs(row["Id"]) <= MOST
    who = f"node {row['Id']}" if named else f"entry {index + 1} of Nodes"
    raise refusal("bad_number" if ">=" in cause or "<=" in cause else "malformed", f"{who}: {cause}", place)


def build_graph(
    nodes: list[Node], edges: Sequence[tuple[int, int]], name: str, node_place: Places, edge_place: Places
) -> ContestGraph:
    def refuse(reason: str, node: Node, cause: str) -> Error:
        return refusal(reason, cause, node_place(next(k for k, other in enumerate(nodes) if other is node)))

    by_id, allocs, frees = _sort_out(nodes, refuse)
    check_count(len(nodes) - 2 * len(allocs), node_place(len(nodes) - 1) if nodes else None)
    before: dict[int, set[int]] = {number: set() for number in by_id}
    for k, (source, target) in enumerate(edges):
        if source not in before or target not in before:
            cause = f"the edge {source} -> {target} names node {target if source in before else source}"
            raise refusal("dangling", f"{cause}, which is not listed", edge_place(k))
        before[target].add(source)

    markers = {node.id: buffer for table in (allocs, frees) for buffer, node in table.items()}
    users: dict[int, set[int]] = {buffer: set() for buffer in allocs}
    for node in nodes:
        for buffer in () if node.id in markers else node.bufs or ():
            if buffer not in users:
                raise refuse("never_allocated", node, f"node {node.id} uses buffer {buffer}, which has no ALLOC")
            users[buffer].add(node.id)

    kept = _kept_markers(before, users, allocs, frees)
    for number in kept:
        buffer = markers[number]
        if number == allocs[buffer].id:
            for user in (*users[buffer], frees[buffer].id):
                before[user].add(number)
        else:
            before[number] |= users[buffer]
    if kept:
        try:
            TopologicalSorter(before).prepare()
        except CycleError as error:
            ring = error.args[1]
            path = " -> ".join(f"{number} ({by_id[number].op})" for number in ring[:12])
            path += " -> ..." if len(ring) > 12 else ""
            raise refuse("cycle", by_id[ring[0]], f"nodes wait for each other: {path}") from None

    ops = []
    for number in sorted(by_id):
        node, earlier = by_id[number], before[number]
        if number in markers and number not in kept:
            continue
        after = tuple([str(other) for other in sorted(earlier) if other not in markers or other in kept])
        inputs: list[str] = []
        outputs: list[str] = []
        if number in markers:
            (outputs if node.op == "ALLOC" else inputs).append(str(markers[number]))
            ops.append(Op(str(number), node.op.lower(), MARKER_PIPE, (*inputs,), (*outputs,), 0, after=after))
            continue
        for buffer in dict.fromkeys(node.bufs or ()):
            first = allocs[buffer].id in earlier or earlier.isdisjoint(users[buffer])
            (outputs if first else inputs).append(str(buffer))
        kind = node.op.lower()
        kind += "_" if kind in (*VIEWS, "call", "convert") else ""  # these kinds are reserved in our format
        ops.append(Op(str(number), kind, pipe_name(node.pipe or ""), (*inputs,), (*outputs,), node.cycles, after=after))

    buffers = sorted(allocs.items())
    return ContestGraph(
        tuple(Tensor(str(buffer), node.type or "", (node.size or 0,), "u8") for buffer, node in buffers),
        tuple(ops),
        name,
        capacities=dict(CAPACITIES),
        paths=dict(PATHS),
        coupled=True,
        nodes={str(buffer): (node.id, frees[buffer].id) for buffer, node in buffers},
    )


def _sort_out(
    nodes: list[Node], refuse: Callable[[str, Node, str], Error]
) -> tuple[dict[int, Node], dict[int, Node], dict[int, Node]]:
    """The nodes by id, and the ALLOC and FREE nodes by buffer."""
    by_id: dict[int, Node] = {}
    allocs: dict[int, Node] = {}
    frees: dict[int, Node] = {}
    for node in nodes:
        if by_id.setdefault(node.id, node) is not node:
            raise refuse("duplicate", node, f"two nodes have the id {node.id}")
        node.op = op = bare(node.op).upper()
        node.pipe = node.pipe and bare(node.pipe)
        if op not in ("ALLOC", "FREE"):
            if not op or not node.pipe or node.cycles is None:
                missing = "Op" if not op else "Pipe" if not node.pipe else "Cycles"
                raise refuse("malformed", node, f"node {node.id} ({op or 'unnamed'}) has no {missing}")
            if not (node.pipe.isascii() and node.pipe.isidentifier()):  # or a stray mark would add a pipe
                raise refuse("malformed", node, f"node {node.id} has the Pipe {node.pipe[:40]!r}, which is no name")
            continue
        named = {*(node.bufs or ()), node.buf_id} - {None} if node.bufs else ()
        if len(named) > 1:
            raise refuse("several_buffers", node, f"node {node.id} is one {op} for {len(named)} buffers")
        if node.buf_id is None or (op == "ALLOC" and (node.size is None or not node.type)):
            missing = "BufId" if node.buf_id is None else "Size" if node.size is None else "Type"
            raise refuse("malformed", node, f"node {node.id} ({op}) has no {missing}")
        if node.cycles:
            raise refuse("malformed", node, f"node {node.id} ({op}) cannot take cycles")
        node.type = node.type and bare(node.type).upper()
        if node.type and node.type not in CAPACITIES:
            raise refuse("malformed", node, f"node {node.id}: {unknown('Type', node.type, CAPACITIES).cause}")
        other = (allocs if op == "ALLOC" else frees).setdefault(node.buf_id, node)
        if other is not node:
            verb = "allocated" if op == "ALLOC" else "freed"
            raise refuse(f"{verb}_twice", node, f"buffer {node.buf_id} is {verb} by nodes {other.id} and {node.id}")
    for buffer, free in frees.items():
        alloc = allocs.get(buffer)
        if alloc is None:
            raise refuse("never_allocated", free, f"node {free.id} frees buffer {buffer}, which has no ALLOC")
        if free.size not in (None, alloc.size) or (free.type or alloc.type) != alloc.type:
            cause = f"nodes {alloc.id} and {free.id} disagree on the Size or Type of buffer {buffer}"
            raise refuse("malformed", free, cause)
    for buffer, alloc in allocs.items():
        if buffer not in frees:
            raise refuse("never_freed", alloc, f"node {alloc.id} allocates buffer {buffer}, which has no FREE")
    return by_id, allocs, frees


def _kept_markers(
    before: dict[int, set[int]], users: dict[int, set[int]], allocs: dict[int, Node], frees: dict[int, Node]
) -> set[int]:
    """The ALLOC and FREE nodes that cannot simply go with their buffer's first and last user."""
    allocated = {node.id: buffer for buffer, node in allocs.items()}
    freed = {node.id: buffer for buffer, node in frees.items()}
    kept = {node.id for buffer, node in allocs.items() if not users[buffer]}
    for target, sources in before.items():
        if sources and target in allocated:
            kept.add(target)
        ending = freed.get(target)
        for source in sources:
            starting = allocated.get(source)
            if starting is not None and starting == ending:
                continue
            if source in freed or (starting is not None and target not in users[starting]):
                kept.add(source)
            if ending is not None and source not in users[ending]:
                kept.add(target)
    return kept
