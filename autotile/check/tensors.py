"""Tensors as the simulator keeps them in DDR: flat, in their physical layout."""

from __future__ import annotations

import math
import mmap
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from autotile.check.arrays import numpy_type
from autotile.errors import InputError
from autotile.ir.affine import Affine
from autotile.ir.dtypes import Kind, e8m0, limits
from autotile.ir.expr import COMPARISONS, NEGATIONS, Const, Expr, Load, Op, number, walk
from autotile.ir.kernel import Kernel, Tensor
from autotile.ir.promises import Scatter, scatter
from autotile.ir.spread import bounding
from autotile.ir.strides import flat_address

MAX_INDEX = 64  # the random contents of an index tensor stay below this
_FEW = 8  # elements of a tensor that may be a scale for all results
_NEED_POSITIVES = ("log", "log2", "log1p", "sqrt", "rsqrt", "pow", "div", "floordiv", "mod", "fmod")
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)  # named from Python 3.13 on
Box = tuple[range, ...]
Contents = Callable[[Tensor, Sequence[range]], Any]


def parameters(kernel: Kernel) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in kernel.tensors.items() if tensor.role != "temporary"}


def whole_box(tensor: Tensor) -> Box:
    return tuple(map(range, tensor.shape))


def allocate(tensor: Tensor) -> Any:
    """Zeros that take no memory until they are written, so that a huge tensor costs only the tiles that run."""
    dtype = numpy_type(tensor.dtype)
    size = math.prod(tensor.shape) * dtype.itemsize
    if size < 1 << 24 or not hasattr(mmap, "MAP_PRIVATE"):
        return np.zeros(math.prod(tensor.shape), dtype)
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except (OSError, OverflowError):
        raise MemoryError from None
    return np.frombuffer(pages, np.uint8).view(dtype)


def window(flat: Any, tensor: Tensor, box: Sequence[range]) -> tuple[Any, Any]:
    """An array and an index into it, which together give a box of the tensor's elements."""
    if tensor.fractal:
        return flat, flat_address(tensor.shape, np.ix_(*(np.arange(r.start, r.stop) for r in box)), fractal=True)
    return flat.reshape(tensor.shape), (*(slice(r.start, r.stop) for r in box), ...)


def elements(flat: Any, tensor: Tensor, box: Sequence[range]) -> Any:
    """Return a box of the tensor's elements. It is a view, unless the tensor is stored in blocks."""
    array, index = window(flat, tensor, box)
    return np.asarray(array[index])


def _empty_marks(test: Expr) -> Iterator[tuple[str, int]]:
    """Yield the negative value that callers put in an empty slot, if this test looks for one: -1, or as it says."""
    if not isinstance(test, Op) or test.op not in COMPARISONS:
        return
    for side, other in (test.args, test.args[::-1]):
        while isinstance(side, Op) and side.op == "cast":
            side = side.args[0]
        value = other.value if isinstance(other, Const) else number(other)
        if isinstance(side, Load) and side.dtype.name[0] == "i" and value is not None:
            if test.op in NEGATIONS and value in (0, -1):
                yield side.tensor, -1
            elif limits(side.dtype)[0] <= value < 0:
                yield side.tensor, int(value)


