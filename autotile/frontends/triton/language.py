"""The functions of `triton.language`, on shapes. Each takes the arguments that Triton's does, and ignores its hints."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, partialmethod, reduce
from typing import Any, NamedTuple

from autotile.errors import InputError
from autotile.frontends.triton.padding import IDENTITIES, JUNK
from autotile.frontends.triton.symbols import Int, is_static, lane, of_atom
from autotile.frontends.triton.trace import BlockPointer, Pointer, PointerType, Shape, Tensor, Tile
from autotile.frontends.triton.tracer import Tracer, describe
from autotile.ir.dtypes import LONG_NAMES, DType, Kind, bool_, f8e4m3, f8e5m2, f32, i32, i64, is_half
from autotile.ir.expr import MATH, ROUNDINGS

TYPES = {name: dtype for dtype, name in LONG_NAMES.items()} | {"int1": bool_, "float8e4nv": f8e4m3, "float8e5": f8e5m2}

# Each elementwise function, with the operator that it is, or is as costly as.
ELEMENTWISE = {name: name for name in (*MATH, *ROUNDINGS, "abs", "pow", "fmod", "isnan", "isinf", "add", "sub", "mul")}
ELEMENTWISE |= {"maximum": "max", "minimum": "min", "where": "select", "sqrt_rn": "sqrt", "umulhi": "mul"}
ELEMENTWISE |= dict.fromkeys(("fdiv", "div_rn", "div_rz", "fast_dividef"), "div")
ELEMENTWISE |= dict.fromkeys(("rint", "nearbyint", "trunc", "llrint"), "round")
ELEMENTWISE |= dict.fromkeys(("isfinited", "finitef", "signbit"), "isinf")
ELEMENTWISE |= {"fast_expf": "exp", "fast_logf": "log", "fast_log2f": "log2", "fast_tanhf": "tanh", "log10": "log2"}
ELEMENTWISE |= dict.fromkeys(("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"), "sin")
ELEMENTWISE |= dict.fromkeys(("atan2", "hypot", "copysign", "ldexp", "nextafter"), "fmod")
ELEMENTWISE |= dict.fromkeys(("erfinv", "erfc", "lgamma", "gamma", "ilogb"), "sin")
_HINTS = (
    "multiple_of",
    "max_contiguous",
    "max_constancy",
    "constexpr",
    "_unwrap_if_constexpr",
)  # they give their value
_NO_EFFECT = ("assume", "debug_barrier", "device_assert", "device_print", "static_print", "compile_hint", "multibuffer")


class Range(NamedTuple):
    start: Any
    stop: Any
    step: Any
    unrolled: bool


class Language:
    def __init__(self, tracer: Tracer, call: Callable[..., Any]) -> None:
        """`call` runs one of the user's functions."""
        self._tracer, self._call, self._apply = tracer, call, tracer.apply

    def function(self, name: str) -> Callable[..., Any] | None:
        if name in ELEMENTWISE:
            return partial(self._elementwise, ELEMENTWISE[name])
        if name in _HINTS or name in _NO_EFFECT:
            return lambda value=None, *_, **__: value if name in _HINTS else None
        return None if name.startswith("_") or name == "function" else getattr(self, name, None)

    def _elementwise(
        self, op: str, *values: Any, propagate_nan: Any = None, ieee_rounding: Any = None, **named: Any
    ) -> Any:
        values, count = (*values, *named.values()), 3 if op == "select" else 1 + (op in _BINARY)
        if len(values) < count:
            raise InputError(f"it takes {count} operands")
        if op == "select" and isinstance(pointer := values[1], Pointer) and isinstance(values[2], Pointer):
            return pointer._replace(offset=self._apply(op, values[0], pointer.offset, values[2].offset))
        return self._apply(op, *values[:count])

    # Programs and loops

    def program_id(self, axis: Any) -> Tile:
        grid = self._tracer.trace.grid
        return self._tracer.index(of_atom(grid[axis].counter) if self._number(axis) < len(grid) else 0, i32)

    def num_programs(self, axis: Any) -> Tile:
        grid = self._tracer.trace.grid
        return self._tracer.index(grid[axis].trips if self._number(axis) < len(grid) else 1, i32)

    def range(self, arg1: Any, arg2: Any = None, step: Any = 1, *_: Any, unrolled: bool = False, **__: Any) -> Range:
        return Range(0, arg1, step, unrolled) if arg2 is None else Range(arg1, arg2, step, unrolled)

    parallel, static_range = range, partialmethod(range, unrolled=True)

    def static_assert(self, cond: Any, msg: Any = "") -> None:
        condition = self._tracer.integer(cond, "the condition") if isinstance(cond, Tile) else int(bool(cond))
        if condition == 0:
            raise InputError(f"the assertion fails{f': {msg}' if msg else ''}")
        if condition != 1 and is_static(condition):
            self._tracer.trace.required[condition] = f"the assertion at line {self._tracer.place.line}"

    def swizzle2d(self, i: Any, j: Any, size_i: Any, size_j: Any, size_g: Any) -> tuple[Tile, Tile]:
        apply = self._apply
        flat, group = apply("add", apply("mul", i, size_j), j), apply("mul", size_g, size_j)
        first, within = apply("mul", apply("floordiv", flat, group), size_g), apply("mod", flat, group)
        rows = apply("min", apply("sub", size_i, first), size_g)
        return apply("add", first, apply("mod", within, rows)), apply("floordiv", within, rows)

    # Making tiles, and arithmetic

    def arange(self, start: Any, end: Any) -> Tile:
        length = self._tracer.length(self._apply("sub", end, start))
        first = self._tracer.integer(start, "the start")
        return self._tracer.index(first + (0 if length == 1 else of_atom(lane(0))), i32, (length,))

    def full(self, shape: Any, value: Any, dtype: Any) -> Tile:
        return self._tracer.stretched(self.cast(value, dtype), self._shape(shape))

    def zeros(self, shape: Any, dtype: Any) -> Tile:
        return self.full(shape, 0, dtype)

    def zeros_like(self, input: Any) -> Tile:
        tile = self._tracer.tile(input)
        return self._tracer.stretched(self._tracer.tile(0, tile.dtype), tile.shape)

    def pointer_type(self, element_ty: Any, *_: Any) -> PointerType:
        return PointerType(_dtype(element_ty))

    def cast(self, input: Any, dtype: Any, fp_downcast_rounding: Any = None, bitcast: Any = False, **hints: Any) -> Any:
        tracer = self._tracer
        if isinstance(dtype, PointerType):
            known = input if isinstance(input, Pointer) else Pointer(Tensor("an address", i64), tracer.cast(input, i64))
            return known._replace(tensor=known.tensor._replace(dtype=dtype.element_ty))
        if not bitcast:
            found = tracer.cast(input, _dtype(dtype))
            if found is not input and found.op == "cast" and hints.get("overflow_mode") == "saturate":
                found.op = "saturate"
            return found
        tile = tracer.tile(input)
        flow = tracer.dataflow.elementwise("bitcast", [tile], tile.shape, tracer.place)
        return tracer.add("view", [tile], _dtype(dtype), tile.shape, flow=flow, axes=tuple(range(len(tile.shape))))

    to = cast

    def cdiv(self, x: Any, div: Any) -> Tile:
        return self._apply("floordiv", self._apply("sub", self._apply("add", x, div), 1), div)

    def next_power_of_2(self, n: Any) -> Tile:
        return self._apply("power_of_2", self._tracer.index(self._tracer.integer(n, "its argument")))

    def sigmoid(self, x: Any) -> Tile:
        return self.reciprocal(self._apply("add", 1, self._apply("exp", self._apply("neg", x))))

    def reciprocal(self, x: Any) -> Tile:
        return self._apply("div", 1, x)

    def relu(self, x: Any) -> Tile:
        return self._apply("max", x, 0)

    def fma(self, x: Any, y: Any, z: Any) -> Tile:
        return self._apply("add", self._apply("mul", x, y), z)

    def clamp(self, x: Any, min: Any, max: Any, propagate_nan: Any = None) -> Tile:
        return self._apply("min", self._apply("max", x, min), max)

    def softmax(self, x: Any, dim: Any = 0, **_: Any) -> Tile:
        weights = self._apply("exp", self._apply("sub", x, self.max(x, dim, keep_dims=True)))
        return self._apply("div", weights, self.sum(weights, dim, keep_dims=True))

    def randint(self, seed: Any, offset: Any, n_rounds: Any = 10) -> Tile:
        return self._apply("random", self._tracer.cast(seed, i32), self._tracer.cast(offset, i32))

    def rand(self, seed: Any, offset: Any, n_rounds: Any = 10) -> Tile:
        return self._tracer.cast(self.randint(seed, offset), f32)

    randn = rand

    # Shapes

    def expand_dims(self, input: Any, axis: Any) -> Any:
        added = [axis] if not isinstance(axis, tuple) else axis
        count = len(self.shape_of(input)) + len(added)
        places = {self._axis(each, count) for each in added}
        return self.subscript(input, tuple(None if place in places else slice(None) for place in range(count)))

    def subscript(self, input: Any, items: Sequence[Any]) -> Any:
        """Return `input[items]`, where each is None or a colon."""
        if any(item not in (None, slice(None)) for item in items):
            raise InputError("a tile takes only : and None as subscripts")
        old_axes = iter(range(len(self.shape_of(input))))
        axes = [None if item is None else next(old_axes, None) for item in items]
        return self._on_tile(input, lambda tile: self._tracer.view(tile, [*axes, *old_axes]))

    def broadcast_to(self, input: Any, *shape: Any) -> Any:
        return self._on_tile(input, lambda tile: self._tracer.stretched(tile, self._shape(*shape)))

    def broadcast(self, input: Any, other: Any) -> tuple[Any, ...]:
        shape = self._tracer.broadcast(self.shape_of(input), self.shape_of(other))
        return tuple(self._on_tile(each, lambda tile: self._tracer.stretched(tile, shape)) for each in (input, other))

    def trans(self, input: Any, *dims: Any) -> Any:
        count = len(self.shape_of(input))
        axes = [self._axis(axis, count) for axis in _flat(dims)] or [*range(count - 2), count - 1, count - 2]
        if sorted(axes) != list(range(count)):
            raise InputError(f"{axes} is no order of {count} dimensions")
        return self._on_tile(input, lambda tile: self._tracer.view(tile, axes))

    permute = trans

    def reshape(self, input: Any, *shape: Any, can_reorder: Any = False) -> Tile:
        tile, new = self._tracer.tile(input), self._shape(*shape)
        long = iter([axis for axis, length in enumerate(tile.shape) if length != 1])
        if [length for length in tile.shape if length != 1] == [length for length in new if length != 1]:
            return self._tracer.view(tile, [None if length == 1 else next(long) for length in new])
        return self._rearranged("reshape", [tile], new)

    view = reshape

    def ravel(self, x: Any, can_reorder: Any = False) -> Tile:
        return self._rearranged("reshape", [x], (math.prod(self.shape_of(x)),))

    def join(self, a: Any, b: Any) -> Tile:
        return self._rearranged("transpose", [a, b], (*self._tracer.broadcast(self.shape_of(a), self.shape_of(b)), 2))

    def interleave(self, a: Any, b: Any) -> Tile:
        *rows, last = self.shape_of(a)
        return self._rearranged("transpose", [a, b], (*rows, last * 2))

    def cat(self, input: Any, other: Any, can_reorder: Any = False) -> Tile:
        return self._rearranged("copy", [input, other], (self.shape_of(input)[0] + self.shape_of(other)[0],))

    def split(self, a: Any) -> tuple[Tile, ...]:
        return tuple(self._rearranged("transpose", [a], self.shape_of(a)[:-1]) for _ in range(2))

    def flip(self, x: Any, dim: Any = -1, *_: Any, **__: Any) -> Tile:
        shape = self.shape_of(x)
        return self._rearranged("transpose", [x], shape, self._axis(-1 if dim is None else dim, len(shape)))

    sort = flip

    def gather(self, src: Any, index: Any, axis: Any) -> Tile:
        return self._rearranged("transpose", [src, index], shape := self.shape_of(index), self._axis(axis, len(shape)))

    def histogram(self, input: Any, num_bins: Any, *_: Any) -> Tile:
        return self._rearranged("transpose", [input], self._shape(num_bins), 0)

    def extract_slice(self, ful: Any, offsets: Any, sizes: Any, strides: Any) -> Tile:
        return self._rearranged("copy", [ful], self._shape(sizes))

    def insert_slice(self, ful: Any, sub: Any, offsets: Any, sizes: Any, strides: Any) -> Tile:
        shape = self.shape_of(ful)
        return self._rearranged("copy", [ful, sub], shape, _common_start(shape, self._shape(sizes)))

    def get_element(self, src: Any, indice: Any) -> Tile:
        return self._rearranged("reshape", [src], ())

    def _rearranged(self, op: str, values: Sequence[Any], shape: Shape, whole: int | None = None) -> Tile:
        tracer, tiles = self._tracer, list(map(self._tracer.tile, values))
        whole = _common_start(tiles[0].shape, shape) if whole is None else whole
        return tracer.add(
            op, tiles, tiles[0].dtype, shape, flow=tracer.dataflow.rearranged(tiles, shape, whole, tracer.place)
        )

    # Reductions and products

    def _reduction(self, op: str, input: Any, axis: Any = None, keep_dims: Any = False, dtype: Any = None) -> Tile:
        tracer, tile = self._tracer, self._tracer.tile(input)
        count = len(tile.shape)
        axes = tuple(range(count)) if axis is None else (self._axis(axis, count),)
        narrow = tile.dtype.bits < 32 and (tile.dtype.kind <= Kind.INT or op != "add")
        tile = tracer.cast(
            tile, _dtype(dtype) if dtype else (f32 if is_half(tile.dtype) else i32) if narrow else tile.dtype
        )
        shape = tuple(length for place, length in enumerate(tile.shape) if place not in axes)
        flow = tracer.dataflow.reduced(op, tile, axes, tracer.place)
        found = tracer.add(
            f"reduce_{op}", [tile], i32 if op.startswith("arg") else tile.dtype, shape, flow=flow, axes=axes
        )
        old_axes = iter(range(len(shape)))
        return (
            tracer.view(found, [None if place in axes else next(old_axes) for place in range(count)])
            if keep_dims
            else found
        )

    sum, xor_sum = partialmethod(_reduction, "add"), partialmethod(_reduction, "add")

    def _extremum(
        self, op: str, input: Any, axis: Any = None, return_indices: Any = False, *_: Any, **named: Any
    ) -> Any:
        found = [
            self._reduction(each, input, axis, named.get("keep_dims"))
            for each in (op, f"arg{op}")[: 1 + bool(return_indices)]
        ]
        return tuple(found) if return_indices else found[0]

    max, min = partialmethod(_extremum, "max"), partialmethod(_extremum, "min")

    def _position(self, op: str, input: Any, axis: Any, tie_break_left: Any = True, keep_dims: Any = False) -> Tile:
        return self._reduction(op, input, axis, keep_dims)

    argmax, argmin = partialmethod(_position, "argmax"), partialmethod(_position, "argmin")

    def reduce(self, input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False) -> Any:
        if isinstance(input, tuple):
            return tuple(self._reduction("other", each, axis, keep_dims) for each in input)
        return self._reduction(self._operator_of(combine_fn, input), input, axis, keep_dims)

    def _scan(self, op: str, input: Any, axis: Any = 0, reverse: Any = False, dtype: Any = None) -> Tile:
        tracer, tile = self._tracer, self._tracer.tile(input)
        tile = tracer.cast(tile, _dtype(dtype) if dtype else i32 if tile.dtype == bool_ else tile.dtype)
        flow = tracer.dataflow.scanned(op, tile, axis := self._axis(axis, len(tile.shape)), bool(reverse), tracer.place)
        return tracer.add("scan", [tile], tile.dtype, tile.shape, flow=flow, axes=(axis,))

    cumsum, cumprod = partialmethod(_scan, "add"), partialmethod(_scan, "mul")

    def associative_scan(self, input: Any, axis: Any, combine_fn: Any, reverse: Any = False) -> Any:
        if isinstance(input, tuple):
            return tuple(self._scan("other", each, axis, reverse) for each in input)
        return self._scan(self._operator_of(combine_fn, input), input, axis, reverse)

    def _operator_of(self, function: Any, input: Any) -> str:
        """Return the operator that a user's function of two values is, or `other`."""
        with self._tracer.trial():
            pair = [self._tracer.add("operand", (), self._tracer.tile(input).dtype, ()) for _ in range(2)]
            found = self._call(function, *pair)
        return (
            found.op if isinstance(found, Tile) and found.op in IDENTITIES and {*found.operands} == {*pair} else "other"
        )

    def dot(self, input: Any, other: Any, acc: Any = None, *_: Any, out_dtype: Any = f32, **__: Any) -> Tile:
        tracer, left, right = self._tracer, self._tracer.tile(input), self._tracer.tile(other)
        if not 2 <= len(left.shape) == len(right.shape) <= 3:
            raise InputError("a product takes two tiles of two dimensions each, or of three")
        tracer.broadcast(left.shape[-1:], right.shape[-2:-1])
        dtype = i32 if left.dtype.kind <= Kind.INT else f32
        flow = tracer.dataflow.product(left, right, tracer.place)
        found = tracer.add("dot", [left, right], dtype, (*left.shape[:-1], right.shape[-1]), flow=flow)
        found = found if dtype == i32 else tracer.cast(found, _dtype(out_dtype))
        return found if acc is None else self._apply("add", acc, found)

    # Memory

    def make_block_ptr(
        self, base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any = ()
    ) -> BlockPointer:
        lists = [tuple(map(self._tracer.tile, _flat([each]))) for each in (shape, strides, offsets)]
        found = BlockPointer(_pointer(base), lists[0], lists[1], lists[2], self._shape(block_shape))
        if any(len(each) != len(found.shape) for each in lists):
            raise InputError("a block pointer needs a length, a stride and an offset for each dimension")
        return found

    def make_tensor_descriptor(self, base: Any, shape: Any, strides: Any, block_shape: Any, *_: Any) -> BlockPointer:
        return self.make_block_ptr(base, shape, strides, (0,) * len(shape), block_shape)._replace(descriptor=True)

    def load_tensor_descriptor(self, desc: Any, offsets: Any) -> Tile:
        return self.load(self.advance(desc, offsets), boundary_check=tuple(range(len(offsets))))

    def store_tensor_descriptor(self, desc: Any, offsets: Any, value: Any) -> None:
        self.store(self.advance(desc, offsets), value, boundary_check=tuple(range(len(offsets))))

    def advance(self, base: Any, offsets: Any) -> BlockPointer:
        if not isinstance(base, BlockPointer):
            raise InputError(f"{describe(base)} is no block pointer")
        pairs = zip(base.offsets, _flat([offsets]), strict=True)
        return base._replace(offsets=tuple(self._apply("add", *pair) for pair in pairs))

    def _unblocked(self, pointer: Any, mask: Any, checked: Any) -> tuple[Pointer, Tile | None]:
        """Return a pointer to each element, and the mask."""
        tracer, apply = self._tracer, self._apply
        if not isinstance(pointer, BlockPointer):
            return _pointer(pointer), None if mask is None else tracer.cast(mask, bool_)
        offset, count, masks = pointer.base.offset, len(pointer.shape), []
        for axis, length in enumerate(pointer.shape):
            lanes = tracer.view(self.arange(0, tracer.index(length)), [0 if k == axis else None for k in range(count)])
            at = apply("add", pointer.offsets[axis], lanes)
            offset = apply("add", offset, apply("mul", at, pointer.strides[axis]))
            masks += [apply("lt", at, pointer.extents[axis])] if axis in _flat([checked]) else []
        return pointer.base._replace(offset=offset), reduce(partial(apply, "and"), masks) if masks else None

    def load(
        self,
        pointer: Any,
        mask: Any = None,
        other: Any = None,
        boundary_check: Any = (),
        padding_option: Any = "",
        *_: Any,
        **hints: Any,
    ) -> Tile:
        """Triton for Ascend fills what is masked off with zeros, unless it is told not to care."""
        junk = padding_option == "nan" or hints.get("care_padding") is False
        filler = None if other is None else self._tracer.tile(other)
        return self._tracer.load(*self._unblocked(pointer, mask, boundary_check), filler, JUNK if junk else 0.0)

    def store(self, pointer: Any, value: Any, mask: Any = None, boundary_check: Any = (), *_: Any, **__: Any) -> None:
        elements, holds = self._unblocked(pointer, mask, boundary_check)
        self._tracer.store("store", elements, value, holds)

    def _atomic(self, kind: str, pointer: Any, val: Any, mask: Any = None, *_: Any, **__: Any) -> Tile:
        elements, holds = self._unblocked(_pointer(pointer), mask, ())
        return self._tracer.store(kind, elements, val, holds)

    atomic_add, atomic_xchg = partialmethod(_atomic, "add"), partialmethod(_atomic, "swap")
    atomic_max, atomic_min = partialmethod(_atomic, "max"), partialmethod(_atomic, "min")
    atomic_or, atomic_and, atomic_xor = atomic_max, atomic_min, atomic_add

    def atomic_cas(self, pointer: Any, cmp: Any, val: Any, *_: Any, **__: Any) -> Tile:
        return self._atomic("swap", pointer, val)

    # Arguments

    def shape_of(self, value: Any) -> Shape:
        return value.offset.shape if isinstance(value, Pointer) else self._tracer.tile(value).shape

    def _on_tile(self, value: Any, change: Callable[[Tile], Tile]) -> Any:
        return (
            value._replace(offset=change(value.offset))
            if isinstance(value, Pointer)
            else change(self._tracer.tile(value))
        )

    def _shape(self, *given: Any) -> Shape:
        return tuple(map(self._tracer.length, _flat(given)))

    def _number(self, value: Any) -> int:
        if not isinstance(number := self._tracer.integer(value, "an axis"), int):
            raise InputError("an axis must be a constant")
        return number

    def _axis(self, value: Any, count: int) -> int:
        if not -count <= (axis := self._number(value)) < count:
            raise InputError(f"a tile of {count} dimensions has no axis {axis}")
        return axis % count


_BINARY = ("add", "sub", "mul", "div", "pow", "fmod", "max", "min")


def _flat(given: Sequence[Any]) -> Sequence[Any]:
    """Triton takes `f(a, b)` and `f((a, b))` alike."""
    return given[0] if len(given) == 1 and type(given[0]) is tuple else given


def _common_start(a: Sequence[Int], b: Sequence[Int]) -> int:
    return next((place for place, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _dtype(value: Any) -> DType:
    if not isinstance(value, DType):
        raise InputError(f"{describe(value)} is no type of element")
    return value


def _pointer(value: Any) -> Pointer:
    if not isinstance(value, Pointer):
        raise InputError(f"{describe(value)} is used as a pointer; a tensor's argument is written as in X=f16[64,128]")
    return value
