"""Reads a loop that keeps the best value so far, and where it lies, as two reductions: argmax and argmin.

The first takes the extreme value, and the second the least position at which it stands. The loop's own rules stay:
which of equal values wins, that a NaN never does, and that nothing changes unless the starting value is beaten.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec import structs

from autotile.errors import InputError
from autotile.ir.affine import ZERO, Affine, constant, iterator
from autotile.ir.conversions import unwidened
from autotile.ir.dtypes import MINIFLOATS, DType, Kind, bool_, i32, i64
from autotile.ir.expr import (
    NEGATIONS,
    Const,
    Expr,
    Load,
    Op,
    apply,
    cast,
    combined,
    identity,
    iterators,
    loads,
    substitute,
)
from autotile.ir.intervals import Intervals, never_negative
from autotile.ir.isl import SET
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.size import length, most, scalar, symbols_in
from autotile.polyhedral.contraction import one_to_one, written_box
from autotile.polyhedral.dependences import common_depth
from autotile.rewrite.editing import Rewrite, without_unread

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


class _Update(NamedTuple):
    """A statement that sets its element to `value` where all the tests hold, and otherwise leaves it."""

    number: int
    tests: dict[Expr, int]  # each with the statement at which it is evaluated
    value: Expr


class _Search(NamedTuple):
    best: _Update
    others: list[_Update]  # of what is kept with the best value
    comparison: str  # of a candidate with the best so far
    valid: list[Expr]  # what else a candidate must meet
    depth: int  # of the outermost loop of the search
    reduced: list[int]


def with_extrema_as_reductions(kernel: Kernel) -> Kernel:
    changed = kernel
    for name in [statement.name for statement in kernel.statements if _may_keep_best(statement)]:
        edit = Rewrite(changed)
        index = next((n for n, statement in enumerate(changed.statements) if statement.name == name), None)
        with suppress(InputError):
            if index is not None and (search := _search(edit, index)):
                _Reductions(edit, search).write()
                changed = without_unread(edit.finished(), changed)
    return changed


def _may_keep_best(statement: Statement) -> bool:
    chooses = statement.guard or (isinstance(statement.value, Op) and statement.value.op == "select")
    dtype = statement.write.element.dtype
    ordered = dtype.kind in (Kind.INT, Kind.FLOAT) and dtype not in MINIFLOATS
    repeats = len(statement.indexing) < len(statement.loops)
    return bool(chooses) and ordered and repeats and not statement.reduction and one_to_one(statement)


def _update(edit: Rewrite, index: int) -> _Update:
    statements, writers = edit.kernel.statements, edit.finiteness.scalars.writers
    statement, found = statements[index], dict[Expr, int]()

    def tests(condition: Expr, holds: bool, at: int = index) -> Iterator[tuple[Expr, int]]:
        match condition:
            case Op("and", args) if holds:
                yield from (test for arg in args for test in tests(arg, True, at))
            case Op("select", (first, second, Const(False))) if holds:
                yield from (*tests(first, True, at), *tests(second, True, at))
            case Op("not", (inner,)):
                yield from tests(inner, not holds, at)
            case Op(op, args) if op in NEGATIONS and not holds and edit.finiteness.proof(args, index) == frozenset():
                yield Op(NEGATIONS[op], args, bool_), at
            case Load(tensor) if len(writers[tensor]) == 1 and _sets_just_before(writers[tensor][0], condition):
                yield from tests(statements[writers[tensor][0]].value, holds, writers[tensor][0])
            case _:
                yield condition if holds else apply("not", condition), at

    def take(condition: Expr, holds: bool) -> None:
        for test, at in tests(condition, holds):
            found[test] = max(at, found.get(test, at))

    def _sets_just_before(writer: int, element: Load) -> bool:
        source = statements[writer]
        alike = (source.nest, source.write.element, source.reduction) == (statement.nest, element, None)
        always = edit.isl.set(statement.domain).is_subset(edit.isl.set(source.domain)) if alike else False
        return (
            writer < index and always and (not source.guard or dict(tests(source.guard, True)).keys() <= found.keys())
        )

    if statement.guard:
        take(statement.guard, True)
    value, element = statement.value, statement.write.element
    while isinstance(value, Op) and value.op == "select" and element in map(unwidened, value.args[1:]):
        taken = unwidened(value.args[2]) == element
        take(value.args[0], taken)
        value = value.args[1 if taken else 2]
    return _Update(index, found, value)


def _search(edit: Rewrite, index: int) -> _Search | None:
    statements, best = edit.kernel.statements, _update(edit, index)
    keeper = statements[index]
    element, candidate = keeper.write.element, unwidened(best.value)
    deciding = [test for test in best.tests if element.tensor in _read(test)]
    if len(deciding) != 1 or not isinstance(test := deciding[0], Op) or test.op not in _MIRRORED:
        return None
    sides = tuple(map(unwidened, test.args))
    if sides not in ((candidate, element), (element, candidate)):
        return None
    beside = (n for n in edit.inside(index, len(keeper.loops) - 1) if n != index and _may_follow(statements[n], keeper))
    others = [update for update in map(partial(_update, edit), beside) if update.tests.keys() == best.tests.keys()]
    group = {update.number for update in (best, *others)}
    kept = {statements[n].write.tensor for n in group}
    valid = sorted(best.tests.keys() - {test}, key=repr)
    inputs = _read(best.value, *valid)
    if len(kept) < len(group) or kept & inputs or any(update.tests[test] > index for update in others):
        return None
    conditions = {at for update in (best, *others) for at in update.tests.values()} - group
    between = (statements[n].write.tensor for n in range(min(conditions | group) + 1, max(group)))
    flags = {statements[n].write.tensor for n in conditions}
    if inputs.intersection(between) or any(edit.kernel.tensors[name].role != "temporary" for name in flags):
        return None
    strangers = [n for n, each in enumerate(statements) if n not in group | conditions]
    if any(flags.intersection(statements[n].inputs) for n in strangers):
        return None
    users = {n for n in strangers if kept.intersection(statements[n].tensors)}
    depth = next((d for d in range(len(keeper.loops)) if users.isdisjoint(edit.inside(index, d))), len(keeper.loops))
    reduced = [k for k in range(depth, len(keeper.loops)) if k not in keeper.indexing]
    if symbols_in(length(keeper.ranges[k]) for k in reduced[1:]):  # a position would not be affine
        return None
    if not reduced or not Intervals(keeper.ranges).of(_position(keeper, reduced) * 2).fits(i32):
        return None
    if any(bound.loop not in reduced and bound.groups.intersection(reduced) for bound in keeper.ragged):
        return None
    scalars, written = edit.finiteness.scalars, {statements[n].write.tensor for n in edit.inside(index, depth)}
    others = [update._replace(value=scalars.expanded(update.value, update.number)) for update in others]
    for update in others:
        same = {k for k in statements[update.number].indexing ^ keeper.indexing if k >= depth} == set()
        if not same or written & _read(update.value):
            return None
    return _Search(best, others, test.op if sides[0] == candidate else _MIRRORED[test.op], valid, depth, reduced)


def _may_follow(statement: Statement, keeper: Statement) -> bool:
    alike = (statement.nest, statement.ranges, statement.ragged) == (keeper.nest, keeper.ranges, keeper.ragged)
    same = statement.domain == keeper.domain or (statement.rectangular and keeper.rectangular)
    return alike and same and not statement.reduction and one_to_one(statement)


def _read(*values: Expr) -> set[str]:
    return {load.tensor for value in values for load in loads(value)}


def _position(statement: Statement, loops: Sequence[int]) -> Affine:
    """Return the number of an iteration of these loops, from 0."""
    position = ZERO
    for k in loops:
        position = position * length(statement.ranges[k]) + iterator(k) - statement.ranges[k].start
    return position


class _Reductions:
    def __init__(self, edit: Rewrite, search: _Search) -> None:
        self.edit, self.search, self.index = edit, search, search.best.number
        self.keeper = edit.kernel.statements[self.index]
        self.best, self.strict = self.keeper.write.element, search.comparison in ("lt", "gt")
        self.op = "max" if search.comparison in ("gt", "ge") else "min"
        self.kept = [k for k in range(len(self.keeper.loops)) if k not in search.reduced]
        self.places = [iterator(self.kept.index(k)) if k in self.kept else ZERO for k in range(len(self.keeper.loops))]

    def write(self) -> None:
        self.edit.dropped |= {update.number for update in self.search.others}
        if not self._in_place():
            self._apart()

    def _in_place(self) -> bool:
        """Reduce into the source's own tensors, if constants start them. No statement need then follow."""
        statements, keeper, start = self.edit.kernel.statements, self.keeper, self._fill(self.index)
        if len(self.search.others) > 1 or not keeper.rectangular or keeper.ragged or start is None:
            return False
        floor = statements[start].value
        if not isinstance(floor, Const) or math.isnan(most(floor.value)):
            return False
        if not self.search.others:
            self._extreme(self.best, floor)
            return True
        (update,) = self.search.others
        fill, (loop, *deeper) = self._fill(update.number), self.search.reduced
        match update.value, None if fill is None else statements[fill].value:
            case Op("cast", (Affine() as form,), dtype), Const(default) if dtype == i32 and form.linear and not deeper:
                step, values = dict(form.terms).get(loop, 0), Intervals(keeper.ranges).of(form)
            case _:
                return False
        op = "min" if self.strict == (step > 0) else "max"
        ranges = {k: (constant(each.start), constant(each.stop)) for k, each in enumerate(keeper.ranges)}
        loses = never_negative((form - scalar(default)) * (-1 if op == "min" else 1), ranges)
        if fill is None or not step or not values.fits(i32) or not (self.strict or loses):
            return False
        is_first = self.strict and form.iterators == {loop} and default == form.const + step * keeper.ranges[loop].start
        element, none = statements[update.number].write.element, Const(identity(op, i32), i32)
        self.edit.replaced[fill] = self.edit.rebuilt(statements[fill], statements[fill].write.element, none, None, None)
        taken, value = self._extreme(self.best, floor)
        term = update.value if is_first else apply("select", taken, update.value, Const(default, i32))
        self._find(element, op, value, self.best, term)
        return True

    def _apart(self) -> None:
        """Reduce into temporaries, and then make the source's update once, for the winner."""
        edit, search, dtype = self.edit, self.search, self.best.dtype
        top, op = self._temporary("found", dtype, self.kept), "min" if self.strict else "max"
        floor, none = Const(identity(self.op, dtype), dtype), Const(identity(op, i32), i32)
        edit.put_before(self.index, search.depth, self._outside("start", top, floor))
        taken, value = self._extreme(top, floor)
        place = self._temporary("place", i32, self.kept)
        edit.put_before(self.index, search.depth, self._outside("none", place, none))
        term = cast(_position(self.keeper, search.reduced), i32)
        self._find(place, op, value, top, term if self.strict else apply("select", taken, term, none))
        wins = apply(search.comparison, top, self.best)
        wins = wins if self.strict else apply("and", wins, apply("ne", place, none))
        updates = [(edit.kernel.statements[each.number], self._at(each.value, place)) for each in search.others]
        for statement, new in (*updates, (self.keeper, top)):
            element = statement.write.element
            chosen = Op("select", (wins, new, element), element.dtype)
            edit.put_after(self.index, search.depth, self._outside("keep", element, chosen, statement))

    def _fill(self, index: int) -> int | None:
        """Return the statement that sets the elements of an update just before each search, if there is one."""
        edit, statements = self.edit, self.edit.kernel.statements
        update, search = statements[index], edit.inside(index, self.search.depth)
        number = next((n for n in reversed(range(search.start)) if update.write.tensor in statements[n].tensors), None)
        if number is None or (fill := statements[number]).reduction or fill.guard or not fill.rectangular:
            return None
        shared = set(range(common_depth(fill, update)))
        pairs = zip(fill.write.subscripts, update.write.subscripts, strict=False)
        alike = all(a == b for a, b in pairs if (iterators(a) | iterators(b)) & shared)
        once = update.indexing >= set(range(len(shared), self.search.depth))
        same = written_box(fill) == written_box(update) and fill.ranges[: len(shared)] == update.ranges[: len(shared)]
        around = edit.inside(index, len(shared)) if len(shared) < self.search.depth else search
        for later in (statements[n] for n in range(search.stop, around.stop)):  # it runs before the next search
            touched = {access.element for access in later.accesses if access.tensor == update.write.tensor}
            own = touched == {update.write.element} and common_depth(later, update) > max(update.indexing, default=0)
            once &= own or not touched
        return number if alike and once and same else None

    def _extreme(self, top: Load, floor: Const) -> tuple[Load, Load]:
        """Write the first reduction. Return whether each candidate counts, and its value, which is `floor` if not."""
        edit, keeper, every = self.edit, self.keeper, range(len(self.keeper.loops))
        taken, value = self._temporary("counts", bool_, every), self._temporary("candidate", top.dtype, every)
        candidate = cast(self.search.best.value, top.dtype)
        counts = combined("and", [*self.search.valid, apply(self.search.comparison, candidate, floor)])
        for suffix, write, new in (("value", value, apply("select", taken, candidate, floor)), ("test", taken, counts)):
            where = (keeper.nest, keeper.loops, keeper.domain)
            statement = edit.statement(f"{keeper.name}_{suffix}", *where, write, new, ragged=keeper.ragged)
            edit.put_before(self.index, len(keeper.loops), structs.replace(statement, position=keeper.position))
        edit.replaced[self.index] = edit.rebuilt(keeper, top, value, self.op, None)
        return taken, value

    def _find(self, place: Load, op: str, value: Load, top: Load, position: Expr) -> None:
        keeper, depth = self.keeper, self.search.depth
        term = apply("select", apply("eq", value, top), position, Const(identity(op, i32), i32))
        source = self.edit.kernel.statements[self.search.others[0].number] if self.search.others else keeper
        where = (keeper.nest[:depth], keeper.loops, keeper.domain)
        statement = self.edit.statement(f"{source.name}_place", *where, place, term, op, keeper.ragged)
        self.edit.put_after(self.index, depth, structs.replace(statement, position=source.position))

    def _temporary(self, suffix: str, dtype: DType, loops: Sequence[int]) -> Load:
        ranges, implied = self.keeper.ranges, {b.consecutive for b in self.keeper.ragged if b.loop in loops}
        own = [k for k in loops if k not in implied]
        name = self.edit.temporary(f"{self.best.tensor}_{suffix}", dtype, [length(ranges[k]) for k in own])
        return Load(name, tuple(iterator(k) - ranges[k].start for k in own), dtype)

    def _outside(self, suffix: str, write: Load, value: Expr, source: Statement | None = None) -> Statement:
        """Return a statement that runs once for each search."""
        keeper, source, points = self.keeper, source or self.keeper, self.edit.isl.set(self.keeper.domain)
        for k in reversed(self.search.reduced):
            points = points.project_out(SET, k, 1)
        where = (keeper.nest[: self.search.depth], [keeper.loops[k] for k in self.kept], str(points.coalesce()))
        ragged = [bound.renumbered(self.places) for bound in keeper.ragged if bound.loop in self.kept]
        parts = substitute(write, self.places), substitute(value, self.places)
        new = self.edit.statement(f"{source.name}_{suffix}", *where, *parts, ragged=ragged)
        return structs.replace(new, position=source.position)

    def _at(self, value: Expr, place: Load) -> Expr:
        """Return the value in the iteration whose number is `place`."""
        if isinstance(value, Load):
            return structs.replace(value, subscripts=tuple(self._at(index, place) for index in value.subscripts))
        if isinstance(value, Op):
            return _retyped(value, [self._at(arg, place) for arg in value.args])
        if not isinstance(value, Affine) or value.iterators.isdisjoint(self.search.reduced):
            return value
        if not value.linear:
            raise InputError("a position with // or % is not followed")
        ranges, reduced = self.keeper.ranges, self.search.reduced
        rest = value.substitute([constant(r.start) if k in reduced else iterator(k) for k, r in enumerate(ranges)])
        dtype = i32 if Intervals(ranges).of(value * 2).fits(i32) else i64
        if value - rest == _position(self.keeper, reduced):
            return cast(place, dtype) if rest == ZERO else apply("add", cast(place, dtype), rest)
        lengths = [length(ranges[k]) for k in reduced]
        strides = [*itertools.accumulate(lengths[:0:-1], lambda a, b: a * b, initial=1)][::-1]
        terms: list[Expr] = []
        for k, stride, size in zip(reduced, strides, lengths, strict=True):
            count: Expr = place if stride == 1 else apply("floordiv", place, constant(stride))
            count = count if k == reduced[0] else apply("mod", count, constant(size))
            terms += [apply("mul", cast(count, dtype), constant(step))] if (step := dict(value.terms).get(k)) else []
        return combined("add", [*terms, rest])


def _retyped(node: Op, args: Sequence[Expr]) -> Expr:
    """Return the operation on operands of which some were indices, and now have a type."""
    if all(old.dtype == new.dtype for old, new in zip(node.args, args, strict=True)):
        return Op(node.op, tuple(args), node.dtype)
    return cast(args[0], node.dtype) if node.op == "cast" else apply(node.op, *args)
