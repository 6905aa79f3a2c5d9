"""Exact dependences between statement instances.

Two instances conflict if they touch one element and at least one writes it. A dependence that others
imply is left out where that is plain to see (an access that a later write shadows), and the isl work is
shared by all accesses of one form. Both keep the analysis linear in the number of statements.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property, lru_cache, partial, reduce
from typing import Any, Literal, NamedTuple

import islpy as isl
from msgspec import Struct

from autotile.ir.affine import Affine
from autotile.ir.emptiness import Difference, is_empty
from autotile.ir.expr import Expr
from autotile.ir.isl import IN, OUT, Isl, divides, next_question, plain_box, space
from autotile.ir.kernel import Access, Kernel, Statement, relation_text
from autotile.ir.promises import promised
from autotile.ir.ragged import Contents
from autotile.ir.residence import Residence, residence
from autotile.ir.size import length
from autotile.ir.spread import costed_bounds


class Reference(NamedTuple):
    statement: int
    access: int


class _Order(NamedTuple):
    """Which instances of one statement run before which of another."""

    depths: tuple[int, int]
    shared: int  # loops
    carrying: tuple[int, ...]  # those of them in which two instances that meet may first differ
    ahead: bool  # the earlier statement also comes first in the source text
    holds: str  # what promises add, in isl's syntax


def _texts(access: Access, depth: int) -> tuple[str, str]:
    return access.domain, relation_text(depth, access.subscripts)


def _pairs(context: Isl, *texts: str) -> isl.Map:
    """From `Conflict.texts`."""
    if texts not in context.answers:
        before, source, sink = context.map(texts[0]), context.accesses(*texts[1:3]), context.accesses(*texts[3:])
        context.answers[texts] = source.apply_range(sink.reverse()).intersect(before)
    next_question(context.context)
    pairs: isl.Map = context.answers[texts]
    return pairs


def _unaligned(context: Isl, source: int, sink: int, *texts: str) -> Difference:
    pairs = _pairs(context, *texts)
    return Difference(pairs, pairs.equate(IN, source, OUT, sink))


def _uncovered(context: Isl, domain: str, *texts: str) -> Difference:
    """From the later access's domain, and then the `texts` of each conflict."""
    sinks = (_pairs(context, *texts[start : start + 5]).range() for start in range(0, len(texts), 5))
    return Difference(context.set(domain), reduce(isl.Set.union, sinks))


def _common_box(earlier: Access, later: Access, order: _Order) -> tuple[range, ...] | None:
    """Return the ranges of the shared loops, if each iteration of those has both accesses touch the same elements.

    That is so at any size where each subscript is a loop of its own, with the same range on both sides. Most are.
    """
    first, second, shared = plain_box(earlier.domain), plain_box(later.domain), order.shared
    if first is None or second is None or first[:shared] != second[:shared] or order.holds != "true":
        return None
    loops = []
    for a, b in zip(earlier.subscripts, later.subscripts, strict=True):
        if not (isinstance(a, Affine) and isinstance(b, Affine)) or a.const != b.const:
            return None
        if (p := a.plain) is not None and (q := b.plain) is not None:
            if first[p] != second[q] or (p != q and min(p, q) < shared):
                return None
            loops.append((p, q))
        elif a.terms or b.terms:
            return None
    return first[:shared] if all(len(set(side)) == len(loops) for side in zip(*loops, strict=True)) else None


