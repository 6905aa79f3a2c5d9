"""Enters a band's tile loops one by one: the bounds of each tile, and which core takes it."""

from __future__ import annotations

import copy
from collections.abc import Callable

from autotile.ir.affine import ZERO, Affine, constant, extremum, iterator
from autotile.ir.dtypes import i64
from autotile.ir.expr import Expr, Load, Op, apply, cast, rewrite, substitute
from autotile.ir.tile_program import PART, For, If, Let
from autotile.lower.loops import Header, TileLoops
from autotile.lower.scope import Scope


def _role(level: int) -> str:
    return {PART: "part", 0: "tile", 1: "inner"}.get(level, f"inner{level}")


class Position:
    """A place inside some of the tile loops. With `partial`, each part of a reduction must leave a result."""

    def __init__(self, scope: Scope, loops: TileLoops, partial: bool) -> None:
        self.scope, self.loops, self.partial, self.band = scope, loops.branch(0, ()), partial, scope.band
        self._variables = [iterator(k) for k in range(len(self.band.loops), scope.variables.core + 1)]
        self._bounds: dict[int, tuple[Affine, Affine]] = {}  # of the ragged loops whose groups are known
        self._multiples = [loop.extent for loop in self.band.loops]  # each tile's length, or 0 if that varies

    def value(self, form: Affine) -> Affine:
        """Return an expression of `loops` in the band's variables."""
        return form.substitute(self._variables)

    def run(self, fill: Callable[[Position], None]) -> None:
        """Write the band's body. `fill` writes what lies inside."""
        if self.loops.takes_turns and self.loops.cores > 1:
            self.scope.body.append(Let(variable=self.scope.variables.made("", "job"), value=constant(-1)))
        self._where(self._read_bounds(), fill)

    def enter(self, header: Header, branch: bool, fill: Callable[[Position], None]) -> None:
        """Write a tile loop."""
        k, level = pair = header.loop, header.level
        inner, name = self._inner(), self.scope.variables.names[k]
        variable = self.scope.variables.made(name, _role(level))
        inner.loops = self.loops.branch(len(self.loops.levels), [pair])
        inner._variables = [*self._variables, iterator(variable)]
        start, stop = self.value(header.start), self.value(header.stop)
        if k in self._bounds and level != PART:
            stop = extremum("min", [stop, inner._tiles_with_work(k, level, variable)])
        inner._narrow(k, level)
        deals = self.loops.takes_turns and len(inner.loops.levels) == len(self.loops.jobs)
        inner._where(inner._read_bounds(), (lambda place: place._deal(fill)) if deals else fill)
        body = tuple(inner.scope.body)
        job = pair in self.loops.jobs
        loop = For(
            variable=variable, start=start, stop=stop, body=body, tiles=pair, branch=branch, job=job, deals=deals
        )
        condition = header.condition and substitute(header.condition, self._variables)
        self.scope.body.append(If(condition=condition, body=(loop,)) if condition else loop)

    def _inner(self) -> Position:
        inner = copy.copy(self)
        inner.scope, inner._bounds, inner._multiples = self.scope.inner(), dict(self._bounds), list(self._multiples)
        return inner

    def _where(self, conditions: list[Expr], fill: Callable[[Position], None]) -> None:
        if not conditions:
            return fill(self)
        inner = self._inner()
        inner._where(conditions[1:], fill)
        self.scope.body.append(If(condition=conditions[0], body=tuple(inner.scope.body)))

    def _deal(self, fill: Callable[[Position], None]) -> None:
        """Only some jobs have work, so every core counts them all and takes its turn."""
        if (cores := self.loops.cores) == 1:
            return fill(self)
        job = iterator(variable := self.scope.variables.made("", "job"))
        self.scope.body.append(Let(variable=variable, value=job + 1))
        self._where([apply("eq", job % cores, iterator(self.scope.variables.core))], fill)

    def _narrow(self, k: int, level: int, again: str = "") -> None:
        """Cut the loop's tile down to the current one at this level."""
        loops, scope, name = self.loops, self.scope, self.scope.variables.names[k]
        role, (start, stop) = again + ("" if level == 0 else f"{_role(level)}_"), scope.tile[k]
        if level == PART and self.band.loops[k].ragged:
            return  # its parts take turns at the tiles
        if level <= 0:
            start, stop = self._bounds.get(k, scope.whole[k])
        size = loops.tiling[k][max(level, 0)]
        if level == PART:
            start, end = (start + self.value(loops.first_tile(k, ahead)) * size for ahead in (0, 1))
            start, stop = scope.let(name, f"{role}start", start), extremum("min", [end, stop])
        else:
            start = scope.let(name, f"{role}start", start + self.value(loops.number(k, level)) * size)
            exact = self._multiples[k] and self._multiples[k] % size == 0
            stop = start + size if exact else extremum("min", [start + size, stop])
            self._multiples[k] = size if exact else 0
        scope.tile = (*scope.tile[:k], (start, scope.let(name, f"{role}stop", stop)), *scope.tile[k + 1 :])

    def _keeps_first(self, k: int) -> bool:
        """Whether an empty group still has its first tile, for the statements outside the loop."""
        return not all(member.schedule[k] for member in self.band.members)

    def _tiles_with_work(self, k: int, level: int, variable: int) -> Affine:
        """Return the stop of a tile loop over a ragged loop."""
        start, stop = self.scope.tile[k] if level else self._bounds[k]
        length = extremum("max", [stop - start, constant(1)]) if self._keeps_first(k) else stop - start
        offset = self.value(self.loops.number(k, level)) * self.loops.tiling[k][level]
        step = dict(offset.terms)[variable]
        return (length - (offset - iterator(variable) * step) + step - 1) // step

    def _read_bounds(self) -> list[Expr]:
        """Read the bounds of the ragged loops whose groups are now known. Return the conditions for any work."""
        scope, conditions = self.scope, []
        for k, loop in enumerate(self.band.loops):
            groups = scope.ranges(loop.ragged.groups if loop.ragged else ()).values()
            if not loop.ragged or k in self._bounds or any(stop != start + 1 for start, stop in groups):
                continue
            start, stop = self._bounds[k] = (
                self._bound(k, "first", loop.ragged.start, loop.start),
                self._bound(k, "end", loop.ragged.stop, loop.start + loop.extent),
            )
            scope.tile, self._multiples[k] = (*scope.tile[:k], (start, stop), *scope.tile[k + 1 :]), 0
            entered = [level for loop_number, level in self.loops.levels if loop_number == k]
            for level in entered:
                self._narrow(k, level, "shifted_")
            has_work = apply("lt", *scope.tile[k])
            if self._keeps_first(k) and 0 in entered:
                conditions.append(apply("or", has_work, apply("eq", self.value(self.loops.number(k, 0)), ZERO)))
            elif not self._keeps_first(k) and (0 in entered or (k, 0) not in self.loops.jobs):
                conditions += [] if self.partial and loop.kind == "reduced" else [has_work]
        return conditions

    def _bound(self, k: int, role: str, bound: Expr | None, widest: int) -> Affine:
        """Return a ragged loop's start or stop, held within the values that the loop can have."""
        if not bound:
            return constant(widest)
        low, high = self.scope.whole[k]
        value = cast(self.scope.at_start(rewrite(bound, self._within_tensor)), i64)
        held = Op("min", (Op("max", (value, low), i64), high), i64)
        return self.scope.let(self.scope.variables.names[k], role, held, widest)

    def _within_tensor(self, node: Expr) -> Expr:
        """Tiles also cover the corner that a triangular domain lacks. Nothing runs there, so any element will do."""
        if not isinstance(node, Load):
            return node
        subscripts = []
        for index, size in zip(node.subscripts, self.scope.tensors[node.tensor].shape, strict=True):
            assert isinstance(index, Affine)
            inside = self.scope.always(index) and self.scope.always(constant(size - 1) - index)
            subscripts.append(index if inside else index % size)
        return Load(node.tensor, tuple(subscripts), node.dtype)
