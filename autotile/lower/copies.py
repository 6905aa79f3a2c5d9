"""The elements that a transfer moves. A load from DDR takes a bounding box, and a store only what was written."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autotile.errors import TooHard
from autotile.ir.affine import ZERO, Affine, constant, iterator, told_apart
from autotile.ir.expr import Expr, iterators, substitute
from autotile.ir.intervals import Ranges
from autotile.lower.conditions import instances, restricted
from autotile.lower.scope import Scope
from autotile.polyhedral.band import Member
from autotile.polyhedral.masks import condition
from autotile.polyhedral.regions import Box
from autotile.program.program import Route


class Elements(NamedTuple):
    """At each point of the axes, an element of the buffer nearer to the unit that computes, and its other place."""

    axes: Ranges
    near: tuple[Expr, ...]
    far: tuple[Expr, ...]
    mask: Expr | None = None
    guard: Expr | None = None


def loaded_box(
    scope: Scope, tensor: str, box: Box, slots: Sequence[Affine | None], routes: Sequence[Route]
) -> Elements:
    """A gathered dimension has a slot for each index. Dimensions with one leader share their axes."""
    axes: dict[int, tuple[Affine, Affine]] = {}
    renamed: dict[int, list[Affine]] = {}
    near: dict[int, Expr] = {}
    far: dict[int, Expr] = {}
    for dim, slot in enumerate(slots):
        if slot:
            leader = dim if (given := box[dim].leader) is None else given
            if leader not in renamed:
                renamed[leader] = list(map(iterator, scope.whole))
                for k in box[leader].loops:
                    axis = scope.variables.made(scope.variables.names[k], str(leader)) if k in axes else k
                    axes[axis], renamed[leader][k] = scope.tile[k], iterator(axis)
            near[dim], far[dim] = slot.substitute(renamed[leader]), substitute(routes[0].far[dim], renamed[leader])
    for dim in sorted(set(range(len(box))) - near.keys()):
        near[dim] = far[dim] = _along(scope, tensor, box, dim, axes)
    return Elements(axes, tuple(near[d] for d in sorted(near)), tuple(far[d] for d in sorted(far)))


def _along(scope: Scope, tensor: str, box: Box, dim: int, axes: dict[int, tuple[Affine, Affine]]) -> Affine:
    """Return the subscript of one dimension of a box, and add its axis: the band's own loop, if that will do."""
    start, stop = scope.reach(tensor, box[dim])
    if stop == start + 1:
        return start
    form, *others = box[dim].forms
    if not others and isinstance(form, Affine) and (k := form.plain) in box[dim].loops and k not in axes:
        axes[k] = start - form.const, stop - form.const
        return form
    axis = scope.variables.made("", f"d{dim}")
    axes[axis] = start, stop
    return iterator(axis)


def routed(scope: Scope, tensor: str, box: Box, routes: Sequence[Route], once: bool) -> Iterator[Elements]:
    """Yield the elements of the routes, in one transfer where possible. With `once`, none may be named twice."""
    first = routes[0]
    alike = all((route.near, route.far, route.guard) == (first.near, first.far, first.guard) for route in routes)
    in_place = bool(box) and all(route.far in ((), route.near) and not route.guard for route in routes)
    if in_place and not (alike and first.far and _distinct(scope, first.near)):
        found = [_written_box(scope, tensor, box, routes)]
    else:
        found = [_lattice(scope, group) for group in ([routes] if alike else [[route] for route in routes])]
    if all(found):
        yield from filter(None, found)
    elif once:
        raise TooHard(f"the elements of {tensor} that each part adds to are too intricate to list; use --split none")
    else:
        yield from (_by_instance(scope, box, route) for route in routes)


def _distinct(scope: Scope, subscripts: Sequence[Expr]) -> bool:
    """Whether different points of a tile surely have different subscripts."""
    moving = {k for index in subscripts for k in iterators(index)} & scope.ranges(scope.whole).keys()
    moving -= {k for k in moving if scope.tile[k][1] == scope.tile[k][0] + 1}
    return told_apart(subscripts, {k: scope.band.loops[k].extent for k in moving}) == moving


def _loops(member: Member) -> set[int]:
    return {k for k, row in enumerate(member.schedule) if row}


