"""Counts the points of triangles and bands exactly. isl would visit them one by one."""

from __future__ import annotations

import math
from collections.abc import Sequence

import islpy as isl
import numpy as np

from autotile.ir.affine import Affine
from autotile.ir.graphs import Partition
from autotile.ir.isl import IN, Isl, inequalities

_MAX_ROWS = 1 << 22
_MAX_NUMBER = 1 << 20  # of a coefficient, so that NumPy's integers do not overflow


def count_points(points: isl.Set) -> int | None:
    """Return how many there are, or None if the set has divisions, or bounds that tie very long loops together."""
    counts = [_count(isl.Set.from_basic_set(part)) for part in points.coalesce().make_disjoint().get_basic_sets()]
    return None if None in counts else sum(filter(None, counts))


def _count(points: isl.Set) -> int | None:
    if points.is_empty():
        return 0
    if points.get_basic_sets()[0].dim(isl.dim_type.div):
        return None
    (bounds,), box, tied = inequalities(points, IN), Isl.ranges(points), Partition[int]()
    for bound in bounds:
        for k in bound.iterators:
            tied.join(min(bound.iterators), k)
    counts = [_count_tied(loops, bounds, box) for loops in tied.groups(range(len(box)))]
    return None if None in counts else math.prod(count or 0 for count in counts)


def _count_tied(loops: Sequence[int], bounds: Sequence[Affine], box: Sequence[range]) -> int | None:
    """Sum the length of the longest loop over all values of the others."""
    *others, last = sorted(loops, key=lambda k: len(box[k]))
    if not others:
        return len(box[last])
    tying = [bound for bound in bounds if bound.iterators.intersection(loops)]
    if math.prod(len(box[k]) for k in others) > _MAX_ROWS or any(
        abs(c) > _MAX_NUMBER for b in tying for _, c in b.terms
    ):
        return None
    values = dict(zip(others, np.meshgrid(*(np.arange(box[k].start, box[k].stop) for k in others)), strict=True))
    start, stop = (np.full(values[others[0]].shape, end) for end in (box[last].start, box[last].stop))
    for bound in tying:  # step * last + rest >= 0
        step, rest = dict(bound.terms).get(last, 0), bound.evaluate(values | {last: 0})
        if step > 0:
            start = np.maximum(start, -(rest // step))
        else:
            stop = np.minimum(stop, rest // -step + 1) if step else np.where(rest >= 0, stop, box[last].start)
    return int(np.maximum(stop - start, 0).sum())
