"""Every pair of instances whose order matters, found the slow and obvious way: all accesses against all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import islpy as isl

from autotile.ir.expr import iterators
from autotile.ir.isl import IN, OUT, Isl, next_question, space
from autotile.ir.kernel import Access, Statement, relation_text
from autotile.ir.promises import promised


class Conflict(NamedTuple):
    """`pairs` maps instances of `first` to later instances of `second` that touch the same element."""

    first: Statement
    first_access: Access
    second: Statement
    second_access: Access
    pairs: isl.Map
    commutes: bool  # both update one accumulator with one operator

    def describe(self) -> str:
        return f"{self.first.describe(self.first_access)} and {self.second.describe(self.second_access)}"


class Conflicts:
    def __init__(self, context: Isl) -> None:
        self.isl = context
        self._pairs: dict[object, isl.Map | None] = {}

    def among(self, statements: Sequence[Statement]) -> Iterator[Conflict]:
        """Yield the conflicts among statements that are given in the order of the source."""
        users: dict[str, list[tuple[int, Access]]] = defaultdict(list)
        for number, statement in enumerate(statements):
            for access in statement.accesses:
                users[access.tensor].append((number, access))
        for uses in users.values():
            writes = [use for use in uses if use[1].writes]
            for i, a in uses:
                for j, b in uses if a.writes else writes:
                    first, second = statements[i], statements[j]
                    if pairs := self._between(first, a, second, b, i < j):
                        commutes = a.writes and b.writes and first.reduction is not None
                        yield Conflict(first, a, second, b, pairs, commutes and first.reduction == second.reduction)

    def _between(self, first: Statement, a: Access, second: Statement, b: Access, ahead: bool) -> isl.Map | None:
        shared = sum(x == y for x, y in zip(first.nest, second.nest, strict=False))
        holds = promised(first, a, second, b)
        key = (a.domain, a.subscripts, b.domain, b.subscripts, shared, ahead, holds)
        if key not in self._pairs:
            touched = [
                self.isl.accesses(use.domain, relation_text(len(s.loops), use.subscripts))
                for s, use in ((first, a), (second, b))
            ]
            before = earlier([f"i{k}" for k in range(shared)], [f"o{k}" for k in range(shared)], ahead)
            ends = f"{space(len(first.loops))} -> {space(len(second.loops), 'o')}"
            order = self.isl.map(f"{{ {ends} : ({before}) and {holds} }}")
            pairs = touched[0].apply_range(touched[1].reverse()).intersect(order)
            self._pairs[key] = None if pairs.is_empty() else pairs
        return self._pairs[key]


def earlier(left: Sequence[str], right: Sequence[str], or_equal: bool) -> str:
    """Lexicographic order, in isl's syntax."""
    equal = [f"{a} = {b}" for a, b in zip(left, right, strict=True)]
    cases = [[*equal[:k], f"{left[k]} < {right[k]}"] for k in range(len(left))]
    if or_equal:
        cases.append(equal)
    return " or ".join(f"({' and '.join(case) or 'true'})" for case in cases) or "false"


def carried_at(conflict: Conflict, depth: int) -> bool:
    """Whether the loop at `depth` must run in order for this conflict's sake."""
    accesses = conflict.first_access, conflict.second_access
    if conflict.commutes and all(depth not in iterators(access.element) for access in accesses):
        return False
    if conflict.commutes and not any(access.element.is_affine for access in accesses):
        return False  # NumPy adds at repeated indices
    pairs = conflict.pairs
    next_question(pairs.get_ctx())
    for k in range(depth):
        pairs = pairs.equate(IN, k, OUT, k)
    return not pairs.is_subset(pairs.equate(IN, depth, OUT, depth))