def _lattice(scope: Scope, routes: Sequence[Route]) -> Elements | None:
    """The routes differ only in their statements. The axes are the loops in their subscripts."""
    near, far, guard = routes[0].near, routes[0].far, routes[0].guard
    axes = scope.ranges(k for value in (*near, *far, guard or ZERO) for k in iterators(value))
    cases = [case for route in routes for case in instances(scope.isl, route.member)]
    cases = [list(case) for case in dict.fromkeys(tuple(s for s in case if not scope.always(s)) for case in cases)]
    others = scope.ranges(scope.whole).keys() - axes.keys()
    if not all(cases) or not any(side.iterators & others for case in cases for side in case):
        narrowed, mask = restricted(axes, cases, scope.always)
        return Elements(narrowed, near, far, mask, guard)
    masks = _mask(scope, axes, [(route.member, ()) for route in routes])
    return Elements(axes, near, far, masks[0], guard) if masks else None


def _written_box(scope: Scope, tensor: str, box: Box, routes: Sequence[Route]) -> Elements | None:
    """The axes are the tensor's dimensions. One that data decides is stored whole."""
    index = [iterator(scope.variables.made("", f"d{dim}")) for dim in range(len(box))]
    axes = {min(axis.iterators): scope.reach(tensor, span) for axis, span in zip(index, box, strict=True)}
    ties = [
        (route.member, tuple(a - form for a, form in zip(index, route.near, strict=True) if isinstance(form, Affine)))
        for route in routes
    ]
    masks = _mask(scope, axes, ties)
    return Elements(axes, tuple(index), tuple(index), masks[0]) if masks else None


def _mask(scope: Scope, axes: Ranges, writers: Sequence[tuple[Member, Sequence[Affine]]]) -> tuple[Expr | None] | None:
    """Return the mask of the points that some instance in the tile reaches, or None if isl cannot find it.

    Each statement comes with the expressions that are 0 where one of its instances reaches a point.
    """
    hidden = {k for member, _ in writers for k in _loops(member)} - axes.keys()
    known = [f"{a.text()} <= i{k} < {b.text()}" for k, (a, b) in axes.items()]
    for k, (low, high) in scope.whole.items():
        start, stop = scope.tile[k] if k < len(scope.tile) else (iterator(k), iterator(k) + 1)
        known.append(f"{low.text()} <= {start.text()} and {stop.text()} <= {high.text()}")
        if k in hidden and not scope.band.loops[k].ragged:
            known.append(f"{start.text()} < {stop.text()}")
    names = {k: f"{'e' if k in hidden else 'i'}{k}" for k in range(len(scope.variables.names))}
    cases, forms = [], []
    for member, ties in writers:
        loops = scope.ranges(_loops(member) & hidden)
        inside = [f"{a.text()} <= e{k} < {b.text()}" for k, (a, b) in loops.items()]
        inside += [f"{tie.text(names)} = 0" for tie in ties]
        for case in instances(scope.isl, member):
            holds = " and ".join([*inside, *(f"{side.text(names)} >= 0" for side in case), "true"])
            cases.append(f"(exists {', '.join(f'e{k}' for k in loops)} : {holds})" if loops else f"({holds})")
            forms += [*ties, *case]
    bounds = [end for pair in (*axes.values(), *scope.tile) for end in pair]
    free = sorted({k for end in bounds for k in end.iterators}.union(axes, range(len(scope.tile), len(scope.whole))))
    space = f"[{', '.join(f'i{k}' for k in free)}]"

    def question() -> tuple[Expr | None]:
        texts = (" or ".join(dict.fromkeys(cases)), " and ".join(known))
        mask = condition(*(scope.isl.set(f"{{ {space} : {text or 'true'} }}") for text in texts))
        return (mask and substitute(mask, list(map(iterator, free))),)

    return scope.isl.attempt(question, forms)


def _by_instance(scope: Scope, box: Box, route: Route) -> Elements:
    """An element for each instance of the statement, even if several of them write the same one."""
    axes, mask = restricted(scope.ranges(_loops(route.member)), instances(scope.isl, route.member), scope.always)
    if route.far or not route.near:
        return Elements(axes, route.near, route.far, mask, route.guard)
    axes, index = dict(axes), list(route.near)
    for dim in (dim for dim, form in enumerate(index) if not isinstance(form, Affine)):
        axis = scope.variables.made("", f"d{dim}")
        axes[axis], index[dim] = (ZERO, constant(box[dim].size)), iterator(axis)
    return Elements(axes, tuple(index), tuple(index), mask)
