"""Gives each sum into f16 or bf16 an accumulator in f32, so that it is rounded once, when it is read or stored.

A tensor `Y` is rewritten in the first of these ways that applies:

- If each element takes a single term, that is added in f32.
- A temporary that no matrix product reads becomes f32 itself, and is rounded wherever it is read.
- If a statement sets the elements before they are summed, both work on `Y_sum`, and `S1_store` rounds that into Y.
- If nothing else touches Y meanwhile, the sums start from `S1_zero`, and `S1_add` adds their total to Y.
- Otherwise `S1_load` fills `Y_sum` from Y, and `S1_store` rounds it back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

import islpy as isl
from msgspec import Struct, structs

from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.builder import unique
from autotile.ir.dtypes import f32, is_half, rounded
from autotile.ir.expr import Const, Expr, Load, Op, apply, cast, combined, iterators, loads, rewrite, substitute
from autotile.ir.isl import SET, box_text, set_text
from autotile.ir.kernel import Access, Kernel, Statement, relation_text
from autotile.ir.ragged import Ragged
from autotile.polyhedral.contraction import looks_like_product, one_to_one
from autotile.polyhedral.dependences import common_depth
from autotile.rewrite.editing import Rewrite
from autotile.rewrite.isolation import unscaled


def with_wide_sums(kernel: Kernel) -> Kernel:
    summed = {
        s.write.tensor: None for s in kernel.statements if s.reduction == "add" and is_half(s.write.element.dtype)
    }
    if not summed:
        return kernel
    edit = Rewrite(kernel)
    edit.builder.checks_bounds = False  # no new element is touched
    users: dict[str, list[int]] = defaultdict(list)
    for index, statement in enumerate(kernel.statements):
        for name in statement.tensors:
            users[name].append(index)
    for name in summed:
        _Sum(edit, name, users[name]).widen()
    return edit.finished()


class _Nest(Struct, frozen=True):
    """Loops that run over elements of the tensor."""

    loops: tuple[str, ...]
    domain: str
    element: Load
    ragged: tuple[Ragged, ...]
    guard: Expr | None = None


class _Sum:
    """The sums into one tensor. `users` are the places of the statements that touch it."""

    def __init__(self, edit: Rewrite, name: str, users: Sequence[int]) -> None:
        self.edit, self.isl, self.statements = edit, edit.isl, edit.kernel.statements
        self.tensor, self.users = edit.kernel.tensors[name], users
        self.sums = [
            i for i in users if self.statements[i].write.tensor == name and self.statements[i].reduction == "add"
        ]

    def widen(self) -> None:
        first = self.statements[self.sums[0]]
        users = (self.statements[index] for index in self.users)
        operand = any(self._reads(user) and looks_like_product(user) for user in users)  # the cube needs its 16 bits
        if len(self.sums) == 1 and not first.reduced and one_to_one(first):
            self._add_once(self.sums[0])
        elif self.tensor.role == "temporary" and not operand:
            self.edit.builder.tensors[self.tensor.name] = structs.replace(self.tensor, dtype=f32)
            self._redirect(self.users, self.tensor.name)
        elif not self._from_fill():
            self._onto_contents()

    def _add_once(self, index: int) -> None:
        """Add a single term in f32. A 16-bit term needs no change: adding in 16 bits rounds the same."""
        statement = self._current(index)
        element = statement.write.element
        if statement.value.dtype != element.dtype:
            total = apply("add", element, statement.value)
            self.edit.replaced[index] = self.edit.rebuilt(statement, element, total, None, statement.guard)

    def _from_fill(self) -> bool:
        """If the last statement to touch the tensor before its sums sets all they touch, widen and return True."""
        before = [index for index in self.users if index < self.sums[0]]
        if not before:
            return False
        fill, last = self.statements[before[-1]], self.sums[-1]
        if fill.write.tensor != self.tensor.name or fill.reduction or self._reads(fill):
            return False
        if not one_to_one(fill) or (fill.guard and self._changes(fill.guard)):
            return False
        depth = common_depth(fill, self.statements[last])
        span = self._span(before[-1], last, depth)
        if span[0] != before[-1] or not all(self._covers(fill, self.statements[index]) for index in span[1:]):
            return False
        nest = _Nest(fill.loops, fill.domain, fill.write.element, fill.ragged, fill.guard)
        total = self._accumulate(span, nest)
        self.edit.put_after(last, depth, self._new(last, "store", depth, nest, nest.element, total))
        return True

    def _covers(self, fill: Statement, user: Statement) -> bool:
        """Whether, in each iteration of the loops that they share, the fill sets all that the user touches."""
        if not set(fill.ragged) <= set(user.ragged) or fill.guard not in (None, user.guard):
            return False
        shared = common_depth(fill, user)
        if any(k >= shared and k not in fill.indexing for k in range(len(fill.loops))):
            return False
        # Data decides alike for both, where the loops that it depends on have the same values.
        deciding = set(range(shared)).union(*({bound.loop, *bound.groups} for bound in fill.ragged))
        alike = sorted(deciding | iterators(fill.guard) if fill.guard else deciding)
        filled = self._touched(fill, fill.write, alike)
        return all(self._touched(user, access, alike).is_subset(filled) for access in self._accesses(user))

    def _onto_contents(self) -> None:
        first, last = self.sums[0], self.sums[-1]
        depth = common_depth(self.statements[first], self.statements[last])
        while not self._separates(span := self._span(first, last, depth), depth):
            depth -= 1
        nest, places = self._nest(span, depth)
        if span != self.sums or any(self._reads(self.statements[index]) for index in span):
            total = self._accumulate(span, nest)
            self.edit.put_before(first, depth, self._new(first, "load", depth, nest, total, nest.element))
            self.edit.put_after(last, depth, self._new(last, "store", depth, nest, nest.element, total))
            return
        scales = self._take_scales(first, places) if len(span) == 1 else []
        total = self._accumulate(span, nest)
        result = apply("add", nest.element, combined("mul", [cast(total, f32), *scales]))
        self.edit.put_before(first, depth, self._new(first, "zero", depth, nest, total, ZERO))
        self.edit.put_after(last, depth, self._new(last, "add", depth, nest, nest.element, result))

    def _take_scales(self, index: int, places: dict[int, Affine]) -> list[Expr]:
        """Take `alpha` out of `C += alpha * A * B` and return its factors, for the statement that adds to C."""
        statement = self._current(index)
        if not looks_like_product(statement) or not statement.rectangular or statement.guard or statement.ragged:
            return []
        wide = structs.replace(statement.write, element=structs.replace(statement.write.element, dtype=f32))
        written = {other.write.tensor for other in self.statements}
        bare, scales = unscaled(structs.replace(statement, accesses=(*statement.accesses[:-1], wide)), written)
        if not scales or not places.keys() >= statement.indexing or not one_to_one(statement):
            return []
        self.edit.replaced[index] = structs.replace(bare, accesses=(*bare.accesses[:-1], statement.write))
        renumbered = [places.get(k, ZERO) for k in range(len(statement.loops))]
        return [cast(substitute(scale, renumbered), f32) for scale in scales]

    def _span(self, first: int, last: int, depth: int) -> list[int]:
        """Return the users from the start of loop `depth` of statement `first` to the end of that of `last`."""
        start, stop = self.edit.inside(first, depth).start, self.edit.inside(last, depth).stop
        return [index for index in self.users if start <= index < stop]

    def _outer_subscripts(self, span: Sequence[int], depth: int) -> list[Affine | None]:
        """For each dimension, the subscript that all accesses have, if only the outer loops decide it."""
        elements = (access.subscripts for index in span for access in self._accesses(self.statements[index]))
        found: list[Affine | None] = []
        for index, *others in zip(*elements, strict=True):
            same = all(other == index for other in others) and all(k < depth for k in iterators(index))
            found.append(index if same and isinstance(index, Affine) else None)
        return found

    def _separates(self, span: Sequence[int], depth: int) -> bool:
        """Return whether different iterations of the `depth` outermost loops touch different elements."""
        forms = (index for index in self._outer_subscripts(span, depth) if index and index.linear)
        apart = {k for index in forms if len(index.terms) == 1 for k in index.iterators}
        groups = {bound.consecutive for bound in self.statements[span[0]].ragged if bound.loop in apart}
        return set(range(depth)) <= apart | groups

    def _nest(self, span: Sequence[int], depth: int) -> tuple[_Nest, dict[int, Affine]]:
        """Return a nest over all that is touched inside the outer loops, and the first sum's loops in its terms."""
        anchor, outer = self.statements[self.sums[0]], self._outer_subscripts(span, depth)
        uses = [(self.statements[i], access) for i in span for access in self._accesses(self.statements[i])]
        touched = reduce(isl.Set.union, (self._touched(user, access, range(depth)) for user, access in uses))
        ranges, loops = self.isl.ranges(touched), list(anchor.loops[:depth])
        box, subscripts, places = list(ranges[:depth]), [], {k: iterator(k) for k in range(depth)}
        for dim, (index, values) in enumerate(zip(outer, ranges[depth:], strict=True)):
            if index is None:
                index, written = iterator(len(loops)), anchor.write.subscripts[dim]
                k = written.plain if isinstance(written, Affine) else None
                if k is not None and isinstance(written, Affine):
                    places.setdefault(k, index - written.const)
                loops.append(unique(f"d{dim}" if k is None else anchor.loops[k], set(loops)))
                box.append(values)
            subscripts.append(index)
        around = touched.project_out(SET, depth, len(outer)).add_dims(SET, len(loops) - depth)
        domain = str(self.isl.set(box_text(box)).intersect(around).coalesce())
        ragged = tuple(bound for bound in anchor.ragged if bound.loop < depth)
        return _Nest(tuple(loops), domain, Load(self.tensor.name, tuple(subscripts), self.tensor.dtype), ragged), places

    def _touched(self, statement: Statement, access: Access, loops: Sequence[int]) -> isl.Set:
        """The values of these loops, followed by the element that the access may touch at them."""
        relation = self.isl.map(relation_text(len(statement.loops), [*map(iterator, loops), *access.subscripts]))
        limits = (f"0 <= i{len(loops) + dim} < {size}" for dim, size in enumerate(self.tensor.shape))
        from_data = (limit for limit, s in zip(limits, access.subscripts, strict=True) if not isinstance(s, Affine))
        inside = self.isl.set(set_text(len(loops) + len(access.subscripts), from_data))
        return self.isl.set(access.domain).apply(relation).intersect(inside)

    def _accesses(self, statement: Statement) -> list[Access]:
        return [access for access in statement.accesses if access.tensor == self.tensor.name]

    def _reads(self, statement: Statement) -> bool:
        return self.tensor.name in statement.inputs

    def _changes(self, value: Expr) -> bool:
        return any(self.edit.kernel.tensors[load.tensor].role != "input" for load in loads(value))

    def _current(self, index: int) -> Statement:
        """Return the statement with the edits made so far for other tensors."""
        return self.edit.replaced.get(index, self.statements[index])

    def _accumulate(self, span: Sequence[int], nest: _Nest) -> Load:
        """Moves these users to a new accumulator, and returns the nest's element of it."""
        name = self.edit.temporary(f"{self.tensor.name}_sum", f32, self.tensor.shape)
        self._redirect(span, name)
        return Load(name, nest.element.subscripts, f32)

    def _redirect(self, users: Sequence[int], accumulator: str) -> None:
        def read(node: Expr) -> Expr:
            if isinstance(node, Load) and node.tensor == self.tensor.name:
                return cast(Load(accumulator, node.subscripts, f32), self.tensor.dtype)
            return node

        for index in users:
            statement = self._current(index)
            write, value, reduction = statement.write.element, statement.value, statement.reduction
            summed = write.tensor == self.tensor.name
            if summed and reduction not in (None, "add"):  # it reads the sum, so that is rounded first
                value, reduction = Op(reduction or "", (write, value), write.dtype), None
            if summed and isinstance(value, Const) and value.dtype == write.dtype:
                value = Const(rounded(value.value, write.dtype), f32)
            subscripts = tuple(rewrite(subscript, read) for subscript in write.subscripts)
            write = Load(accumulator, subscripts, f32) if summed else structs.replace(write, subscripts=subscripts)
            guard = statement.guard and rewrite(statement.guard, read)
            self.edit.replaced[index] = self.edit.rebuilt(statement, write, rewrite(value, read), reduction, guard)

    def _new(self, parent: int, suffix: str, depth: int, nest: _Nest, write: Load, value: Expr) -> Statement:
        source = self.statements[parent]
        name, shared = f"{source.name}_{suffix}", source.nest[:depth]
        new = self.edit.statement(name, shared, nest.loops, nest.domain, write, value, ragged=nest.ragged)
        return structs.replace(self.edit.rebuilt(new, write, value, None, nest.guard), position=source.position)
