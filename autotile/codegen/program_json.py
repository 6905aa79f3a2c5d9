"""The tile program as JSON. The records here are that format, and its schema is generated from them.

Variables go by name. What only the checker reads, such as a band's statements, is left out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, Literal

import msgspec
from msgspec import Struct

from autotile.codegen.text import remainders
from autotile.ir import expr
from autotile.ir import tile_program as ir
from autotile.ir.affine import Affine, Atom, Floor
from autotile.json_text import json_text

Number = bool | int | float | Literal["inf", "-inf", "nan"]


class Record(Struct, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Tagged(Record, tag_field="kind", tag=str.lower):
    pass


class Const(Tagged):
    value: Number
    dtype: str


class Load(Tagged):
    name: str
    subscripts: list[Expr]
    dtype: str


class Op(Tagged):
    op: str
    args: list[Expr]
    dtype: str = "int"


Expr = int | str | Const | Load | Op


class Pipe(Record):
    name: str
    vector_core: Expr | None = None


class View(Record):
    buffer: str
    origin: list[Expr]
    copy: Expr = 0
    slot: Expr = 0
    vector_core: Expr | None = None
    clamped: list[tuple[int, int]] = []


class Axis(Record):
    variable: str
    start: Expr
    stop: Expr


class Fill(Tagged):
    pipe: Pipe
    views: list[View]
    value: Number


class Elementwise(Tagged):
    pipe: Pipe
    views: list[View]
    axes: list[Axis]
    write: Load
    value: Expr
    where: list[Expr] = []


class Copy(Elementwise):
    pad: Number | None = None
    combine: str | None = None
    first: Expr | None = None
    apart: list[str] = []


class Map(Elementwise, kw_only=True):
    statement: str
    method: ir.Method = "vector"


class Reduce(Map, kw_only=True):
    reduction: str


class Matmul(Reduce, kw_only=True):
    sides: list[list[str]]


class Signal(Tagged):
    source: Pipe
    to: Pipe
    event: Expr


class Wait(Signal):
    pass


class Barrier(Tagged):
    local: bool = False


class Let(Tagged):
    variable: str
    value: Expr


class If(Tagged):
    condition: Expr
    body: list[Node]


class For(Tagged):
    variable: str
    start: Expr
    stop: Expr
    body: list[Node]


class Buffer(Record):
    name: str
    tensor: str
    memory: str
    dtype: str
    shape: list[int]
    strides: list[int]
    offset: int
    bytes: int
    copies: int
    packed: int


class Band(Tagged):
    number: int
    lines: list[int]
    tiles: dict[str, list[int]]
    core: str
    cores: int
    vector_cores: int
    ring_bytes: int
    buffers: list[Buffer]
    body: list[Node]


Node = Band | For | If | Let | Copy | Fill | Map | Reduce | Matmul | Signal | Wait | Barrier


class Tensor(Record):
    name: str
    dtype: str
    shape: list[int]
    role: Literal["input", "output", "temporary"]
    fractal: bool = False
    offset: int | None = None


class Program(Record):
    format: int
    kernel: str
    target: str
    sizes: dict[str, int]
    distinct: list[str]
    finite: list[str]
    memories: dict[str, int]
    workspace_bytes: int
    tensors: list[Tensor]
    body: list[Node]


def program_json(program: ir.TileProgram) -> str:
    kernel = program.kernel
    tensors = [
        Tensor(name, tensor.dtype.name, list(tensor.shape), tensor.role, tensor.fractal, program.workspace.get(name))
        for name, tensor in program.tensors.items()
    ]
    record = Program(
        format=ir.FORMAT,
        kernel=kernel.name,
        target=program.target,
        sizes=kernel.sizes,
        distinct=list(program.promises.distinct),
        finite=list(program.promises.finite),
        memories=program.memories,
        workspace_bytes=program.workspace_bytes,
        tensors=tensors,
        body=_Writer(program.variables, {}).body(program.body),
    )
    return json_text(msgspec.to_builtins(record))


def _number(value: float) -> Any:
    """JSON has no infinity."""
    return value if math.isfinite(value) else str(value)


class _Writer:
    def __init__(self, names: Sequence[str], buffers: dict[str, ir.Buffer]) -> None:
        self.names, self.buffers = names, buffers

    def body(self, nodes: Sequence[ir.Node]) -> list[Node]:
        return list(map(self._node, nodes))

    def _node(self, node: ir.Node) -> Node:
        match node:
            case ir.Band():
                return _band(node)
            case ir.For():
                return For(self.names[node.variable], self.expr(node.start), self.expr(node.stop), self.body(node.body))
            case ir.If():
                return If(self.expr(node.condition), self.body(node.body))
            case ir.Let():
                return Let(self.names[node.variable], self.expr(node.value))
            case ir.Signal() | ir.Wait():
                kind = Signal if isinstance(node, ir.Signal) else Wait
                return kind(self._pipe(node.source), self._pipe(node.to), self.expr(node.event))
            case ir.Fill():
                return Fill(self._pipe(node.pipe), list(map(self._view, node.views)), _number(node.value))
            case ir.Elementwise():
                return self._elementwise(node)
        return Barrier(isinstance(node, ir.Barrier) and node.local)

    def _elementwise(self, node: ir.Elementwise) -> Node:
        axes = [Axis(self.names[axis.variable], self.expr(axis.start), self.expr(axis.stop)) for axis in node.axes]
        where = [self.expr(test) for test in (node.mask, node.guard) if test]
        views = list(map(self._view, node.views))
        fields = self._pipe(node.pipe), views, axes, self._load(node.write), self.expr(node.value), where
        if isinstance(node, ir.Copy):
            pad, apart = None if node.pad is None else _number(node.pad), [self.names[k] for k in node.apart]
            return Copy(*fields, pad, node.combine, self._optional(node.first), apart)
        if isinstance(node, ir.Matmul):
            sides = [[self.names[k] for k in side] for side in node.sides]
            return Matmul(*fields, statement=node.statement, reduction=node.reduction, sides=sides)
        if isinstance(node, ir.Reduce):
            return Reduce(*fields, statement=node.statement, method=node.method, reduction=node.reduction)
        assert isinstance(node, ir.Map)
        return Map(*fields, statement=node.statement, method=node.method)

    def _pipe(self, pipe: ir.Pipe) -> Pipe:
        return Pipe(pipe.name, self._optional(pipe.vector_core))

    def _view(self, view: ir.View) -> View:
        copies = self.buffers[view.buffer].copies if view.buffer in self.buffers else 1
        origin, copy, slot = list(map(self.expr, view.origin)), self.expr(view.turn % copies), self.expr(view.slot)
        return View(view.buffer, origin, copy, slot, self._optional(view.vector_core), list(view.clamped))

    def _optional(self, value: expr.Expr | None) -> Expr | None:
        return None if value is None else self.expr(value)

    def _load(self, load: expr.Load) -> Load:
        return Load(load.tensor, list(map(self.expr, load.subscripts)), load.dtype.name)

    def expr(self, value: expr.Expr) -> Expr:
        if isinstance(value, expr.Const):
            return Const(_number(value.value), value.dtype.settled().name)
        if isinstance(value, expr.Load):
            return self._load(value)
        if isinstance(value, expr.Op):
            return Op(value.op, list(map(self.expr, value.args)), value.dtype.name)
        return self._affine(value)

    def _affine(self, form: Affine) -> Expr:
        found, rest = remainders(form)
        terms = [(self._atom(atom), times) for atom, times in rest.terms]
        terms += [(Op("mod", [self._affine(atom.dividend), atom.divisor]), times) for atom, times in found]
        parts = [term if times == 1 else Op("mul", [times, term]) for term, times in terms]
        return reduce(lambda a, b: Op("add", [a, b]), [*parts, rest.const] if rest.const or not parts else parts)

    def _atom(self, atom: Atom) -> Expr:
        if isinstance(atom, int):
            return self.names[atom]
        if isinstance(atom, Floor):
            return Op("floordiv", [self._affine(atom.dividend), atom.divisor])
        return reduce(lambda a, b: Op(atom.op, [a, b]), map(self._affine, atom.args))


def _band(band: ir.Band) -> Band:
    buffers = [
        Buffer(
            b.name, b.tensor, b.memory, b.dtype.name, [*b.shape], [*b.strides], b.offset, b.bytes, b.copies, b.packed
        )
        for b in band.buffers.values()
    ]
    return Band(
        number=band.number,
        lines=band.lines,
        tiles={loop.name: list(loop.tiles) for loop in band.loops},
        core=band.variables[band.core],
        cores=band.cores,
        vector_cores=band.vector_cores,
        ring_bytes=band.ring_bytes,
        buffers=buffers,
        body=_Writer(band.variables, band.buffers).body(band.body),
    )
