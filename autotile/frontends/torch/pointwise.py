"""ATen's elementwise operators, reductions and normalisations."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from autotile.errors import InputError
from autotile.frontends.te import expressions as te
from autotile.frontends.torch.call import Call
from autotile.frontends.torch.values import Index, Value, converted, whole
from autotile.frontends.torch.views import reshaped
from autotile.ir.dtypes import Kind, bool_, promote, u8, wrapped
from autotile.ir.expr import COMPARISONS, MATH

Operator = Callable[..., Any]


def _function(function: Callable[..., Any]) -> Operator:
    return lambda call, x, **named: call.mapped(partial(function, **named), x, dtype=call.wide, work=4)


def _exact(function: Callable[..., Any]) -> Operator:
    return lambda call, *operands, **named: call.arithmetic(function, *operands, *named.values())


def _added(function: Callable[[Any, Any], Any]) -> Operator:
    def added(call: Call, x: Any, other: Any, alpha: float = 1) -> Value:
        if alpha == 1:
            return call.arithmetic(function, x, other)
        return call.mapped(lambda a, b: function(a, alpha * b), x, other, dtype=call.wide, work=2)

    return added


def _divided(call: Call, x: Any, other: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise InputError("a division with a rounding_mode is not read")
    return call.arithmetic(operator.truediv, x, other)


def _power(call: Call, x: Any, exponent: Any) -> Value:
    if not isinstance(exponent, Value) and exponent in (2, 3):
        return call.mapped(lambda a: math.prod([a] * (int(exponent) - 1), start=a), x, dtype=call.wide)
    return call.mapped(te.power, x, exponent, dtype=call.wide, work=4)


def _gelu(x: te.Node, approximate: str = "none") -> te.Node:
    if approximate == "tanh":
        return 0.5 * x * (1 + te.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + te.erf(x * math.sqrt(0.5)))


def _clamped(call: Call, x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else call.arithmetic(te.max, x, min)
    return x if max is None else call.arithmetic(te.min, x, max)


def _compared(op: str, call: Call, x: Value, other: Any) -> Value:
    if type(other) is int and x.dtype.kind is Kind.INT and x.dtype.bits < 32:  # PyTorch converts the number
        other = wrapped(other, x.dtype)
    return call.mapped(
        partial(te.call, op), x, other, dtype=promote(x.dtype, other.dtype) if isinstance(other, Value) else None
    )


def _where(call: Call, x: Any, condition: Value, other: Any) -> Value:
    def chosen(test: te.Node, a: Any, b: Any) -> te.Node:
        return te.if_then_else(test, converted(a, call.dtype), converted(b, call.dtype))

    return call.mapped(chosen, condition, x, other)


def _cast(call: Call, x: Value, *_: Any, **__: Any) -> Value:
    """Widening is as cheap as a load, so it is done again by each reader."""
    return x if x.dtype == call.dtype else call.mapped(te.node, x, work=int(call.dtype.bits <= x.dtype.bits))


def _filled(call: Call, *_: Any, fill_value: Any = 0, s: Any = None, **__: Any) -> Value:
    return call.graph.lazy(whole(call.shape), call.dtype, partial(call.element, fill_value if s is None else s), 0)


def _counting(call: Call, start: Any = 0, step: Any = 1, **_: Any) -> Value:
    def element(index: Index) -> Any:
        return call.element(start, index) + call.graph.flat(index[0]) * step

    return call.graph.lazy(whole(call.shape), call.dtype, element, 0)


def _triangle(test: Callable[[Any, Any], Any], call: Call, x: Value, diagonal: int = 0) -> Value:
    def element(index: Index) -> te.Node:
        row, column = (te.node(call.graph.flat(digits)) for digits in index[-2:])
        return te.if_then_else(test(column - row, call.element(diagonal, index)), x.at(index), converted(0, x.dtype))

    return call.graph.lazy(x.factors, x.dtype, element, x.work + 1)


def _dropout(call: Call, x: Value, p: float, train: bool) -> Value:
    if train and p:
        raise InputError("dropout is random in training; export the module after eval()")
    return x


def _count(call: Call, x: Value, dims: Sequence[int]) -> Any:
    return math.prod(call.graph.sizes.formula(size) for k in dims for size in x.factors[k])


def _reduction(op: str, call: Call, x: Value, dim: Any = None, **_: Any) -> Value:
    dims = sorted({call.axis(k, x) for k in ([dim] if isinstance(dim, int) else dim or ())}) or range(len(x.shape))
    dims = [] if op in ("any", "all") and dim == [] else dims
    if op in ("any", "all"):
        found = call.reduced("max" if op == "any" else "min", x, dims, u8, lambda index: x.at(index) != 0)
    else:
        found = call.reduced(op.replace("mean", "add"), x, dims, call.wide if op in ("add", "mean") else call.dtype)
    scale = partial(operator.mul, 1 / te.node(_count(call, x, dims)).astype(call.wide)) if op == "mean" else te.node
    return call.mapped(scale, reshaped(call, found), work=int(op == "mean" or found.dtype != call.dtype))


def _softmax(logarithm: bool, call: Call, x: Value, dim: int, **_: Any) -> Value:
    x, dims, wide = call.graph.stored(x), [call.axis(dim)], call.wide
    top = call.reduced("max", x, dims, wide)
    if logarithm:
        total = call.reduced("add", x, dims, wide, lambda i: te.exp(converted(x.at(i), wide) - top.broadcast(i)))
        return call.mapped(lambda a, most, all_: a - most - te.log(all_), x, top, total, dtype=wide)
    weights = call.graph.compute(x.factors, wide, lambda i: te.exp(converted(x.at(i), wide) - top.broadcast(i)), "exp")
    return call.mapped(operator.truediv, weights, call.reduced("add", weights, dims, wide))


def _normalised(call: Call, x: Value, dims: Sequence[int], eps: float, centred: bool) -> tuple[Value | float, Value]:
    """Return the mean, and the reciprocal of the deviation from it."""
    wide, graph, count = call.wide, call.graph, te.node(_count(call, x, dims)).astype(call.wide)
    mean: Value | float = 0.0
    if centred:
        total = call.reduced("add", x, dims, wide)
        mean = graph.compute(total.factors, wide, lambda index: total.at(index) / count, "mean")

    def square(index: Index) -> te.Node:
        off = converted(x.at(index), wide)
        off = off - call.element(mean, index) if centred else off
        return off * off

    squares = call.reduced("add", x, dims, wide, square)
    return mean, graph.compute(squares.factors, wide, lambda index: te.rsqrt(squares.at(index) / count + eps), "rstd")


def _scaled(call: Call, x: Value, mean: Any, rstd: Value, weight: Value | None, bias: Value | None) -> Value:
    def element(a: te.Node, centre: Any, scale: te.Node, gain: Any, shift: Any) -> te.Node:
        found = (a - centre if isinstance(mean, Value) else a) * scale
        found = found if gain is None else found * gain
        return found if shift is None else found + shift

    return call.mapped(element, x, mean, rstd, weight, bias, dtype=call.wide, work=4)


def _layer_norm(
    centred: bool,
    call: Call,
    x: Value,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float | None = None,
    **_: Any,
) -> list[Value]:
    x, dims = call.graph.stored(x), range(len(x.shape))[-len(normalized_shape) :]
    usual = 1e-5 if centred else 2.0 ** (-52 if call.dtype.bits == 64 else -23)
    mean, rstd = _normalised(call, x, dims, usual if eps is None else eps, centred)
    return [_scaled(call, x, mean, rstd, weight, bias), *([mean, rstd] if isinstance(mean, Value) else [])]


def _batch_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    eps: float,
    training: bool = False,
    **_: Any,
) -> list[Value]:
    if training or not running_mean or not running_var:
        raise InputError("batch_norm is read with running statistics only; export the module after eval()")
    channels = call._replace(shape=(x.shape[1], *[1] * (len(x.shape) - 2)), dtype=call.wide)
    gain, shift, mean, variance = (
        each and reshaped(channels, each) for each in (weight, bias, running_mean, running_var)
    )
    scale = channels.mapped(lambda v, g: te.rsqrt(v + eps) * (1 if g is None else g), variance, gain, dtype=call.wide)
    scale = call.graph.stored(scale)
    shift = channels.mapped(lambda m, s, b: (0 if b is None else b) - m * s, mean, scale, shift, dtype=call.wide)
    return [call.mapped(lambda a, s, b: a * s + b, x, scale, shift, dtype=call.wide, work=2)]


def _logic(op: str) -> Operator:
    return lambda call, *operands, **named: call.mapped(partial(te.call, op), *operands, *named.values(), dtype=bool_)


POINTWISE: dict[str, Operator] = {
    **{name: _function(partial(te.call, name)) for name in MATH},
    **{name: _exact(partial(te.call, name)) for name in ("neg", "abs", "floor", "ceil", "round", "mul")},
    **{name: partial(_compared, name) for name in COMPARISONS},
    **{f"logical_{name}": _logic(name) for name in ("and", "or", "not")},
    **{f"bitwise_{name}": _exact(partial(te.call, f"bit{name}")) for name in ("and", "or", "xor", "not")},
    **{f"__{name}__": _exact(partial(te.call, f"bit{name}")) for name in ("and", "or")},
    **{name: partial(_reduction, op) for name, op in (("sum", "add"), ("amax", "max"), ("amin", "min"))},
    **{name: partial(_reduction, name) for name in ("mean", "any", "all")},
    **{name: partial(_softmax, "log" in name) for name in ("softmax", "_softmax", "log_softmax", "_log_softmax")},
    **{name: partial(_layer_norm, "layer" in name) for name in ("layer_norm", "native_layer_norm", "rms_norm")},
    **dict.fromkeys(("batch_norm", "_native_batch_norm_legit_no_training"), _batch_norm),
    **dict.fromkeys(("full", "full_like", "scalar_tensor", "zeros", "zeros_like", "new_zeros"), _filled),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), partial(_filled, fill_value=1)),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), _clamped),
    "add": _added(operator.add),
    "sub": _added(operator.sub),
    "rsub": lambda call, x, other, alpha=1: _added(operator.sub)(call, other, x, alpha),
    "div": _divided,
    "pow": _power,
    "square": partial(_power, exponent=2),
    "maximum": _exact(te.max),
    "minimum": _exact(te.min),
    "reciprocal": _function(lambda x: 1 / x),
    "sigmoid": _function(te.sigmoid),
    "silu": _function(lambda x: x / (1 + te.exp(-x))),
    "gelu": _function(_gelu),
    "relu": partial(_clamped, min=0),
    "hardtanh": lambda call, x, min_val=-1, max_val=1: _clamped(call, x, min_val, max_val),
    "leaky_relu": _function(lambda x, negative_slope=0.01: te.if_then_else(x > 0, x, x * negative_slope)),
    "where": _where,
    "masked_fill": lambda call, x, mask, value: _where(call, value, mask, x),
    "_to_copy": _cast,
    "arange": _counting,
    "tril": partial(_triangle, operator.le),
    "triu": partial(_triangle, operator.ge),
}
# These return their operand where they have nothing to do.
MAYBE_VIEWS: dict[str, Operator] = {"to": _cast, "type_as": _cast, "dropout": _dropout}
