"""Loads and stores, in the forms that Huawei's compiler turns into block copies.

Those have a base plus a stride for each axis, and a mask that bounds each axis alone. The compiler drops any other
mask and touches the whole block, wherever it lies. So any other load gets clamped addresses and no mask, and any other
store is refused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from autotile.codegen.triton.indices import LARGE, BlockAxis, Indices
from autotile.codegen.triton.values import Inexpressible, Value, along, converted, literal, type_name
from autotile.ir.affine import ZERO, Affine, constant, iterator
from autotile.ir.dtypes import bool_, i4, i8, i32, i64
from autotile.ir.expr import Expr, Load, iterators
from autotile.ir.intervals import never_negative
from autotile.ir.kernel import Tensor
from autotile.ir.size import Size

Limits = Mapping[int, tuple[Sequence[Affine], Sequence[Affine]]]  # by loop, further starts and stops for its indices


class Box(NamedTuple):
    """Elements of a tensor: the subscripts at each point of some axes."""

    tensor: Tensor
    subscripts: tuple[Expr, ...]
    axes: dict[int, BlockAxis]

    def in_pairs(self) -> tuple[Box, int] | None:
        """If it takes every other element of its rows, return the box with those between, and which of two it takes."""
        found = self._row(2)
        if not found or any(times % 2 for _, times in found[1].terms) or isinstance(found[1].const % 2, Size):
            return None
        (axis, rest), odd = found, found[1].const % 2
        wide = _scaled(axis, lambda index: index * 2, f"2 * {axis.length}", "_both")
        return self._with_row(self.tensor, wide, rest - odd), odd

    def in_bytes(self) -> Box:
        """Return the bytes that hold a box of i4."""
        found, shape = self._row(1), self.tensor.shape
        if not (found and found[0].even) or any(
            n % 2 for n in (shape[-1], found[1].const, *dict(found[1].terms).values())
        ):
            raise Inexpressible(f"a block of {self.tensor.name}, in i4, must be rows of whole bytes")
        half = _scaled(found[0], lambda index: (index + 1) // 2, f"{found[0].length} // 2", "_byte")
        tensor = Tensor(self.tensor.name, i8, (*shape[:-1], shape[-1] // 2), self.tensor.role)
        return self._with_row(tensor, half, found[1] // 2)

    def _row(self, step: int) -> tuple[BlockAxis, Affine] | None:
        """Return the one axis along which the last subscript moves by this step, and the rest of that subscript."""
        *others, last = self.subscripts or (ZERO,)
        moving = iterators(last) & self.axes.keys()
        if not isinstance(last, Affine) or len(moving) != 1 or any(moving & iterators(index) for index in others):
            return None
        (k,) = moving
        rest = last - iterator(k) * step
        return None if k in rest.iterators else (self.axes[k], rest)

    def _with_row(self, tensor: Tensor, axis: BlockAxis, rest: Affine) -> Box:
        return Box(tensor, (*self.subscripts[:-1], iterator(axis.loop) + rest), self.axes | {axis.loop: axis})


def _scaled(axis: BlockAxis, scale: Callable[[Affine], Affine], length: str, suffix: str) -> BlockAxis:
    low, high = map(scale, axis.values)
    return BlockAxis(axis.loop, scale(axis.start), length, tuple(map(scale, axis.stops)), (low, high), suffix=suffix)


class Accesses:
    def __init__(self, indices: Indices, pointers: Callable[[str], str], evaluate: Callable[[Expr], Value]) -> None:
        """`pointers` names a tensor's pointer, and `evaluate` gives the value of a subscript that is read from data."""
        self.indices, self.pointers, self.evaluate = indices, pointers, evaluate

    def load(self, box: Box, other: float | None) -> Value:
        """Return the box's values. Those past the end of a partial tile are `other`, if the result says so."""
        tensor = box.tensor
        axes, strided = memory_order(box.subscripts, box.axes), self._is_strided(box)
        pointer, mask = self._address(box, axes, {}, clamps=True) if strided else (self._gathered(box, axes), None)
        padding = f", other={literal(other, tensor.dtype).text}" if mask and other is not None else ""
        beyond = dict.fromkeys(axes, other) if mask and other is not None else {}
        text = f"tl.load({pointer}{f', {mask}' if mask else ''}{padding})"
        return Value(f"({text} != 0)" if tensor.dtype == bool_ else text, tensor.dtype, axes, beyond=beyond)

    def store(self, box: Box, value: Value, limits: Limits, combine: str | None = None) -> str:
        axes, name = memory_order(box.subscripts, box.axes), box.tensor.name
        if not self._is_strided(box):
            raise Inexpressible(f"the elements of {name} that a tile stores are not evenly spaced")
        if box.tensor.dtype == i4 or combine == "mul":
            raise Inexpressible(f"it cannot store {name} {'by an atomic product' if combine else 'in i4'}")
        pointer, mask = self._address(box, axes, limits, clamps=False)
        stored = along(converted(value, box.tensor.dtype), axes)
        return f"tl.{f'atomic_{combine}' if combine else 'store'}({pointer}, {stored}{f', {mask}' if mask else ''})"

    def _ranges(self, box: Box) -> dict[int, tuple[Affine, Affine]]:
        return self.indices.ranges | {k: axis.values for k, axis in box.axes.items()}

    def _leaves(self, box: Box, index: Affine, size: int) -> tuple[bool, bool]:
        """Whether the subscript may lie below its dimension, and above, at a point within the tile."""
        ranges = self._ranges(box)
        return not never_negative(index, ranges), not never_negative(constant(size - 1) - index, ranges)

    def _is_strided(self, box: Box) -> bool:
        type_name(box.tensor.dtype)  # it refuses a type that Triton lacks
        if box.tensor.fractal:
            raise Inexpressible(f"{box.tensor.name} is in FRACTAL_NZ")
        for index, size in zip(box.subscripts, box.tensor.shape, strict=True):
            if moving := iterators(index) & box.axes.keys():
                steps = dict(index.terms) if isinstance(index, Affine) else {}
                if any(steps.get(k, 0) <= 0 for k in moving):
                    return False
                assert isinstance(index, Affine)
                if moving & _rest(index, box).iterators or (len(moving) > 1 and any(self._leaves(box, index, size))):
                    return False
        return True

    def _address(self, box: Box, axes: Sequence[int], limits: Limits, clamps: bool) -> tuple[str, str | None]:
        """Return the pointers and their mask. With `clamps`, each scalar subscript is held within the tensor."""
        starts = {k: list(limits.get(k, ((), ()))[0]) for k in axes}
        stops = {k: [*box.axes[k].stops, *limits.get(k, ((), ()))[1]] for k in axes}
        blocks = {k: self._wide(along(self.indices.indices(box.axes[k]), axes), box) for k in axes}
        subscripts = []
        for index, size in zip(box.subscripts, box.tensor.shape, strict=True):
            moving = iterators(index) & box.axes.keys()
            if not moving:
                subscripts.append(self._scalar(box, index, size, clamps))
                continue
            assert isinstance(index, Affine)
            subscripts.append(self.indices.scalar(index, blocks))
            below, above = self._leaves(box, index, size)
            k, rest = min(moving), _rest(index, box)
            step = dict(index.terms)[k]
            starts[k] += [(rest * -1 + step - 1) // step] if below else []
            stops[k] += [(rest * -1 + size + step - 1) // step] if above else []
        tests = [test for k in axes for test in self.indices.bounds(box.axes[k], starts[k], stops[k], axes)]
        return self._pointer(box, subscripts), " & ".join(tests) or None

    def _scalar(self, box: Box, index: Expr, size: int, clamps: bool) -> str:
        if not isinstance(index, Affine):
            return self._held(self._from_data(box, index).text, clamps, clamps, size)
        below, above = self._leaves(box, index, size)
        text = self._held(self.indices.scalar(index), clamps and below, clamps and above, size)
        return self._wide(text, box) if index.terms else text

    def _gathered(self, box: Box, axes: Sequence[int]) -> str:
        """Return pointers that all lie in the tensor, even those past the end of a partial tile."""
        blocks = {k: self._wide(along(self.indices.indices(box.axes[k]), axes), box) for k in axes}
        subscripts = []
        for index, size in zip(box.subscripts, box.tensor.shape, strict=True):
            if not isinstance(index, Affine):
                subscripts.append(self._held(along(self._from_data(box, index), axes), True, True, size))
            elif moving := index.iterators & box.axes.keys():
                partial = any(box.axes[k].stops for k in moving)
                below, above = (leaves or partial for leaves in self._leaves(box, index, size))
                rising = self.indices.is_natural(index)
                subscripts.append(self._held(self.indices.scalar(index, blocks), below and not rising, above, size))
            else:
                subscripts.append(self._scalar(box, index, size, True))
        return self._pointer(box, subscripts)

    def _from_data(self, box: Box, index: Expr) -> Value:
        value = self.evaluate(index)
        return value if value.dtype == i64 else converted(value, i64 if self._is_large(box) else i32)

    def _held(self, text: str, below: bool, above: bool, size: int) -> str:
        text = f"tl.maximum({text}, 0)" if below else text
        return f"tl.minimum({text}, {self.indices.scalar(constant(size - 1))})" if above else text

    def _is_large(self, box: Box) -> bool:
        return math.prod(map(self.indices.sizes.most, box.tensor.shape)) >= LARGE

    def _wide(self, text: str, box: Box) -> str:
        return f"tl.cast({text}, tl.int64)" if self._is_large(box) else text

    def _pointer(self, box: Box, subscripts: Sequence[str]) -> str:
        shape, terms = box.tensor.shape, [self.pointers(box.tensor.name)]
        for dim, index in enumerate(subscripts):
            fixed = math.prod(size for size in shape[dim + 1 :] if not self.indices.sizes.formula(size))
            factors = [self.indices.number(size) for size in shape[dim + 1 :] if self.indices.sizes.formula(size)]
            terms += [] if index == "(0)" else [" * ".join([index, *factors, *([str(fixed)] if fixed > 1 else [])])]
        return " + ".join(terms)


def _rest(index: Affine, box: Box) -> Affine:
    """Return the subscript without its terms in the box's axes."""
    return Affine(tuple(term for term in index.terms if term[0] not in box.axes), index.const)


def memory_order(subscripts: Sequence[Expr], axes: Collection[int]) -> tuple[int, ...]:
    """Return the axes in these subscripts, from that with the longest stride to that with the shortest."""
    places: dict[int, tuple[int, int, int]] = {}
    for dim, index in enumerate(subscripts):
        steps = dict(index.terms) if isinstance(index, Affine) else {}
        for k in iterators(index).intersection(axes):
            places.setdefault(k, (dim, -abs(steps.get(k, 1)), k))
    return tuple(sorted(places, key=places.__getitem__))


def loop_order(elements: Sequence[Load], blocks: Mapping[int, int], first: Sequence[Sequence[int]]) -> list[int]:
    """Return an order of the loops that agrees with `first`, and then with as many of the elements as it can."""
    orders = [*first, *(memory_order(element.subscripts, blocks) for element in elements)]
    before: dict[int, set[int]] = {k: set() for k in blocks}
    for a, b in ((a, b) for order in orders for place, a in enumerate(order) for b in order[place + 1 :]):
        if b not in before[a]:
            for later in (k for k in blocks if k == b or b in before[k]):
                before[later] |= {a, *before[a]}
    return sorted(blocks, key=lambda k: (len(before[k]), k))
