"""One body of a band's nest while it is written: its variables, its tile, and what each buffer stands for."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Sequence
from functools import reduce

from autotile.ir.affine import ZERO, Affine, constant, extremum, iterator
from autotile.ir.builder import unique
from autotile.ir.dtypes import INTEGER
from autotile.ir.expr import Expr, Load, Op, loads, substitute
from autotile.ir.intervals import Ranges, ends, never_negative
from autotile.ir.isl import PARAM, Isl, affine_of, inequalities
from autotile.ir.kernel import Tensor
from autotile.ir.tile_program import Buffer, For, Let, Node, Tile, View
from autotile.lower.conditions import as_mask, monotone
from autotile.polyhedral.band import Band
from autotile.polyhedral.footprint import Span


class Variables:
    """The names of a band's variables. Those that are made up never clash with the source's."""

    def __init__(self, band: Band, outer: Sequence[str]) -> None:
        self.names: list[str] = []
        for loop in band.loops:
            self.names.append(unique(loop.name, {*self.names, *outer}))
        self.names += outer
        self._source = {name for member in band.members for name in member.statement.loops}
        self._made: dict[tuple[str, str], int] = {}
        self.core = self.made("", "core")

    def made(self, stem: str, role: str) -> int:
        """Return the variable with this role for a loop or a tensor. It is the same each time."""
        if (stem, role) not in self._made:
            self._made[stem, role] = len(self.names)
            self.names.append(unique(f"{stem}_{role}" if stem else role, {*self.names, *self._source}))
        return self._made[stem, role]

    def of_source(self, name: str, busy: Collection[int]) -> int:
        """Return a variable for one of the source's own loops, under its name if that is free."""
        if name not in self.names:
            self.names.append(name)
        found = self.names.index(name)
        return self.made(name, str(len(busy))) if found in busy else found


