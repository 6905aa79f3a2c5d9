"""Gives a statement the value that its accesses suggest, since they say nothing of what it computes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import partial, reduce

import islpy as isl

from autotile.errors import InputError
from autotile.frontends.arithmetic import Arithmetic, Types
from autotile.frontends.isl.references import Reference, numbered, references
from autotile.frontends.isl.schedule import Placed
from autotile.ir.affine import ZERO, constant, iterator
from autotile.ir.builder import KernelBuilder, unique
from autotile.ir.dtypes import DType
from autotile.ir.expr import Expr, Load, apply, combined
from autotile.ir.isl import IN, SET, inequalities
from autotile.ir.kernel import Tensor, relation_text

Access = tuple[str, isl.Map]  # a tensor, and its elements for each instance


class Statement:
    def __init__(
        self, builder: KernelBuilder, placed: Placed, points: isl.Set, loop_ids: Iterator[int], taken: Collection[str]
    ) -> None:
        """`taken` are the names of the user's statements."""
        self.builder, self.placed, self.loop_ids, self.taken = builder, placed, loop_ids, taken
        self.to_loops = builder.isl.map(relation_text(points.dim(SET), placed.rows))
        self.domain = points.apply(self.to_loops)
        self.loops: list[str] = []
        for k, row in enumerate(placed.rows):
            named = None if row.plain is None else points.get_dim_name(SET, row.plain) or f"i{row.plain}"
            self.loops.append(unique(named or f"c{k}", set(self.loops)))
        self.apply = Arithmetic(builder, len(self.loops), numbered(self.domain), Types()).apply

    def add(self, reads: Sequence[Access], writes: Sequence[Access], reduces: bool) -> None:
        if not (written := self._references(writes)):
            raise InputError(f"{self.placed.name} needs a write, and has none", "writes")
        totals = list(map(self._element, written)) if reduces else []
        op, reduction = ("mul", "add") if reduces else ("add", None)
        operands = [self._read(each, op) for each in self._references(reads) if self._element(each) not in totals]
        value = reduce(partial(self.apply, op), operands or [constant(int(reduces))])
        if len(written) == 1 and written[0].where.dim(SET) == len(self.loops):
            self._assign(written[0].where, self._element(written[0]), value, reduction, self.placed.name)
            return
        value = self._held(value, self._element(written[0]).dtype, self.placed.name)  # it reads before it writes
        for each in written:
            self._assign(each.where, self._element(each), value, reduction, self._another("write"))

    def _references(self, accesses: Sequence[Access]) -> list[Reference]:
        moved = ((tensor, relation.apply_domain(self.to_loops)) for tensor, relation in accesses)
        return [each for access in moved for each in references(self.builder.isl, *access, self.domain)]

    def _element(self, reference: Reference) -> Load:
        return Load(reference.tensor, reference.subscripts, self.builder.tensors[reference.tensor].dtype)

    def _read(self, reference: Reference, op: str) -> Expr:
        """Return the sum or the product of the elements that an instance reads by it, which may be none."""
        element, where, neutral = self._element(reference), reference.where, constant(int(op == "mul"))
        if where.dim(SET) > len(self.loops):
            total = self._held(neutral, element.dtype, self._another("start"))
            self._assign(where, total, element, op, self._another("read"))
            return total
        if self.domain.is_subset(where):
            return element
        cases = inequalities(where.gist(self.domain), IN)
        holds = combined("or", (combined("and", (apply("ge", side, ZERO) for side in case)) for case in cases))
        return self.apply("select", holds, element, neutral)

    def _held(self, value: Expr, dtype: DType, name: str) -> Load:
        """Return a new scalar of each instance, set to the value."""
        ranges = self.builder.isl.ranges(self.domain)
        tensor = Tensor(
            unique(f"{self.placed.name}_value", self.builder.tensors), dtype, tuple(map(len, ranges)), "temporary"
        )
        self.builder.declare(tensor)
        scalar = Load(tensor.name, tuple(iterator(k) - each.start for k, each in enumerate(ranges)), dtype)
        self._assign(self.domain, scalar, value, None, name)
        return scalar

    def _another(self, suffix: str) -> str:
        return unique(f"{self.placed.name}_{suffix}", {*self.taken, *(each.name for each in self.builder.statements)})

    def _assign(self, where: isl.Set, write: Load, value: Expr, reduction: str | None, name: str) -> None:
        loops, nest = list(self.loops), list(self.placed.nest)
        while len(loops) < where.dim(SET):
            loops.append(unique("o", set(loops)))
            nest.append(next(self.loop_ids))
        self.builder.add(loops, nest, numbered(where), write, value, reduction=reduction, name=name)