class Conflict:
    """The pairs (earlier instance, later instance) of two accesses that touch the same element."""

    def __init__(self, context: Isl, earlier: Access, later: Access, order: _Order) -> None:
        self.isl, self.earlier, self.later, self._order = context, earlier, later, order
        self.subscripts = (*earlier.subscripts, *later.subscripts)
        affine = all(isinstance(index, Affine) for index in self.subscripts)
        same = affine and (earlier.domain, earlier.subscripts) == (later.domain, later.subscripts)
        self._box = _common_box(earlier, later, order)
        self._repeats = order.ahead and (same or self._box is not None)
        pairs_of = zip(earlier.subscripts, later.subscripts, strict=True)
        plain = ((a, b) for a, b in pairs_of if isinstance(a, Affine) and isinstance(b, Affine) and a.const == b.const)
        self._aligned: dict[tuple[int | None, int | None], bool] = {(a.plain, b.plain): True for a, b in plain}

    @cached_property
    def texts(self) -> tuple[str, str, str, str, str]:
        """For isl: which instances run before which, and the domain and the map of each access."""
        (first, second), shared, carrying, ahead, holds = self._order
        levels = [[*_equal(k), f"i{k} < o{k}"] for k in carrying] + ([_equal(shared)] if ahead else [])
        order = " or ".join(f"({' and '.join(level) or 'true'})" for level in levels) or "false"
        before = f"{{ {space(first)} -> {space(second, 'o')} : ({order}) and {holds} }}"
        return before, *_texts(self.earlier, first), *_texts(self.later, second)

    @property
    def pairs(self) -> isl.Map:
        return _pairs(self.isl, *self.texts)

    @property
    def exists(self) -> bool:
        if self._box is None:
            return not is_empty(self.isl, _pairs, *self.texts)
        return self._order.ahead or any(length(self._box[k]) > 1 for k in self._order.carrying)

    @cached_property
    def covers(self) -> bool:
        """Whether every instance of the later access surely has an earlier one."""
        return self._repeats or (self._box is None and _covered([self]))

    def aligned(self, source: int, sink: int) -> bool:
        """Whether the distance between these two iterators is always 0."""
        if (source, sink) not in self._aligned:
            self._aligned[source, sink] = is_empty(self.isl, _unaligned, source, sink, *self.texts)
        return self._aligned[source, sink]


def cover(conflicts: Sequence[Conflict]) -> bool:
    """Return whether the conflicts, which share their later access, give each of its instances an earlier one."""
    if any(conflict.covers for conflict in conflicts):
        return True
    return len(conflicts) > 1 and _covered(conflicts)


def _covered(conflicts: Sequence[Conflict]) -> bool:
    context, later = conflicts[0].isl, conflicts[0].later
    question = partial(is_empty, context, _uncovered, later.domain, *(text for c in conflicts for text in c.texts))
    answer = context.attempt(question, (index for conflict in conflicts for index in conflict.subscripts))
    if answer is None:
        cause = "To find whether a band writes all that it reads of a tensor is over isl's limits"
        context.notes[f"{cause}, so the tensor is loaded first. Fewer of // and % would help."] = None
    return bool(answer)


class Dependence(Struct, frozen=True):
    """An ordering between two references. Kind "reduction" joins updates of an accumulator, which may be reordered."""

    kind: Literal["flow", "anti", "output", "reduction"]
    source: Reference
    sink: Reference
    conflict: Conflict


def common_depth(a: Statement, b: Statement) -> int:
    return sum(x == y for x, y in zip(a.nest, b.nest, strict=False))


_Roles = dict[str, list[Reference]]  # references in order, by role: read, write, or a reduction's operator


class _Form:
    """The references to one tensor that have one domain, one subscript and one nest."""

    def __init__(self) -> None:
        self.visible: _Roles = defaultdict(list)  # to later references: everything from the last write on
        self.exposed: _Roles = defaultdict(list)  # to the previous iteration: everything up to the first write
        self.last_write: Reference | None = None
        self.overwritten = False


class _History:
    """The earlier references to one tensor: in the nest that is being read, and in those before it."""

    def __init__(self) -> None:
        self.nest: object = None
        self.open: dict[tuple[object, tuple[int, ...]], _Form] = {}
        self.closed: dict[object, _Roles] = {}

    def close(self) -> list[_Form]:
        """Once a nest has run, its writes shadow the same accesses in the nests before it."""
        forms, self.open = self.open, {}
        for (key, _), form in forms.items():
            if form.overwritten:
                self.closed.pop(key, None)
        for (key, _), form in forms.items():
            for role, references in form.visible.items():
                self.closed.setdefault(key, defaultdict(list))[role] += references
        return list(forms.values())


