"""Finds the nest of loops that runs the statements in the order of a schedule."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import islpy as isl

from autotile.errors import InputError
from autotile.frontends.isl.references import functions
from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.isl import SET, Isl
from autotile.ir.kernel import relation_text


class Placed(NamedTuple):
    """A statement in its loops."""

    name: str
    rows: tuple[Affine, ...] = ()  # each loop's value, in the statement's iterators
    nest: tuple[int, ...] = ()


class Nests:
    def __init__(self, context: Isl, domains: Mapping[str, isl.Set], times: Mapping[str, isl.Map]) -> None:
        """Instances that have the same time keep the order of `domains`, and of their iterators."""
        self.isl, self.domains, self.loop_ids = context, domains, itertools.count()
        rows = {name: self._rows(name, times.get(name)) for name in domains}
        self.depth = max(map(len, rows.values()), default=0)
        self.rows = {name: (*each, *[ZERO] * (self.depth - len(each))) for name, each in rows.items()}

    def _rows(self, name: str, time: isl.Map | None) -> tuple[Affine, ...]:
        if time is None or not self.domains[name].is_subset(time.domain()):
            raise InputError(f"{name} has no place in the schedule", "schedule")
        for each in (time, time.intersect_domain(self.domains[name])):
            if each.is_single_valued() and len(cases := functions(each)) == 1:
                return cases[0][1]
        raise InputError(f"the time of {name} is not one affine function on its whole domain", "schedule")

    def placed(self) -> Iterator[Placed]:
        """Yield the statements in the order of the nest."""
        return self._inside(list(map(Placed, self.domains)), 0)

    def _inside(self, statements: Sequence[Placed], row: int) -> Iterator[Placed]:
        if row == self.depth:
            yield from map(self._completed, statements)
            return
        for group in self._in_sequence(statements, row):
            values = {each.name: self.rows[each.name][row] for each in group}
            if len(set(values.values())) > 1 or values[group[0].name].terms:
                loop = next(self.loop_ids)
                group = [Placed(name, (*rows, values[name]), (*nest, loop)) for name, rows, nest in group]
            yield from self._inside(group, row + 1)

    def _in_sequence(self, statements: Sequence[Placed], row: int) -> Iterator[list[Placed]]:
        """Yield groups of which each ends before the next begins, in any iteration of the loops around them."""
        spans = {each.name: self._span(each.name, row) for each in statements}
        groups: list[set[str]] = []
        for name in sorted(spans, key=spans.__getitem__):
            if not groups or spans[name][0] >= max(spans[other][1] for other in groups[-1]):
                groups.append(set())
            groups[-1].add(name)
        return ([each for each in statements if each.name in group] for group in groups)

    def _span(self, name: str, row: int) -> list[list[int]]:
        """Return a statement's first and last time, from this row on."""
        times = self.domains[name].apply(self._map(name, self.rows[name][row:]))
        ends = times.lexmin().sample_point(), times.lexmax().sample_point()
        return [[end.get_coordinate_val(SET, k).to_python() for k in range(self.depth - row)] for end in ends]

    def _completed(self, statement: Placed) -> Placed:
        """Add loops for the iterators that its time does not tell."""
        name, rows, nest = statement
        for index in map(iterator, range(self.domains[name].dim(SET))):
            if not self._map(name, rows).reverse().apply_range(self._map(name, [index])).is_single_valued():
                rows, nest = (*rows, index), (*nest, next(self.loop_ids))
        return Placed(name, rows, nest)

    def _map(self, name: str, rows: Sequence[Affine]) -> isl.Map:
        return self.isl.map(relation_text(self.domains[name].dim(SET), rows))
