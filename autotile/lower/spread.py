"""The contents of ragged bounds for which a kernel is unrolled: those for which its plan was costed."""

from __future__ import annotations

from typing import Any

import numpy as np

from autotile.ir.affine import Affine
from autotile.ir.expr import Load, walk
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.ragged import Ragged


def costed_bounds(kernel: Kernel) -> dict[str, Any]:
    """The sample. With none, ranges that start from data share their hull evenly, and others fill it."""
    loops = {own.limits: (s, own) for s in kernel.statements for own in s.ragged}.values()
    shapes = {load.tensor: kernel.tensors[load.tensor].shape for _, own in loops for load in own.reads}
    if shapes.keys() <= kernel.sample.keys():
        return {name: np.reshape(kernel.sample[name], shape) for name, shape in shapes.items()}
    arrays = {name: np.zeros(shape, np.int64) for name, shape in shapes.items()}
    chosen = {name: np.zeros(shape, bool) for name, shape in shapes.items()}
    for statement, ragged in loops:
        _spread(statement, ragged, arrays, chosen)
    return arrays


def _spread(statement: Statement, ragged: Ragged, arrays: dict[str, Any], chosen: dict[str, Any]) -> None:
    """A bound may be any expression, so the elements that it is the first to read are found by bisection."""
    groups, hull = sorted(ragged.groups), ragged.hull
    grids = np.meshgrid(*(statement.ranges[k] for k in groups), indexing="ij")
    point = {k: grid.ravel() for k, grid in zip(groups, grids, strict=True)}
    share = np.arange(grids[0].size if grids else 1)
    if (g := ragged.consecutive) is not None:
        share = point[g] - statement.ranges[g].start
    length, longer = divmod(len(hull), share.max() + 1)
    ends = [hull.start + n * length + np.minimum(n, longer) for n in (share, share + 1)]

    for end, bound in enumerate((ragged.start, ragged.stop)):
        loads = [node for node in walk(bound) if isinstance(node, Load)] if bound else []
        cells = [(load.tensor, _cells(load, point, arrays[load.tensor].shape, len(share))) for load in loads]
        free = [(name, own, ~chosen[name].flat[own]) for name, own in cells]

        def at(values: Any, end: int = end, free: Any = free) -> Any:
            for name, own, new in free:
                arrays[name].flat[own[new]] = values[new]
            return ragged.bounds(arrays, point)[end]

        wanted = ends[end] if ragged.start else hull.stop
        low = np.zeros_like(share)
        high = low + min([1 << 31, *(1 << load.dtype.bits - 1 for load in loads)]) - 1
        sign = np.where(at(high) < at(low), -1, 1)
        while (low < high).any():
            middle = (low + high) // 2
            short = (sign * at(middle) < sign * wanted) & (low < high)
            low, high = np.where(short, middle + 1, low), np.where(short, high, middle)
        at(low)
        for name, own in cells:
            chosen[name].flat[own] = True


def _cells(load: Load, point: Any, shape: tuple[int, ...], count: int) -> Any:
    """For each group, the flat index of the element that it reads."""
    index = np.zeros(count, np.int64)
    for form, size in zip(load.subscripts, shape, strict=True):
        assert isinstance(form, Affine)
        index = index * size + form.evaluate(point)
    return index
