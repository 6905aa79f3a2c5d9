"""Turns each linalg operation into a nest of loops. A result on tensors takes the place of an operand that dies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import structs

from autotile.errors import InputError
from autotile.frontends.mlir.blocks import Blocks, Splat, Value
from autotile.frontends.mlir.named_ops import PRODUCTS, indexing_maps
from autotile.frontends.mlir.parser import ENDS, Operation
from autotile.frontends.mlir.scalars import as_type, typed
from autotile.frontends.mlir.shapes import plain_name
from autotile.frontends.mlir.syntax import Map, Tree, leaves
from autotile.frontends.nesting import Context, Variable, declare
from autotile.ir.affine import Affine, iterator
from autotile.ir.dtypes import bool_
from autotile.ir.expr import Expr, Load, Op, loads


@dataclass
class Structured:
    """One linalg operation, for the script that tiles it."""

    operation: Operation
    maps: list[Map]
    extents: list[int]  # of its loops
    statements: list[str] = field(default_factory=list)  # a fill has one for each tensor that starts from it
    tensors: list[str | None] = field(default_factory=list)  # by operand

    @property
    def reduced(self) -> set[int]:
        """The loops that some result lacks."""
        outs = self.maps[len(self.operation.operands) :]
        return {k for k in range(len(self.extents)) if any(f"#{k}" not in each.results for each in outs)}

    @property
    def whole(self) -> set[int]:
        """The loops that MLIR cannot tile, since some subscript does not rise evenly with them."""
        trees = (tree for each in self.maps for tree in each.results if not _rises(tree))
        return {int(leaf[1:]) for tree in trees for leaf in leaves(tree)}

    @property
    def dynamic(self) -> set[int]:
        """The loops over a dimension whose type has no size."""
        shapes = zip(self.operation.types, self.maps, strict=True)
        pairs = (pair for shaped, each in shapes for pair in zip(shaped.shape, each.results, strict=True))
        return {int(leaf[1:]) for size, tree in pairs if size is None for leaf in leaves(tree)}


class Linalg:
    def __init__(self, blocks: Blocks, function: Operation) -> None:
        self.blocks, self.builder = blocks, blocks.builder
        self.operations: list[Structured] = []
        self.arguments = function.blocks[0].arguments
        # The values whose storage is returned in the end.
        self.returned: dict[str, int] = {}
        for op in reversed(function.blocks[0].operations):
            if op.name in ENDS:
                self.returned = {name: place for place, name in enumerate(op.operands)}
            pairs = (pair for pair in zip(op.results, op.outs, strict=False) if pair[1] not in op.operands)
            self.returned |= {out: self.returned[r] for r, out in pairs if r in self.returned and self._dies(out, op)}
        self.results = len(set(self.returned.values()))

    def _dies(self, name: str, op: Operation) -> bool:
        return self.blocks.last_use[name] == self.blocks.turns[id(op)] and op.outs.count(name) == 1

    def __call__(self, op: Operation, context: Context) -> Sequence[Value]:
        if op.name in ENDS:
            self._return(op)
            return []
        blocks, names = self.blocks, [*op.operands, *op.outs]
        shapes = [held.shape if isinstance(held := blocks[name], Variable | Splat) else () for name in names]
        maps = indexing_maps(op.name, op.attributes, list(map(len, shapes)))
        self.operations.append(record := Structured(op, maps, _extents(names, shapes, maps)))
        if [len(each.shape) for each in op.types] != list(map(len, shapes)):
            raise InputError(f"the operands of {op.name} do not have the types that it names")
        if op.results and context.loops:
            raise InputError("linalg on tensors cannot stand in a loop")
        if not op.blocks and (len(op.operands), len(op.outs)) != (1 + (op.name in PRODUCTS), 1):
            raise InputError(f"{op.name} has the wrong number of operands")
        if op.name == "linalg.fill" and op.results and isinstance(held := blocks[op.outs[0]], Splat):
            return [
                held._replace(value=as_type(blocks.scalar(op.operands[0]), held.dtype), fill=len(self.operations) - 1)
            ]
        inner, loops = self._loops(maps[0].inputs, record.extents, context)
        subscripts = [[blocks.affine(tree, loops) for tree in each.results] for each in maps]
        inputs = [blocks.element(*pair) for pair in zip(op.operands, subscripts, strict=False)]
        outs = [self._destination(op, k, subscripts[len(op.operands) + k], inputs) for k in range(len(op.outs))]
        ends = [
            Load(v.tensor.name, (*v.private, *at), v.tensor.dtype)
            for v, at in zip(outs, subscripts[len(inputs) :], strict=True)
        ]
        blocks.keep([end.tensor for end in ends], blocks.turns[id(op)] - 1, context, op.place)
        first = len(self.builder.statements)
        if op.blocks:
            if len(op.blocks[0].arguments) != len(names):
                raise InputError(f"the block needs an argument for each of the {len(names)} operands")
            blocks.indices = loops
            blocks.run(op.blocks[0], inner, [*inputs, *ends], ends)
        else:
            inputs = [blocks.element(*pair) for pair in zip(op.operands, subscripts, strict=False)]
            blocks.store(ends[0], _named_value(op, inputs, ends[0]), inner, op.place)
        record.statements = [statement.name for statement in self.builder.statements[first:]]
        record.tensors = [each.tensor if isinstance(each, Load) else None for each in (*inputs, *ends)]
        return outs if op.results else []

    def _loops(self, names: Sequence[str], extents: Sequence[int], context: Context) -> tuple[Context, list[Affine]]:
        depth = len(context.loops)
        for k, (name, extent) in enumerate(zip(names, extents, strict=True), depth):
            context = context.inside(plain_name(f"%{name}"), next(self.blocks.loop_ids), f"0 <= i{k} < {extent}")
        return context, list(map(iterator, range(depth, len(context.loops))))

    def _destination(self, op: Operation, k: int, subscripts: Sequence[Affine], inputs: Sequence[Expr]) -> Variable:
        """Return the tensor that a result is written to, holding what the operand held."""
        name, held = op.outs[k], self.blocks[op.outs[k]]
        if not isinstance(held, Variable | Splat) or (isinstance(held, Splat) and k >= len(op.results)):
            raise InputError(f"{name} is no tensor that {op.name} could write")
        if isinstance(held, Variable):
            read = (load for value in inputs for load in loads(value) if load.tensor == held.tensor.name)
            once = not self.operations[-1].reduced
            free = self._dies(name, op) and all(once and load.subscripts == tuple(subscripts) for load in read)
            if k >= len(op.results) or (free and (name not in self.arguments or name in self.returned)):
                return held
        body = list(op.blocks[0].arguments)[len(op.operands) + k :][:1] if op.blocks else []
        covered = len({index.plain for index in subscripts} - {None}) == len(subscripts)
        reads = op.name in PRODUCTS or any(each in inner.uses for each in body for inner in op.within())
        return self._stored(op.results[k], held, reads or not covered, op)

    def _stored(self, name: str, held: Variable | Splat, copied: bool, op: Operation) -> Variable:
        """Return a new tensor for a value, of this one's shape and, if it is `copied`, with its contents."""
        dtype = held.dtype if isinstance(held, Splat) else held.tensor.dtype
        plain = plain_name(name)
        if name in self.returned and (name[1].isdigit() or name in self.arguments or "#" in name):
            plain = f"result{self.returned[name]}" if self.results > 1 else "result"
        variable = declare(self.builder, plain, dtype, held.shape, "temporary", Context())
        if copied and (isinstance(held, Variable) or held.value is not None):
            inner, loops = self._loops([f"d{k}" for k in range(len(held.shape))], held.shape, Context())
            value = Load(held.tensor.name, tuple(loops), dtype) if isinstance(held, Variable) else held.value
            fill = self.operations[held.fill] if isinstance(held, Splat) and held.fill is not None else None
            first = len(self.builder.statements)
            assert value
            self.blocks.store(
                Load(variable.tensor.name, tuple(loops), dtype), value, inner, (fill.operation if fill else op).place
            )
            if fill:
                fill.statements += [statement.name for statement in self.builder.statements[first:]]
        return variable

    def _return(self, op: Operation) -> None:
        tensors = self.builder.tensors
        for name in op.operands:
            held = self.blocks[name]
            if not isinstance(held, Variable):
                held = self._stored(
                    name, held if isinstance(held, Splat) else Splat((), typed(held).dtype, held), True, op
                )
            if held.tensor.role == "temporary":
                tensors[held.tensor.name] = structs.replace(held.tensor, role="output")


