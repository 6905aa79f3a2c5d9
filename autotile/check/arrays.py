"""Executes one statement on many instances at once, in NumPy."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from autotile.ir.affine import Affine
from autotile.ir.conversions import unwidened
from autotile.ir.dtypes import LONG_NAMES, MINIFLOATS, DType, Kind, bf16, i4, u64
from autotile.ir.expr import Const, Expr, Load, Op, iterators, loads

Place = Sequence[range]  # the values of each variable
Coordinates = dict[int, Any]  # for each variable an integer, or an array with an entry for each point

NOT_IN_NUMPY = {i4: np.int8} | dict.fromkeys((bf16, *MINIFLOATS), np.float32)  # each with a type that holds it
_NAMED_AS_IN_NUMPY = "add mod fmod abs exp log sqrt tanh sin cos isnan isinf real imag exp2 log2 expm1 log1p floor ceil"
OPERATORS: dict[str, Any] = {name: getattr(np, name) for name in _NAMED_AS_IN_NUMPY.split()}
OPERATORS |= {"sub": np.subtract, "mul": np.multiply, "div": np.divide, "floordiv": np.floor_divide, "neg": np.negative}
OPERATORS |= {"max": np.maximum, "min": np.minimum, "select": np.where, "round": np.rint, "cast": np.asarray}
OPERATORS |= {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
OPERATORS |= {"eq": np.equal, "ne": np.not_equal, "and": np.logical_and, "or": np.logical_or, "not": np.logical_not}
OPERATORS |= {"rsqrt": lambda x: 1 / np.sqrt(x), "erf": np.vectorize(math.erf, otypes=[float])}
OPERATORS |= {"bitand": np.bitwise_and, "bitor": np.bitwise_or, "bitxor": np.bitwise_xor, "bitnot": np.invert}
OPERATORS |= {"shl": np.left_shift, "shr": np.right_shift}


def _power(base: Any, exponent: Any) -> Any:
    """A power. That of integers is exact, and is truncated towards zero if the exponent is negative."""
    if base.dtype.kind not in "iu":
        return np.float_power(base, exponent)
    fraction = (exponent < 0) & (np.abs(base) != 1)
    return np.where(fraction, 0, np.power(base, np.where(exponent < 0, exponent % 2, exponent)))


OPERATORS |= {"pow": _power, "complex": lambda a, b: a + 1j * b}


def numpy_type(dtype: DType) -> np.dtype[Any]:
    """A type of 4 bits takes a whole byte here."""
    if dtype not in NOT_IN_NUMPY:
        return np.dtype(LONG_NAMES[dtype])
    import ml_dtypes

    other: np.dtype[Any] = np.dtype(getattr(ml_dtypes, LONG_NAMES[dtype]))
    return other


def _widened(values: Any, dtype: DType) -> Any:
    """Narrow floats are computed in f32 and rounded, as vector units do; NumPy's own are slow."""
    if dtype == i4:
        return values.astype(np.int8)
    return values.astype(np.float32) if dtype.kind is Kind.FLOAT and 0 < dtype.bits <= 16 else values


def _summing_type(dtype: DType) -> type:
    return {Kind.FLOAT: np.float64, Kind.COMPLEX: np.complex128}.get(
        dtype.kind, np.uint64 if dtype == u64 else np.int64
    )


