"""Tensor expressions in TVM's syntax. Users import them as `autotile.te`."""

from __future__ import annotations

import builtins
import inspect
import numbers
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, NoReturn

from autotile.errors import InputError
from autotile.ir.dtypes import (
    INTEGER,
    LONG_NAMES,
    REAL,
    DType,
    Kind,
    bool_,
    computed,
    dtype_named,
    f32,
    i32,
    i64,
    largest,
    limits,
    promote,
    survives,
)
from autotile.ir.expr import BITWISE, LOGIC, NEGATIONS, SHIFTS, identity, signature

__all__ = [
    "Select", "Tensor", "abs", "all", "any", "ceil", "comm_reducer", "compute", "const", "cos", "erf", "exp", "exp2",
    "expm1", "floor", "floordiv", "floormod", "if_then_else", "indexdiv", "indexmod", "isinf", "isnan", "log", "log1p",
    "log2", "max", "max_value", "min", "min_value", "placeholder", "power", "reduce_axis", "round", "rsqrt", "sigmoid",
    "sin", "size_var", "sqrt", "sum", "tanh", "var",
]  # fmt: skip

_TVM_NAMES = {"float": "f32", "int": "i32", "uint": "u32", "uint1": "bool"}
_TVM_NAMES |= {"e4m3_float8": "f8e4m3", "e5m2_float8": "f8e5m2", "e2m1_float4": "f4e2m1"}


def _dtype(name: object) -> DType:
    return dtype_named(_TVM_NAMES.get(name, name) if isinstance(name, str) else name)


def _binary(op: str, swapped: bool = False) -> Callable[[Node, Any], Node]:
    return lambda a, b: call(op, b, a) if swapped else call(op, a, b)


class Node:
    """An expression. It stays a tree until the kernel is read, when sizes are known."""

    def __init__(self, op: str, args: Sequence[Node], dtype: DType, item: Any = None) -> None:
        self.op, self.args, self.type, self.item = op, tuple(args), dtype, item

    @property
    def dtype(self) -> str:
        return LONG_NAMES[self.type.settled()]

    def astype(self, dtype: object) -> Node:
        return Node("cast", [self], _dtype(dtype))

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
    __xor__, __rxor__ = _binary("bitxor"), _binary("bitxor", True)
    __lshift__, __rlshift__ = _binary("shl"), _binary("shl", True)
    __rshift__, __rrshift__ = _binary("shr"), _binary("shr", True)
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

    @property
    def var(self) -> Axis:
        """TVM tells an axis from its variable."""
        return self


class ReduceAxis(Axis):
    """A loop from `reduce_axis`."""


class Fold(NamedTuple):
    """A reduction of several values at once, or by a function of the user's."""

    axes: Sequence[Axis]
    starts: Sequence[Node]
    totals: Sequence[Node]  # they stand for the results so far
    steps: Sequence[Node]  # the next value of each


class Tensor:
    """A placeholder, or the result of `compute`. Index it to get an element."""

    def __init__(
        self, name: str, shape: Sequence[Any], dtype: DType, axes: Sequence[Axis | None] = (), body: Node | None = None
    ) -> None:
        self.name, self.shape, self.type = name, tuple(shape), dtype
        self.axes, self.body = tuple(axes), body  # an axis of None is a dimension of 1 with no loop
        self.storage = self  # another tensor, if this one is computed in its place
        self.fractal = False
        self.siblings: Sequence[Tensor] = ()  # all the results of its fold

    @property
    def dtype(self) -> str:
        return LONG_NAMES[self.type]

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
    if op in (*BITWISE, *SHIFTS) and kind > Kind.INT:
        raise InputError("&, |, ^, ~, << and >> take integers or conditions, not floats")
    if op in BITWISE and kind is Kind.BOOL:
        op = BITWISE[op]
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
    return Tensor(name, _shape(shape), _dtype("float32" if dtype is None else dtype))


