"""Tensor expressions in TVM's syntax. Users import them as `autotile.te`."""

from __future__ import annotations

import builtins
import inspect
import numbers
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NoReturn

from autotile.errors import InputError
from autotile.ir.dtypes import INTEGER, REAL, DType, Kind, bool_, dtype_named, f32, i32, i64, limits, promote, survives
from autotile.ir.expr import LOGIC, signature

__all__ = [
    "Tensor", "abs", "all", "any", "compute", "const", "cos", "erf", "exp", "if_then_else", "log", "max", "min",
    "placeholder", "power", "reduce_axis", "round", "rsqrt", "sigmoid", "sin", "sqrt", "sum", "tanh", "var",
]  # fmt: skip

_BITWISE = {"bitand": "and", "bitor": "or", "bitnot": "not"}  # each with the logical operator that it means on bools


def _binary(op: str, swapped: bool = False) -> Callable[[Node, Any], Node]:
    return lambda a, b: call(op, b, a) if swapped else call(op, a, b)


class Node:
    """An expression. It stays a tree until the kernel is read, when sizes are known."""

    def __init__(self, op: str, args: Sequence[Node], dtype: DType, item: Any = None) -> None:
        self.op, self.args, self.type, self.item = op, tuple(args), dtype, item

    @property
    def dtype(self) -> str:
        return self.type.settled().name

    def astype(self, dtype: object) -> Node:
        return Node("cast", [self], dtype_named(dtype))

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", True)
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __and__, __rand__ = _binary("bitand"), _binary("bitand", True)
    __or__, __ror__ = _binary("bitor"), _binary("bitor", True)
    equal = _binary("eq")
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Node:
        return call("neg", self)

    def __abs__(self) -> Node:
        return call("abs", self)

    def __invert__(self) -> Node:
        return call("bitnot", self)

    def __bool__(self) -> NoReturn:
        raise InputError("an expression has no truth value in Python; use te.if_then_else, te.all or te.any")


class Axis(Node):
    """A loop over [start, stop)."""

    def __init__(self, name: str, start: object, stop: object) -> None:
        super().__init__("axis", (), INTEGER)
        self.name, self.start, self.stop = name, node(start), node(stop)


class ReduceAxis(Axis):
    """A loop from `reduce_axis`."""


class Tensor:
    """A placeholder, or the result of `compute`. Index it to get an element."""

    def __init__(
        self, name: str, shape: Sequence[Any], dtype: DType, axes: Sequence[Axis | None] = (), body: Node | None = None
    ) -> None:
        self.name, self.shape, self.type = name, tuple(shape), dtype
        self.axes, self.body = tuple(axes), body  # an axis of None is a dimension of 1 with no loop
        self.storage = self  # another tensor, if this one is computed in its place
        self.fractal = False

    @property
    def dtype(self) -> str:
        return self.type.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, indices: Any) -> Node:
        return self(*indices) if isinstance(indices, tuple | list) else self(indices)

    def __call__(self, *indices: object) -> Node:
        if len(indices) != self.ndim:
            raise InputError(f"{self.name} has {self.ndim} dimensions, not {len(indices)}")
        return Node("load", [node(index) for index in indices], self.type, self)

    def __iter__(self) -> NoReturn:
        raise TypeError("a tensor is not iterable")

    def __repr__(self) -> str:
        return f"Tensor({self.name}, {self.dtype})"


def node(value: object) -> Node:
    match value:
        case Node():
            return value
        case Tensor(ndim=0):
            return value()
        case bool():
            return Node("literal", (), bool_, value)
        case numbers.Integral():
            return Node("literal", (), INTEGER, int(value))
        case numbers.Real():
            return Node("literal", (), REAL, float(value))
    raise InputError(f"{value!r} is not a number or an element of a tensor")


def call(op: str, *args: object) -> Node:
    operands = [node(arg) for arg in args]
    kind = builtins.max(operand.type.kind for operand in operands)
    if op in _BITWISE and kind > Kind.INT:
        raise InputError("&, | and ~ take integers or conditions, not floats")
    if op in _BITWISE and kind is Kind.BOOL:
        op = _BITWISE[op]
    return Node(op, operands, signature(op, [_promoted(op, operands)] * len(operands))[1])


def _promoted(op: str, operands: Sequence[Node]) -> DType:
    """As in TVM, two operands of one type keep it, and an integer from Python or an axis is an int32."""
    common = signature(op, [operand.type for operand in operands])[0]
    values = operands[1:] if op == "select" else operands
    plain = [value for value in values if not value.type.bits]
    if op in LOGIC or not plain:
        return i32 if common == bool_ and op in ("add", "sub", "neg") else common
    if common.kind > Kind.INT:
        lost = builtins.any(value.op == "literal" and not survives(value.item, common) for value in plain)
        return f32 if lost else common
    if op == "pow" and not _never_negative(values[1]):
        return f32
    for literal in (value.item for value in plain if value.op == "literal"):
        least, most = limits(common.settled())
        if not least <= literal <= most:
            common = promote(common, i32 if builtins.abs(literal) < 1 << 31 else i64)
    keeps = op in ("min", "max", "select") and builtins.all(value.op == "literal" for value in plain)
    return i32 if 0 < common.bits < i32.bits and not keeps else common