class Scope:
    def __init__(
        self, context: Isl, band: Band, outer: Sequence[str], buffers: dict[str, Buffer], tensors: dict[str, Tensor]
    ) -> None:
        self.isl, self.band, self.buffers, self.tensors = context, band, buffers, tensors
        self.variables = Variables(band, outer)
        loops = enumerate((*band.loops, *band.outer))
        self.whole: Ranges = {k: (constant(loop.start), constant(loop.start + loop.extent)) for k, loop in loops}
        self.tile: Tile = tuple(self.whole[k] for k in range(len(band.loops)))
        self.views: dict[str, View] = {}
        self.body: list[Node] = []
        self._ends: dict[object, tuple[Affine, Affine]] = {}

    def inner(self) -> Scope:
        """Return the scope of a body that lies inside this one."""
        scope = copy.copy(self)
        scope.body, scope.views, scope._ends = [], dict(self.views), dict(self._ends)
        return scope

    def let(self, stem: str, role: str, value: Expr, widest: int | None = None) -> Affine:
        """Return a variable that holds the value, or the value itself if it is as short."""
        if isinstance(value, Affine) and (not value.terms or value.plain is not None):
            return value
        variable = self.variables.made(stem, role)
        self.body.append(Let(variable=variable, value=value, widest=widest))
        return iterator(variable)

    def ranges(self, loops: Iterable[int]) -> dict[int, tuple[Affine, Affine]]:
        return {k: self.tile[k] for k in sorted(loops) if k < len(self.tile)}

    def always(self, side: Affine) -> bool:
        """Whether an expression of the band's loops is at least 0 in every tile."""
        return never_negative(side, self.whole)

    def at_start(self, value: Expr) -> Expr:
        """Return the value at the tile's first point."""
        outer = map(iterator, range(len(self.tile), len(self.whole)))
        return substitute(value, [*(start for start, _ in self.tile), *outer])

    def reach(self, tensor: str, span: Span) -> tuple[Affine, Affine]:
        """Return [start, stop) of the subscripts that the tile has in one dimension, within the tensor."""
        if not span.pieces:
            return ZERO, constant(span.size)
        forms = [form for form in span.forms if isinstance(form, Affine)]
        lows, highs = zip(*(self._exact_ends(tensor, form) for form in forms), strict=True)
        starts, stops = list(dict.fromkeys(lows)), [high + 1 for high in dict.fromkeys(highs)]
        start, stop = extremum("min", starts), extremum("max", stops)
        if not all(map(self.always, forms)):
            start = extremum("max", [start, ZERO])
        if not all(self.always(constant(span.size - 1) - form) for form in forms):
            stop = extremum("min", [stop, constant(span.size)])
        return start, stop

    def _exact_ends(self, tensor: str, form: Affine) -> tuple[Affine, Affine]:
        ranges = self.ranges(form.iterators)
        moving = {k: (start, stop) for k, (start, stop) in ranges.items() if stop != start + 1}
        if monotone(form, moving):
            form = form.substitute(
                {k: ranges[k][0] if k in ranges.keys() - moving else iterator(k) for k in self.whole}
            )
            return ends(form, moving)
        if (key := (form, *ranges.values())) not in self._ends:
            stem = f"{tensor}{len(self._ends)}"
            low, high = self.isl.attempt(lambda: self._ends_by_isl(form, ranges), [form]) or (None, None)
            self._ends[key] = (
                (self.let(stem, "low", low), self.let(stem, "high", high))
                if low and high
                else self._ends_by_scan(stem, form, ranges)
            )
        return self._ends[key]

    def _ends_by_isl(self, form: Affine, ranges: Ranges) -> tuple[Expr, Expr]:
        """The parameters are each loop's start and stop, then the loops around the band."""
        outer = sorted(form.iterators - ranges.keys())
        parameters = [f"{end}{k}" for k in ranges for end in "ab"] + [f"i{k}" for k in outer]
        given = [*(end for pair in ranges.values() for end in pair), *map(iterator, outer)]
        inside = " and ".join(f"a{k} <= i{k} < b{k}" for k in ranges)
        loops = ", ".join(f"i{k}" for k in ranges)
        values = self.isl.set(
            f"[{', '.join(parameters)}] -> {{ [x] : exists {loops} : {inside} and x = {form.text()} }}"
        )
        found = []
        for end in (values.dim_min(0), values.dim_max(0)):
            *pieces, (_, last) = end.coalesce().gist_params(values.params()).get_pieces()
            value: Expr = affine_of(last, PARAM)
            for where, piece in pieces:
                test = as_mask(inequalities(where, PARAM))
                value = Op("select", (test, affine_of(piece, PARAM), value), INTEGER) if test else value
            found.append(substitute(value, given))
        return found[0], found[1]

    def _ends_by_scan(self, stem: str, form: Affine, ranges: Ranges) -> tuple[Affine, Affine]:
        low, high = (self.variables.made(stem, role) for role in ("low", "high"))
        updates: tuple[Node, ...] = (
            Let(variable=low, value=extremum("min", [iterator(low), form])),
            Let(variable=high, value=extremum("max", [iterator(high), form])),
        )
        self.body += [Let(variable=end, value=self.at_start(form)) for end in (low, high)]
        self.body += reduce(
            lambda body, k: (For(variable=k, start=ranges[k][0], stop=ranges[k][1], body=body),), ranges, updates
        )
        return iterator(low), iterator(high)

    def views_for(
        self, names: Iterable[str], side: Affine | None, values: Iterable[Expr], doubtful: Collection[tuple[str, int]]
    ) -> tuple[View, ...]:
        """Return an instruction's views. Subscripts from data are clamped, and so are the `doubtful` dimensions."""
        read = (load for value in values for load in loads(value))
        clamped = {(load.tensor, dim) for load in read for dim in _from_data(load)}.union(doubtful)
        views = []
        for name in dict.fromkeys([*names, *sorted(name for name, _ in clamped)]):
            if buffer := self.buffers.get(name):
                view, sizes = self.views[name], list(map(min, buffer.shape, buffer.sizes))
            else:
                sizes = list(self.tensors[name].shape)
                view = View(buffer=name, origin=(ZERO,) * len(sizes))
            views.append(
                View(
                    buffer=name,
                    origin=view.origin,
                    slot=view.slot,
                    vector_core=view.vector_core and (side or ZERO),
                    clamped=tuple((dim, size) for dim, size in enumerate(sizes) if (name, dim) in clamped),
                )
            )
        return tuple(views)


def _from_data(load: Load) -> list[int]:
    return [dim for dim, index in enumerate(load.subscripts) if not isinstance(index, Affine)]