def strided(data: Any, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """A view into a contiguous array, in bytes. NumPy refuses one that reaches outside it."""
    return np.ndarray(shape, data.dtype, data.ravel("K").view(np.uint8), offset, strides)


def grid(place: Place, axes: Sequence[int]) -> Coordinates:
    """Open arrays for the variables in `axes`, and the first value of each of the others."""
    arrays = np.ix_(*(np.arange(place[k].start, place[k].stop) for k in axes))
    return {k: values.start for k, values in enumerate(place)} | dict(zip(axes, arrays, strict=True))


class Fault(Exception):
    """An element outside its tensor or buffer."""


class Array(NamedTuple):
    """`data[0, 0, ...]` is the tensor's element `origin`."""

    data: Any
    origin: Sequence[int]


class Evaluation:
    """Evaluates expressions at all points of a box, with a NumPy axis for each of `axes`, or at a list of points.

    Where a value is not used, as in the other arm of a condition, its subscripts may lie outside the array.
    They are clipped. With `strict`, an index from data that is used must be in range. With `bounded`, all must be.
    """

    def __init__(
        self,
        arrays: Mapping[str, Array],
        place: Place = (),
        axes: Sequence[int] = (),
        points: Coordinates | None = None,
        strict: bool = False,
        bounded: bool = False,
    ) -> None:
        """Listed `points` are numbered under the key -1, so that there is always one array."""
        self.arrays, self.place, self.axes, self.strict, self.bounded = arrays, place, axes, strict, bounded
        self.listed = points is not None
        self._points = points
        self._values: dict[Expr, Any] = {}

    @property
    def points(self) -> Coordinates:
        if self._points is None:
            self._points = grid(self.place, self.axes)
        return self._points

    @property
    def count(self) -> int:
        return len(self.points[-1]) if self.listed else math.prod(len(self.place[k]) for k in self.axes)

    def where(self, condition: Expr | None) -> Evaluation:
        """Return an evaluation over only the points at which a condition holds."""
        if condition is None or (keep := self.value(condition)).all():
            return self
        return self._listing(keep)

    def _listing(self, keep: Any) -> Evaluation:
        keys = [k for k, values in self.points.items() if np.ndim(values)]
        keep, *columns = np.broadcast_arrays(keep, *(self.points[k] for k in keys))
        chosen = {k: column[keep] for k, column in zip(keys, columns, strict=True)}
        points = self.points | chosen | {-1: np.arange(np.count_nonzero(keep))}
        return Evaluation(self.arrays, points=points, strict=self.strict, bounded=self.bounded)

    def value(self, node: Expr, used: Any = True) -> Any:
        """Return the value at each point. Subscripts are checked only at the points where `used` holds."""
        if used is not True:
            return self._evaluate(node, used)
        if node not in self._values:
            self._values[node] = self._evaluate(node, used)
        return self._values[node]

    def _evaluate(self, node: Expr, used: Any) -> Any:
        if isinstance(node, Affine):
            return np.asarray(node.evaluate(self.points))
        if isinstance(node, Const):
            return np.asarray(node.value).astype(numpy_type(node.dtype.settled()))
        if isinstance(node, Load):
            if (view := self._view(node)) is not None:
                return view
            return np.asarray(self.arrays[node.tensor].data[self.index(node, used, reading=True)])
        masks = [used] * len(node.args)
        if self.strict and node.op in ("select", "and", "or"):  # as in Python, only the chosen side counts
            first = self.value(node.args[0], used)
            masks[1:] = [used & (first != (node.op == "or")), used & ~first][: len(masks) - 1]
        args = [self.value(arg, mask) for arg, mask in zip(node.args, masks, strict=True)]
        if node.op not in ("cast", "select") or (node.op == "cast" and node.args[0].dtype in NOT_IN_NUMPY):
            args = [_widened(values, arg.dtype) for values, arg in zip(args, node.args, strict=True)]
        return np.asarray(OPERATORS[node.op](*args)).astype(numpy_type(node.dtype), copy=False)

    def _view(self, load: Load) -> Any:
        """The elements in place, if they lie on a lattice within the array."""
        if self.listed:
            return None
        data, origin = self.arrays[load.tensor]
        strides, used, offset = dict.fromkeys(self.axes, 0), set(), 0
        for form, start, size, stride in zip(load.subscripts, origin, data.shape, data.strides, strict=True):
            if not isinstance(form, Affine) or not form.linear:
                return None
            first = low = high = form.const - start
            for k, c in form.terms:
                assert isinstance(k, int)
                values = self.place[k]
                near, far = c * values.start, c * (values.stop - 1)
                first, low, high = first + near, low + min(near, far), high + max(near, far)
                if k in strides:
                    strides[k] += c * stride
                    used.add(k)
            if low < 0 or high >= size:
                return None
            offset += first * stride
        return strided(data, offset, [len(self.place[k]) if k in used else 1 for k in self.axes], [*strides.values()])

    def index(self, load: Load, used: Any = True, reading: bool = False) -> tuple[Any, ...]:
        """The places of the elements in their array."""
        data, origin = self.arrays[load.tensor]
        index = []
        for form, start, size in zip(load.subscripts, origin, data.shape, strict=True):
            values = self.value(form, used).astype(np.int64) - start
            if self.bounded or (not reading if isinstance(form, Affine) else self.strict):
                found, outside = np.broadcast_arrays(values + start, ((values < 0) | (values >= size)) & used)
                if outside.any():
                    fault = f"an index into {load.tensor} is {found[outside][0]}, outside [{start}, {start + size})"
                    raise Fault(fault + self._source(form, outside))
            index.append(np.minimum(np.maximum(values, 0), size - 1))
        return tuple(index)

    def _source(self, index: Expr, outside: Any) -> str:
        """The elements that the first wrong index was read from."""

        def first(form: Expr) -> str:
            values, wrong = np.broadcast_arrays(self.value(form, False), outside)
            return str(values[wrong][0])

        read = dict.fromkeys(loads(index))
        cells = [f"{load.tensor}[{', '.join(map(first, load.subscripts))}]".removesuffix("[]") for load in read]
        return f"; it comes from {' and '.join(cells)}" if cells else ""

    def assign(self, write: Load, value: Expr, reduction: str | None, guard: Expr | None = None) -> None:
        data = self.arrays[write.tensor].data
        if guard is not None or (reduction and not all(isinstance(s, Affine) for s in write.subscripts)):
            self._listing(True if guard is None else self.value(guard))._assign_listed(write, value, reduction)
        elif self.listed:
            self._assign_listed(write, value, reduction)
        else:
            result = self._reduced(write, value, reduction) if reduction else self.value(value)
            if (view := self._view(write)) is not None:
                view[...] = result
            else:
                *index, result = np.broadcast_arrays(*self.index(write), result)
                data[tuple(index)] = result

    def _assign_listed(self, write: Load, value: Expr, reduction: str | None) -> None:
        count, data = self.count, self.arrays[write.tensor].data
        if not count:
            return
        result = np.broadcast_to(self.value(value), count)
        index = tuple(np.broadcast_to(i, count) for i in self.index(write))
        if not index:
            data, index = data[None], (np.zeros(count, int),)
        if reduction:
            flat, inverse = np.unique(np.ravel_multi_index(index, data.shape), return_inverse=True)
            index = np.unravel_index(flat, data.shape)
            wide = _summing_type(write.dtype)
            total = data[index].astype(wide)
            OPERATORS[reduction].at(total, inverse, result.astype(wide))
            result = total
        data[index] = result.astype(data.dtype)

    def _reduced(self, write: Load, value: Expr, reduction: str) -> Any:
        """The accumulator with this box folded in. The box is summed in a wide type, and rounded once."""
        kept = iterators(write)
        folded = tuple(axis for axis, k in enumerate(self.axes) if k not in kept)
        shape = [len(self.place[k]) for k in self.axes]
        wide = _summing_type(write.dtype)
        if reduction == "add" and isinstance(value, Op) and value.op == "mul" and write.dtype.kind is not Kind.BOOL:
            partial = _contracted([self.value(arg) for arg in value.args], shape, folded, value)
        else:
            values = _widened(self.value(value), value.dtype)
            lengths = [shape[axis] if axis in folded else n for axis, n in enumerate(_padded(values, shape))]
            spread = np.broadcast_to(values, lengths)
            partial = OPERATORS[reduction].reduce(spread, axis=folded, dtype=wide, keepdims=True)
        old = self.value(write)
        if reduction == "add" and old.dtype == partial.dtype:
            return old + partial
        return OPERATORS[reduction](old.astype(wide), partial).astype(old.dtype)


def _padded(values: Any, shape: Sequence[int]) -> tuple[int, ...]:
    return values.shape or (1,) * len(shape)


def _contracted(factors: list[Any], shape: Sequence[int], folded: Sequence[int], product: Op) -> Any:
    """A sum of products, by BLAS where it can be: the products themselves would not fit in memory."""
    narrow = all(0 < unwidened(arg).dtype.bits <= 16 for arg in product.args)
    work: type = _summing_type(product.dtype)
    if narrow:  # products of small integers add up exactly in f64, and those of half floats closely in f32
        work = np.float32 if product.dtype.kind is Kind.FLOAT else np.float64
    a, b = (values.astype(work, copy=False).reshape(_padded(values, shape)) for values in factors)
    axes = range(len(shape))
    repeats = math.prod(shape[axis] for axis in folded if a.shape[axis] == b.shape[axis] == 1)
    lone = [tuple(x for x in folded if factor.shape[x] > other.shape[x]) for factor, other in ((a, b), (b, a))]
    a, b = (factor.sum(axis, keepdims=True) if axis else factor for factor, axis in zip((a, b), lone, strict=True))
    inner = [x for x in axes if x in folded]
    batch = [x for x in axes if x not in folded and a.shape[x] == b.shape[x]]
    rows, columns = ([x for x in axes if x not in folded and p.shape[x] > q.shape[x]] for p, q in ((a, b), (b, a)))

    def stacked(values: Any, first: list[int], second: list[int], rest: list[int]) -> Any:
        sizes = [math.prod(values.shape[x] for x in group) for group in (batch, first, second)]
        return values.transpose(batch + first + second + rest).reshape(sizes)

    result = np.matmul(stacked(a, rows, inner, columns), stacked(b, inner, columns, rows))
    order = batch + rows + columns + inner
    lengths = [1 if x in folded else max(a.shape[x], b.shape[x]) for x in order]
    result = result.reshape(lengths).transpose(np.argsort(order))
    result = result.astype(_summing_type(product.dtype)) if product.dtype.kind is Kind.INT else result
    return result if repeats == 1 else result * repeats
