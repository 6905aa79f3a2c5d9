"""A composite description as AKG's passes see it: one shape for each tensor, and ops between them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from msgspec import UNSET, Struct, structs

from autotile.frontends.composite.graph import Composite, OpDesc, TensorDesc
from autotile.ir.dtypes import dtype_named
from autotile.ir.kernel import BLOCK

Shape = tuple[int, ...]
Axes = tuple[int | None, ...]

_ALIASES = {"ExpandDims": "Reshape", "EquivFormat": "Reshape", "ElemAny": "ReduceMax"}
_IRREGULAR = {"MatMul", "BatchMatMul", "Conv2D", "Tile", "TransData", "PadAkg", "UnPadAkg", "StridedSlice"}
_IRREGULAR |= {"Concat", "Gather", "OneHot", "Pool2D"}


class Op(Struct, frozen=True):
    name: str
    operands: tuple[str | TensorDesc, ...]  # tensors by name, and constants
    result: str
    axes: tuple[int, ...] = ()  # those reduced, or a permutation
    atomic: bool = False  # it adds to its output in DDR, in any order

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(operand for operand in self.operands if isinstance(operand, str)))

    @property
    def reduces(self) -> bool:
        return self.name.startswith("Reduce")

    @property
    def elementwise(self) -> bool:
        return not (self.reduces or self.name in _IRREGULAR or self.name in ("Reshape", "Transpose"))

    def reading(self, names: dict[str, str]) -> Op:
        operands = (names.get(x, x) if isinstance(x, str) else x for x in self.operands)
        return structs.replace(self, operands=tuple(operands))


class Graph(Struct):
    shapes: dict[str, Shape]
    types: dict[str, str]
    ops: list[Op]
    outputs: list[str]
    rankless: frozenset[str] = frozenset()  # scalars whose shape was written as []

    def emptied(self) -> Graph:
        """Return a copy with the same tensors and no ops, for a pass to add its ops to."""
        return Graph(dict(self.shapes), dict(self.types), [], list(self.outputs), self.rankless)

    def derive(self, name: str, source: str, shape: Sequence[int], axes: Sequence[int] = (), dtype: str = "") -> str:
        """Add an op of one operand, and name its result."""
        result = self.declare(source, shape, dtype or self.types[source])
        self.ops.append(Op(name, (source,), result, tuple(axes)))
        return result

    def declare(self, stem: str, shape: Sequence[int], dtype: str) -> str:
        name = f"{stem}_{len(self.shapes)}"
        while name in self.shapes:
            name += "_"
        self.shapes[name], self.types[name] = tuple(shape), dtype
        return name

    def bits(self, tensor: str) -> int:
        return dtype_named(self.types[tensor]).bits

    def domain(self, op: Op) -> Shape:
        """The extents of the op's loops."""
        return self.shapes[op.inputs[0] if op.reduces else op.result]

    def subscripts(self, op: Op, tensor: str) -> Axes | None:
        """Return the op's loop along each axis of a tensor (None for an axis of 1), or None if it is irregular."""
        shape, domain = self.shapes[tensor], self.domain(op)
        loops: Sequence[int] = range(len(domain) - len(shape), len(domain))
        if tensor == op.result:
            loops = [k for k in range(len(domain)) if len(shape) == len(domain) or k not in op.axes] or [0]
        elif op.name == "Transpose":
            loops = [op.axes.index(k) for k in range(len(shape))]
        elif op.name == "Reshape" and squeezed(shape) == squeezed(domain):
            longer = iter(k for k, n in enumerate(domain) if n > 1)
            loops = [next(longer) if n > 1 else 0 for n in shape]
        elif not (op.elementwise or op.reduces):
            return None
        return tuple(k if n > 1 else None for k, n in zip(loops, shape, strict=True))

    def keeping(self, ops: Sequence[Op]) -> Graph:
        """Return the graph of just these ops. A result that the other ops read becomes an output."""
        made = {op.result for op in ops}
        wanted = {*self.outputs, *(name for op in self.ops if op.result not in made for name in op.inputs)}
        return structs.replace(self, ops=list(ops), outputs=[op.result for op in ops if op.result in wanted])

    def pruned(self) -> Graph:
        """Return the graph of the ops that the outputs need, in AKG's order: depth first from each output."""
        makers = {op.result: op for op in self.ops}
        ops: list[Op] = []
        stack: list[str | Op] = list(reversed(self.outputs))
        while stack:
            item = stack.pop()
            if isinstance(item, Op):
                ops.append(item)
            elif op := makers.pop(item, None):
                stack += [op, *reversed(op.inputs)]
        return structs.replace(self, ops=ops)


def squeezed(shape: Iterable[int]) -> Shape:
    return tuple(n for n in shape if n > 1)


