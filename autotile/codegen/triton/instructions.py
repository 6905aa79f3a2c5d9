"""One band's instructions, as assignments of blocks and as stores."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from autotile.codegen.triton.buffers import Around
from autotile.codegen.triton.conditions import Conditions, all_of, conditions_of
from autotile.codegen.triton.expressions import Expressions
from autotile.codegen.triton.statements import Assign
from autotile.codegen.triton.stores import Stores
from autotile.codegen.triton.values import Inexpressible, Value, along, converted, literal
from autotile.ir.expr import Expr, Load, Op, identity, iterators, loads
from autotile.ir.tile_program import Compute, Copy, Elementwise, Fill, Instruction, Matmul, Reduce


class Instructions:
    def __init__(self, expressions: Expressions) -> None:
        self.expressions, self.stores, self.operations = expressions, Stores(expressions), expressions.operations
        self.buffers, self.indices, self.band = expressions.buffers, expressions.indices, expressions.band
        self.held, self.depths = expressions.held, expressions.depths
        self._assigned = Counter[str]()  # by buffer, how often its name was
        self._writes_left = Counter({name: len(writes) for name, writes in self.buffers.writes.items()})

    def before_branch(self, around: Around, inner: object) -> None:
        """Give their full shape to the variables of this body that the loop or condition which comes next changes."""
        self.stores.flush()
        for name in sorted(self.buffers.variables):
            changes = any(place[len(around) :] and place[len(around)] is inner for place in self.buffers.writes[name])
            if changes and len(self.buffers.home(name)) == len(around):
                dtype = self.band.buffers[name].dtype
                self._assign(name, self.held.get(name) or literal(0, dtype), whole=True)

    def write(self, node: Instruction) -> None:
        if isinstance(node, Fill):
            self._writes_left[name := node.views[0].buffer] -= 1
            self._assign(name, literal(node.value, self.band.buffers[name].dtype))
            return
        assert isinstance(node, Elementwise)
        self.expressions.node, name = node, node.write.tensor
        self._writes_left[name] -= not self.buffers.is_box(node)
        if self.buffers.is_box(node):
            self.depths[name] = len(self.indices.frames) - 1
            if name in self.buffers.variables and self.buffers.uses[name]:
                element = self.buffers.uses[name][0].element
                self._assign(name, self.expressions.load(self.expressions.box(element), self.buffers.padding.get(name)))
        elif isinstance(node, Copy) and name not in self.band.buffers:
            if node.first is not None:
                raise Inexpressible(f"the first part of {name} must be stored before the others")
            if node.value.tensor not in self.buffers.in_ddr:
                self.stores.store(self._value(node.value), node.combine)
        elif isinstance(node, Matmul):
            self._multiply(node)
        elif isinstance(node, Reduce):
            self._reduce(node)
        else:
            self._map(node)

    def _map(self, node: Elementwise) -> None:
        name, value = node.write.tensor, converted(self._value(node.value), node.write.dtype)
        if name in self.buffers.in_ddr:
            return self.stores.store(value)
        pad = node.pad if isinstance(node, Copy) else None
        old = literal(pad, value.dtype) if pad is not None else self.held.get(name)
        partial = pad is not None or self.buffers.changes(name) or self.buffers.is_carried(name)
        if old and partial and (where := self._all(conditions_of(self.expressions))):
            value = self.operations.apply("select", [where, value, old], value.dtype)
        self._assign(name, value)

    def _reduce(self, node: Reduce) -> None:
        write, dtype = self.expressions.placed(node.write), node.write.dtype
        term = converted(self._value(node.value), dtype)
        folded = [k for k in self._axes(node) if k not in iterators(write)]
        neutral, conditions = literal(identity(node.reduction, dtype), dtype), conditions_of(self.expressions)
        in_ddr = node.write.tensor in self.buffers.in_ddr
        term = self._padded(node.value, term, folded, neutral)
        if where := self._all(conditions._replace(scalars=[]) if in_ddr else conditions):  # a store tests those
            term = self.operations.apply("select", [where, term, neutral], dtype)
        if not set(term.axes).issuperset(folded):
            term = self.expressions.spread(term, self.operations.axes_of([term, Value("", dtype, tuple(folded))]))
        term, old = self.operations.reduced(node.reduction, term, folded), self.expressions.value(write)
        total = term if old.number == neutral.number else self.operations.apply(node.reduction, [old, term], dtype)
        if in_ddr:
            self.stores.store(total)
        else:
            self._assign(node.write.tensor, total)

    def _multiply(self, node: Matmul) -> None:
        sides = [[k for k in side if k in self.indices.blocks] for side in node.sides]
        if sorted(map(len, sides)) != [1, 1, 1] or len(self._axes(node)) > len(sides):
            raise Inexpressible(f"the product of {node.statement} has more than one loop on a side")
        (m,), (n,), (k,) = sides
        operands = []
        for view, axes in zip(node.views[1:], ((m, k), (k, n)), strict=False):
            element = next(load for load in loads(node.value) if load.tensor == view.buffer)
            value = self._padded(element, self._value(element), [k], literal(0, element.dtype))
            operands.append(along(self.expressions.spread(value, axes) if len(value.axes) < 2 else value, axes))
        old = self._value(node.write)
        operands += [] if old.number == 0 else [along(self.expressions.spread(old, (m, n)), (m, n))]
        total = Value(f"tl.dot({', '.join(operands)})", node.write.dtype, (m, n))
        where = node.mask and self._value(node.mask)
        if where and self.buffers.is_carried(node.write.tensor):
            with self.indices.inside(None, where.text):
                return self._assign(node.write.tensor, total)
        total = self.operations.apply("select", [where, total, old], total.dtype) if where else total
        self._assign(node.write.tensor, total)

    def _axes(self, node: Elementwise) -> list[int]:
        return [axis.variable for axis in node.axes if axis.variable in self.indices.blocks]

    def _padded(self, source: Expr, value: Value, loops: Sequence[int], pad: Value) -> Value:
        """Return the value with `pad` past the end of a partial tile of these loops. A variable keeps that padding."""
        axes = [self.indices.axis(k, self.expressions.node.tile) for k in loops if value.beyond.get(k) != pad.number]
        tests = [test for axis in axes for test in self.indices.within(axis, (), axis.stops)]
        if not (where := self._all(Conditions([], {}, tests))):
            return value
        padded = self.operations.apply("select", [where, value, pad], value.dtype)
        padded = padded._replace(beyond=dict.fromkeys(loops, pad.number or 0))
        name = source.tensor if isinstance(source, Load) else ""
        settled = value.text not in self.expressions.changing and self.depths.get(name) == len(self.indices.frames) - 1
        if settled and self.held.get(name) == value and padded.axes == value.axes:
            padded = self.held[name] = self.expressions.named(padded, f"{self.band.buffers[name].tensor}_masked")
        return padded

    def _assign(self, name: str, value: Value, whole: bool = False) -> None:
        """Set a buffer's variable. With `whole`, or if loops will change it, it has the shape of a whole block."""
        buffer, carried = self.band.buffers[name], self.buffers.is_carried(name)
        self.depths[name] = len(self.indices.frames) - 1
        if whole or (carried and self.held.get(name, value).number is None and name in self.held):
            used = {k for use in self.buffers.uses[name] for k in iterators(use.element)}
            value = self.expressions.spread(value, tuple(k for k in self.operations.order if k in used))
        elif value.number is not None:
            self.held[name] = value
            return
        if not carried and self._assigned[name] == 0 and self._writes_left[name] == 0:
            node, tensor = self.expressions.node, self.expressions.tensors.get(buffer.tensor)
            declared = tensor and tensor.role == "temporary" and not isinstance(node, Copy) and node.performs
            self.held[name] = self.expressions.named(value, self._name(buffer.tensor, value), temporary=not declared)
            return
        variable = self.indices.names.of(("buffer", name), buffer.tensor.lower())
        self.expressions.changing.add(variable)
        self._assigned[name] += 1
        if value.text != variable:
            self.indices.add(Assign(variable, value.text))
        self.held[name] = Value(variable, value.dtype, value.axes, beyond={} if carried else value.beyond)

    def _name(self, tensor: str, value: Value) -> str:
        """Return a name for a value. The temporaries that rescale an online softmax get telling ones."""
        node = self.expressions.node
        maxima = {member.statement.write.tensor for member in self.band.members if member.statement.reduction == "max"}
        if (stem := tensor.rpartition("_tmp")[0]) not in maxima or not isinstance(node, Compute):
            return tensor
        if value.floored:
            return f"{stem}_finite"
        return "rescale" if isinstance(node.value, Op) and node.value.op == "exp" else tensor

    def _value(self, value: Expr) -> Value:
        return self.expressions.value(self.expressions.placed(value))

    def _all(self, conditions: Conditions) -> Value | None:
        return all_of(conditions, self.expressions)