def _never_negative(value: Node) -> bool:
    """Return True if the node's form alone shows that it is not negative."""
    if isinstance(value, Axis):
        return _never_negative(value.start)
    return value.item >= 0 if value.op == "literal" else value.op == "size" or value.type.unsigned


def _shape(shape: Any) -> tuple[Any, ...]:
    return (shape,) if isinstance(shape, Node | numbers.Number) else tuple(shape)


def placeholder(shape: Any, dtype: object = "float32", name: str = "placeholder") -> Tensor:
    """An input tensor."""
    return Tensor(name, _shape(shape), dtype_named(dtype))


def compute(shape: Any, fcompute: Callable[..., object], name: str = "compute", tag: str = "") -> Tensor:
    """The tensor whose elements `fcompute` gives. Its parameters name the loops; `tag` is ignored."""
    shape = _shape(shape)
    parameters = inspect.signature(fcompute).parameters.values()
    names = [p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    if builtins.any(p.kind is p.VAR_POSITIONAL for p in parameters):
        names += [f"i{k}" for k in range(len(names), len(shape))]
    if len(names) != len(shape):
        raise InputError(f"{name} has {len(shape)} dimensions, and its function takes {len(names)}")
    axes = [Axis(axis, 0, extent) for axis, extent in zip(names, shape, strict=True)]
    body = node(fcompute(*axes))
    return Tensor(name, shape, body.type.settled(), axes, body)


def reduce_axis(dom: tuple[object, object], name: str = "rv") -> Axis:
    """A loop over [dom[0], dom[1]) for `sum`, `max` or `min`."""
    if not isinstance(dom, tuple | list) or len(dom) != 2:
        raise InputError(f"the range of {name} is written (start, stop)")
    return ReduceAxis(name, *dom)


def var(name: str = "n", dtype: object = "int32") -> Node:
    """A size that `autotile.tile(..., sizes={name: ...})` binds."""
    return Node("size", (), INTEGER, name)


def const(value: float, dtype: object = None) -> Node:
    return node(value) if dtype is None else node(value).astype(dtype)


def reduction(op: str, value: object, axis: Axis | Sequence[Axis] | None) -> Node:
    axes = list(axis) if isinstance(axis, tuple | list) else [axis]
    if not builtins.all(isinstance(a, ReduceAxis) for a in axes):
        raise InputError("a reduction needs axis=, from te.reduce_axis")
    term = node(value)
    if op in ("add", "mul") and term.type.kind is Kind.BOOL:  # a sum of conditions counts them
        term = term.astype("int32")
    return Node("reduce", [term], term.type.settled(), (op, axes))


def sum(expr: object, axis: Axis | Sequence[Axis], where: object = None) -> Node:
    return reduction("add", expr if where is None else if_then_else(where, expr, 0), axis)


def _extremum(op: str, expr: object, other: Any) -> Node:
    """Return a reduction if `other` is an axis, as TVM allows, or else a binary max or min."""
    reduces = other is None or isinstance(other, list | tuple | ReduceAxis)
    return reduction(op, expr, other) if reduces else call(op, expr, other)


def max(expr: object, other: object = None, *, axis: Axis | Sequence[Axis] | None = None) -> Node:
    """The largest value over `axis`, or the larger of two values."""
    return _extremum("max", expr, other) if axis is None else reduction("max", expr, axis)


def min(expr: object, other: object = None, *, axis: Axis | Sequence[Axis] | None = None) -> Node:
    """The smallest value over `axis`, or the smaller of two values."""
    return _extremum("min", expr, other) if axis is None else reduction("min", expr, axis)


def if_then_else(condition: object, true: object, false: object) -> Node:
    """Under an affine condition, an arm need only be in bounds where it is chosen."""
    return call("select", condition, true, false)


def all(*conditions: object) -> Node:
    return reduce(_binary("and"), map(node, conditions))


def any(*conditions: object) -> Node:
    return reduce(_binary("or"), map(node, conditions))


def power(base: object, exponent: object) -> Node:
    return call("pow", base, exponent)


def sigmoid(x: object) -> Node:
    return 1 / (1 + call("exp", -node(x)))


def _unary(op: str) -> Callable[[object], Node]:
    return lambda x: call(op, x)


abs, round, exp, log, sqrt = map(_unary, ("abs", "round", "exp", "log", "sqrt"))
rsqrt, tanh, erf, sin, cos = map(_unary, ("rsqrt", "tanh", "erf", "sin", "cos"))