class RandomContents:
    """Sixteenths and small integers, so that most sums are exact. Negative ones too, where the kernel allows."""

    def __init__(self, kernel: Kernel) -> None:
        self.generator = np.random.default_rng(0)
        self.signed = True
        self.limits: dict[str, int] = {}  # of the tensors that hold indices
        guards = (node for statement in kernel.statements if statement.guard for node in walk(statement.guard))
        self.bounding = bounding(kernel.statements)
        self.scatters: dict[str, list[Scatter]] = {}  # by index tensor
        for found in (found for statement in kernel.statements if (found := scatter(statement, kernel))):
            self.scatters.setdefault(found.index.tensor, []).append(found)
        self.rooms: dict[str, int] = {}  # of the tensors whose elements are subscripts as they are
        self.empty = {name: mark for node in guards for name, mark in _empty_marks(node)}
        for statement in kernel.statements:
            for node in (n for root in (statement.value, statement.write.element) for n in walk(root)):
                if isinstance(node, Op) and node.op in _NEED_POSITIVES:
                    self.signed = False
                if isinstance(node, Load):
                    for index, size in zip(node.subscripts, kernel.tensors[node.tensor].shape, strict=True):
                        for source in () if isinstance(index, Affine) else walk(index):
                            if isinstance(source, Load):
                                self.limits[source.tensor] = min(self.limits.get(source.tensor, MAX_INDEX), size)
                        if isinstance(index, Load):
                            self.rooms[index.tensor] = min(self.rooms.get(index.tensor, size), size)
        self.distinct = {name for name in kernel.promises.distinct if name in self.scatters or name in self.rooms}
        distinct = (kernel.tensors[name] for name in self.distinct)
        counts = (min(math.prod(self._spread(tensor)), self._room(tensor)) for tensor in distinct)
        self.reach = max([MAX_INDEX, *counts])  # no index is as large

    def __call__(self, tensor: Tensor, box: Sequence[range]) -> Any:
        dtype, kind, shape = numpy_type(tensor.dtype), tensor.dtype.kind, [len(values) for values in box]
        if tensor.name in self.bounding or tensor.name in self.distinct:
            whole = self._bounds(tensor) if tensor.name in self.bounding else self._permutation(tensor)
            return whole[tuple(slice(values.start, values.stop) for values in box)].astype(dtype)
        if tensor.name in self.limits or kind is Kind.BOOL:
            low = -(tensor.name in self.empty)
            values = self.generator.integers(low, self.limits.get(tensor.name, 2), shape, np.int8).astype(dtype)
            values[values < 0] = self.empty.get(tensor.name, 0)
            for found in self.scatters.get(tensor.name, ()) if values.size else ():  # nothing says that they differ
                first = tuple(0 if dim in found.axes else slice(None) for dim in range(len(shape)))
                last = tuple(-1 if dim in found.axes else slice(None) for dim in range(len(shape)))
                values[first] = values[last] = np.maximum(values[first], 0)
            return values
        low = -16 if self.signed and dtype.kind != "u" and tensor.dtype != e8m0 else 1
        table = np.arange(low, 17) if kind is Kind.INT else np.arange(low, 17) / (16 if tensor.dtype.bits > 4 else 4)
        if math.prod(tensor.shape) <= _FEW and tensor.dtype.bits > 4:  # a scale of 0 or 1 would hide a fault
            table = table[~np.isin(np.abs(table), (0, 1))]
        table = (table + 1j * table[::-1] if kind is Kind.COMPLEX else table).astype(dtype)
        return table[self.generator.integers(0, len(table), shape, np.uint8)]

    def _bounds(self, tensor: Tensor) -> Any:
        """Return ragged bounds that give uneven ranges, the second of them empty. Offsets rise along every axis."""
        loops, generator = self.bounding[tensor.name], np.random.default_rng(list(tensor.name.encode()))
        offsets = [ragged for ragged in loops if ragged.consecutive is not None]
        hull = min((ragged.hull for ragged in offsets or loops), key=len)
        most = min(hull.stop, (1 << tensor.dtype.bits - 1) - 1)
        values = generator.integers(max(hull.start, 0), max(most, 0) + 1, math.prod(tensor.shape))
        values[-1] = most
        if offsets:
            values.sort()
            values[0] = max(hull.start, 0)
        if len(values) > 3:
            values[2] = values[1] if offsets else 0
        return values.reshape(tensor.shape)

    def _permutation(self, tensor: Tensor) -> Any:
        """Return distinct indices. Some mark an empty slot, if a condition looks for that."""
        shape, room = self._spread(tensor), self._room(tensor)
        values = np.random.default_rng(0).permutation(math.prod(shape))
        if tensor.name in self.empty:
            values = np.where((values % 5 == 1) | (values >= room), self.empty[tensor.name], values)
        elif len(values) > room:
            if any(found.count > room for found in self.scatters.get(tensor.name, ())):
                raise InputError(f"random indices in {tensor.name} cannot be distinct: there are only {room} places")
            values = np.arange(len(values)) % room  # the part that a scatter uses is distinct
        return np.broadcast_to(values.reshape(shape), tensor.shape)

    def _spread(self, tensor: Tensor) -> list[int]:
        """Its shape, with 1 for each axis along which indices cannot meet."""
        axes = {dim for found in self.scatters.get(tensor.name, ()) for dim in found.axes}
        return [size if dim in axes or not axes else 1 for dim, size in enumerate(tensor.shape)]

    def _room(self, tensor: Tensor) -> int:
        """How many indices, from 0 on, are in range wherever they are used."""
        values = limits(tensor.dtype)[1] + 1
        return min(values, self.rooms.get(tensor.name, values), *(s.room for s in self.scatters.get(tensor.name, ())))
