"""Decides whether a band must wait at a barrier for those before it."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from autotile.ir.kernel import Statement
from autotile.polyhedral.band import Band


class Running(Struct, frozen=True):
    """What the bands since the last barrier use, which other cores may still be running."""

    touched: frozenset[str] = frozenset()
    written: frozenset[str] = frozenset()
    rings: bool = False  # those of all mixed bands lie in the same bytes of the workspace
    in_loop: bool = False  # the barrier that ends each iteration of an outer loop also ends the last

    def with_band(self, band: Band) -> Running:
        return self.with_statements([member.statement for member in band.members], band.mixed, bool(band.outer))

    def with_statements(self, statements: Sequence[Statement], mixed: bool, in_loop: bool) -> Running:
        touched = self.touched.union(*(statement.tensors for statement in statements))
        written = self.written.union(statement.write.tensor for statement in statements)
        return Running(touched, written, self.rings or mixed, self.in_loop or in_loop)

    def clashes(self, statements: Sequence[Statement], mixed: bool) -> bool:
        shares = (s.write.tensor in self.touched or not self.written.isdisjoint(s.tensors) for s in statements)
        return self.in_loop or (mixed and self.rings) or any(shares)
