"""Runs through a function's blocks. Each value is an expression, and each store a statement."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from autotile.errors import InputError, Position
from autotile.frontends.machine_arithmetic import as_reduction
from autotile.frontends.mlir.named_ops import is_linalg
from autotile.frontends.mlir.parser import ALLOCATIONS, ENDS, Block, Operation
from autotile.frontends.mlir.scalars import as_type, is_scalar_op, number, scalar_op, typed
from autotile.frontends.mlir.shapes import plain_name
from autotile.frontends.mlir.syntax import Tree
from autotile.frontends.nesting import Context, Variable, affine_loop, declare, is_natural
from autotile.ir.affine import Affine, constant, extremum
from autotile.ir.builder import KernelBuilder, check_subscript
from autotile.ir.dtypes import INTEGER, DType, bool_, i64
from autotile.ir.expr import MAX_DEPTH, Expr, Load, Op, apply, combined, loads, untyped


class Splat(NamedTuple):
    """A tensor that has no storage yet, with one value everywhere."""

    shape: tuple[int, ...]
    dtype: DType
    value: Expr | None = None  # None if it is empty
    fill: int | None = None  # the number of the linalg operation that made it


Value = Expr | Variable | Splat


class Blocks:
    def __init__(self, builder: KernelBuilder, function: Operation) -> None:
        self.builder, self.loop_ids = builder, itertools.count()
        self.values = ChainMap[str, Value]()
        self.structured: Callable[[Operation, Context], Sequence[Value]]  # runs a linalg operation, or a return
        self.indices: Sequence[Affine] = ()  # the loops of the linalg operation that is being read
        self.turns = {id(op): turn for turn, op in enumerate(function.within())}
        self.last_use = self._last_uses(function.blocks[0])  # of the values of the block that is being read
        self._heights: dict[Expr, int] = {}

    def _last_uses(self, block: Block) -> dict[str, int]:
        return {name: self.turns[id(op)] for each in block.operations for op in each.within() for name in op.uses}

    def run(self, block: Block, context: Context, arguments: Sequence[Value] = (), ends: Sequence[Load] = ()) -> None:
        """Add the block's statements. What it yields is stored in `ends`."""
        self.values = self.values.new_child(dict(zip(block.arguments, arguments, strict=False)))
        outer, self.last_use = self.last_use, self._last_uses(block)
        for op in block.operations:
            try:
                with self.builder.isl.limited():
                    found = self._yield(op, context, ends) if op.name in ENDS[2:] else self._results(op, context)
                    if len(found) != len(op.results):
                        raise InputError(f"{op.name} has {len(found)} results here, not {len(op.results)}")
            except InputError as error:
                raise error.placed(op.place) from None
            self.values.update(zip(op.results, found, strict=True))
        self.values, self.last_use = self.values.parents, outer

    def __getitem__(self, name: str) -> Value:
        if name not in self.values:
            raise InputError(f"{name} is not defined")
        return self.values[name]

    def scalar(self, name: str) -> Expr:
        if isinstance(value := self[name], Variable | Splat):
            raise InputError(f"{name} is a whole tensor, where one number is needed")
        return value

    def form(self, tree: Tree, inputs: Sequence[Affine] = ()) -> Expr:
        if isinstance(tree, int):
            return constant(tree)
        if isinstance(tree, str):
            return inputs[int(tree[1:])] if tree[0] == "#" else self.scalar(tree)
        if (found := untyped(tree[0], tuple(self.form(part, inputs) for part in tree[1:]))) is None:
            raise InputError("this expression is not affine in the loops")
        return found

    def affine(self, tree: Tree, inputs: Sequence[Affine] = ()) -> Affine:
        if not isinstance(found := as_type(self.form(tree, inputs), INTEGER), Affine):
            raise InputError("a bound or a size is not affine in the loops")
        return found

    def element(self, name: str, subscripts: Sequence[Expr]) -> Expr:
        """Return an element of a tensor. A scalar stands for itself."""
        if isinstance(held := self[name], Splat):
            return number(0, held.dtype) if held.value is None else held.value
        if not isinstance(held, Variable):
            return held
        for index in subscripts:
            check_subscript(index, ())
        return Load(held.tensor.name, (*held.private, *subscripts), held.tensor.dtype)

    def _results(self, op: Operation, context: Context) -> Sequence[Value]:
        dtype, name = op.types[-1].dtype if op.types else INTEGER, op.name
        match name, op.operands:
            case "affine.for" | "scf.for" | "affine.parallel", _:
                return self._loop(op, context)
            case "affine.if", _:
                self._branches(op, context)
            case "affine.apply" | "affine.min" | "affine.max", _ if op.forms[0]:
                return [extremum("min" if name == "affine.min" else "max", list(map(self.affine, op.forms[0])))]
            case "affine.load" | "memref.load" | "tensor.extract", [tensor]:
                return [self.element(tensor, list(map(self.form, op.forms[0])))]
            case "affine.store" | "memref.store", [value, tensor] if isinstance(self[tensor], Variable):
                write = self.element(tensor, list(map(self.form, op.forms[0])))
                assert isinstance(write, Load)
                self.keep([write.tensor], self.turns[id(op)], context, op.place)
                self.store(write, self.scalar(value), context, op.place)
            case "arith.constant", _:
                known = number(op.attributes["value"], dtype if op.types else bool_)
                return [Splat(self._shape(op), known.dtype, known) if op.types and op.types[0].kind else known]
            case "llvm.mlir.undef", _:
                return [number(0, dtype)]
            case "linalg.index", _ if op.attributes["value"] in range(len(self.indices)):
                return [self.indices[int(op.attributes["value"])]]
            case "memref.dim" | "tensor.dim", [tensor, which] if isinstance(held := self[tensor], Variable | Splat):
                if (k := self.affine(which)).terms or k.const not in range(len(held.shape)):
                    raise InputError(f"{tensor} has no such dimension")
                return [constant(held.shape[k.const])]
            case "memref.dealloc", _:
                pass
            case _ if name in ALLOCATIONS and op.results and op.types:
                shape, dtype = self._shape(op), dtype if dtype.bits else i64
                stored = op.types[0].kind == "memref"
                return [
                    declare(self.builder, plain_name(op.results[0]), dtype, shape, "temporary", context)
                    if stored
                    else Splat(shape, dtype)
                ]
            case _ if is_linalg(name) or name in ENDS:
                return self.structured(op, context)
            case _ if is_scalar_op(name):
                return [self._computed(op, dtype, context)]
            case _:
                raise InputError(f"{name} has the wrong operands")
        return []

    def _computed(self, op: Operation, dtype: DType, context: Context) -> Expr:
        operands, natural = list(map(self.scalar, op.operands)), partial(is_natural, self.builder, context)
        value = scalar_op(op.name, operands, dtype, op.attributes.get("predicate", ""), natural)
        if self._heights.setdefault(value, 1 + max(self._heights.get(each, 0) for each in operands)) > MAX_DEPTH // 2:
            raise InputError(f"the expression is nested over the limit of {MAX_DEPTH // 2}")
        return value

    def _shape(self, op: Operation) -> tuple[int, ...]:
        given, shape = list(map(self.affine, op.operands)), op.types[0].shape
        if len(given) != shape.count(None) or any(size.terms for size in given):
            raise InputError("each dynamic dimension needs one size, which no loop changes")
        return tuple(given.pop(0).const if size is None else size for size in shape)

    def _loop(self, op: Operation, context: Context) -> Sequence[Value]:
        (body,), inner, counters = op.blocks, context, []
        self.keep(self._written(op), self.turns[id(op)] - 1, context, op.place)
        names = list(map(plain_name, body.arguments))
        carried = [
            self.scratch(name, self.scalar(first), context, op.place)
            for name, first in zip(names[len(op.steps) :], op.operands, strict=True)
        ]
        for name, starts, stops, tree in zip(names, op.forms[::2], op.forms[1::2], op.steps, strict=False):
            if (step := self.affine(tree)).terms or not isinstance(step.const, int) or step.const < 1:
                raise InputError("the step of a loop is a positive constant")
            start, stop = (
                extremum("max", list(map(self.affine, starts))),
                extremum("min", list(map(self.affine, stops))),
            )
            index, limits = affine_loop(self.builder, inner, start, stop, step.const)
            inner = inner.inside(name, next(self.loop_ids), limits)
            counters.append(as_type(index, op.types[0].dtype) if op.types else index)
        self.run(body, inner, [*counters, *carried], carried)
        return carried

    def _branches(self, op: Operation, context: Context) -> None:
        self.keep(self._written(op), self.turns[id(op)], context, op.place)
        tests = list(map(self.form, op.forms[0]))
        if not tests or not all(isinstance(test, Op) for test in tests):
            raise InputError("affine.if takes an integer set")
        for block, test in zip(op.blocks, (holds := combined("and", tests), apply("not", holds)), strict=True):
            self.run(block, context.under(test))

    def _yield(self, op: Operation, context: Context, ends: Sequence[Load]) -> Sequence[Value]:
        if len(op.operands) != len(ends):
            raise InputError(f"{op.name} must yield {len(ends)} values here")
        for place, (write, name) in enumerate(zip(ends, op.operands, strict=True), 1):
            self.keep([write.tensor], self.turns[id(op)], context, op.place, op.operands[place:])
            self.store(write, self.scalar(name), context, op.place)
        return []

    def _written(self, op: Operation) -> set[str]:
        names = (name for each in op.within() for name in (each.operands[1:] if "store" in each.name else each.outs))
        return {held.tensor.name for name in names if isinstance(held := self.values.get(name), Variable)}

    def keep(
        self, tensors: Collection[str], turn: int, context: Context, place: Position, more: Collection[str] = ()
    ) -> None:
        """These tensors are about to change. Set aside each value that was read from them, and is used after `turn`."""
        for name, value in list(self.values.maps[0].items()):  # those of outer blocks were kept on the way in
            held = value.value if isinstance(value, Splat) else value
            if held is None or isinstance(held, Variable) or (name not in more and self.last_use.get(name, 0) <= turn):
                continue
            if any(load.tensor in tensors for load in loads(held)):
                kept = self.scratch(plain_name(name), held, context, place)
                self.values[name] = value._replace(value=kept) if isinstance(value, Splat) else kept

    def scratch(self, name: str, value: Expr, context: Context, place: Position) -> Load:
        """Return a new scalar that has been set to the value."""
        variable = declare(self.builder, name, typed(value).dtype, (), "temporary", context)
        self.store(write := Load(variable.tensor.name, variable.private, variable.tensor.dtype), value, context, place)
        return write

    def store(self, write: Load, value: Expr, context: Context, place: Position) -> None:
        if typed(value).dtype != write.dtype:
            raise InputError(f"{write.tensor} holds {write.dtype}, not {value.dtype}")
        reduction, term = as_reduction(write, typed(value))
        self.builder.add(
            context.loops, context.nest, context.domain, write, term, reduction=reduction, positions={write: place}
        )
