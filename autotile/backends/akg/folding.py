"""How AKG merges neighbouring axes that no op tells apart."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from msgspec import structs

from autotile.backends.akg.graph import Graph, Op
from autotile.ir.graphs import Partition

Seam = tuple[str, int]  # between a tensor's axis and the one before it
_KEPT: Seam = ("", 0)


def kept_seams(graph: Graph) -> dict[str, tuple[int, ...]] | None:
    """Return, for each tensor, the axes that start a merged axis, or None if AKG merges nothing."""
    linked = Partition[Seam]()
    for op in graph.ops:
        if not (op.elementwise or op.reduces or op.name == "Transpose"):
            return None
        if op.elementwise and any(len(graph.shapes[x]) > len(graph.shapes[op.result]) for x in op.inputs):
            return None
        if op.elementwise and not graph.rankless.isdisjoint((*op.inputs, op.result)):
            return None
        for one, other in _links(graph, op):
            linked.join(one, other)
    names = dict.fromkeys(name for op in graph.ops for name in (*op.inputs, op.result))
    kept, seams = linked.find(_KEPT), {}
    for name in names:
        seams[name] = tuple(k for k in range(len(graph.shapes[name])) if not k or linked.find((name, k)) == kept)
    return seams if any(len(seams[name]) < len(graph.shapes[name]) for name in names) else None


def _links(graph: Graph, op: Op) -> Iterator[tuple[Seam, Seam]]:
    """Pairs of seams of which both are kept or neither."""
    result = graph.shapes[op.result]
    for name in op.inputs:
        shape = graph.shapes[name]
        places: list[int | None]  # of each axis in the result
        if op.reduces and result == (1,):  # AKG merges nothing in the operand of a full reduction
            yield from (((name, k), _KEPT) for k in range(len(shape)))
            return
        if op.reduces:
            kinds = [k in op.axes for k in range(len(shape))]
            count = itertools.count()
            places = [None if reduced and len(shape) > len(result) else next(count) for reduced in kinds]
        elif op.name == "Transpose":
            kinds, places = [False] * len(shape), [op.axes.index(k) for k in range(len(shape))]
        else:
            offset = len(result) - len(shape)
            kinds = [n == result[offset + k] for k, n in enumerate(shape)]
            places = [offset + k if any(kinds[: k + 1]) else None for k in range(len(shape))]
        for k, place in enumerate(places):
            before = places[k - 1] if k else None
            if k and kinds[k] == kinds[k - 1] and place is None:
                continue
            if k and kinds[k] == kinds[k - 1] and before is not None and place == before + 1:
                yield (name, k), (op.result, place)
            else:
                yield from (((name, k), _KEPT), ((op.result, place or 0), _KEPT))


def folded(graph: Graph) -> Graph:
    seams = kept_seams(graph)
    if seams is None:
        return graph
    result = graph.emptied()
    for name, starts in seams.items():
        shape = graph.shapes[name]
        result.shapes[name] = tuple(math.prod(shape[a:b]) for a, b in itertools.pairwise((*starts, len(shape))))
    for op in graph.ops:
        axes = (sum(start <= axis for start in seams[op.inputs[0]]) - 1 for axis in op.axes)
        result.ops.append(structs.replace(op, axes=tuple(dict.fromkeys(axes))))
    return result
