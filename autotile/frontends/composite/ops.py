"""The meaning of each operator of a composite description, as a tensor expression."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from autotile.errors import InputError
from autotile.frontends.composite.graph import (
    Application,
    Index,
    Value,
    fractal_index,
    logical_index,
    logical_shape,
)
from autotile.frontends.composite.windows import conv2d, pool2d
from autotile.frontends.te import expressions as te
from autotile.ir.dtypes import Kind, f32, i32

Operator = Callable[[Application], Value]


def _elementwise(function: Callable[..., te.Node], arity: int | None) -> Operator:
    def operator(op: Application) -> Value:
        operands = op.take(arity or max(len(op.operands), 1))
        blocked = any(x.fractal for x in operands)

        def element(x: Value, index: Index) -> te.Node:
            if blocked and not x.fractal and len(x.shape) < len(op.shape) and math.prod(x.shape) > 1:
                # A plain operand beside a FRACTAL_NZ one broadcasts against the matrix, not the blocks.
                full = logical_shape(op.shape)
                sizes = zip(x.shape, full[-len(x.shape) :], strict=False)
                grown = tuple(n if 1 < size < n and n - size < op.shape[-1] else size for size, n in sizes)
                wide = x if grown == x.shape else Value(grown, x.padded)
                return wide.broadcast(logical_index(index), full)
            return x.broadcast(index, op.shape)

        return op.compute(lambda index: function(*(element(x, index) for x in operands)))

    return operator


def _clip(op: Application) -> Value:
    if len(op.operands) == 3:
        return _elementwise(lambda x, low, high: te.min(te.max(x, low), high), 3)(op)
    low, high = op.number("min_value"), op.number("max_value")
    return _elementwise(lambda x: te.min(te.max(x, low), high), 1)(op)


def _total(*terms: te.Node) -> te.Node:
    """Summed in pairs, which keeps hundreds of operands within the limit on nesting."""
    half = len(terms) // 2
    return _total(*terms[:half]) + _total(*terms[half:]) if half else terms[0]


def _divide(a: te.Node, b: te.Node) -> te.Node:
    """Return a / b. Integers are divided exactly, truncating towards zero."""
    return a / b if max(a.type.kind, b.type.kind) > Kind.INT else (a - te.call("fmod", a, b)) // b


def _reduce(kind: str, op: Application) -> Value:
    (x,) = op.take(1)
    rank = len(x.shape)
    reduced = sorted(set(op.axes("axis", rank, [], operand=1))) or list(range(rank))
    axes = {k: te.reduce_axis((0, x.shape[k]), f"d{k}") for k in reduced}
    kept = list(range(rank)) if len(op.shape) == rank else [k for k in range(rank) if k not in axes]
    op.expect([1 if k in axes else x.shape[k] for k in kept])
    wide = f32 if kind == "add" and op.dtype.kind is Kind.FLOAT and op.dtype.bits < f32.bits else op.dtype

    def body(index: Index) -> te.Node:
        place = dict(zip(kept, index, strict=False)) | axes
        return te.reduction(kind, x.at([place[k] for k in range(rank)]), list(axes.values()))

    return op.accumulate(wide, body, [None if k in axes else f"d{k}" for k in kept] or [None])


def _positive(x: te.Node) -> te.Node:
    return x if x.type.kind is Kind.BOOL else x > 0


def _any(op: Application) -> Value:
    (x,) = op.take(1)
    axes = [te.reduce_axis((0, size), f"d{k}") for k, size in enumerate(x.shape)]
    op.expect([1])
    return op.compute(lambda _: te.max(_positive(x.at(axes)).astype(op.dtype), axis=axes), [None])


def _matrix(x: Value, transposed: bool) -> Value:
    if len(x.shape) < 2:
        raise InputError(f"an operand of shape {list(x.shape)} is not a matrix")
    plain = Value(logical_shape(x.shape), lambda index: x.at(fractal_index(index))) if x.fractal else x
    if not transposed:
        return plain
    return Value((*plain.shape[:-2], *plain.shape[:-3:-1]), lambda i: plain.at([*i[:-2], i[-1], i[-2]]))


def _matmul(op: Application) -> Value:
    left, right, *bias = op.take(3 if len(op.operands) > 2 else 2)
    a, b = _matrix(left, op.flag("transpose_a")), _matrix(right, op.flag("transpose_b"))
    blocked = op.result.fractal
    shape = logical_shape(op.shape) if blocked else op.shape
    if (a.shape[-2], b.shape[-1], a.shape[-1]) != (*shape[-2:], b.shape[-2]):
        raise InputError(f"{list(a.shape)} times {list(b.shape)} does not give {list(shape)}")
    k = te.reduce_axis((0, a.shape[-1]), "k")
    wide = f32 if op.dtype.kind is Kind.FLOAT and op.dtype.bits <= f32.bits else op.dtype
    wide = i32 if wide.kind is Kind.INT and wide.bits < i32.bits else wide
    loops = [*(f"d{axis}" for axis in range(len(shape) - 2)), "m", "n"]

    def product(index: Index) -> te.Node:
        *batch, m, n = logical_index(index) if blocked else index
        x = a.broadcast([*batch, m, k], (*shape[:-2], *a.shape[-2:]))
        return te.sum(x * b.broadcast([*batch, k, n], (*shape[:-2], *b.shape[-2:])), axis=k)

    if not bias:
        return op.accumulate(wide, product, loops)
    total = op.graph.compute(f"{op.result.tensor_name}_acc", op.shape, wide, product, blocked, loops)
    row = bias[0].reshaped((math.prod(bias[0].shape),))
    if not 0 <= shape[-1] - row.shape[0] < (op.shape[-1] if blocked else 1):
        raise InputError(f"the bias has {row.shape[0]} elements for {shape[-1]} columns")
    element = row.at if row.shape[0] == shape[-1] else row.padded
    return op.compute(lambda i: total.at(i) + element((logical_index(i) if blocked else i)[-1:]), loops)


def _reshape(op: Application) -> Value:
    return op.take(1)[0].reshaped(op.shape).as_view()


def _broadcast(op: Application) -> Value:
    (x,) = op.take(1)
    return Value(op.shape, lambda index: x.broadcast(index, op.shape).astype(op.dtype))


def _tile(op: Application) -> Value:
    (x,) = op.take(1)
    x = x.reshaped((1,) * (len(op.shape) - len(x.shape)) + x.shape)
    if len(x.shape) != len(op.shape):
        raise InputError(f"shape {list(x.shape)} cannot be tiled to {list(op.shape)}")
    return op.compute(lambda index: x.at([i % size for i, size in zip(index, x.shape, strict=True)]))


def _transpose(op: Application) -> Value:
    (x,) = op.take(1)
    perm = op.axes("perm", len(x.shape), operand=1)
    if sorted(perm) != list(range(len(x.shape))):
        raise InputError(f"perm is {perm}, not a permutation of {len(x.shape)} axes")
    op.expect([x.shape[k] for k in perm])
    return op.compute(lambda index: x.at([index[perm.index(k)] for k in range(len(perm))]))


def _trans_data(op: Application) -> Value:
    (x,) = op.take(1)
    formats = op.attribute("src_format"), op.attribute("dst_format")
    if formats[1] == "FRACTAL_NZ" and len(op.shape) == len(x.shape) + 2 >= 4:
        element = x.at if logical_shape(op.shape) == x.shape else x.padded
        return op.compute(lambda index: element(logical_index(index)))
    if formats[0] == "FRACTAL_NZ" and len(x.shape) == len(op.shape) + 2 >= 4:
        return op.compute(lambda index: x.at(fractal_index(index)))
    raise InputError(f"cannot convert {list(x.shape)} from {formats[0]} to {formats[1]}")


def _pad(op: Application) -> Value:
    (x,) = op.take(1)
    head, tail = (op.integers(name, count=len(x.shape)) for name in ("head", "tail"))
    op.expect([sum(sizes) for sizes in zip(head, x.shape, tail, strict=True)])
    fill = op.attribute("pad_val", 0)
    return op.compute(lambda index: x.padded([i - h for i, h in zip(index, head, strict=True)], fill))


def _slice(op: Application) -> Value:
    (x,) = op.take(1)
    if any(any(op.integers(f"{mask}_mask", 0)) for mask in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")):
        raise InputError("slices with masks are not read")
    bounds = [op.integers(name, operand=k + 1) for k, name in enumerate(("begin", "end", "strides"))]
    if 0 in bounds[2]:
        raise InputError("a stride is 0")
    slices = [slice(*limits) for limits in zip(*bounds, strict=False)] + [slice(None)] * len(x.shape)
    ranges = [range(size)[part] for size, part in zip(x.shape, slices, strict=False)]
    op.expect([len(r) for r in ranges])
    return op.compute(lambda index: x.at([r.start + r.step * i for i, r in zip(index, ranges, strict=True)]))


def _concat(op: Application) -> Value:
    parts = op.take(max(len(op.operands), 1))
    axis = _axis(op, len(op.shape))
    if any(len(x.shape) != len(op.shape) for x in parts) or sum(x.shape[axis] for x in parts) != op.shape[axis]:
        raise InputError(f"the operands do not add up to {list(op.shape)}")

    def element(index: Index, parts: list[Value], start: int) -> te.Node:
        half = len(parts) // 2
        if not half:
            return parts[0].at([i - start if k == axis else i for k, i in enumerate(index)])
        middle = start + sum(x.shape[axis] for x in parts[:half])
        halves = element(index, parts[:half], start), element(index, parts[half:], middle)
        return te.if_then_else(index[axis] < middle, *halves)

    return op.compute(lambda index: element(index, parts, 0))


def _axis(op: Application, rank: int, default: int = 0, operand: int | None = None) -> int:
    op.integers("axis", default, operand, count=1)
    return op.axes("axis", rank, default, operand)[0]


def _gather(op: Application) -> Value:
    x, indices = op.take(2)
    axis = _axis(op, len(x.shape), operand=2)
    size, zero = x.shape[axis], te.const(0, op.dtype)

    def element(before: Index, index: te.Node, after: Index) -> te.Node:
        """Return the gathered element, or 0 for an index out of range."""
        if index.type.kind is not Kind.INT:
            raise InputError(f"the indices are {index.dtype}, not integers")
        if index.op == "cast" and index.args[0].op == "literal":
            return x.at([*before, int(known), *after]) if 0 <= (known := index.args[0].item) < size else zero
        return te.if_then_else((index >= 0) & (index < size), x.at([*before, index, *after]), zero)

    if len(op.shape) == len(x.shape) - 1:  # a scalar index is written as shape [1]
        op.expect([*x.shape[:axis], *x.shape[axis + 1 :]])
        return op.compute(lambda i: element(i[:axis], indices.reshaped((1,)).at([0]), i[axis:]))
    op.expect([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])
    end = axis + len(indices.shape)
    return op.compute(lambda i: element(i[:axis], indices.at(i[axis:end]), i[end:]))


def _one_hot(op: Application) -> Value:
    indices, *_, on, off = op.take(4 if len(op.operands) > 3 else 3)
    axis = _axis(op, len(op.shape), default=-1)
    indices = indices.reshaped((*op.shape[:axis], *op.shape[axis + 1 :]) or (1,))

    def element(index: Index) -> te.Node:
        hot = indices.at([*index[:axis], *index[axis + 1 :]] or [0]) == index[axis]
        return te.if_then_else(hot, on.broadcast(index, op.shape), off.broadcast(index, op.shape))

    return op.compute(element)


_UNARY = {name: name.lower() for name in ("Neg", "Abs", "Exp", "Log", "Sqrt", "Rsqrt", "Tanh", "Sin", "Cos")}
_UNARY |= {"Expm1": "expm1", "Log1p": "log1p", "Floor": "floor", "Ceil": "ceil"}
_UNARY |= {"Erf": "erf", "Round": "round", "IsNan": "isnan", "IsInf": "isinf", "LogicalNot": "not"}
_UNARY |= {"CReal": "real", "CImag": "imag"}
_BINARY = {"Add": "add", "TensorAdd": "add", "Sub": "sub", "Mul": "mul"}
_BINARY |= {"Pow": "pow", "Maximum": "max", "Minimum": "min", "FloorDiv": "floordiv", "FloorMod": "mod"}
_BINARY |= {"Greater": "gt", "GreaterEqual": "ge", "Less": "lt", "LessEqual": "le", "Equal": "eq", "NotEqual": "ne"}
_BINARY |= {"LogicalAnd": "and", "LogicalOr": "or", "Complex": "complex", "Mod": "fmod"}

OPERATORS: dict[str, Operator] = {
    **{name: _elementwise(partial(te.call, op), 1) for name, op in _UNARY.items()},
    **{name: _elementwise(partial(te.call, op), 2) for name, op in _BINARY.items()},
    "Div": _elementwise(_divide, 2),
    "RealDiv": _elementwise(_divide, 2),
    "AddN": _elementwise(_total, None),
    "Cast": _elementwise(lambda x: x, 1),  # every result is converted to its declared type
    "Reciprocal": _elementwise(lambda x: 1 / x, 1),
    "Relu": _elementwise(lambda x: te.max(x, 0), 1),
    "ReLU": _elementwise(lambda x: te.max(x, 0), 1),
    "Clip": _clip,
    "Sign": _elementwise(lambda x: (x > 0).astype(x.type) - (x < 0).astype(x.type), 1),
    "IsFinite": _elementwise(lambda x: abs(x) < math.inf, 1),
    "ZerosLike": _elementwise(lambda _: te.const(0), 1),
    "Select": _elementwise(te.if_then_else, 3),
    "SelectGT": _elementwise(lambda a, b, c, d: te.if_then_else(a > b, c, d), 4),
    "SelectLT": _elementwise(lambda a, b, c, d: te.if_then_else(a < b, c, d), 4),
    "ReduceSum": partial(_reduce, "add"),
    "ReduceProd": partial(_reduce, "mul"),
    "ReduceMax": partial(_reduce, "max"),
    "ReduceMin": partial(_reduce, "min"),
    "ElemAny": _any,
    "MatMul": _matmul,
    "BatchMatMul": _matmul,
    "Conv2D": conv2d,
    "Pool2D": pool2d,
    "Reshape": _reshape,
    "ExpandDims": _reshape,
    "EquivFormat": _reshape,
    "BroadcastTo": _broadcast,
    "Tile": _tile,
    "Transpose": _transpose,
    "TransData": _trans_data,
    "PadAkg": _pad,
    "UnPadAkg": lambda op: op.compute(op.take(1)[0].at),
    "StridedSlice": _slice,
    "Concat": _concat,
    "Gather": _gather,
    "OneHot": _one_hot,
}
