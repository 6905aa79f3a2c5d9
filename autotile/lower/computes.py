"""The points that an operation covers in a tile. In a recurrence, the loops that order them are written out."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from autotile.ir.affine import ZERO, Affine, extremum, iterator
from autotile.ir.expr import Expr, Op, iterators, substitute, walk
from autotile.ir.intervals import Ranges, ends
from autotile.ir.isl import IN, inequalities
from autotile.ir.tile_program import For, Node
from autotile.lower.conditions import Cases, as_mask, instances, restricted
from autotile.lower.scope import Scope
from autotile.polyhedral.band import Member
from autotile.program.program import Action, Operation


class Points(NamedTuple):
    axes: Ranges
    mask: Expr | None
    instance: tuple[Affine, ...]  # the statement's iterators
    loops: Sequence[Affine] | None = None  # the band's loops, if the axes are not those themselves
    beyond: bool = False  # some of the points may be no instances


def in_tile(scope: Scope, step: Operation, action: Action, granules: Sequence[int] | None) -> Points:
    """With `granules`, which are by loop, the operation covers whole ones, and so the padding of a partial tile."""
    member = action.member
    axes = scope.ranges(k for k, row in enumerate(member.schedule) if row)
    cases = [[side for side in case if not scope.always(side)] for case in instances(scope.isl, member)]
    if granules:
        padded = {k: (a, a + (b - a + granules[k] - 1) // granules[k] * granules[k]) for k, (a, b) in axes.items()}
        mask = as_mask(cases)
        return Points(padded, mask and scope.at_start(mask), member.iterators)
    used = {k for value in (action.write, action.value, action.guard or ZERO) for k in iterators(value)}
    return _covered(step, axes, cases, used, scope.always, member.iterators, None)


def _covered(
    step: Operation,
    axes: Ranges,
    cases: Cases,
    used: set[int],
    holds: Callable[[Affine], bool],
    instance: tuple[Affine, ...],
    loops: Sequence[Affine] | None,
) -> Points:
    """An intermediate value is computed once, and not again along the axes that it does not depend on."""
    idle = set() if step.performs or step.mirrors or (step.action and step.action.reduction) else axes.keys() - used
    kept = [[side for side in case if not side.iterators & idle] for case in cases]
    if idle:
        first = {k: axes[k][0] if k in idle else iterator(k) for form in instance for k in form.iterators}
        instance = tuple(form.substitute(first) for form in instance)
    narrowed, mask = restricted({k: pair for k, pair in axes.items() if k not in idle}, kept, holds)
    beyond = any(side.iterators & idle and not holds(side) for case in cases for side in case)
    return Points(narrowed, mask, instance, loops, beyond)


def is_conditional(member: Member) -> bool:
    """Whether the statement may leave some of its loads unused, so that their subscripts may be out of range."""
    parts = walk(member.statement.value)
    return bool(member.statement.guard) or any(isinstance(p, Op) and p.op in ("select", "and", "or") for p in parts)


class Interleaving:
    """One tile of a recurrence. Instances that differ only in loops that carry nothing run at once."""

    def __init__(self, scope: Scope, compute: Callable[[int, Points], Node]) -> None:
        self.scope, self.compute = scope, compute
        self.carrying = {member.statement.nest[k] for member in scope.band.members for k in member.carrying}

    def nest(self, steps: Sequence[tuple[int, Operation, Member]]) -> Iterator[Node]:
        outer = range(len(self.scope.tile), len(self.scope.tile) + self.scope.band.source_depth)
        in_source_order = sorted(steps, key=lambda step: step[2].index)
        return self._level(in_source_order, dict(enumerate(outer)), len(outer), frozenset())

    def _level(
        self,
        steps: Sequence[tuple[int, Operation, Member]],
        fixed: dict[int, int],
        depth: int,
        known: frozenset[Affine],
    ) -> Iterator[Node]:
        """`fixed` has the variable of each depth with a loop so far. Their bounds make the `known` at least 0."""
        for loop, run in itertools.groupby(steps, lambda step: step[2].statement.nest[depth : depth + 1]):
            inside = list(run)
            if not loop:
                yield from (self.compute(n, self._points(step, member, fixed, known)) for n, step, member in inside)
            elif loop[0] not in self.carrying:
                yield from self._level(inside, fixed, depth + 1, known)
            else:
                variable = self.scope.variables.of_source(inside[0][2].statement.loops[depth], fixed.values())
                starts, stops = zip(*dict.fromkeys(self._range(m, depth) for _, _, m in inside), strict=True)
                start, stop = extremum("min", starts), extremum("max", stops)
                bounds = {iterator(variable) - start, stop - 1 - iterator(variable)}
                body = self._level(inside, fixed | {depth: variable}, depth + 1, known | bounds)
                yield For(variable=variable, start=start, stop=stop, body=tuple(body))

    def _range(self, member: Member, depth: int) -> tuple[Affine, Affine]:
        low, high = ends(member.iterators[depth], self.scope.ranges(self.scope.whole))
        return low, high + 1

    def _points(self, step: Operation, member: Member, fixed: dict[int, int], known: frozenset[Affine]) -> Points:
        scope, statement, variables = self.scope, member.statement, dict(fixed)
        assert step.action
        axes = {}
        for depth in (depth for depth in range(len(statement.loops)) if depth not in fixed):
            variables[depth] = scope.variables.of_source(statement.loops[depth], variables.values())
            axes[variables[depth]] = self._range(member, depth)
        instance = tuple(iterator(variables[depth]) for depth in range(len(statement.loops)))
        rows = [row and row.substitute(instance) for row in member.schedule]
        in_tile = [side for row, (a, b) in zip(rows, scope.tile, strict=True) if row for side in (row - a, b - 1 - row)]
        implied = {*known, *(side for k, (a, b) in axes.items() for side in (iterator(k) - a, b - 1 - iterator(k)))}
        cases = [
            [*(s.substitute(instance) for s in case if not self._in_every_tile(member, s)), *in_tile]
            for case in inequalities(scope.isl.set(statement.domain), IN)
        ]
        loops = [row or start for row, (start, _) in zip(rows, scope.tile, strict=True)]
        loops += map(iterator, range(len(scope.tile), len(scope.whole)))
        for span, index in zip(
            step.mirrors or (), substitute(statement.write.element, instance).subscripts, strict=False
        ):
            assert isinstance(index, Affine)
            start, stop = scope.reach(statement.write.tensor, span)
            cases = [[*case, index - start, stop - 1 - index] for case in cases]
        values = (step.action.write, step.action.value, step.action.guard or ZERO)
        used = {v for value in values for k in iterators(value) for v in loops[k].iterators}
        return _covered(step, axes, cases, used, lambda s: s in implied or s == ZERO, instance, loops)

    def _in_every_tile(self, member: Member, side: Affine) -> bool:
        """Only a loop that the band has as it stands is sure to be held to the tile's range."""
        rows = {row.plain for row in member.schedule if row and not row.const}.union(
            range(self.scope.band.source_depth)
        )
        return side.iterators <= rows and self.scope.always(side.substitute(member.iterators))
