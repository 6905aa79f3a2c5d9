"""Assembles a Kernel statement by statement, and refuses what is out of bounds or over the limits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import islpy as isl

from autotile.errors import InputError, Position
from autotile.ir.affine import ZERO, Affine
from autotile.ir.conversions import converted, summand
from autotile.ir.dtypes import Kind, i64
from autotile.ir.emptiness import is_empty
from autotile.ir.expr import Expr, Load, Op, cast, constraint, rewrite, show, walk
from autotile.ir.intervals import Intervals
from autotile.ir.isl import SET, Isl, set_text
from autotile.ir.kernel import Access, Kernel, Statement, Tensor, relation_text
from autotile.ir.ragged import Ragged
from autotile.ir.size import MAX_EXTENT, least, readable

MAX_STATEMENTS = 10_000
MAX_LOOPS = 16


class NothingRuns(InputError):
    """At these sizes the kernel has no statement to plan."""


class OutOfBounds(InputError):
    """An access leaves its tensor."""


def unique(name: str, taken: Mapping[str, object] | set[str]) -> str:
    """`name`, or the first of name_1, name_2, ... that is free."""
    candidate, count = name, 0
    while candidate in taken:
        count += 1
        candidate = f"{name}_{count}"
    return candidate


class KernelBuilder:
    def __init__(self, sizes: Iterable[int] = ()) -> None:
        self.isl = Isl(sizes)
        self.tensors: dict[str, Tensor] = {}
        self.statements: list[Statement] = []
        self.checks_bounds = True
        self.has_empty = False  # whether some tensor has no elements
        self._in_bounds: set[object] = set()

    def declare(self, tensor: Tensor) -> None:
        for size in tensor.shape:
            if isinstance(size, int) and not 0 <= size <= MAX_EXTENT:
                cause = "sizes start at 0" if size < 0 else "the limit is 2^40"
                raise InputError(f"{tensor.name} has a dimension of {size}; {cause}")
        self.tensors[tensor.name] = tensor
        self.has_empty |= 0 in tensor.shape

    def add(
        self,
        loops: Sequence[str],
        nest: Sequence[int],
        domain: str,
        write: Load,
        value: Expr,
        *,
        reduction: str | None = None,
        guard: Expr | None = None,
        name: str | None = None,
        positions: Mapping[Load, Position] | None = None,
        ragged: Sequence[Ragged] = (),
        running: bool = False,
    ) -> None:
        """Add a statement, unless its domain is empty. `positions` places its references in a file."""
        if len(self.statements) >= MAX_STATEMENTS:
            raise InputError(f"the kernel is over the limit of {MAX_STATEMENTS:,} statements")
        if len(loops) > MAX_LOOPS:
            raise InputError(f"loops are nested over the limit of {MAX_LOOPS}")
        box = self.box(domain)
        if box is None:
            return
        for loop, values in zip(loops, box[0], strict=True):
            if isinstance(values, range) and max(values.stop - values.start, -values.start, values.stop) > MAX_EXTENT:
                raise InputError(f"loop {loop} runs over the limit of 2^40")
        value = summand(value, write.dtype) if reduction == "add" else converted(value, write.dtype)
        reads: dict[tuple[Load, str], None] = {}
        for root in (*write.subscripts, value, *([guard] if guard else [])):
            self._collect(root, domain, len(loops), reads, set())
        accesses = [Access(load, where, True, False, guard is None and load.is_affine) for load, where in reads]
        accesses.append(Access(write, domain, reduction is not None, True, guard is None and write.is_affine))
        positions = positions or {}
        for access in accesses if self.checks_bounds else ():
            self.check_bounds(access, loops, positions.get(access.element))
        if self.checks_bounds:
            _check_indices(value, loops, box[0])
        if self.has_empty:
            value, guard = self._without_empty(value, reads), guard and self._without_empty(guard, reads)
        self.statements.append(
            Statement(
                name or f"S{len(self.statements)}",
                tuple(loops),
                tuple(nest),
                domain,
                *box,
                value,
                reduction,
                guard,
                tuple(accesses),
                positions.get(write),
                tuple(ragged),
                running,
            )
        )

    def box(self, domain: str) -> tuple[tuple[range, ...], bool] | None:
        return self.isl.box(domain)

    def kernel(self, name: str, sizes: Mapping[str, int]) -> Kernel:
        if not self.statements:
            empty = ", ".join(f"{size} = 0" for size, value in sizes.items() if value == 0)
            raise NothingRuns(f"{name} has no statement that runs" + (f" at {empty}" if empty else ""))
        return Kernel(name, dict(sizes), self.tensors, tuple(self.statements))

    def _without_empty(self, value: Expr, reads: Mapping[tuple[Load, str], None]) -> Expr:
        """Return the value with 0 for each load of an empty tensor in a select arm that is never taken."""
        read = {load for load, _ in reads}

        def rule(node: Expr) -> Expr:
            unread = isinstance(node, Load) and 0 in self.tensors[node.tensor].shape and node not in read
            return cast(ZERO, node.dtype) if unread else node

        return rewrite(value, rule)

    def _collect(
        self, node: Expr, domain: str, depth: int, reads: dict[tuple[Load, str], None], seen: set[object]
    ) -> None:
        """Gather loads with the instances that perform them: `a if c else b` loads `a` only where `c`."""
        if not isinstance(node, Load | Op) or (node, domain) in seen:
            return
        seen.add((node, domain))
        if isinstance(node, Op) and node.op == "select" and (condition := constraint(node.args[0])):
            for arm, holds in zip(node.args[1:], (condition, f"not ({condition})"), strict=True):
                narrowed = self.isl.set(domain).intersect(self.isl.set(set_text(depth, [holds])))
                if not narrowed.is_empty():
                    self._collect(arm, str(narrowed.coalesce()), depth, reads, seen)
            return
        for child in node.args if isinstance(node, Op) else node.subscripts:
            self._collect(child, domain, depth, reads, seen)
        if isinstance(node, Load):
            reads[node, domain] = None

    def check_bounds(self, access: Access, loops: Sequence[str], place: Position | None) -> None:
        tensor = self.tensors[access.tensor]
        key = (access.domain, access.subscripts, tensor.shape)
        if key in self._in_bounds:
            return
        if len(access.subscripts) != len(tensor.shape):
            counts = f"{len(tensor.shape)} dimensions, not {len(access.subscripts)}"
            raise InputError(f"{tensor.name} has {counts}", place)
        for subscript in access.subscripts:
            check_subscript(subscript, loops)
        if 0 in tensor.shape:
            raise OutOfBounds(f"{show(access.element, loops)} is out of bounds: {tensor.name} has no elements", place)
        affine = [(s, n) for s, n in zip(access.subscripts, tensor.shape, strict=True) if isinstance(s, Affine)]
        box = self.box(access.domain)
        intervals = Intervals(box[0] if box and box[1] else ())  # they settle most accesses far sooner than isl
        if all(intervals.of(s).low >= 0 and intervals.of(s).high < least(n) for s, n in affine):
            return
        if self._trusts(access):
            return
        inside = set_text(len(affine), (f"0 <= i{k} < {n}" for k, (_, n) in enumerate(affine)))
        texts = access.domain, relation_text(len(loops), [s for s, _ in affine]), inside
        if not is_empty(self.isl, _out_of_bounds, *texts):
            outside = _out_of_bounds(self.isl, *texts)
            if any(symbol.high for symbol in self.isl.symbols):
                cause = f"{show(access.element, loops)} is out of bounds at {self.isl.example(outside)}"
                raise OutOfBounds(readable(cause), place)
            point = outside.project_out_all_params().lexmin().sample_point()
            at = [point.get_coordinate_val(SET, k).to_python() for k in range(len(loops))]
            index = [str(s.evaluate(at)) if isinstance(s, Affine) else "?" for s in access.subscripts]
            where = ", ".join(f"{loop} = {value}" for loop, value in zip(loops, at, strict=True))
            raise OutOfBounds(
                f"{show(access.element, loops)} is out of bounds: {f'at {where} ' if where else ''}"
                f"it is [{', '.join(index)}], and {tensor.name} has shape {list(tensor.shape)}",
                place,
            )
        self._in_bounds.add(key)

    def _trusts(self, access: Access) -> bool:
        """Whether an unknown size bears on the access."""
        texts = " ".join(map(str, (access.domain, access.subscripts, self.tensors[access.tensor].shape)))
        return any(symbol.high is None and str(symbol) in texts for symbol in self.isl.symbols)


def _out_of_bounds(context: Isl, domain: str, relation: str, inside: str) -> isl.Set:
    return context.accesses(domain, relation).subtract_range(context.set(inside)).domain()


def check_subscript(subscript: Expr, loops: Sequence[str], text: str | None = None) -> None:
    if isinstance(subscript, Affine):
        return
    text = text or show(subscript, loops)
    if subscript.dtype.kind is not Kind.INT:
        raise InputError(f"the subscript {text} is not an integer")
    if not reads_data(subscript):
        raise InputError(f"the subscript {text} is not affine in the loops")


def _check_indices(value: Expr, loops: Sequence[str], ranges: Sequence[range]) -> None:
    """Refuse an index that is used as a value and may overflow i64. Subscripts and affine conditions never do."""
    used = (node.args[0] for node in walk(value) if isinstance(node, Op) and node.op == "cast")
    for index in used:
        known = isinstance(index, Affine) and all(k < len(ranges) and ranges[k] for k in index.iterators)
        if known and not Intervals(ranges).of(index).fits(i64):
            raise InputError(f"{show(index, loops)} needs over 64 bits")


def reads_data(value: Expr) -> bool:
    return any(isinstance(node, Load) for node in walk(value))
