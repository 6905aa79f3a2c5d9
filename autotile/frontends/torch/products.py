"""ATen's matrix products, attention, convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from autotile.errors import InputError
from autotile.frontends.te import expressions as te
from autotile.frontends.torch.call import Call
from autotile.frontends.torch.values import Digits, Index, Value, common, converted, refined, whole
from autotile.frontends.torch.views import permuted, reshaped
from autotile.ir.dtypes import bool_
from autotile.ir.expr import identity


def _summed(term: te.Node, *loops: Digits) -> te.Node:
    axes = [axis for digits in loops for axis, _ in digits]
    return te.sum(term, axes) if axes else term


def _product(call: Call, a: Value, b: Value, bias: Value | None = None, alpha: float = 1, beta: float = 1) -> Value:
    graph = call.graph
    a = graph.stored(a if len(a.shape) > 1 else reshaped(call._replace(shape=(1, *a.shape)), a))
    b = graph.stored(b if len(b.shape) > 1 else reshaped(call._replace(shape=(*b.shape, 1)), b))
    batches = [x.shape[:-2] for x in (a, b)]
    batch = [max(sizes) for sizes in zip(*((1,) * (max(map(len, batches)) - len(s)) + s for s in batches), strict=True)]
    k = graph.loops(refined(a.shape[-1:], a.factors[-1], b.factors[-2])[0], "k")

    def element(index: Index) -> te.Node:
        *outer, m, n = index
        return _summed(a.broadcast([*outer, m, k]) * b.broadcast([*outer, k, n]), k)

    factors = [*common(batch, [a.factors[:-2], b.factors[:-2]]), a.factors[-2], b.factors[-1]]
    total = reshaped(call, graph.compute(factors, call.wide, element, "acc", "mn"))
    return _finished(call, total, bias if beta else None, alpha, beta)


def _finished(call: Call, total: Value, bias: Value | None, alpha: float = 1, beta: float = 1) -> Value:
    def element(acc: te.Node, shift: te.Node | None) -> te.Node:
        acc = acc if alpha == 1 else acc * alpha
        return acc if shift is None else acc + (shift if beta == 1 else shift * beta)

    plain = not bias and alpha == 1 and call.dtype == call.wide
    return total if plain else call.mapped(element, total, bias, dtype=call.wide)


def _linear(call: Call, x: Value, weight: Value, bias: Value | None = None) -> Value:
    return _product(call, x, permuted(call._replace(shape=weight.shape), weight, range(len(weight.shape))[::-1]), bias)


def _attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    """As in fused kernels, the weights are rounded before the second product, and their sum divides its result."""
    if dropout_p:
        raise InputError("dropout is random in training; export the module after eval()")
    graph, wide = call.graph, call.wide
    q, k, v = map(graph.stored, (query, key, value))
    mask, heads = attn_mask and graph.stored(attn_mask), k.shape[-3] if enable_gqa else 1
    outer = common(call.shape[:-2], (x.factors[:-2] for x in (q, *([] if enable_gqa else [k, v]))))
    outer[-1:] = [refined([math.prod(sizes)], sizes, [heads])[0] for sizes in outer[-1:]]
    rows, keys, columns = q.factors[-2], refined(k.shape[-2:-1], k.factors[-2], v.factors[-2])[0], v.factors[-1]
    scale = q.shape[-1] ** -0.5 if scale is None else scale

    def shared(index: Index) -> Index:
        """Several heads of queries read one of keys."""
        if not enable_gqa:
            return index
        return [*index[:-1], graph.regrouped(index[-1], [heads, call.shape[-3] // heads])[0]]

    def dot(index: Index) -> te.Node:
        e = graph.loops(q.factors[-1], "e")
        return _summed(q.broadcast([*index[:-1], e]) * k.broadcast([*shared(index[:-2]), index[-1], e]), e)

    dots = graph.compute([*outer, rows, keys], wide, dot, "dot", "hij")

    def score(index: Index) -> te.Node:
        found = dots.at(index) * scale if mask or scale <= 0 else dots.at(index)
        if mask and mask.dtype == bool_:
            found = te.if_then_else(mask.broadcast(index), found, -math.inf)
        elif mask:
            found = found + converted(mask.broadcast(index), wide)
        row, column = (te.node(graph.flat(digits)) for digits in index[-2:])
        return te.if_then_else(column <= row, found, -math.inf) if is_causal else found

    scores = graph.compute(dots.factors, wide, score, "score", "hij") if mask or is_causal or scale <= 0 else dots
    top = call.reduced("max", scores, [len(outer) + 1], wide)

    def weight(index: Index) -> te.Node:
        below = scores.at(index) - top.broadcast(index)
        return te.exp(below if mask or scale <= 0 else below * scale)

    weights = graph.compute(dots.factors, wide, weight, "weight", "hij")
    total = call.reduced("add", weights, [len(outer) + 1], wide)

    def weighted(index: Index) -> te.Node:
        j = graph.loops(keys, "j")
        return _summed(
            converted(weights.at([*index[:-1], j]), v.dtype) * v.broadcast([*shared(index[:-2]), j, index[-1]]), j
        )

    sums = graph.compute([*outer, rows, columns], wide, weighted, "acc", "hiw")

    def result(index: Index) -> te.Node:
        found = sums.at(index) / total.broadcast(index)
        return te.if_then_else(top.broadcast(index) == -math.inf, 0, found) if mask else found  # a row with no key

    # A token's heads lie side by side, as the projection that follows reads them.
    order = [*range(len(outer) - 1), len(outer), len(outer) - 1, len(outer) + 1] if outer else None
    return graph.compute(sums.factors, call.dtype, result, "", "hiw", order)


def _each(given: Any, count: int) -> list[int]:
    values = [given] if isinstance(given, int) else list(given)
    return values * count if len(values) == 1 else values


def _window(
    call: Call, x: Value, start: Index, places: Index, taps: Index, steps: Sequence[Sequence[int]], fill: float
) -> te.Node:
    """Return the element under a tap, or `fill` beyond the border. `steps` has the strides, pads and dilations."""
    graph, index, inside = call.graph, list(start), []
    sides = zip(x.shape[-len(taps) :], call.shape[-len(taps) :], places, taps, *steps, strict=True)
    for size, count, place, tap, stride, pad, dilation in sides:
        at = te.node(graph.flat(place) * stride + graph.flat(tap) * dilation - pad)
        reach = (count - 1) * stride + (math.prod(n for _, n in tap) - 1) * dilation - pad
        inside += [at >= 0, at < graph.sizes.formula(size)] if pad or reach >= size else []
        index.append([(at, size)])
    return te.if_then_else(te.all(*inside), x.at(index), converted(fill, x.dtype)) if inside else x.at(index)


def _convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: Any = 0,
) -> Value:
    if transposed:
        raise InputError("a transposed convolution is not read")
    graph, count = call.graph, len(weight.shape) - 2
    x, w, dilations = graph.stored(x), graph.stored(weight), _each(dilation, count)
    if isinstance(padding, str):
        padding = [
            (taps - 1) * step // 2 * (padding == "same") for taps, step in zip(w.shape[2:], dilations, strict=True)
        ]
    channel, taps = graph.loops(w.factors[1], "c"), [graph.loops(sizes, "r") for sizes in w.factors[2:]]
    steps, axis = (_each(stride, count), _each(padding, count), dilations), len(call.shape) - count - 1

    def element(index: Index) -> te.Node:
        group = graph.regrouped(index[axis], [groups, w.shape[0] // groups])[0]
        pixel = _window(call, x, [*index[:axis], [*group, *channel]], index[-count:], taps, steps, 0)
        return _summed(pixel * w.at([index[axis], channel, *taps]), channel, *taps)

    factors = whole(call.shape)
    factors[axis] = refined(w.shape[:1], [groups])[0]
    total = graph.compute(factors, call.wide, element, "acc", "no" + "dhw"[-count:])
    return _finished(call, total, bias and reshaped(call._replace(shape=(w.shape[0], *[1] * count)), bias))


def _pooled(
    op: str, call: Call, x: Value, kernel_size: Any, stride: Any = (), padding: Any = 0, **more: Any
) -> list[Value]:
    graph, window, x = call.graph, _each(kernel_size, 2), call.graph.stored(x)
    uneven = more.get("ceil_mode") or (any(_each(padding, 2)) and not more.get("count_include_pad", True))
    if op == "add" and uneven and not more.get("divisor_override"):
        raise InputError("an average over windows of unequal sizes is not read")
    taps = [graph.loops(sizes, "r") for sizes in whole(window)]
    steps = _each(stride or window, 2), _each(padding, 2), _each(more.get("dilation", 1), 2)
    dtype, axes = call.wide if op == "add" else call.dtype, [axis for digits in taps for axis, _ in digits]

    def element(index: Index) -> te.Node:
        term = _window(call, x, index[:-2], index[-2:], taps, steps, identity(op, x.dtype))
        return te.reduction(op, converted(term, dtype), axes) if axes else term

    found = graph.compute([*x.factors[:-2], *whole(call.shape[-2:])], dtype, element, loops="hw")
    count = more.get("divisor_override") or math.prod(window)
    return [call.mapped(lambda total: total / count, found) if op == "add" else found]


def _adaptive_average(call: Call, x: Value, output_size: Any) -> Any:
    if call.shape[-2:] == (1, 1):
        total = call.reduced("add", x, range(len(x.shape))[-2:], call.wide)
        count = te.node(math.prod(map(call.graph.sizes.formula, x.shape[-2:]))).astype(call.wide)
        return call.mapped(lambda each: each / count, total)
    if any(size % count for size, count in zip(x.shape[-2:], call.shape[-2:], strict=True)):
        raise InputError("an average over windows of unequal sizes is not read")
    return _pooled("add", call, x, [size // count for size, count in zip(x.shape[-2:], call.shape[-2:], strict=True)])


PRODUCTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "convolution"), _convolution),
    **dict.fromkeys(("max_pool2d", "max_pool2d_with_indices"), partial(_pooled, "max")),
    **dict.fromkeys(("adaptive_avg_pool2d", "_adaptive_avg_pool2d"), _adaptive_average),
    **dict.fromkeys(("mm", "bmm"), lambda call, x, mat2: _product(call, x, mat2)),
    "matmul": lambda call, x, other: _product(call, x, other),
    "addmm": lambda call, x, mat1, mat2, **scales: _product(call, mat1, mat2, x, **scales),
    "baddbmm": lambda call, x, batch1, batch2, **scales: _product(call, batch1, batch2, x, **scales),
    "linear": _linear,
    "avg_pool2d": partial(_pooled, "add"),
    "scaled_dot_product_attention": _attention,
}