def read_graph(composite: Composite) -> Graph:
    """Return the graph of a description that the front end accepts. An assignment only marks an output."""
    inputs = [desc for group in composite.input_desc or () for desc in group]
    ops = [part for op in composite.op_desc for part in op.parts()]
    declared = (*inputs, *(op.output_desc[0] for op in ops))
    graph = Graph({}, {}, [], [], frozenset(desc.tensor_name for desc in declared if not desc.shape))
    same: dict[str, str] = {}
    fake = set()
    for desc in inputs:
        graph.shapes[desc.tensor_name], graph.types[desc.tensor_name] = desc.extents, desc.data_type
    for op in ops:
        result = op.output_desc[0]
        operands = [_operand(graph, op, desc, same) for desc in op.operands]
        if op.name in ("Assign", "InplaceAssign"):
            values = [_tensor(graph, value, op.operands[0]) for value in operands[1:3]]
            graph.outputs.append(values[0])
            same[result.tensor_name] = values[-1]
            fake |= {result.tensor_name} if op.attributes.get("fake_output") else set()
        else:
            graph.shapes[result.tensor_name], graph.types[result.tensor_name] = result.extents, result.data_type
            _add(graph, op, operands)
    results = [same.get(t.tensor_name, t.tensor_name) for t in composite.output_desc if t.tensor_name not in fake]
    graph.outputs = list(dict.fromkeys(graph.outputs + results))
    live = {op.result for op in graph.pruned().ops}
    graph.ops = [op for op in graph.ops if op.result in live]
    return graph


def _tensor(graph: Graph, value: str | TensorDesc, like: TensorDesc) -> str:
    """Return the name of a tensor that holds the value. For a constant, one is declared and filled."""
    if isinstance(value, str):
        return value
    name = graph.declare(like.tensor_name, like.extents, like.data_type)
    graph.ops.append(Op("BroadcastTo", (value,), name))
    return name


def _operand(graph: Graph, op: OpDesc, desc: TensorDesc, same: dict[str, str]) -> str | TensorDesc:
    if desc.value is not UNSET:
        return desc
    name, shape = same.get(desc.tensor_name, desc.tensor_name), desc.extents
    blocked = next((other.extents for other in op.operands if other.fractal), shape)
    if Op(op.name, (), "").elementwise and not desc.fractal and len(shape) < len(blocked) and math.prod(shape) > 1:
        # A plain row or column beside a FRACTAL_NZ operand is viewed in blocks.
        *batch, rows, columns = (1,) * (len(blocked) - 2 - len(shape)) + shape
        sides = zip(blocked[-4:], (columns, rows, rows, columns), strict=True)
        shape = (*batch, *(n if side > 1 else 1 for n, side in sides))
        if (rows > 1 and columns > 1) or math.prod(shape) != math.prod(desc.extents):
            return graph.derive("TransData", name, shape)
    return name if graph.shapes[name] == shape else graph.derive("Reshape", name, shape)


def _add(graph: Graph, desc: OpDesc, operands: list[str | TensorDesc]) -> None:
    result = desc.output_desc[0]
    op = Op(_ALIASES.get(desc.name, desc.name), tuple(operands), result.tensor_name)
    if op.elementwise or (op.name in _IRREGULAR and op.name != "TransData"):
        graph.ops.append(op)
        return
    source = _tensor(graph, operands[0], desc.operands[0])
    op, shape = structs.replace(op, operands=(source,)), graph.shapes[source]
    if op.reduces or op.name == "Transpose":
        # Format version 2 has the attribute as a second operand.
        given = desc.operands[1].value if len(operands) > 1 else desc.attributes.get("axis" if op.reduces else "perm")
        listed = [given] if isinstance(given, int) else given if isinstance(given, list) else []
        axes = [axis % len(shape) for axis in listed if desc.name != "ElemAny"] or list(range(len(shape)))
        atomic = bool(desc.attributes.get("enable_atomic_add"))
        op = structs.replace(op, axes=tuple(sorted(set(axes)) if op.reduces else axes), atomic=atomic)
        if op.reduces and all(shape[axis] == 1 for axis in axes) and math.prod(shape) == 1:
            op = Op("BroadcastTo", (source,), op.result)
    elif op.name == "TransData" and math.prod(shape) == math.prod(result.extents):
        batch = min(len(shape), len(result.extents)) - 2
        if len(result.extents) > len(shape):
            rows = (*shape[:batch], shape[-2] // BLOCK, BLOCK, shape[-1] // BLOCK, BLOCK)
            order = (*range(batch), batch + 2, batch, batch + 1, batch + 3)
            op = Op("Transpose", (graph.derive("Reshape", source, rows),), op.result, order)
        else:
            order = (*range(batch), batch + 1, batch + 2, batch, batch + 3)
            op = Op("Reshape", (graph.derive("Transpose", source, [shape[k] for k in order], order),), op.result)
    graph.ops.append(op)
