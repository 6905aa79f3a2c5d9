"""Which operation follows which, seen through views, assembles and operations in place."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from autotile.errors import refusal
from autotile.graph.records import VIEWS, ContestGraph, Graph, Tensor
from autotile.targets.schema import DDR


class Dependences(NamedTuple):
    """The predecessors of each operation. Operations are identified by their index in the graph."""

    direct: list[list[int]]  # views included
    real: dict[int, set[int]]  # among the operations that are not views, in a topological order


class Extent(NamedTuple):
    """Part of a buffer: a range of its elements in row-major order, and a box within that if it has one."""

    span: range
    box: tuple[range, ...] | None

    def __and__(self, other: Extent) -> Extent:
        box = tuple(map(_common, self.box, other.box)) if self.box and other.box else self.box or other.box
        return Extent(_common(self.span, other.span), box)

    def __bool__(self) -> bool:
        return bool(self.span) and all(self.box or ())


def _common(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _extent(tensor: Tensor, buffer: Tensor, reshaped: bool) -> Extent:
    start = tensor.first_element(buffer)
    offset = tensor.offset or (0,) * len(tensor.shape)
    box = tuple(range(low, low + count) for low, count in zip(offset, tensor.shape, strict=False))
    boxed = len(box) == len(buffer.shape) and all(r.stop <= n for r, n in zip(box, buffer.shape, strict=True))
    if boxed and not reshaped and tensor.type.bits == buffer.type.bits:
        last = sum((r.stop - 1) * math.prod(buffer.shape[axis + 1 :]) for axis, r in enumerate(box))
        return Extent(range(start, last + 1), box)
    return Extent(range(start, start - -tensor.bytes * 8 // buffer.type.bits), None)


def dependences(graph: Graph) -> Dependences:
    place = {op.name: k for k, op in enumerate(graph.ops)}
    direct = [[place[name] for name in op.after] for op in graph.ops]
    if not isinstance(graph, ContestGraph):
        tensors = {tensor.name: tensor for tensor in graph.tensors}
        producers = defaultdict(list)
        for k, op in enumerate(graph.ops):
            for name in op.outputs:
                producers[name].append(k)
        for k, op in enumerate(graph.ops):
            for name in op.inputs:
                if not producers[name] and (memory := tensors[name].memory) != DDR:
                    raise refusal("unwritten_input", f"{op.name} reads {name} in {memory}, which nothing writes")
                direct[k] += producers[name]
        _add_overwrites(graph, tensors, direct)

    behind: dict[int, set[int]] = {}
    for k in _topological(graph, direct):
        behind[k] = set()
        for other in direct[k]:
            behind[k].update(behind[other] if graph.ops[other].kind in VIEWS else (other,))
    real = {k: before for k, before in behind.items() if graph.ops[k].kind not in VIEWS}
    for k, before in real.items() if graph.fixed_order else ():
        if (later := max(before, default=k)) > k:
            late, early = graph.ops[later].name, graph.ops[k].name
            raise refusal("cycle", f"the fixed order lists {early} before {late}, which it has to follow")
    return Dependences(direct, real)


def _add_overwrites(graph: Graph, tensors: dict[str, Tensor], direct: list[list[int]]) -> None:
    """Make each in-place operation follow the other readers of the value that it overwrites, under any name."""
    updates = [
        (k, source, result)
        for k, op in enumerate(graph.ops)
        if op.kind not in VIEWS
        for source in op.inputs
        for result in op.outputs
        if tensors[source].buffer == tensors[result].buffer
    ]
    updated = {tensors[source].buffer for _, source, _ in updates}
    reshaped = {name for op in graph.ops if op.kind == "reshape" for name in op.outputs}
    extents = {t.name: _extent(t, tensors[t.buffer], t.name in reshaped) for t in graph.tensors if t.buffer in updated}

    # What each tensor shows: parts of the tensors that were really written.
    viewed = {name for op in graph.ops if op.kind in VIEWS for name in op.outputs}
    viewed -= {name for op in graph.ops if op.kind not in VIEWS for name in op.outputs}
    shows = {name: {} if name in viewed else {(name, extent): None} for name, extent in extents.items()}
    parts_read: dict[str, list[tuple[int, Extent]]] = defaultdict(list)  # by value
    readers = defaultdict(list)  # by name
    for k in _topological(graph, direct) if updates else ():
        op = graph.ops[k]
        for name in filter(extents.__contains__, op.inputs):
            if op.kind not in VIEWS:
                readers[name].append(k)
                for value, part in shows[name]:
                    parts_read[value].append((k, part))
                continue
            for result in op.outputs:
                parts = [(value, part & extents[result]) for value, part in shows[name]]
                shows[result].update({(value, part): None for value, part in parts if part})
    reads = {value: _Reads(parts) for value, parts in parts_read.items()}
    for k, source, result in updates:
        values = (value for value in dict(shows[source].keys()) if value in reads)
        others = [r for value in values for r in reads[value].touching(extents[result])]
        direct[k] += (r for r in (*readers[source], *others) if r != k)


class _Reads:
    """The parts of one value that operations read, sorted so that a tile's neighbours are found at once."""

    def __init__(self, parts: Iterable[tuple[int, Extent]]) -> None:
        self._parts = sorted(parts, key=lambda read: read[1].span.start)
        self._starts = [part.span.start for _, part in self._parts]
        self._longest = max(len(part.span) for _, part in self._parts)

    def touching(self, extent: Extent) -> list[int]:
        low, high = (bisect_left(self._starts, at) for at in (extent.span.start - self._longest, extent.span.stop))
        return [k for k, part in self._parts[low:high] if part & extent]


def topological_order(predecessors: Sequence[Collection[int]]) -> list[int]:
    """Return the nodes breadth first, each after its predecessors. Those on or behind a cycle are left out."""
    after, waiting = successors(predecessors), [len(before) for before in predecessors]
    order = [k for k, count in enumerate(waiting) if not count]
    for k in order:
        for other in after[k]:
            waiting[other] -= 1
            if not waiting[other]:
                order.append(other)
    return order


def _topological(graph: Graph, direct: Sequence[Collection[int]]) -> list[int]:
    """Return a topological order of the operations, or refuse the graph with one of its cycles."""
    if len(order := topological_order(direct)) == len(direct):
        return order
    stuck = set(range(len(direct))).difference(order)
    trail: dict[int, int] = {}
    k = min(stuck)
    while k not in trail:
        trail[k] = len(trail)
        k = next(other for other in direct[k] if other in stuck)
    names = [graph.ops[other].name for other in [*list(trail)[trail[k] :], k][::-1]]
    shown = names if len(names) <= 12 else [*names[:10], "...", names[-1]]
    raise refusal("cycle", f"each of these has to run before the next: {' -> '.join(shown)}")


def successors(predecessors: Sequence[Collection[int]]) -> list[list[int]]:
    after: list[list[int]] = [[] for _ in predecessors]
    for k, before in enumerate(predecessors):
        for other in before:
            after[other].append(k)
    return after
