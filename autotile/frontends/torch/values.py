"""Tensors of an exported program. Views and elementwise results are computed where they are read, until one is stored.

A dimension that a reshape has merged keeps its *factors*, and whatever runs over it gets a loop for each. So no
subscript needs a division, and no view a copy.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from autotile.frontends.te import expressions as te
from autotile.frontends.torch.sizes import Sizes
from autotile.ir.builder import unique
from autotile.ir.dtypes import DType

Factors = tuple[int, ...]  # of one dimension, outermost first, and none of them 1
Digits = Sequence[tuple[Any, int]]  # a place in one dimension: indices, each with its extent
Index = Sequence[Digits]


@dataclass(eq=False)
class Value:
    factors: Sequence[Factors]
    dtype: DType
    at: Callable[[Index], te.Node]
    work: int = 0  # the operations that reading an element takes
    stem: tuple[str, str] = ("", "")  # a name for it, and its module's
    stored: Value | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self.factors))

    def broadcast(self, index: Index) -> te.Node:
        last = index[len(index) - len(self.factors) :]
        return self.at([digits if factors else () for digits, factors in zip(last, self.factors, strict=True)])

    def viewed(self, factors: Sequence[Factors], source: Callable[[Index], Index]) -> Value:
        return replace(self, factors=factors, at=lambda index: self.at(source(index)), stored=None)


def whole(shape: Iterable[int]) -> list[Factors]:
    return [(size,) if size != 1 else () for size in shape]


def refined(shape: Sequence[int], *others: Sequence[int]) -> list[Factors]:
    """Return the factors of a shape, cut wherever one of some other factorings of its elements is, if they nest."""
    ends = [1, *accumulate(shape, operator.mul)]
    cuts = sorted({*ends, *(cut for other in others for cut in accumulate(other, operator.mul))})
    if 0 in cuts or any(b % a for a, b in pairwise(cuts)):
        return whole(shape)
    return [tuple(b // a for a, b in pairwise(cuts) if low < b <= high) for low, high in pairwise(ends)]


def common(shape: Sequence[int], operands: Iterable[Sequence[Factors]]) -> list[Factors]:
    """Return the factors of the shape to which operands with these are broadcast."""
    padded = [[*[()] * (len(shape) - len(factors)), *factors] for factors in operands]
    return [refined([size], *(factors[k] for factors in padded))[0] for k, size in enumerate(shape)]


class Graph:
    """Makes the tensor expressions."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.modules: dict[str, str] = {}  # by tensor
        self.tensors: list[te.Tensor] = []  # in the program's order, which keeps attention's steps together
        self.stem = "", ""  # of the current operator

    def flat(self, digits: Digits) -> Any:
        place: Any = 0
        for index, size in digits:
            place = index if isinstance(place, int) and not place else place * self.sizes.formula(size) + index
        return place

    def regrouped(self, digits: Digits, shape: Sequence[int]) -> list[Digits]:
        """Return the same place in another shape."""
        left, found = [digit for digit in digits if digit[1] != 1], []
        for size in reversed(shape):
            group: list[tuple[Any, int]] = []
            while size > 1:
                index, extent = left.pop()
                if size % extent:
                    while extent % size:
                        index, extent = self.flat([outer := left.pop(), (index, extent)]), outer[1] * extent
                    left += [(index // self.sizes.formula(size), extent // size)] * (extent > size)
                    index, extent = index % self.sizes.formula(size), size
                group.insert(0, (index, extent))
                size //= extent
            found.append(group)
        return [*reversed(found)]

    def loops(self, factors: Factors, name: str, kind: type[te.Axis] = te.ReduceAxis) -> list[tuple[te.Axis, int]]:
        return [(kind(name, 0, self.sizes.formula(size)), size) for size in factors]

    def _named(self, name: str, module: str) -> str:
        name = unique(re.sub(r"^(?=\d)", "_", re.sub(r"\W", "_", name, flags=re.ASCII)) or "t", self.modules)
        self.modules[name] = module
        return name

    def parameter(
        self, name: str, shape: Sequence[int], dtype: DType, value: Value | None = None
    ) -> tuple[te.Tensor, Value]:
        """Return an input, or with a `value` an output. Either has the user's own shape."""
        extents = list(map(self.sizes.formula, shape))
        axes = [te.Axis(f"d{k}", 0, extent) if shape[k] != 1 else None for k, extent in enumerate(extents)]
        index = [[(axis, size)] if axis is not None else [] for axis, size in zip(axes, shape, strict=True)]
        name = self._named(name, value.stem[1] if value else "")
        tensor = te.Tensor(name, extents, dtype, axes if value else (), value.at(index) if value else None)
        self.tensors.append(tensor)
        return tensor, Value(whole(shape), dtype, lambda at: tensor(*map(self.flat, at)))

    def compute(
        self,
        factors: Sequence[Factors],
        dtype: DType,
        element: Callable[[Index], te.Node],
        what: str = "",
        loops: str = "",
        order: Sequence[int] | None = None,
        stem: tuple[str, str] | None = None,
    ) -> Value:
        """Store a tensor. `loops` names its last dimensions, and `order` is the one in which they are stored."""
        names = [*(f"d{k}" for k in range(len(factors) - len(loops))), *loops[max(len(loops) - len(factors), 0) :]]
        index = [self.loops(sizes, name, te.Axis) for sizes, name in zip(factors, names, strict=True)]
        order, stem = order or range(len(factors)), stem or self.stem
        axes = [axis for k in order for axis, _ in index[k]]
        name = self._named(f"{stem[0]}_{what}".strip("_"), stem[1])
        tensor = te.Tensor(name, [axis.stop for axis in axes], dtype, axes, element(index))
        self.tensors.append(tensor)

        def at(place: Index) -> te.Node:
            return tensor(*(self.flat(part) for k in order for part in self.regrouped(place[k], factors[k])))

        return Value(factors, dtype, at, stem=stem)

    def lazy(self, factors: Sequence[Factors], dtype: DType, element: Callable[[Index], Any], work: int) -> Value:
        return Value(factors, dtype, lambda index: converted(element(index), dtype), work, self.stem)

    def stored(self, value: Value) -> Value:
        """Return the value as a view of a tensor."""
        if value.work and not value.stored:
            value.stored = self.compute(value.factors, value.dtype, value.at, stem=value.stem)
        return value.stored or value


def converted(element: Any, dtype: DType) -> te.Node:
    node = te.node(element)
    return node if node.type == dtype else node.astype(dtype)