def _rises(tree: Tree) -> bool:
    return not isinstance(tree, tuple) or (tree[0] in ("add", "mul") and all(map(_rises, tree[1:])))


def _extents(names: Sequence[str], shapes: Sequence[Sequence[int]], maps: Sequence[Map]) -> list[int]:
    """Return each loop's, from the dimensions that it alone runs over."""
    found: dict[str, tuple[int, str]] = {}
    for name, shape, each in zip(names, shapes, maps, strict=True):
        for size, tree in zip(shape, each.results, strict=True):
            if isinstance(tree, str) and (known := found.setdefault(tree, (size, name)))[0] != size:
                raise InputError(f"one loop runs over {known[0]} elements of {known[1]} and over {size} of {name}")
    if missing := [loop for k, loop in enumerate(maps[0].inputs) if f"#{k}" not in found]:
        raise InputError(f"no operand gives the extent of {missing[0]}")
    return [found[f"#{k}"][0] for k in range(len(maps[0].inputs))]


def _named_value(op: Operation, inputs: Sequence[Expr], write: Load) -> Expr:
    dtype, unsigned = write.dtype, "unsigned" in str(op.attributes.get("cast"))
    operands = tuple(as_type(each, dtype, unsigned) for each in inputs)
    if op.name not in PRODUCTS:
        return operands[0]
    add, multiply = ("or", "and") if dtype == bool_ else ("add", "mul")
    return Op(add, (write, Op(multiply, operands, dtype)), dtype)