def _ordered(role: str, other: str, same_form: bool) -> bool:
    return role != other or role == "write" or (role != "read" and not same_form)


class Analysis:
    """A kernel with its isl context, and cached answers about its dependences."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.statements = kernel, kernel.statements
        accesses = (access for statement in self.statements for access in statement.accesses)
        self.isl = Isl(
            kernel.sizes.values(), fresh=divides(index for access in accesses for index in access.subscripts)
        )
        self.readers: dict[str, set[int]] = defaultdict(set)
        for index, statement in enumerate(self.statements):
            for access in statement.accesses:
                if access.reads:
                    self.readers[access.tensor].add(index)
        self.kept: dict[Hashable, Any] = {}  # its bands, and what is built from those, for every search of it
        self._conflicts: dict[object, Conflict | None] = {}
        self._dependences: dict[object, list[Dependence]] = {}

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(statement.name for statement in self.statements)

    @cached_property
    def numbers(self) -> dict[str, int]:
        """The index of each statement, by name."""
        return {statement.name: number for number, statement in enumerate(self.statements)}

    @cached_property
    def residence(self) -> Residence:
        return residence(self.kernel)

    @cached_property
    def sample(self) -> Contents:
        return costed_bounds(self.kernel)

    def access(self, reference: Reference) -> Access:
        return self.statements[reference.statement].accesses[reference.access]

    def relation(self, reference: Reference) -> isl.Map:
        """The access map."""
        return self.isl.accesses(*_texts(self.access(reference), len(self.statements[reference.statement].loops)))

    def describe(self, dependence: Dependence) -> str:
        source, sink = (
            self.statements[r.statement].describe(self.access(r)) for r in (dependence.source, dependence.sink)
        )
        return f"the {dependence.kind} dependence from {source} to {sink}"

    def dependences(self, statements: Sequence[int], depth: int = 0, relax: bool = True) -> list[Dependence]:
        """Return the dependences among these statements, within one iteration of their `depth` outermost loops.

        With `relax`, the updates of a reduction are not ordered among themselves.
        """
        if (key := (depth, relax, *statements)) not in self._dependences:
            self._dependences[key] = self._found(statements, depth, relax)
        return self._dependences[key]

    def _found(self, statements: Sequence[int], depth: int, relax: bool) -> list[Dependence]:
        written = {self.statements[index].write.tensor for index in statements}
        # Accesses that differ in a subscript that is always constant never meet, as in an unrolled loop.
        varying = {
            (access.tensor, dim)
            for index in statements
            for access in self.statements[index].accesses
            for dim, subscript in enumerate(access.subscripts)
            if not isinstance(subscript, Affine) or subscript.terms
        }
        histories: dict[object, _History] = defaultdict(_History)
        found: list[Dependence] = []
        for index in sorted(statements):
            statement = self.statements[index]
            for number, access in enumerate(statement.accesses):
                if access.tensor in written:
                    fixed = (s for dim, s in enumerate(access.subscripts) if (access.tensor, dim) not in varying)
                    history = histories[access.tensor, *fixed]
                    if (nest := statement.nest[depth:][:1] or index) != history.nest:
                        found += self._carried_back(history.close(), depth)
                        history.nest = nest
                    found += self._meet(history, Reference(index, number), depth, relax)
        for history in histories.values():
            found += self._carried_back(history.close(), depth)
        return found

    def _carried_back(self, forms: Sequence[_Form], depth: int) -> Iterator[Dependence]:
        """Yield the dependences from a reference to one earlier in the text, carried by a loop around both."""
        for late, early in itertools.product(forms, repeat=2):
            for (role, sources), (other, sinks) in itertools.product(late.visible.items(), early.exposed.items()):
                backward = _ordered(role, other, late is early) and sources[-1] >= sinks[0]
                if backward and self._conflict(sources[-1], sinks[0], depth):
                    for source in sources:
                        yield from self._link([source], sinks[: bisect.bisect(sinks, source)], depth)

    def _meet(self, history: _History, new: Reference, depth: int, relax: bool) -> Iterator[Dependence]:
        statement, access = self.statements[new.statement], self.access(new)
        role = "write" if access.writes else "read"
        if relax and access.writes and statement.reduction and self._accumulates(new, depth):
            role = statement.reduction
        key = (access.domain, access.subscripts, statement.ragged)
        current = history.open.setdefault((key, statement.nest), _Form())

        earlier = [(roles, False) for roles in history.closed.values()]
        for roles, same_form in earlier + [(form.visible, form is current) for form in history.open.values()]:
            for other, references in roles.items():
                if _ordered(role, other, same_form):
                    # What came before this form's last write already depends on that.
                    since = current.last_write if access.writes else None
                    start = bisect.bisect_left(references, since) if since else 0
                    yield from self._link(references[start:], [new], depth)
        if role not in ("read", "write"):
            for previous in [*current.visible[role][-1:], new]:
                if conflict := self._conflict(previous, new, depth):
                    yield Dependence("reduction", previous, new, conflict)

        if current.last_write is None:
            current.exposed[role].append(new)
        if role == "write" and access.exact:
            current.visible.clear()
            current.last_write = new
        current.overwritten |= access.writes and access.exact
        current.visible[role].append(new)

    def _accumulates(self, update: Reference, depth: int) -> bool:
        """Whether the instances that update one element differ in reduced loops alone."""
        statement = self.statements[update.statement]
        conflict = self._conflict(update, update, depth)
        kept = set(range(depth, len(statement.loops))) - statement.reduced
        return conflict is not None and all(conflict.aligned(k, k) for k in kept)

    def _link(self, sources: list[Reference], sinks: list[Reference], depth: int) -> Iterator[Dependence]:
        """Yield dependences from sources to sinks. Each side has one form, so an independent first pair settles all."""
        if not sources or not sinks or not self._conflict(sources[0], sinks[0], depth):
            return
        for source, sink in itertools.product(sources, sinks):
            if conflict := self._conflict(source, sink, depth):
                writes, reads = self.access(source).writes, self.access(sink).reads
                yield Dependence("flow" if writes and reads else "output" if writes else "anti", source, sink, conflict)

    def _conflict(self, source: Reference, sink: Reference, depth: int) -> Conflict | None:
        first, second = self.statements[source.statement], self.statements[sink.statement]
        a, b = self.access(source), self.access(sink)
        if a.writes and b.writes and not a.element.is_affine and _both_atomic(first, second):
            return None
        shared, ahead = common_depth(first, second), source.statement < sink.statement
        pinned = _pinned(a.subscripts, b.subscripts)
        carrying = tuple([k for k in range(depth, shared) if k not in pinned])
        if not carrying and not ahead:
            return None
        holds = promised(first, a, second, b)
        key = (a.domain, a.subscripts, b.domain, b.subscripts, shared, ahead, depth, holds)
        if key not in self._conflicts:
            conflict = Conflict(
                self.isl, a, b, _Order((len(first.loops), len(second.loops)), shared, carrying, ahead, holds)
            )
            self._conflicts[key] = conflict if conflict.exists else None
        return self._conflicts[key]


@lru_cache(maxsize=1024)
def _pinned(first: tuple[Expr, ...], second: tuple[Expr, ...]) -> frozenset[int | None]:
    """Return the iterators that are equal wherever the two elements are, as is plain to see without isl."""
    return frozenset(a.plain for a, b in zip(first, second, strict=True) if a == b and isinstance(a, Affine))


def _both_atomic(first: Statement, second: Statement) -> bool:
    return first.atomic is not None and second.atomic is not None and first.reduction == second.reduction


def _equal(count: int) -> list[str]:
    return [f"i{k} = o{k}" for k in range(count)]
