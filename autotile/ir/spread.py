"""The groups of ragged loops, and the contents of their bounds for which a kernel is costed and unrolled."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from autotile.ir.affine import Affine, iterator
from autotile.ir.expr import Load, loads
from autotile.ir.isl import Isl, contains
from autotile.ir.kernel import Kernel, Statement, relation_text
from autotile.ir.ragged import Contents, Ragged
from autotile.ir.size import Size, length


def bounding(statements: Iterable[Statement]) -> dict[str, list[Ragged]]:
    """Return the tensors that ragged bounds read, each with the loops that it bounds."""
    found: dict[str, list[Ragged]] = {}
    for ragged in dict.fromkeys(bound for statement in statements for bound in statement.ragged):
        for load in ragged.reads:
            found.setdefault(load.tensor, []).append(ragged)
    return found


def group_points(statement: Statement, ragged: Ragged) -> dict[int, Any]:
    """Return the points at which the statement evaluates the ragged bounds, as an array of values per group loop."""
    groups = sorted(ragged.groups)
    grids = [grid.ravel() for grid in np.meshgrid(*(statement.ranges[k] for k in groups), indexing="ij")]
    if groups and not statement.rectangular:
        context, rows = Isl([end for r in statement.ranges for end in (r.start, r.stop)]), [iterator(k) for k in groups]
        met = (
            context.set(statement.domain)
            .apply(context.map(relation_text(len(statement.loops), rows)))
            .project_out_all_params()
        )
        inside = contains(met, grids)
        grids = [grid[inside] for grid in grids]
    return dict(zip(groups, grids, strict=True))


def costed_bounds(kernel: Kernel) -> Contents:
    """Return the contents of the ragged bounds to cost the kernel with: its sample, if it has one.

    Otherwise, groups whose start and stop both come from data share the hull evenly, and other groups span all of it.
    """
    loops = {bound.limits: (s, bound) for s in kernel.statements for bound in s.ragged}.values()
    shapes = {name: kernel.tensors[name].shape for name in bounding(kernel.statements)}
    if shapes.keys() <= kernel.sample.keys():
        return {name: np.reshape(kernel.sample[name], shape) for name, shape in shapes.items()}
    arrays = {name: np.zeros(shape, np.int64) for name, shape in shapes.items()}
    chosen = {name: np.zeros(shape, bool) for name, shape in shapes.items()}
    for statement, ragged in loops:
        if not isinstance(length(ragged.hull), Size):
            _spread(statement, ragged, arrays, chosen)
    return arrays


def _spread(statement: Statement, ragged: Ragged, arrays: dict[str, Any], chosen: dict[str, Any]) -> None:
    """Fill in the elements that this loop's bounds are first to read. A bound may be any expression, so bisect."""
    point, hull = group_points(statement, ragged), ragged.hull
    share = np.arange(max(map(len, point.values()), default=1))
    if (g := ragged.consecutive) is not None:
        share = point[g] - statement.ranges[g].start
    each, longer = divmod(len(hull), share.max() + 1)
    ends = [hull.start + n * each + np.minimum(n, longer) for n in (share, share + 1)]

    for end, bound in enumerate((ragged.start, ragged.stop)):
        read = loads(bound) if bound else []
        cells = [(load.tensor, _cells(load, point, arrays[load.tensor].shape, len(share))) for load in read]
        free = [(name, indices, ~chosen[name].flat[indices]) for name, indices in cells]

        def at(values: Any, end: int = end, free: Any = free) -> Any:
            for name, indices, new in free:
                arrays[name].flat[indices[new]] = values[new]
            return ragged.bounds(arrays, point)[end]

        wanted = ends[end] if ragged.start and ragged.stop else (hull.start, hull.stop)[end]
        low = np.zeros_like(share)
        high = low + min([1 << 31, *(1 << load.dtype.bits - 1 for load in read)]) - 1
        sign = np.where(at(high) < at(low), -1, 1)
        while (low < high).any():
            middle = (low + high) // 2
            short = (sign * at(middle) < sign * wanted) & (low < high)
            low, high = np.where(short, middle + 1, low), np.where(short, high, middle)
        at(low)
        for name, indices in cells:
            chosen[name].flat[indices] = True


def _cells(load: Load, point: Any, shape: tuple[int, ...], count: int) -> Any:
    """For each group, the flat index of the element that it reads."""
    index = np.zeros(count, np.int64)
    for form, size in zip(load.subscripts, shape, strict=True):
        assert isinstance(form, Affine)
        index = index * size + form.evaluate(point)
    return index
