"""Turns an access relation, which need be no function, into affine references."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import islpy as isl

from autotile.ir.affine import ZERO, Affine, constant, iterator
from autotile.ir.expr import iterators
from autotile.ir.isl import IN, OUT, SET, Isl, affine_of, inequalities
from autotile.ir.kernel import relation_text

_MOST_LISTED = 128  # elements of one instance, each with a reference of its own


class Reference(NamedTuple):
    tensor: str
    subscripts: tuple[Affine, ...]
    where: isl.Set  # the instances that make it. Any dimensions after the statement's are loops over its elements


def functions(relation: isl.Map) -> list[tuple[isl.Set, tuple[Affine, ...]]]:
    """Return the cases of a map that has one value at most."""
    cases: list[tuple[isl.Set, isl.MultiAff]] = []
    isl.PwMultiAff.from_map(relation).coalesce().foreach_piece(lambda *case: cases.append(case))
    return [(where, tuple(affine_of(each.get_at(k), IN) for k in range(each.dim(OUT)))) for where, each in cases]


def references(context: Isl, tensor: str, relation: isl.Map, domain: isl.Set) -> Iterator[Reference]:
    """The relation and the domain have no names."""
    for piece in map(isl.Map.from_basic_map, relation.get_basic_maps()):
        if (used := piece.intersect_domain(domain)).is_empty():
            continue
        if single := next((each for each in (piece, used) if each.is_single_valued()), None):
            found = [Reference(tensor, forms, where.intersect(domain)) for where, forms in functions(single)]
        else:
            found = list(_in_window(context, tensor, used))
        yield from (each for each in found if not each.where.is_empty())


def _in_window(context: Isl, tensor: str, relation: isl.Map) -> Iterator[Reference]:
    """The elements lie in a box of constant size that moves with the instance."""
    depth, pairs = relation.dim(IN), relation.wrap().flatten()
    corner, sizes = zip(*(_side(context, pairs, depth, k) for k in range(depth, pairs.dim(SET))), strict=True)

    def at(offsets: Sequence[Affine | int], loops: int) -> Reference:
        subscripts = tuple(start + offset for start, offset in zip(corner, offsets, strict=True))
        touched = context.map(relation_text(loops, [*map(iterator, range(depth)), *subscripts]))
        return Reference(tensor, subscripts, touched.intersect_range(pairs).domain().coalesce())

    if math.prod(sizes) <= _MOST_LISTED:
        yield from (at(offsets, depth) for offsets in itertools.product(*map(range, sizes)))
    else:
        loops = itertools.count(depth)
        offsets = [iterator(next(loops)) if size > 1 else constant(0) for size in sizes]
        yield at(offsets, next(loops))


def _side(context: Isl, pairs: isl.Set, depth: int, k: int) -> tuple[Affine, int]:
    """Return the start and the length of the shortest side that a lower bound on dimension `k` gives."""
    starts = [ZERO]
    for side in (side for case in inequalities(pairs, IN) for side in case):
        if (factor := dict(side.terms).get(k, 0)) > 0 and iterators(rest := side - iterator(k) * factor) <= {
            *range(depth)
        }:
            starts.append(rest // factor * -1)
    spans = context.ranges(pairs.apply(context.map(relation_text(pairs.dim(SET), [iterator(k) - x for x in starts]))))
    start, span = min(zip(starts, spans, strict=True), key=lambda pair: len(pair[1]))
    return start + span.start, len(span)


def numbered(points: isl.Set) -> str:
    """Return the text of a set over i0, i1 and so on."""
    for k in range(points.dim(SET)):
        points = points.set_dim_name(SET, k, f"i{k}")
    return str(points.reset_tuple_id())
