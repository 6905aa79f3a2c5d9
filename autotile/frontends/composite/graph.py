"""The records of a composite description, and the graph of tensor expressions built from them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, structs

from autotile.errors import InputError
from autotile.frontends.te import expressions as te
from autotile.ir.dtypes import DType, dtype_named
from autotile.ir.kernel import BLOCK
from autotile.ir.size import MAX_EXTENT

Index = Sequence[Any]  # of nodes and integers
Element = Callable[[Index], te.Node]


class TensorDesc(Struct, frozen=True):
    tensor_name: str
    shape: Annotated[list[int], Meta(max_length=16)]
    data_type: str
    format: str | None = None
    value: Any = UNSET

    @property
    def fractal(self) -> bool:
        return self.format == "FRACTAL_NZ" and len(self.shape) >= 4

    @property
    def extents(self) -> tuple[int, ...]:
        if any(size < 1 for size in self.shape):
            raise InputError(f"{self.tensor_name} has shape {self.shape}; every extent must be positive")
        if any(size > MAX_EXTENT for size in self.shape):
            raise InputError(f"{self.tensor_name} has an extent over the limit of 2^40")
        return tuple(self.shape) or (1,)


class Attribute(Struct, frozen=True):
    name: str
    value: Any = None


class OpDesc(Struct, frozen=True):
    name: str
    output_desc: Annotated[list[TensorDesc], Meta(min_length=1)]
    input_desc: list[list[TensorDesc]] | None = None
    attr: list[Attribute] | dict[str, Any] | None = None

    @property
    def operands(self) -> list[TensorDesc]:
        return [tensor for group in self.input_desc or () for tensor in group]

    @property
    def attributes(self) -> dict[str, Any]:
        given = self.attr or {}
        return given if isinstance(given, dict) else {each.name: each.value for each in given}

    def parts(self) -> Iterator[OpDesc]:
        """Yield ops of one result each. Those of a Split are slices."""
        if self.name != "Split":
            if len(self.output_desc) > 1:
                raise InputError(f"it has one result, not {len(self.output_desc)}")
            yield self
            return
        application = Application(self, Graph(False), [])
        shape = self.operands[0].extents if self.operands else ()
        axis, start = application.axes("axis", len(shape), 0)[0], 0
        lengths = [result.extents[axis] if len(result.extents) == len(shape) else 0 for result in self.output_desc]
        if sum(lengths) != shape[axis]:
            raise InputError(f"the results do not add up to {list(shape)}")
        for result, length in zip(self.output_desc, lengths, strict=True):
            begin, end = ([0] * axis + [start], [*shape[:axis], start := start + length])
            bounds = {"begin": begin, "end": end, "strides": [1] * len(end)}
            yield OpDesc("StridedSlice", [result], [self.operands[:1]], bounds)


class Composite(Struct, frozen=True):
    op_desc: list[OpDesc]
    output_desc: list[TensorDesc]
    input_desc: list[list[TensorDesc]] | None = None
    op: str = "composite"
    buffer_stitch: Any = None  # a hint to AKG, which does not change the results


def logical_index(index: Index) -> list[Any]:
    """The matrix element that an index into FRACTAL_NZ stands for."""
    *batch, c1, r1, r0, c0 = index
    return [*batch, BLOCK * r1 + r0, BLOCK * c1 + c0]


def fractal_index(index: Index) -> list[Any]:
    *batch, r, c = index
    return [*batch, c // BLOCK, r // BLOCK, r % BLOCK, c % BLOCK]


def logical_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if tuple(shape[-2:]) != (BLOCK, BLOCK):
        raise InputError(f"a FRACTAL_NZ shape ends in {BLOCK}, {BLOCK}, and {list(shape)} does not")
    return (*shape[:-4], shape[-3] * BLOCK, shape[-4] * BLOCK)


class Value(Struct, frozen=True):
    """An operand, by its physical shape. Without a `tensor` it is a constant or a view, and costs nothing."""

    shape: tuple[int, ...]
    at: Element
    tensor: te.Tensor | None = None
    fractal: bool = False

    def as_view(self) -> Value:
        return structs.replace(self, tensor=None)

    def broadcast(self, index: Index, shape: Sequence[int]) -> te.Node:
        """The element that NumPy's broadcasting to `shape` puts at `index`."""
        missing = len(self.shape) - len(shape)
        index, full = [0] * missing + list(index), [1] * missing + list(shape)
        pairs = list(zip(self.shape, full[-len(self.shape) :], index[-len(self.shape) :], strict=True))
        if any(extent not in (1, size) for extent, size, _ in pairs):
            raise InputError(f"shape {list(self.shape)} does not broadcast to {list(shape)}")
        return self.at([i if extent == size else 0 for extent, size, i in pairs])

    def padded(self, index: Index, fill: Any = 0) -> te.Node:
        """The element, or `fill` where the index lies outside."""
        inside = [(i >= 0) & (i < size) for i, size in zip(map(te.node, index), self.shape, strict=True)]
        return te.if_then_else(te.all(*inside), self.at(index), fill)

    def reshaped(self, shape: tuple[int, ...]) -> Value:
        if shape == self.shape:
            return self
        if math.prod(shape) != math.prod(self.shape):
            raise InputError(f"shape {list(self.shape)} cannot be reshaped to {list(shape)}")

        def at(index: Index) -> te.Node:
            flat = sum(i * math.prod(shape[k + 1 :]) for k, i in enumerate(index) if shape[k] > 1)
            return self.at([flat // math.prod(self.shape[k + 1 :]) % n for k, n in enumerate(self.shape)])

        return Value(shape, at)


class Graph:
    """With `logical`, FRACTAL_NZ tensors are held as matrices, so their loops match a matmul's m and n."""

    def __init__(self, logical: bool) -> None:
        self.logical = logical
        self.values: dict[str, Value] = {}
        self.tensors: list[te.Tensor] = []

    def _add(self, tensor: te.Tensor, shape: tuple[int, ...], fractal: bool) -> Value:
        tensor.fractal = fractal
        self.tensors.append(tensor)
        return Value(shape, lambda index: tensor(*(logical_index(index) if fractal else index)), tensor)

    def placeholder(self, desc: TensorDesc) -> None:
        fractal = self.logical and desc.fractal
        shape = logical_shape(desc.extents) if fractal else desc.extents
        tensor = te.placeholder(shape, desc.data_type, desc.tensor_name)
        self.values[desc.tensor_name] = self._add(tensor, desc.extents, fractal)

    def compute(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: DType,
        element: Element,
        fractal: bool = False,
        loops: Sequence[str | None] | None = None,
    ) -> Value:
        """`element` takes a physical index. `loops` names the stored axes; None leaves one without a loop."""
        fractal = fractal and self.logical
        stored = logical_shape(shape) if fractal else shape
        loops = loops or [f"d{k}" for k in range(len(stored))]
        axes = [None if loop is None else te.Axis(loop, 0, n) for loop, n in zip(loops, stored, strict=True)]
        index = [0 if axis is None else axis for axis in axes]
        body = element(fractal_index(index) if fractal else index)
        return self._add(te.Tensor(name, stored, dtype, axes, body), shape, fractal)

    def assign(self, name: str, target: Value, new: Value) -> te.Tensor:
        if target.tensor is None or target.tensor.storage.body is not None:
            raise InputError(f"the target {name} is not an input of the kernel")
        storage = target.tensor.storage
        shape = self.values[name].shape
        whole = new.reshaped(shape) if math.prod(new.shape) == math.prod(shape) else new
        value = self.compute(name, shape, storage.type, lambda i: whole.broadcast(i, shape), storage.fractal)
        assert value.tensor
        value.tensor.storage = storage
        self.values[name] = value
        return value.tensor

    def value(self, desc: TensorDesc) -> Value:
        if desc.value is not UNSET:
            return Value((1,), lambda _: te.const(_number(desc), desc.data_type))
        if desc.tensor_name not in self.values:
            raise InputError(f"{desc.tensor_name} is neither an input nor the result of an earlier op")
        return structs.replace(self.values[desc.tensor_name].reshaped(desc.extents), fractal=desc.fractal)


def _number(desc: TensorDesc) -> float:
    value = desc.value[0] if isinstance(desc.value, list) and len(desc.value) == 1 else desc.value
    try:
        return value if isinstance(value, int | float) else float(value)
    except (TypeError, ValueError):
        raise InputError(f"the constant {desc.tensor_name} is {value!r}, not a number") from None


class Application:
    """One op with its operands, as passed to the function that implements the operator."""

    def __init__(self, op: OpDesc, graph: Graph, operands: list[Value]) -> None:
        self.op, self.graph, self.operands = op, graph, operands
        self.result = op.output_desc[0]
        self.shape = self.result.extents
        self.dtype = dtype_named(self.result.data_type)

    def take(self, count: int) -> list[Value]:
        """The data operands. Format version 2 puts constants that stand for attributes after them."""
        extra = self.op.operands[count:]
        if len(self.operands) < count or any(desc.value is UNSET for desc in extra):
            raise InputError(f"it takes {count} operand{'' if count == 1 else 's'}, not {len(self.operands)}")
        return self.operands[:count]

    def attribute(self, name: str, default: Any = UNSET, operand: int | None = None) -> Any:
        """Return an attribute by name, or the constant operand that replaces it in format version 2."""
        if operand is not None and operand < len(self.operands) and self.op.operands[operand].value is not UNSET:
            return self.op.operands[operand].value
        value = self.op.attributes.get(name, default)
        if value is UNSET:
            raise InputError(f"the attribute {name} is missing")
        return value

    def integers(self, name: str, default: Any = UNSET, operand: int | None = None, count: int = 0) -> list[int]:
        value = self.attribute(name, default, operand)
        with contextlib.suppress(msgspec.ValidationError, ValueError):
            values = msgspec.convert(value if isinstance(value, list) else [value], list[int], strict=False)
            if count in (0, len(values)):
                return values
        raise InputError(f"{name} is {value!r}, not {count or 'a list of'} integers")

    def number(self, name: str) -> float:
        return _number(TensorDesc(name, [], "", value=self.attribute(name)))

    def flag(self, name: str) -> bool:
        """Return a boolean attribute, False by default. Some writers quote it, so "false" must not count as true."""
        value = self.attribute(name, False)
        return bool(value) and not (isinstance(value, str) and value.strip().lower() in ("false", "0"))

    def axes(self, name: str, rank: int, default: Any = UNSET, operand: int | None = None) -> list[int]:
        axes = self.integers(name, default, operand)
        if not all(-rank <= axis < rank for axis in axes):
            raise InputError(f"{name} is {axes}, and there are {rank} axes")
        return [axis % rank for axis in axes]

    def expect(self, shape: Sequence[int]) -> None:
        if (tuple(shape) or (1,)) != self.shape:
            raise InputError(f"the result has shape {list(shape)}, not {list(self.shape)}")

    def compute(self, element: Element, loops: Sequence[str | None] | None = None) -> Value:
        name = self.result.tensor_name
        return self.graph.compute(name, self.shape, self.dtype, element, self.result.fractal, loops)

    def accumulate(self, wide: DType, body: Element, loops: Sequence[str | None]) -> Value:
        """Add a reduction in the type `wide`. If the result has another type, it is cast from a tensor named `_acc`."""
        name, is_matmul = self.result.tensor_name, "m" in loops
        fractal, same = self.result.fractal and is_matmul, wide == self.dtype
        total = self.graph.compute(name if same else f"{name}_acc", self.shape, wide, body, fractal, loops)
        return total if same else self.compute(total.at, loops if is_matmul else None)
