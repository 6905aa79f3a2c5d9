"""Lowers tensor expressions to stages, each a rectangular nest around one statement, and those to a Kernel."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from msgspec import Struct

from autotile.errors import InputError, check_known
from autotile.frontends.arithmetic import Arithmetic, Types
from autotile.frontends.open_builder import OpenBuilder
from autotile.frontends.te import expressions as te
from autotile.ir.affine import ZERO, Affine, constant, iterator
from autotile.ir.builder import KernelBuilder, unique
from autotile.ir.conversions import converted
from autotile.ir.dtypes import DType, Kind, bool_
from autotile.ir.expr import (
    MAX_DEPTH,
    SHIFTS,
    Const,
    Expr,
    Load,
    apply,
    cast,
    identity,
    iterators,
    literal,
    loads,
    replaced,
)
from autotile.ir.isl import set_text
from autotile.ir.kernel import Kernel, Role, Tensor
from autotile.ir.size import scalar, symbols_in


class Stage(Struct, frozen=True):
    loops: tuple[str, ...]
    extents: tuple[int, ...]
    write: Load
    value: Expr
    reduction: str | None = None
    joins: bool = False  # it runs in the loops of the stage before it


def read_tensors(
    arguments: Sequence[te.Tensor],
    sizes: Mapping[str, int],
    builder: OpenBuilder | None = None,
    types: Types | None = None,
    order: Sequence[te.Tensor] = (),
) -> Kernel:
    """The computed ones are the outputs. If the arguments hold inputs too, they give the order of the parameters.

    Each tensor is computed just before its first reader, unless all are given in an `order`.
    """
    if not (outputs := [tensor for tensor in arguments if tensor.body is not None]):
        raise InputError(f"{arguments[-1].name} is a placeholder; pass the result of te.compute")
    if builder:
        builder.read_again = lambda more, again=None, held=None: read_tensors(
            arguments, {**sizes, **more}, again, held, order
        )
    lowering = Lowering(sizes, builder, types)
    stages = lowering.lower(order or needed(arguments), outputs)
    check_known("size", sorted(sizes), lowering.sizes)
    listed = [lowering.names[tensor] for tensor in arguments if len(outputs) < len(arguments)]
    tensors = [lowering.tensors[name] for name in dict.fromkeys([*listed, *lowering.tensors])]
    return assemble(outputs[-1].name, tensors, stages, lowering.sizes, builder)


def needed(outputs: Sequence[te.Tensor]) -> list[te.Tensor]:
    """The outputs and all that they are computed from, operands first."""
    order: list[te.Tensor] = []
    seen: set[int] = set()
    stack: list[tuple[te.Tensor | te.Node, bool]] = [(tensor, False) for tensor in reversed(outputs)]
    while stack:
        item, finished = stack.pop()
        if finished and isinstance(item, te.Tensor):
            order += item.siblings or [item]
        elif id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, te.Tensor):
                seen.update(map(id, item.siblings))
                stack += [(item, True)] + ([] if item.body is None else [(item.body, False)])
            else:
                stack += [(item.item, False)] if item.op == "load" else []
                stack += [(arg, False) for arg in reversed(item.args)]
    return order


def assemble(
    name: str,
    tensors: Iterable[Tensor],
    stages: Sequence[Stage],
    sizes: Mapping[str, int],
    given: OpenBuilder | None = None,
) -> Kernel:
    builder = given or KernelBuilder(sizes.values())
    for tensor in tensors:
        builder.declare(tensor)
    loop_ids = itertools.count()
    nest: list[int] = []
    for stage in stages:
        domain = _domain(stage.extents)
        nest = nest if stage.joins else [next(loop_ids) for _ in stage.loops]
        try:
            with builder.isl.limited():
                builder.add(stage.loops, nest, domain, stage.write, stage.value, reduction=stage.reduction)
        except InputError as error:
            raise InputError(error.cause, f"computing {stage.write.tensor}") from None
    return builder.kernel(name, sizes)


def _domain(extents: Sequence[int]) -> str:
    return set_text(len(extents), (f"0 <= i{k} < {size}" for k, size in enumerate(extents)))


class Lowering:
    def __init__(
        self, sizes: Mapping[str, int], builder: OpenBuilder | None = None, types: Types | None = None
    ) -> None:
        """With a `builder`, sizes may be unknown."""
        self.given, self.open, self.types = sizes, builder, types or Types()
        self.sizes: dict[str, int] = {}
        self.tensors: dict[str, Tensor] = {}
        self.names: dict[te.Tensor, str] = {}
        self._values: dict[int, Expr] = {}  # by id: nodes overload ==
        self._builder, self.types.place = builder or KernelBuilder(), 0
        self._builder.isl.admit(sizes.values())
        self._enter([])

    def _enter(self, extents: Sequence[int]) -> None:
        self._arithmetic = Arithmetic(self._builder, len(extents), _domain(extents), self.types)

    def _declare(self, name: str, dtype: DType, shape: Sequence[int], role: Role, fractal: bool = False) -> None:
        self.tensors[name] = Tensor(name, dtype, tuple(shape), role, fractal)

    def lower(self, tensors: Sequence[te.Tensor], outputs: Iterable[te.Tensor]) -> list[Stage]:
        results = {tensor.storage for tensor in outputs}
        taken: dict[str, int] = {}
        for tensor in dict.fromkeys(tensor.storage for tensor in tensors):
            role: Role = "output" if tensor in results else "input" if tensor.body is None else "temporary"
            # Default names repeat by the thousand, so count them rather than search from 1 each time.
            count = taken[tensor.name] = taken.get(tensor.name, -1) + 1
            name = self.names[tensor] = unique(f"{tensor.name}_{count}" if count else tensor.name, self.tensors)
            self._declare(name, tensor.type, list(map(self._size, tensor.shape)), role, tensor.fractal)
        stages: list[Stage] = []
        for tensor in tensors:
            try:
                stages += self._stages(tensor)
            except InputError as error:
                raise InputError(error.cause, f"computing {tensor.name}") from None
        return stages

    def _stages(self, tensor: te.Tensor) -> Iterator[Stage]:
        body = tensor.body
        if body is None or tensor in tensor.siblings[1:]:
            return
        op, reduced = body.item if body.op == "reduce" else (None, body.item[0].axes if tensor.siblings else [])
        kept = [axis for axis in tensor.axes if axis is not None]
        self._values = {}
        self._enter([])
        loops: list[str] = []
        extents: list[int] = []
        for position, axis in enumerate(kept + reduced):
            start = self._size(axis.start)
            self._values[id(axis)] = iterator(position) + start
            loops.append(unique(axis.name, set(loops)))
            extents.append(self._size(axis.stop) - start)
        self._enter(extents)
        subscripts = tuple(ZERO if axis is None else self._values[id(axis)] for axis in tensor.axes)
        write = Load(self.names[tensor.storage], subscripts, tensor.type)
        outer = partial(Stage, tuple(loops[: len(kept)]), tuple(extents[: len(kept)]))
        inner = partial(Stage, tuple(loops), tuple(extents))
        starts = body.item[0].starts if tensor.siblings else ()
        if op:
            starts = body.args[1:] or [te.node(identity(op, tensor.type))]
        totals = [Load(self.names[each], subscripts, each.type) for each in tensor.siblings] or [write]
        for total, value in zip(totals, (self._value(each, 0) for each in starts), strict=False):
            if any(k >= len(kept) for k in iterators(value)):
                raise InputError("what a reduction starts from cannot depend on its axes")
            yield outer(total, value)
        if tensor.siblings:
            steps = self._folded(body.item[0], totals, extents)
            yield from (inner(total, step, joins=place > 0) for place, (total, step) in enumerate(steps))
        else:
            yield inner(write, self._value(body.args[0] if op else body, 0), op)

    def _folded(self, fold: te.Fold, totals: Sequence[Load], extents: Sequence[int]) -> Iterator[tuple[Load, Expr]]:
        """Yield the assignments of one step, in an order in which each sees the totals from before that step."""
        self._values |= {id(node): total for node, total in zip(fold.totals, totals, strict=True)}
        left = {total: self._value(step, 0) for total, step in zip(totals, fold.steps, strict=True)}
        while left:
            free = (t for t in left if all(t not in loads(step) for other, step in left.items() if other != t))
            if total := next(free, None):
                yield total, left.pop(total)
                continue
            read = next(t for t in left if any(t in loads(step) for other, step in left.items() if other != t))
            name = unique(f"{read.tensor}_before", self.tensors)
            self._declare(name, read.dtype, extents, "temporary")
            yield (before := Load(name, tuple(map(iterator, range(len(extents)))), read.dtype)), read
            left = {each: replaced(step, {read: before}) for each, step in left.items()}

    def _size(self, size: object) -> int:
        value = constant(size) if type(size) is int else self._evaluate(te.node(size), 0)
        if not isinstance(value, Affine) or value.terms:
            raise InputError("a size is an integer, or made of te.var")
        return value.const

    def _value(self, node: te.Node, depth: int) -> Expr:
        if depth > MAX_DEPTH:
            raise InputError(f"the expression is nested over the limit of {MAX_DEPTH}")
        if id(node) not in self._values:
            self._values[id(node)] = self._evaluate(node, depth)
        return self._values[id(node)]

    def _evaluate(self, node: te.Node, depth: int) -> Expr:
        if node.op in ("reduce", "fold"):
            raise InputError("a reduction must be the whole body of its compute; finish in a second compute")
        args = [self._value(arg, depth + 1) for arg in node.args]
        match node.op:
            case "literal":
                return literal(node.item)
            case "size":
                if self.open and node.item not in self.given:
                    return literal(self.sizes.setdefault(node.item, self.open.symbol(node.item)))
                if node.item not in self.given:
                    raise InputError(f"{node.item} has no value; pass sizes={{{node.item!r}: ...}}")
                return literal(self.sizes.setdefault(node.item, self.given[node.item]))
            case "load":
                if symbols_in(self.sizes.values()) and not all(
                    isinstance(_subscript(a), Affine) or loads(a) for a in args
                ):
                    raise InputError(
                        f"a subscript of {node.item.name} is not affine in the loops and the unknown sizes"
                    )
                return Load(self.names[node.item.storage], tuple(map(_subscript, args)), node.type)
            case "cast":
                return cast(args[0], node.type)
        if isinstance(node, te.Axis):
            raise InputError(f"{node.name} is not an axis of this compute or of its reduction")
        operands = args[1:] if node.op == "select" else args
        if node.op in SHIFTS and args[0].dtype.bits:
            return converted(self._arithmetic.apply(node.op, *args), node.type)
        if node.op in SHIFTS or not all(operand.dtype.bits for operand in operands):
            return self._arithmetic.apply(node.op, *args)
        if node.type.kind is Kind.INT and all(operand.dtype == bool_ for operand in operands):
            return apply(node.op, *(converted(operand, node.type) for operand in operands))
        return apply(node.op, *args)  # between values that have types, TVM promotes no further


def _subscript(index: Expr) -> Expr:
    return literal(scalar(index.value)) if isinstance(index, Const) and index.dtype.kind is Kind.INT else index
