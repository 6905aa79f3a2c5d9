"""Sees through the private scalars of a loop body.

`w = f16(W[k, n])` inside loops m, n and k is a tensor w[m, n, k], which hides that its value does not depend on m.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from autotile.ir.affine import Affine
from autotile.ir.dtypes import i32, i64
from autotile.ir.expr import COMPARISONS, Const, Expr, Load, Op, apply, cast, iterators, literal, rewrite
from autotile.ir.isl import SET, Isl
from autotile.ir.kernel import Kernel
from autotile.ir.size import least, most, scalar
from autotile.polyhedral.masks import condition

_MAX_CHAIN = 8  # of scalars that are defined by one another, and of assignments to one


class Scalars:
    def __init__(self, kernel: Kernel, context: Isl) -> None:
        self.kernel, self.isl = kernel, context
        self.writers: dict[str, list[int]] = defaultdict(list)
        for index, statement in enumerate(kernel.statements):
            self.writers[statement.write.tensor].append(index)
        self._definitions: dict[tuple[Load, int, int], Expr | None] = {}

    def expanded(self, value: Expr, index: int, chain: int = 0) -> Expr:
        """Return a value of statement `index` with private scalars inlined where they hide which loops it uses."""
        ranges = self.kernel.statements[index].ranges

        def expand(node: Expr) -> Expr:
            node = _with_indices(node, ranges)
            if not isinstance(node, Load) or chain == _MAX_CHAIN:
                return node
            if (node, index, chain) not in self._definitions:
                found = self.definition(node, index)
                self._definitions[node, index, chain] = found and self.expanded(found, index, chain + 1)
            found, loops = self._definitions[node, index, chain], iterators(node)
            return found if found and (iterators(found) < loops or len(loops) == len(ranges)) else node

        return rewrite(value, expand)

    def definition(self, load: Load, index: int) -> Expr | None:
        """Return the value that this iteration gave the element, or None if it cannot be recomputed at the read."""
        statements, writers = self.kernel.statements, self.writers.get(load.tensor, [])
        if not 0 < len(writers) <= _MAX_CHAIN or writers[-1] >= index:
            return None
        reader, nest = statements[index], statements[writers[0]].nest
        loops = [subscript.plain if isinstance(subscript, Affine) else None for subscript in load.subscripts]
        implied = {bound.consecutive for bound in statements[writers[0]].ragged}
        if reader.nest[: len(nest)] != nest or loops != [k for k in range(len(nest)) if k not in implied]:
            return None
        if self.kernel.tensors[load.tensor].role != "temporary":
            return None
        for writer in (statements[w] for w in writers):
            if writer.nest != nest or writer.write.element != load or writer.reduction or writer.guard:
                return None
            later = (w for name in writer.inputs for w in self.writers.get(name, ()))
            if any(w >= writers[0] and statements[w].nest[: len(nest)] == nest for w in later):
                return None
        value = statements[writers[0]].value
        for writer in (statements[w] for w in writers[1:]):
            where = self.isl.set(writer.domain).add_dims(SET, len(reader.loops) - len(nest))
            test = condition(where, self.isl.set(reader.domain))
            value = Op("select", (test, writer.value, value), load.dtype) if test else writer.value
        return value


def _with_indices(node: Expr, ranges: Sequence[range]) -> Expr:
    """Fold integer arithmetic on loops into affine form: after `y: i32 = h + r`, `X[y - 1]` and `y > 0` are affine."""
    if isinstance(node, Load):
        return Load(node.tensor, tuple(_index(s, ranges) or s for s in node.subscripts), node.dtype)
    if isinstance(node, Op) and node.op in ("add", "sub", "mul", *COMPARISONS):
        first, second = (_index(arg, ranges) for arg in node.args)
        if (
            first
            and second
            and (node.op != "mul" or any(not x.terms and isinstance(x.const, int) for x in (first, second)))
        ):
            return cast(apply(node.op, first, second), node.dtype)
    return node


def _index(value: Expr, ranges: Sequence[range]) -> Affine | None:
    """Return the value as a linear form of the loops, or None if it is not one or may wrap around."""
    if value.dtype not in (i32, i64):
        return None
    form = literal(scalar(value.value)) if isinstance(value, Const) else value
    form = form.args[0] if isinstance(form, Op) and form.op == "cast" else form
    if not isinstance(form, Affine) or not form.linear:
        return None
    return form if magnitude_bound(form, ranges) < 1 << (value.dtype.bits - 1) else None


def magnitude_bound(form: Affine, ranges: Sequence[range]) -> int:
    """Return a bound on the absolute value of a linear form, whose loops run over these ranges."""
    furthest = [max(-least(values.start), most(values.stop)) for values in ranges]
    return int(
        Affine.of(((k, abs(c)) for k, c in form.terms), max(-least(form.const), most(form.const))).evaluate(furthest)
    )
