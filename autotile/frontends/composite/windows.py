"""The operators of a composite description that slide a window over an image."""

from __future__ import annotations

import math
from collections.abc import Sequence

from autotile.errors import InputError
from autotile.frontends.composite.graph import Application, Index, Value
from autotile.frontends.te import expressions as te
from autotile.ir.dtypes import Kind, f32
from autotile.ir.expr import identity

_LOOPS = [f"d{k}" for k in range(4)]


def _pair(op: Application, name: str) -> list[int]:
    """Return the last two entries of an attribute, for rows and columns."""
    pair = [1, 1, *op.integers(name, [])][-2:]
    if min(pair) < 1:
        raise InputError(f"{name} is {pair}; each must be at least 1")
    return pair


def _positions(sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int], up: bool = False) -> list[int]:
    """Return how many windows fit along each padded side. With `up`, the last may be cut short."""
    return [(n - span + (step - 1) * up) // step + 1 for n, span, step in zip(sizes, spans, strides, strict=True)]


def conv2d(op: Application) -> Value:
    x, w = op.take(2)
    if {len(x.shape), len(w.shape), len(op.shape)} != {4}:
        raise InputError("only NHWC convolutions are read")
    stride, dilation = _pair(op, "stride"), _pair(op, "dilation")
    spans = [(taps - 1) * step + 1 for taps, step in zip(w.shape[1:3], dilation, strict=True)]
    name = "pad_list" if "pad_list" in op.op.attributes else "pad"
    if padded := any(pads := op.integers(name, [])):
        top, bottom, left, right = op.integers(name, count=4)
        sizes = [x.shape[1] + top + bottom, x.shape[2] + left + right]
        if name == "pad" and _positions(sizes, spans, stride) != list(op.shape[1:3]):  # it is in TVM's order
            top, left, bottom, right = pads
        rows, columns = _positions([x.shape[1] + top + bottom, x.shape[2] + left + right], spans, stride)
        op.expect([x.shape[0], rows, columns, w.shape[0]])
    r, s, c = (te.reduce_axis((0, w.shape[k]), f"d{k + 3}") for k in (1, 2, 3))

    def body(index: Index) -> te.Node:
        n, row, column, o = index
        row, column = row * stride[0] + r * dilation[0], column * stride[1] + s * dilation[1]
        pixel = x.padded([n, row - top, column - left, c]) if padded else x.at([n, row, column, c])
        return te.sum(pixel * w.at([o, r, s, c]), axis=[r, s, c])

    return op.accumulate(f32, body, _LOOPS)


def pool2d(op: Application) -> Value:
    """As in AKG, `pad` is top, left, bottom and right, and an average counts the padding."""
    (x,) = op.take(1)
    kind, layout = (str(op.attribute(name)).strip() for name in ("pool_type", "data_layout"))
    if kind.lower() not in ("max", "avg") or layout.upper() not in ("NHWC", "NCHW") or len(x.shape) != 4:
        raise InputError(f"only max and avg over NHWC or NCHW are read, not {kind} over {layout}")
    first = layout.upper().index("H")
    image, whole = x.shape[first : first + 2], op.flag("global")
    window, stride = (image, image) if whole else (_pair(op, "kernel_size"), _pair(op, "strides"))
    pads = [0] * 4 if whole or op.attribute("pad", None) is None else op.integers("pad")
    if len(pads) not in (2, 4):
        raise InputError(f"pad is {pads}, not 2 or 4 integers")
    sizes = [size + before + after for size, before, after in zip(image, pads[:2], pads[-2:], strict=True)]
    op.expect([*x.shape[:first], *_positions(sizes, window, stride, op.flag("round_mode")), *x.shape[first + 2 :]])
    taps = [te.reduce_axis((0, size), f"d{k}") for k, size in enumerate(window, 4)]
    reduction = "max" if kind.lower() == "max" else "add"

    def body(index: Index) -> te.Node:
        place = list(index)
        for k, (tap, step, before) in enumerate(zip(taps, stride, pads, strict=False), first):
            place[k] = place[k] * step + tap - before
        inside = not any(pads) and not op.flag("round_mode")
        neutral = te.const(identity(reduction, op.dtype), op.dtype)
        return te.reduction(reduction, x.at(place) if inside else x.padded(place, neutral), taps)

    if reduction == "max":
        return op.accumulate(op.dtype, body, _LOOPS)
    wide = f32 if op.dtype.kind is not Kind.FLOAT or op.dtype.bits < f32.bits else op.dtype
    total = op.graph.compute(f"{op.result.tensor_name}_acc", op.shape, wide, body)
    return op.compute(lambda index: total.at(index) / math.prod(window))