def compute(
    shape: Any,
    fcompute: Callable[..., object],
    name: str = "compute",
    tag: str = "",
    attrs: object = None,
    varargs_names: Sequence[str] | None = None,
) -> Any:
    """The tensor whose elements `fcompute` gives, or a tuple of tensors if it gives several values.

    Its parameters name the loops. `tag` and `attrs` are hints to TVM's schedules, and are ignored.
    """
    shape = _shape(shape)
    parameters = inspect.signature(fcompute).parameters.values()
    names = [p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    if builtins.any(p.kind is p.VAR_POSITIONAL for p in parameters):
        names += varargs_names or [f"i{k}" for k in range(len(names), len(shape))]
    if len(names) != len(shape):
        raise InputError(f"{name} has {len(shape)} dimensions, and its function takes {len(names)}")
    axes = [Axis(axis, 0, extent) for axis, extent in zip(names, shape, strict=True)]
    given = fcompute(*axes)
    bodies = [node(body) for body in given] if isinstance(given, tuple | list) else [node(given)]
    names = [f"{name}_v{k}" for k in range(len(bodies))] if len(bodies) > 1 else [name]
    tensors = tuple(
        Tensor(own, shape, body.type.settled(), axes, body) for own, body in zip(names, bodies, strict=False)
    )
    if folds := [body.item for body in bodies if body.op == "fold"]:
        fold = folds[0][0]
        if [(id(each), place) for each, place in folds] != [(id(fold), k) for k in range(len(bodies))] or len(
            bodies
        ) != len(fold.steps):
            raise InputError(f"{name} must give all the results of one reducer, in their order")
        for tensor in tensors:
            tensor.siblings = tensors
    if not tensors:
        raise InputError(f"the function of {name} gives no value")
    return tensors if len(tensors) > 1 else tensors[0]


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


def size_var(name: str = "size", dtype: object = "int32") -> Node:
    return var(name, dtype)


def max_value(dtype: object) -> Node:
    """The largest finite value of a type."""
    named = _dtype(dtype)
    return const(largest(named) if named.kind >= Kind.FLOAT else limits(named)[1], named)


def min_value(dtype: object) -> Node:
    named = _dtype(dtype)
    return const(-largest(named) if named.kind >= Kind.FLOAT else limits(named)[0], named)


def _axes(axis: Axis | Sequence[Axis] | None) -> list[Axis]:
    axes = list(axis) if isinstance(axis, tuple | list) else [axis]
    if not builtins.all(isinstance(a, ReduceAxis) for a in axes):
        raise InputError("a reduction needs axis=, from te.reduce_axis")
    return [a for a in axes if isinstance(a, Axis)]


def reduction(
    op: str, value: object, axis: Axis | Sequence[Axis] | None, where: object = None, init: object = None
) -> Node:
    """Its arguments are the term, and what it starts from if that is given."""
    axes, term = _axes(axis), node(value)
    if op in ("add", "mul") and term.type.kind is Kind.BOOL:  # a sum of conditions counts them
        term = term.astype("int32")
    dtype = computed(term.type.settled())
    term = term if where is None else if_then_else(where, term, const(identity(op, dtype), dtype))
    starts = [] if init is None else init[:1] if isinstance(init, tuple | list) else [init]
    return Node("reduce", [term, *map(node, starts)], dtype, (op, axes))


def sum(expr: object, axis: Axis | Sequence[Axis], where: object = None, init: object = None) -> Node:
    return reduction("add", expr, axis, where, init)


def _extremum(op: str) -> Callable[..., Node]:
    def extremum(expr: object, *others: Any, axis: Any = None, where: object = None, init: object = None) -> Node:
        """The extreme value over `axis`, or of several values."""
        if axis is None and others and not isinstance(others[0], list | tuple | ReduceAxis):
            return reduce(_binary(op), others, node(expr))
        axis, where, init = (*others, *(axis, where, init)[len(others) :])[:3]
        return reduction(op, expr, axis, where, init)

    return extremum


max, min = _extremum("max"), _extremum("min")


def comm_reducer(fcombine: Callable[[Any, Any], Any], fidentity: Callable[..., Any], name: str = "reduce") -> Any:
    """Return a function like `sum`, which reduces one value or a tuple of them by a commutative `fcombine`."""

    def nodes(given: object, count: int, what: str) -> list[Node]:
        found = [node(each) for each in (given if isinstance(given, tuple | list) else [given])]
        if len(found) != count:
            raise InputError(f"{what} of {name} gives {len(found)} values for {count}")
        return found

    def reducer(expr: object, axis: Axis | Sequence[Axis], where: object = None, init: object = None) -> Any:
        several = isinstance(expr, tuple | list)
        terms = [node(each) for each in (expr if isinstance(expr, tuple | list) else [expr])]
        totals = [Node("total", (), computed(term.type.settled())) for term in terms]
        given = fidentity(*(total.dtype for total in totals)) if init is None else init
        starts = nodes(given, len(terms), "the identity" if init is None else "init")
        steps = nodes(fcombine(totals, terms) if several else fcombine(totals[0], terms[0]), len(terms), "the function")
        operands = sorted(map(id, steps[0].args)) == sorted(map(id, (totals[0], terms[0])))
        if len(terms) == 1 and operands and steps[0].op in ("add", "mul", "max", "min"):
            return reduction(steps[0].op, terms[0], axis, where, starts[0])
        steps = [_taking(step, total) for step, total in zip(steps, totals, strict=True)]
        if where is not None:
            steps = [if_then_else(where, step, total) for step, total in zip(steps, totals, strict=True)]
        fold = Fold(_axes(axis), starts, totals, steps)
        results = tuple(Node("fold", [*starts, *steps], total.type, (fold, k)) for k, total in enumerate(totals))
        return results if several else results[0]

    return reducer


def _taking(step: Node, total: Node) -> Node:
    """Turn a test for keeping the total into one for replacing it. They differ on NaN, where neither commutes."""
    if step.op == "select" and step.args[1] is total and (test := step.args[0]).op in NEGATIONS:
        return if_then_else(call(NEGATIONS[test.op], *test.args), step.args[2], total)
    return step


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
exp2, log2, expm1, log1p = map(_unary, ("exp2", "log2", "expm1", "log1p"))
floor, ceil, isnan, isinf = map(_unary, ("floor", "ceil", "isnan", "isinf"))
indexdiv = floordiv = _binary("floordiv")
indexmod = floormod = _binary("mod")
Select = if_then_else
