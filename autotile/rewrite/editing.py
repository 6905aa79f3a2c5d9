"""Edits a kernel: replaces statements, and puts new ones just before or after the loops around them."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import islpy as isl
from msgspec import structs

from autotile.ir.builder import KernelBuilder, unique
from autotile.ir.dtypes import DType
from autotile.ir.emptiness import is_empty
from autotile.ir.expr import Expr, Load, loads, substitute
from autotile.ir.isl import IN, Isl, box_text
from autotile.ir.kernel import Kernel, Statement, Tensor, relation_text
from autotile.ir.ragged import Ragged
from autotile.ir.size import between, length
from autotile.polyhedral.coordinates import Axis, nest_over
from autotile.polyhedral.finiteness import Finiteness
from autotile.polyhedral.scalars import Scalars


def unused_loop_ids(kernel: Kernel) -> Iterator[int]:
    return itertools.count(1 + max((loop for statement in kernel.statements for loop in statement.nest), default=-1))


def _touched_by_both(context: Isl, depth: int, *texts: str) -> isl.Map:
    """In one iteration of the `depth` outermost loops, from the domain and the map of each of two accesses."""
    both = (context.accesses(*texts[:2]), context.accesses(*texts[2:]))
    first, second = (each.project_out(IN, depth, each.dim(IN) - depth) for each in both)
    return first.intersect(second)


class Rewrite:
    """Pending edits of a kernel. Statements are always identified by their index in the original kernel."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.builder = KernelBuilder(kernel.sizes.values())
        self.builder.tensors = dict(kernel.tensors)
        self.isl = self.builder.isl
        self.replaced: dict[int, Statement] = {}
        self.dropped: set[int] = set()
        self.assumed_finite = kernel.assumed_finite
        self._names = {statement.name for statement in kernel.statements}
        self._loop_ids = unused_loop_ids(kernel)
        self._precomputed: dict[object, str] = {}  # so that products in one loop share a temporary
        self._before: dict[int, list[tuple[int, Statement]]] = defaultdict(list)
        self._after: dict[int, list[tuple[int, Statement]]] = defaultdict(list)

    @cached_property
    def finiteness(self) -> Finiteness:
        return Finiteness(Scalars(self.kernel, self.isl))

    def inside(self, index: int, depth: int) -> range:
        """Return the statements inside loop `depth` of statement `index`, or just itself if it has no such loop."""
        statements = self.kernel.statements
        nest = statements[index].nest[: depth + 1]
        first = last = index
        if depth < len(nest):
            while first > 0 and statements[first - 1].nest[: depth + 1] == nest:
                first -= 1
            while last + 1 < len(statements) and statements[last + 1].nest[: depth + 1] == nest:
                last += 1
        return range(first, last + 1)

    def changes(self, value: Expr, index: int, depth: int) -> bool:
        """Whether one run of the statement's loop number `depth` writes an element that the value reads in it."""
        statements = self.kernel.statements
        reads = [(load, w) for load in loads(value) for w in self.finiteness.scalars.writers.get(load.tensor, ())]
        inside = self.inside(index, depth) if reads else range(0)

        def texts(statement: Statement, element: Load) -> tuple[str, str]:
            return statement.domain, relation_text(len(statement.loops), element.subscripts)

        writes = ((load, statements[w]) for load, w in reads if w in inside)
        pairs = ((*texts(statements[index], load), *texts(writer, writer.write.element)) for load, writer in writes)
        return not all(is_empty(self.isl, _touched_by_both, depth, *pair) for pair in pairs)

    def within(self, statement: Statement, domain: str) -> Statement:
        """Return the statement over another domain, which is not empty."""
        box = self.isl.box(domain)
        assert box
        return self.mapped(structs.replace(statement, domain=domain, rectangular=box[1]), lambda value: value)

    def temporary(self, name: str, dtype: DType, shape: Sequence[int]) -> str:
        name = unique(name, self.builder.tensors)
        self.builder.declare(Tensor(name, dtype, tuple(shape), "temporary"))
        return name

    def statement(
        self,
        name: str,
        shared: Sequence[int],
        loops: Sequence[str],
        domain: str,
        write: Load,
        value: Expr,
        reduction: str | None = None,
        ragged: Sequence[Ragged] = (),
    ) -> Statement:
        """Return a new statement, not yet placed. Its outermost loops are those with the ids in `shared`."""
        name = unique(name, self._names)
        self._names.add(name)
        nest = [*shared, *itertools.islice(self._loop_ids, len(loops) - len(shared))]
        self.builder.add(loops, nest, domain, write, value, reduction=reduction, name=name, ragged=ragged)
        return self.builder.statements.pop()

    def rebuilt(
        self, statement: Statement, write: Load, value: Expr, reduction: str | None, guard: Expr | None
    ) -> Statement:
        """Return the statement with these parts, and with the box and accesses that they give."""
        builder = self.builder
        builder.add(statement.loops, statement.nest, statement.domain, write, value, reduction=reduction, guard=guard)
        new = builder.statements.pop()
        running = statement.running and reduction is not None
        return structs.replace(
            statement,
            ranges=new.ranges,
            value=new.value,
            reduction=reduction,
            guard=guard,
            accesses=new.accesses,
            running=running,
        )

    def mapped(self, statement: Statement, change: Callable[[Expr], Expr]) -> Statement:
        """Return the statement with a change made to its write, its value and its guard."""
        write, guard = change(statement.write.element), statement.guard and change(statement.guard)
        assert isinstance(write, Load)
        return self.rebuilt(statement, write, change(statement.value), statement.reduction, guard)

    def put_before(self, index: int, depth: int, statement: Statement) -> None:
        self._before[self.inside(index, depth)[0]].insert(0, (depth, statement))

    def put_after(self, index: int, depth: int, statement: Statement) -> None:
        self._after[self.inside(index, depth)[-1]].append((depth, statement))

    def precomputed(
        self, index: int, depth: int, user: Statement, value: Expr, axes: Sequence[Axis], names: tuple[str, str, str]
    ) -> Load:
        """Compute a value of `user` into a temporary ahead of loop `depth` of statement `index`, and return its load.

        `names` are those of the temporary and of the new statement, and a suffix for the new loops.
        """
        tensor, statement, loop_suffix = names
        element = Load(tensor, tuple(axis.subscript for axis in axes), value.dtype)
        inner, places = nest_over(axes, user.ranges, depth)
        value, write = substitute(value, places), substitute(element, places)
        box = [*user.ranges[:depth], *(between(0, length(axis.values)) for axis in inner)]
        key = (self.inside(index, depth)[0], depth, value, write.subscripts, user.ragged, *box)
        if key not in self._precomputed:
            name = self._precomputed[key] = self.temporary(tensor, value.dtype, [length(a.values) for a in axes])
            loops = [*user.loops[:depth], *(user.loops[axis.longest] + loop_suffix for axis in inner)]
            ragged = [bound.renumbered(places) for bound in user.ragged if places[bound.loop].terms]
            domain, write = box_text(box), structs.replace(write, tensor=name)
            fill = self.statement(statement, user.nest[:depth], loops, domain, write, value, ragged=ragged)
            self.put_before(index, depth, fill)
        return structs.replace(element, tensor=self._precomputed[key])

    def finished(self) -> Kernel:
        if not self.replaced and not self.dropped and self.assumed_finite == self.kernel.assumed_finite:
            return self.kernel
        statements: list[Statement] = []
        for index, statement in enumerate(self.kernel.statements):
            # Sorted by depth, so that none lands in the middle of a loop that it is not in.
            statements += [new for _, new in sorted(self._before[index], key=lambda pair: pair[0])]
            statements += [] if index in self.dropped else [self.replaced.get(index, statement)]
            statements += [new for _, new in sorted(self._after[index], key=lambda pair: -pair[0])]
        used = self.kernel.tensors.keys() | {statement.write.tensor for statement in statements}
        tensors = {name: tensor for name, tensor in self.builder.tensors.items() if name in used}
        return structs.replace(
            self.kernel, tensors=tensors, statements=tuple(statements), assumed_finite=self.assumed_finite
        )


def without_unread(kernel: Kernel, source: Kernel) -> Kernel:
    """Return the kernel without the statements that set a temporary which rewriting `source` has left unread.

    The tensors stay declared, since the source is run in the same memory to check a plan.
    """
    was_read = {name for statement in source.statements for name in statement.inputs}
    readers = Counter(name for statement in kernel.statements for name in statement.inputs)
    kept = []
    for statement in reversed(kernel.statements):
        name = statement.write.tensor
        touched = name in was_read or name not in source.tensors
        if touched and not readers[name] and kernel.tensors[name].role == "temporary":
            readers.subtract(statement.inputs)
        else:
            kept.append(statement)
    return structs.replace(kernel, statements=tuple(reversed(kept)))
