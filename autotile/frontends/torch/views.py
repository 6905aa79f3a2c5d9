"""ATen's operators that only say where each element comes from."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from autotile.errors import InputError
from autotile.frontends.te import expressions as te
from autotile.frontends.torch.call import Call
from autotile.frontends.torch.values import Index, Value, common, converted, refined, whole


def reshaped(call: Call, x: Value, *_: Any, **__: Any) -> Value:
    if math.prod(call.shape) != math.prod(x.shape):
        raise InputError("a view has another number of elements than its tensor")
    if [n for n in x.shape if n != 1] != [n for n in call.shape if n != 1]:
        x = call.graph.stored(x)
    factors = refined(call.shape, [size for sizes in x.factors for size in sizes])
    return x.viewed(factors, lambda index: call.graph.regrouped([d for digits in index for d in digits], x.shape))


def permuted(call: Call, x: Value, dims: Sequence[int]) -> Value:
    order = [call.axis(dim) for dim in dims]
    places = [order.index(k) for k in range(len(x.shape))]
    return call.graph.stored(x).viewed([x.factors[k] for k in order], lambda index: [index[k] for k in places])


def _transposed(call: Call, x: Value, dim0: int = 0, dim1: int = -1) -> Value:
    swap = {call.axis(dim0): call.axis(dim1), call.axis(dim1): call.axis(dim0)}
    return permuted(call, x, [swap.get(k, k) for k in range(len(x.shape))])


def _expanded(call: Call, x: Value, *_: Any, **__: Any) -> Value:
    x = x if x.shape == call.shape else call.graph.stored(x)
    return Value(common(call.shape, [x.factors]), x.dtype, x.broadcast, x.work, x.stem)


def _part(call: Call, x: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
    graph, size = call.graph, x.shape[axis]
    if (start, count) == (0, size):
        return x
    first = graph.sizes.formula(size) + start if start < 0 else graph.sizes.formula(start)

    def source(index: Index) -> Index:
        return [*index[:axis], [(first + graph.flat(index[axis]) * step, size)], *index[axis + 1 :]]

    return graph.stored(x).viewed([*x.factors[:axis], *whole([count]), *x.factors[axis + 1 :]], source)


def _sliced(call: Call, x: Value, dim: int = 0, start: int | None = 0, end: Any = None, step: int = 1) -> Value:
    axis = call.axis(dim)
    return _part(call, x, axis, 0 if (start or 0) <= -x.shape[axis] else start or 0, call.shape[axis], step)


def _selected(call: Call, x: Value, dim: int, index: int) -> Value:
    return reshaped(call, _part(call, x, call.axis(dim, x), index, 1))


def _split(call: Call, x: Value, dim: int = 0, split_sizes: Sequence[int] = (), **_: Any) -> list[Value]:
    """Without `split_sizes`, all parts but the last are as long as the first."""
    axis = call.axis(dim)
    size, step = x.shape[axis], call.shape[axis]
    lengths = split_sizes or [min(step, size - start) for start in range(0, size, step)[:1024]]
    return [_part(call, x, axis, sum(lengths[:k]), length) for k, length in enumerate(lengths)]


def _unbound(call: Call, x: Value, dim: int = 0) -> list[Value]:
    return [_selected(call, x, dim, index) for index in range(x.shape[call.axis(dim, x)])[:1024]]


def _joined(call: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    axis, graph = call.axis(dim), call.graph
    parts = [x for x in tensors if 0 not in x.shape]

    def element(index: Index, parts: Sequence[Value], start: Any) -> te.Node:
        place, half = graph.flat(index[axis]), len(parts) // 2
        if not half:
            within = [*index[:axis], [(place - start, parts[0].shape[axis])], *index[axis + 1 :]]
            return converted(parts[0].at(within), call.dtype)
        middle = start + sum(graph.sizes.formula(x.shape[axis]) for x in parts[:half])
        return te.if_then_else(
            place < middle, element(index, parts[:half], start), element(index, parts[half:], middle)
        )

    factors = common(call.shape, ([() if k == axis else sizes for k, sizes in enumerate(x.factors)] for x in parts))
    return graph.lazy(factors, call.dtype, partial(element, parts=parts, start=0), 1 + sum(x.work for x in parts))


def _stacked(call: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    one = call._replace(shape=tuple(1 if k == call.axis(dim) else n for k, n in enumerate(call.shape)))
    return _joined(call, [reshaped(one, x) for x in tensors], dim)


def _embedding(call: Call, weight: Value, indices: Value, **_: Any) -> Value:
    table, rows = call.graph.stored(weight), call.graph.stored(indices)

    def element(index: Index) -> te.Node:
        return table.at([[(rows.at(index[:-1]), table.shape[0])], index[-1]])

    return call.graph.lazy([*rows.factors, table.factors[1]], call.dtype, element, 1)


_RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
# Their results share the memory of their operands, or may.
VIEWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((*_RESHAPES, "alias", "detach", "contiguous"), reshaped),
    **dict.fromkeys(("expand", "expand_as", "broadcast_to"), _expanded),
    **dict.fromkeys(("split", "split_with_sizes", "chunk"), _split),
    "permute": permuted,
    "transpose": _transposed,
    "t": _transposed,
    "slice": _sliced,
    "narrow": lambda call, x, dim, start, length: _sliced(call, x, dim, start),
    "select": _selected,
    "unbind": _unbound,
}
COPIES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("clone", "lift_fresh_copy"), reshaped),
    **dict.fromkeys(("cat", "concat"), _joined),
    "stack": _stacked,
    "embedding": _embedding,
}
